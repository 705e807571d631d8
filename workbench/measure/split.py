"""Split a step into input, compute and launch overhead, by timing the parts in turns with the whole."""

from workbench.measure.candidate import Candidate
from workbench.measure.context import RunContext, require
from workbench.measure.statistics import throughput
from workbench.protocol.calls import Burst
from workbench.results.step_times import Split

_CALL_SECONDS, _MOST_FUSED = 0.1, 32


def _fused(step_seconds: float) -> int:
    return max(2, min(_MOST_FUSED, round(_CALL_SECONDS / step_seconds)))


def measure_split(context: RunContext, whole: Candidate, rounds: int, fusing: bool = True) -> Split:
    """Without `fusing`, the launch overhead is not told from the model's work, which saves a trace."""
    scheduler, held = context.scheduler, context.candidate(whole.config, whole.limits, Burst("held"))
    scheduler.start([whole, held])
    require(whole)
    require(held)
    batch = whole.readback.effective.batch_size or 1
    others = {
        "input": context.candidate(
            whole.config, whole.limits, Burst("input", _fused(batch / whole.rough_rate), "brief")
        )
    }
    if fusing and whole.readback.effective.replicas == 1:
        others["fused"] = context.candidate(whole.config, whole.limits, Burst("fused", _fused(batch / held.rough_rate)))
    scheduler.start(list(others.values()))
    for _ in range(rounds):
        context.tell("timing the parts of a step")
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
    beyond = max(0.0, step - (seconds(held) or step))
    for candidate in (held, *others.values()):
        candidate.stop()
    for part, candidate in others.items():
        if candidate.failure:
            what = "The input alone" if part == "input" else "Fused steps"
            context.notes.append(f"{what} could not be timed. {candidate.failure.message}")
    # A held batch has one shape, so it also leaves out XLA's compiling for new ones.
    recompiles = bool(whole.readback.effective.xla) and not whole.readback.steady
    # A difference within the noise counts only as far as the input's own time bears it out.
    doubtful = alone is not None and not is_clearly_faster(held, whole)
    waiting = min(beyond, alone or 0) if recompiles or doubtful else beyond
    model = step - (beyond if recompiles else waiting)
    overhead = None if fused is None else max(0.0, model - fused) * is_clearly_faster(others["fused"], held)
    return Split(
        step=step,
        input=waiting,
        recompiling=(beyond - waiting or None) if recompiles else None,
        overhead=overhead,
        compute=model - (overhead or 0),
        input_alone=alone,
    )
