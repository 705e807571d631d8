"""The sentence that sums up a trial or a baseline."""

import math

from workbench.results.trial import Trial, batch_cap, break_even_step, overall_verdict, verdict_on
from workbench.views import wording

FAILURES = {"failed": "failed", "out_of_memory": "ran out of memory", "timeout": "timed out"}
_DRIFT = 2.5  # readings from different moments can differ by so much, for no cause but the machine


def about(trial: Trial, baseline: Trial, job_leads: bool = False) -> str:
    """Sum up a trial against its baseline.

    With `job_leads`, the whole job comes before the step. So it does for another version of the
    code, which may train for longer or on more data.
    """
    name = wording.capitalized(wording.trial_name(trial, baseline))
    has_own_result = trial.throughput is not None and trial.message != baseline.message
    if baseline.status in FAILURES and not has_own_result:
        return about_baseline(baseline)
    if trial.status in FAILURES:
        return f"{name} {FAILURES[trial.status]}. {trial.message}"
    if trial.status == "cancelled":
        return f"{name} was stopped before its verdict."
    if not trial.throughput:
        return f"{name} was not measured. {about_baseline(baseline)}"
    if trial.speedup is None:
        rate = wording.rate(trial.throughput)
        return f"{name} trains {rate} examples/s. {about_baseline(baseline)}"

    step = _speed(trial.speedup, trial.interval)
    memory = _memory(trial, baseline)
    job = _job(trial, baseline)
    startup = _startup(trial, baseline)
    if (job_leads or trial.snapshot.id != baseline.snapshot.id) and trial.job_speedup:
        span = trial.job.subject if trial.job and trial.job_seconds else "a later epoch"
        opening = f"{name} {_speed(trial.job_speedup, trial.job_interval)} over {span}"
        if memory:
            opening += f",{memory}"
        sentences = [f"{opening}.", job, f"A step {step}."]
        closing = startup
    else:
        sentences = [f"{name} {step}{memory}.", startup]
        closing = job
    first = trial.first_epoch_throughput
    if first and first < 0.8 * trial.throughput:
        sentences.append(
            f"That is from the second epoch on; the first runs at {wording.rate(first)} examples/s."
        )
    sentences += [capped(trial), closing, *wording.not_applied(trial.ignored)]
    if trial.provenance != "measured":
        sentences.append(f"({trial.provenance.capitalize()}.)")
    return " ".join(filter(None, sentences))


def about_step(trial: Trial, baseline: Trial) -> str:
    step = _speed(trial.speedup or 0, trial.interval)
    return f"A training step {step}{_memory(trial, baseline)}."


def capped(trial: Trial) -> str:
    cap = batch_cap(trial)
    if not cap:
        return ""
    return f"Batch {trial.config.batch_size:,} is capped at {cap:,}, the most that the data gives."


def about_baseline(baseline: Trial) -> str:
    if baseline.status in FAILURES:
        return f"The code as written {FAILURES[baseline.status]}. {baseline.message}"
    if baseline.status != "ok" or baseline.throughput is None or baseline.peak is None:
        return "The measurement was stopped before it finished."
    return (
        f"As written, the model trains {wording.rate(baseline.throughput)} examples/s and peaks at"
        f" {wording.megabytes(baseline.peak)}. {_job(baseline, None)}"
    ).strip()


def _job(trial: Trial, baseline: Trial | None) -> str:
    job = trial.job
    old = baseline.job if baseline else None
    if not job:
        return ""
    if job.epochs:
        words = f"{job.subject.capitalize()} would take {wording.job_length(job)}"
        if old and overall_verdict(trial) != "same":
            words += f" instead of {wording.duration(old.total)}"
        if old and old.epochs and old.epochs != job.epochs:
            words += f", for {wording.counted(job.epochs, 'epoch')} in the place of {old.epochs:,}"
        if job.left_out:
            words += f", without {wording.names(job.left_out)}"
        return f"{words}."
    # An epoch is worth a sentence only where its verdict is not that of the steps.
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
    new = trial.peak
    old = baseline.peak
    same_device = (trial.peak_device_memory is None) == (baseline.peak_device_memory is None)
    if not (new and old and same_device):
        return ""
    if abs(new - old) < 0.05 * old:  # within what a repeat would differ by
        return " and takes about the same memory"
    return f" and takes {wording.megabytes(abs(new - old))} {'more' if new > old else 'less'}"


def _startup(trial: Trial, baseline: Trial) -> str:
    new = trial.startup or 0
    old = baseline.startup or 0
    if (trial.startup_is_old or baseline.startup_is_old) and new < _DRIFT * old:
        return ""
    delay = new - old
    if delay < 0.5 or trial.verdict != "faster" or not (step := break_even_step(trial, baseline)):
        return ""
    steps = wording.counted(math.ceil(float(f"{step:.2g}")), "step")
    cause = "Compiling" if trial.effective.xla else "Starting"
    return f"{cause} takes {delay:.1f} s more, repaid after {steps}."
