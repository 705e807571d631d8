"""The sentence that sums up a trial or a baseline."""

import math

from workbench.results.trial import Trial, batch_cap, break_even_step, overall_verdict, verdict_on
from workbench.views import wording

FAILURES = {"failed": "failed", "out_of_memory": "ran out of memory", "timeout": "timed out"}
_DRIFT = 2.5  # readings from different moments can differ by so much, for no cause but the machine


def about(trial: Trial, baseline: Trial, job_leads: bool = False) -> str:
    """The job always leads for another version of the code, which may train for longer or on more data."""
    name = wording.capitalized(wording.trial_name(trial, baseline))
    if baseline.status in FAILURES and (
        trial.throughput is None or trial.message == baseline.message
    ):
        return about_baseline(baseline)
    if trial.status in FAILURES:
        return f"{name} {FAILURES[trial.status]}. {trial.message}"
    if trial.status == "cancelled":
        return f"{name} was stopped before its verdict."
    if trial.speedup is None or trial.throughput is None:
        speed = (
            f"trains {wording.rate(trial.throughput)} examples/s"
            if trial.throughput
            else "was not measured"
        )
        return f"{name} {speed}. {about_baseline(baseline)}"
    steps, memory = _speed(trial.speedup, trial.interval), _memory(trial, baseline)
    if (job_leads or trial.snapshot.id != baseline.snapshot.id) and trial.job_speedup:
        whole = "over the whole job" if trial.job_seconds else "over a later epoch"
        job = _speed(trial.job_speedup, trial.job_interval)
        sentences = [
            f"{name} {job} {whole}{memory and ','}{memory}.",
            _job(trial, baseline),
            f"A step {steps}.",
        ]
        closing = _startup(trial, baseline)
    else:
        sentences = [f"{name} {steps}{memory}.", _startup(trial, baseline)]
        closing = _job(trial, baseline)
    if (first := trial.first_epoch_throughput) and first < 0.8 * trial.throughput:
        sentences.append(
            f"That is from the second epoch on; the first runs at {wording.rate(first)} examples/s."
        )
    sentences += [capped(trial), closing]
    sentences += wording.not_applied(trial.ignored)
    if trial.provenance != "measured":
        sentences.append(f"({trial.provenance.capitalize()}.)")
    return " ".join(filter(None, sentences))


def capped(trial: Trial) -> str:
    cap = batch_cap(trial)
    return (
        f"Batch {trial.config.batch_size:,} is capped at {cap:,}, the most that the data gives."
        if cap
        else ""
    )


def about_baseline(baseline: Trial) -> str:
    if baseline.status in FAILURES:
        return f"The code as written {FAILURES[baseline.status]}. {baseline.message}"
    peak = baseline.peak
    if baseline.status != "ok" or baseline.throughput is None or peak is None:
        return "The measurement was stopped before it finished."
    speed = f"{wording.rate(baseline.throughput)} examples/s"
    return (
        f"As written, the model trains {speed} and peaks at {wording.megabytes(peak)}."
        f" {_job(baseline, None)}".strip()
    )


def _job(trial: Trial, baseline: Trial | None) -> str:
    job, old = trial.job, baseline and baseline.job
    if not job:
        return ""
    besides = f", without {wording.names(job.left_out)}" if job.left_out else ""
    if job.epochs:
        instead = (
            f" instead of {wording.duration(old.total)}"
            if old and overall_verdict(trial) != "same"
            else ""
        )
        if old and old.epochs and old.epochs != job.epochs:
            besides = (
                f", for {wording.counted(job.epochs, 'epoch')} in the place of"
                f" {old.epochs:,}{besides}"
            )
        return f"The job would take {wording.job_length(job)}{instead}{besides}."
    # The steps do not tell it all.
    if old and overall_verdict(trial) not in {trial.verdict, "same", "inconclusive"}:
        return (
            f"An epoch would take {wording.duration(job.later_epoch)} instead of"
            f" {wording.duration(old.later_epoch)}."
        )
    return ""


def _speed(speedup: float, ends: tuple[float, float] | None) -> str:
    ratio, interval = wording.ratio(speedup, ends)
    verdict = verdict_on(ends)
    if verdict == "faster":
        return f"is {ratio} faster ({interval})"
    if verdict == "slower":
        return f"is slower, at {ratio} the speed ({interval})"
    if verdict == "same":
        return f"runs at the same speed ({interval})"
    if not ends:
        return f"shows no clear difference ({ratio}, no interval)"
    low, high = ends
    if low < 0.5 or high > 2:
        bound = f"a factor of {math.ceil(round(max(high, 1 / max(low, 1e-3)), 6)):,}"
    else:
        bound = f"{math.ceil(round(100 * max(1 - low, high - 1), 6))}%"
    return f"shows no difference beyond {bound} ({ratio}, {interval})"


def _memory(trial: Trial, baseline: Trial) -> str:
    new, old = trial.peak, baseline.peak
    if (
        not new
        or not old
        or (trial.peak_device_memory is None) != (baseline.peak_device_memory is None)
    ):
        return ""
    if abs(new - old) < 0.05 * old:  # within what a repeat would differ by
        return " and takes about the same memory"
    return f" and takes {wording.megabytes(abs(new - old))} {'more' if new > old else 'less'}"


def _startup(trial: Trial, baseline: Trial) -> str:
    new, old = trial.startup or 0, baseline.startup or 0
    if (trial.startup_is_old or baseline.startup_is_old) and new < _DRIFT * old:
        return ""
    delay = new - old
    if delay < 0.5 or trial.verdict != "faster" or not (step := break_even_step(trial, baseline)):
        return ""
    steps = wording.counted(math.ceil(float(f"{step:.2g}")), "step")
    return (
        f"{'Compiling' if trial.effective.xla else 'Starting'} takes {delay:.1f} s more, repaid"
        f" after {steps}."
    )
