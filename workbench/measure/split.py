"""Split a step into input, compute and launch overhead, by timing the parts in turns with the whole."""

import functools

from workbench.measure.candidate import Candidate
from workbench.measure.context import RunContext, require
from workbench.measure.statistics import throughput
from workbench.protocol.calls import Burst
from workbench.results.step_times import Split

_CALL_SECONDS, _MOST_FUSED = 0.1, 32


def _steps_per_call(step_seconds: float) -> int:
    return max(2, min(_MOST_FUSED, round(_CALL_SECONDS / step_seconds)))


def measure_split(context: RunContext, whole: Candidate, rounds: int, fusing: bool = True) -> Split:
    """Without `fusing`, launch overhead counts as the model's work, which saves tracing one more worker."""
    experiment = functools.partial(context.candidate, whole.config, whole.limits)
    scheduler, held = context.scheduler, experiment(Burst("held"))  # `held` trains on batches held in memory
    scheduler.start([whole, held])
    require(whole)
    require(held)
    batch = whole.readback.effective.batch_size or 1
    others = {"input": experiment(Burst("input", _steps_per_call(batch / whole.rough_rate), "brief"))}
    if fusing and whole.readback.effective.replicas == 1:
        others["fused"] = experiment(Burst("fused", _steps_per_call(batch / held.rough_rate)))
    scheduler.start(list(others.values()))
    for _ in range(rounds):
        context.report_progress("timing the parts of a step")
        scheduler.round(whole, [held, *others.values()])
    require(whole)
    require(held)
    step = batch / throughput(whole.turns[-rounds:]).value

    def seconds(candidate: Candidate | None) -> float | None:
        ratio = candidate and not candidate.failure and scheduler.ratio(candidate, whole)
        return step / ratio.value if ratio else None

    def is_clearly_faster(candidate: Candidate, other: Candidate) -> bool:
        ratio = scheduler.ratio(candidate, other, alpha=0.1)
        return bool(ratio and (ratio.interval is None or ratio.interval[0] > 1))

    fused, alone = seconds(others.get("fused")), seconds(others.get("input"))
    excess = max(0.0, step - (seconds(held) or step))
    for candidate in (held, *others.values()):
        candidate.stop()
    for part, candidate in others.items():
        if candidate.failure:
            what = "The input alone" if part == "input" else "Fused steps"
            context.notes.append(f"{what} could not be timed. {candidate.failure.message}")
    # A held batch has one shape, so it also leaves out XLA's compiling for new ones.
    recompiles = bool(whole.readback.effective.xla) and not whole.readback.steady
    # A difference within the noise counts as waiting only up to the time that the input takes alone.
    doubtful = alone is not None and not is_clearly_faster(held, whole)
    waiting = min(excess, alone or 0) if recompiles or doubtful else excess
    model = step - (excess if recompiles else waiting)
    overhead = None
    if fused is not None:
        overhead = max(0.0, model - fused) if is_clearly_faster(others["fused"], held) else 0.0
    compiling = (excess - waiting or None) if recompiles else None
    compute = model - (overhead or 0)
    return Split(step=step, input=waiting, recompiling=compiling, overhead=overhead, compute=compute, input_alone=alone)
