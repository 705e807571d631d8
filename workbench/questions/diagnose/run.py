"""Why is it slow? Split the step, name the causes, and measure each fix that a knob can express."""

from dataclasses import replace
from typing import Any

from workbench.config import Config, changed
from workbench.config.knobs import KNOBS
from workbench.measure.arguments import TIMEOUT, read_options, without_cluster
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.measure.split import measure_split
from workbench.questions.compare.run import compare
from workbench.questions.diagnose import causes
from workbench.questions.diagnose.calls import InspectData, StageCost
from workbench.questions.diagnose.causes import Cause
from workbench.questions.diagnose.record import Diagnosis
from workbench.questions.profile.record import Profile
from workbench.questions.profile.run import profile
from workbench.results.finding import Finding
from workbench.results.step_times import LayerTime, Split
from workbench.results.trial import Trial
from workbench.runner import memory

_ROUNDS, _MOST_ROUNDS = 6, 24
_PATIENCE = 5.0  # seconds after which a close call between fixes gets no further interim test
_FAULT_FIXES = {"recompiling": [{"xla": False}], "cache_after_random": [{"cache": False}]}


def diagnose_task(workload: WorkloadInfo, config: Config | None, timeout: float = TIMEOUT) -> Task[Diagnosis]:
    return Task(without_cluster(read_options(workload, config, timeout)), diagnose)


def diagnose(options: RunOptions, on_progress: OnProgress) -> Diagnosis:
    context = RunContext(options, on_progress)
    whole = context.candidate(options.config)
    split: Split | None = None
    costs: list[StageCost] = []
    faults: list[Finding] = []
    layers: Profile | None = None
    model = LayerTime(name=options.workload.snapshot.name, type="model", forward=None, backward=None)
    trials: dict[Config, Trial] = {}
    baseline: Trial | None = None

    def found() -> list[Cause]:
        if split is None:
            return []
        cores = options.workload.machine.cores
        main = causes.main_cause(split, costs, layers, model, cores)
        of_faults = [Cause(fault, _FAULT_FIXES.get(fault.kind, []), at_any_speed=True) for fault in faults]
        return [main, *causes.stage_causes(split, costs, cores), *of_faults]

    def fixes(cause: Cause) -> list[Config]:
        configs = (_applied(fix, options, whole.readback.effective) for fix in cause.fixes)
        return [config for config in dict.fromkeys(configs) if config != options.config]

    with context.running():
        split = measure_split(context, whole, _ROUNDS, most_rounds=_MOST_ROUNDS)
        baseline = context.trial(whole, is_baseline=True)
        context.report_progress("examining the data", 0.3)
        try:
            model, costs, faults = context.ask(InspectData(split, bool(whole.readback.effective.xla)))
        except RunFailed as failed:
            context.notes.append(f"The data could not be examined stage by stage. {failed}")
        faults += whole.readback.retracing
        split = replace(split, doubt=causes.doubt(split, costs))
        if causes.bottleneck(split) == "compute_bound" and not split.doubt:
            # XLA's fused operations belong to no one layer.
            unfused = context.changed(config=changed(options.config, xla=False))
            layers = profile(unfused, context.within("profiling the layers", 0.5), logdir=None)
            context.stop_if_cancelled()
            if layers.status != "ok":
                context.notes.append(f"No layer is named. {layers.message}")
        whole.stop(keep_warm=True)
        if configs := list(dict.fromkeys(config for cause in found() for config in fixes(cause))):
            compared = compare(context.changed(configs=configs), context.within("measuring fixes", 1), _PATIENCE)
            trials = dict(zip(configs, compared.trials, strict=True))
            baseline = compared.baseline if compared.baseline.status == "ok" else baseline
            context.warnings += compared.warnings
            context.stop_if_cancelled()
    if (failure := context.failure) and failure.status == "failed" and not failure.is_internal_error:
        context.failure = failure.with_message(f"{failure.message} Run debug to learn more.")
    findings = [_with_fix(c, [trials[fix] for fix in fixes(c) if fix in trials], options.config) for c in found()]
    stages = [cost.stage for cost in costs]
    measured = list(trials.values())
    fields = context.answer()
    return Diagnosis(**fields, findings=findings, split=split, stages=stages, baseline=baseline, trials=measured)


def _applied(fix: dict[str, Any], options: RunOptions, effective: Config) -> Config:
    """The examined Config with those knobs of a fix that can apply and that change something."""
    workload = options.workload
    # Half precision is many times slower on most CPUs, and the allocator is the CPU's.
    pointless = {*workload.unavailable, "allocator" if workload.machine.gpus else "precision"}
    knobs = {name: value for name, value in fix.items() if name not in pointless}
    if (effective.steps_per_execution or 1) >= knobs.get("steps_per_execution", 2**31):
        knobs["steps_per_execution"] = 4 * (effective.steps_per_execution or 1)
    return changed(options.config, **{name: v for name, v in knobs.items() if v != getattr(effective, name)})


def _with_fix(cause: Cause, trials: list[Trial], examined: Config) -> Finding:
    def new_knobs(trial: Trial) -> dict[str, Any]:
        return {name: value for name, value in trial.config.to_dict().items() if value != getattr(examined, name)}

    def knobs_of(trial: Trial) -> str:
        return " with ".join(f"{name}={value!r}".replace("'", '"') for name, value in new_knobs(trial).items())

    def described(trial: Trial) -> str:
        assert trial.speedup
        digits = 2 if trial.speedup < 1.5 else 1 if trial.speedup < 10 else 0
        spread = f" ({trial.interval[0]:.{digits}f} to {trial.interval[1]:.{digits}f})" if trial.interval else ""
        text = f"{knobs_of(trial)} measured {trial.speedup:.{digits}f}×{spread}"
        text += " from the second epoch on" if new_knobs(trial).get("cache") else ""
        text += "" if memory.holds(trial.peak_host_memory or 0) else ", but would not fit in memory on all the data"
        changes_learning = any(KNOBS[name].changes_learning for name in new_knobs(trial))
        return f"{text}, and changes what is learnt" if changes_learning and trial.verdict == "faster" else text

    measured = [t for t in trials if t.status == "ok" and t.speedup and not new_knobs(t).keys() <= t.ignored.keys()]
    measured.sort(key=lambda trial: -(trial.speedup or 0))
    offered = [trial for trial in measured if trial.verdict == "faster" or cause.at_any_speed]
    offered = [trial for trial in offered if memory.holds(trial.peak_host_memory or 0)]
    best = next(iter(offered), None)
    if best:  # prefer a fix with fewer knobs, unless it is clearly slower
        simpler = [trial for trial in offered if len(new_knobs(trial)) < len(new_knobs(best))]
        best = next((trial for trial in simpler if trial.interval and trial.interval[1] > (best.speedup or 0)), best)
    words = [f"{described(trial)}." for trial in sorted(measured, key=lambda trial: trial is not best)]
    words += [
        f"{knobs_of(trial)} failed. {trial.message}" for trial in trials if trial.status not in {"ok", "cancelled"}
    ][:1]
    if measured and not best:
        words.append("No knob was shown to help.")
    message = " ".join([cause.finding.message, *words])
    return replace(cause.finding, message=message, fix=best.config if best else None, trial=best)
