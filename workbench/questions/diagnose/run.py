"""Why is it slow? Split the step, name the causes, and measure each fix that a knob can express."""

from dataclasses import replace
from typing import Any

from workbench.config import Config, changed, changes_learning
from workbench.config.fusing import nearest_that_fits
from workbench.measure.arguments import TIMEOUT, read_options, with_callbacks, without_cluster
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext, require
from workbench.measure.internal_errors import raise_if_internal
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.measure.split import measure_split
from workbench.protocol.job_costs import TimeJob
from workbench.questions.compare.run import compare
from workbench.questions.diagnose import causes
from workbench.questions.diagnose.calls import InspectData, StageCost
from workbench.questions.diagnose.causes import Cause
from workbench.questions.diagnose.job_causes import job_causes
from workbench.questions.diagnose.record import Diagnosis
from workbench.questions.profile.record import Profile
from workbench.questions.profile.run import profile
from workbench.results.context import Located
from workbench.results.finding import Finding
from workbench.results.step_times import LayerTime, Split
from workbench.results.trial import Trial, verdict_on, without_effect
from workbench.runner import memory

_ROUNDS, _MOST_ROUNDS = 6, 24
_PATIENCE = 5.0  # seconds after which a close call between fixes gets no further interim test
_FAULT_FIXES = {"recompiling": [{"xla": False}], "cache_after_random": [{"cache": False}]}


def diagnose_task(
    workload: WorkloadInfo, config: Config | None, timeout: float = TIMEOUT, callbacks: bool = False
) -> Task[Diagnosis]:
    return Task(
        without_cluster(with_callbacks(read_options(workload, config, timeout), callbacks)),
        diagnose,
    )


def diagnose(options: RunOptions, on_progress: OnProgress) -> Diagnosis:
    context = RunContext(options, on_progress)
    whole = context.candidate(options.config)
    context.scheduler.job = TimeJob(options.workload.job_epochs, options.callbacks)
    beyond: list[Cause] = []
    split: Split | None = None
    costs: list[StageCost] = []
    faults: list[Finding] = []
    layers: Profile | None = None
    model = LayerTime(
        name=options.workload.snapshot.name, type="model", forward=None, backward=None
    )
    trials: dict[Config, Trial] = {}
    baseline: Trial | None = None

    def found() -> list[Cause]:
        if split is None:
            return []
        cores = options.workload.machine.cores
        is_eager = bool(whole.readback.effective.eager)
        main = causes.main_cause(split, costs, layers, model, cores, is_eager, trials.values())
        main = (
            replace(main, fixes=[])
            if _overshadows(beyond) and main.finding.kind != "input_bound"
            else main
        )
        of_faults = [
            Cause(fault, _FAULT_FIXES.get(fault.kind, []), at_any_speed=True) for fault in faults
        ]
        return [main, *beyond, *causes.stage_causes(split, costs, cores), *of_faults]

    def fixes(cause: Cause) -> list[Config]:
        configs = (_applied(fix, options, whole.readback.effective) for fix in cause.fixes)
        return [config for config in dict.fromkeys(configs) if config != options.config]

    with context.running():
        split = measure_split(context, whole, _ROUNDS, most_rounds=_MOST_ROUNDS)
        context.scheduler.time_jobs([whole])
        require(whole)
        baseline = context.trial(whole, is_baseline=True)
        context.notes += (
            [f"The time of the whole job is unknown. {whole.job_problem}"]
            if whole.job_problem
            else []
        )
        waste, validation = list[Finding](), Located()
        context.report_progress("examining the data", 0.3)
        try:
            model, costs, faults, waste, validation = context.ask(
                InspectData(split, bool(whole.readback.effective.xla))
            )
        except RunFailed as failed:
            raise_if_internal(failed.failure)
            context.notes.append(f"The data could not be examined stage by stage. {failed}")
        beyond = job_causes(baseline.job, waste, whole.readback.effective, validation)
        faults += whole.readback.retracing
        split = replace(split, doubt=causes.doubt(split, costs))
        if (
            causes.bottleneck(split) == "compute_bound"
            and not split.doubt
            and not _overshadows(beyond)
        ):
            # XLA's fused operations belong to no one layer.
            unfused = context.changed(config=changed(options.config, xla=False))
            layers = profile(unfused, context.within("profiling the layers", 0.5), logdir=None)
            context.stop_if_cancelled()
            raise_if_internal(layers)
            if layers.status != "ok":
                context.notes.append(f"No layer is named. {layers.message}")
        whole.stop(keep_warm=True)
        if configs := list(dict.fromkeys(config for cause in found() for config in fixes(cause))):
            compared = compare(
                context.changed(configs=configs), context.within("measuring fixes", 1), _PATIENCE
            )
            trials = dict(zip(configs, compared.trials, strict=True))
            # The findings quote the shares of the job as it was timed first.
            if compared.baseline.status == "ok":
                baseline = replace(compared.baseline, job=baseline.job, notes=baseline.notes)
            context.warnings += compared.warnings
            raise_if_internal(compared.baseline, *compared.trials)
            context.stop_if_cancelled()
    if (
        (failure := context.failure)
        and failure.status == "failed"
        and not failure.is_internal_error
    ):
        context.failure = failure.with_message(f"{failure.message} Run debug to learn more.")
    findings = [
        _with_fix(c, [trials[fix] for fix in fixes(c) if fix in trials], options.config)
        for c in found()
    ]
    stages = [cost.stage for cost in costs]
    measured = list(trials.values())
    fields = context.answer()
    return Diagnosis(
        **fields, findings=findings, split=split, stages=stages, baseline=baseline, trials=measured
    )


def _overshadows(beyond: list[Cause]) -> bool:
    """Whether one of these must be mended first, so that the step's own fixes would say little."""
    return any(
        cause.finding.severity == "warning" and cause.finding.kind != "slow_setting"
        for cause in beyond
    )


def _applied(fix: dict[str, Any], options: RunOptions, effective: Config) -> Config:
    """The examined Config with those knobs of a fix that can apply and that change something."""
    workload = options.workload
    # Half precision is many times slower on most CPUs, and the allocator is the CPU's.
    pointless = {*workload.unavailable, "allocator" if workload.machine.gpus else "precision"}
    knobs = {name: value for name, value in fix.items() if name not in pointless}
    if (effective.steps_per_execution or 1) >= knobs.get("steps_per_execution", 2**31):
        knobs["steps_per_execution"] = 4 * (effective.steps_per_execution or 1)
    if "steps_per_execution" in knobs:
        knobs["steps_per_execution"] = nearest_that_fits(
            knobs["steps_per_execution"], workload.whole_steps
        )
    return changed(
        options.config, **{name: v for name, v in knobs.items() if v != getattr(effective, name)}
    )


def _gain(trial: Trial, cause: Cause) -> tuple[float, tuple[float, float] | None]:
    if cause.of_job and trial.job_speedup:
        return trial.job_speedup, trial.job_interval
    return trial.speedup or 0, trial.interval


def _with_fix(cause: Cause, trials: list[Trial], examined: Config) -> Finding:
    def new_knobs(trial: Trial) -> dict[str, Any]:
        return {
            name: value
            for name, value in trial.config.to_dict().items()
            if value != getattr(examined, name)
        }

    def knobs_of(trial: Trial) -> str:
        return " with ".join(
            f"{name}={value!r}".replace("'", '"') for name, value in new_knobs(trial).items()
        )

    def described(trial: Trial) -> str:
        gain, interval = _gain(trial, cause)
        digits = 2 if gain < 1.5 else 1 if gain < 10 else 0
        spread = f" ({interval[0]:.{digits}f} to {interval[1]:.{digits}f})" if interval else ""
        text = f"{knobs_of(trial)} measured {gain:.{digits}f}×{spread}"
        text += (
            f" on {'the whole job' if trial.job_seconds else 'an epoch'}"
            if cause.of_job and trial.job_speedup
            else ""
        )
        text += " from the second epoch on" if new_knobs(trial).get("cache") else ""
        text += (
            ""
            if memory.holds(trial.peak_host_memory or 0)
            else ", but would not fit in memory on all the data"
        )
        alters = changes_learning(new_knobs(trial))
        return (
            f"{text}, and changes what is learnt" if alters and trial.verdict == "faster" else text
        )

    measured = [
        t
        for t in trials
        if t.status == "ok" and t.speedup and not new_knobs(t).keys() <= t.ignored.keys()
    ]
    measured.sort(key=lambda trial: -_gain(trial, cause)[0])
    offered = [
        trial
        for trial in measured
        if verdict_on(_gain(trial, cause)[1]) == "faster" or cause.at_any_speed
    ]
    offered = [trial for trial in offered if memory.holds(trial.peak_host_memory or 0)]
    best = next(iter(offered), None)
    if best:  # prefer a fix with fewer knobs, unless it is clearly slower
        simpler = [trial for trial in offered if len(new_knobs(trial)) < len(new_knobs(best))]
        best = next(
            (
                trial
                for trial in simpler
                if trial.interval and trial.interval[1] > (best.speedup or 0)
            ),
            best,
        )
    words = [
        f"{described(trial)}." for trial in sorted(measured, key=lambda trial: trial is not best)
    ]
    words += [
        f"{knobs_of(trial)} failed. {trial.message}"
        for trial in trials
        if trial.status not in {"ok", "cancelled"}
    ][:1]
    ignored = {name: why for t in trials for name, why in t.ignored.items() if name in new_knobs(t)}
    words += without_effect(
        {name: why for name, why in ignored.items() if cause.of_job or name == "processes"}
    )
    if measured and not best:
        words.append("No knob was shown to help.")
    message = " ".join([cause.finding.message, *words])
    return replace(cause.finding, message=message, fix=best.config if best else None, trial=best)
