"""Split a step into input, compute and launch overhead, by timing the parts in turns with the whole."""

import dataclasses
import functools
import math

from workbench.measure.candidate import Candidate
from workbench.measure.context import RunContext, require
from workbench.measure.scheduler import TurnScheduler
from workbench.measure.statistics import Measurement, throughput
from workbench.protocol.calls import Burst
from workbench.results.step_times import Split

_CALL_SECONDS, _MOST_FUSED = 0.1, 32
_SMALL, _LARGE = 1 / 6, 1 / 2  # shares of a step. A part that could be either gives no verdict.


def _steps_per_call(step_seconds: float) -> int:
    return max(2, min(_MOST_FUSED, round(_CALL_SECONDS / step_seconds)))


def measure_split(
    context: RunContext, whole: Candidate, rounds: int, fusing: bool = True, most_rounds: int = 0
) -> Split:
    """Without `fusing`, launch overhead counts as the model's work, which saves tracing one more worker.

    While the figures are in doubt, it takes further rounds, up to `most_rounds`.
    """
    experiment = functools.partial(context.candidate, whole.config, whole.limits)
    # `held` trains on batches held in memory.
    scheduler, held = context.scheduler, experiment(Burst("held"))
    scheduler.start([whole, held])
    require(whole)
    require(held)
    batch = whole.readback.effective.batch_size or 1
    others = {
        "input": experiment(Burst("input", _steps_per_call(batch / whole.rough_rate), "brief"))
    }
    # Beside its launch.
    is_long = batch / held.rough_rate > _CALL_SECONDS / 2 and not whole.readback.effective.eager
    if fusing and not is_long and whole.readback.effective.replicas == 1:
        others["fused"] = experiment(Burst("fused", _steps_per_call(batch / held.rough_rate)))
    scheduler.start(list(others.values()))
    taken = 0
    while True:
        for _ in range(rounds):
            context.report_progress("timing the parts of a step")
            scheduler.round(whole, [held, *others.values()])
        require(whole)
        require(held)
        taken += rounds
        split = _split(
            scheduler, whole, held, others, batch / throughput(whole.turns[-taken:]).value
        )
        if not split.doubt or taken >= most_rounds:
            break
    for candidate in (held, *others.values()):
        candidate.stop()
    for part, candidate in others.items():
        if candidate.failure:
            what = "The input alone" if part == "input" else "Fused steps"
            context.notes.append(f"{what} could not be timed. {candidate.failure.message}")
    return split


def _split(
    scheduler: TurnScheduler,
    whole: Candidate,
    held: Candidate,
    others: dict[str, Candidate],
    step: float,
) -> Split:
    def seconds(candidate: Candidate | None) -> float | None:
        ratio = candidate and not candidate.failure and scheduler.ratio(candidate, whole)
        return step / ratio.value if ratio else None

    def is_clearly_faster(candidate: Candidate, other: Candidate) -> bool:
        ratio = scheduler.ratio(candidate, other, alpha=0.1)
        return bool(ratio and (ratio.interval is None or ratio.interval[0] > 1))

    fused, alone = seconds(others.get("fused")), seconds(others.get("input"))
    excess = max(0.0, step - (seconds(held) or step))
    # A held batch has one shape, and a loop's Python numbers stand still, so it also leaves out
    # compiling for new ones.
    recompiles = whole.readback.recompiles
    # A difference within the noise counts as waiting only up to the time that the input takes
    # alone.
    doubtful = alone is not None and not is_clearly_faster(held, whole)
    waiting = min(excess, alone or 0) if recompiles or doubtful else excess
    model = step - (excess if recompiles else waiting)
    overhead = None
    if fused is not None:
        overhead = max(0.0, model - fused) if is_clearly_faster(others["fused"], held) else 0.0
    compiling = (excess - waiting or None) if recompiles else None
    compute = model - (overhead or 0)
    split = Split(
        step=step,
        input=waiting,
        recompiling=compiling,
        overhead=overhead,
        compute=compute,
        input_alone=alone,
    )
    if recompiles:
        return split
    shares = {"waits for input": _saved_share(scheduler.ratio(held, whole, alpha=0.2))}
    if fused is not None:
        low, high = _saved_share(scheduler.ratio(others["fused"], held, alpha=0.2))
        shares["goes to launching it"] = low * model / step, high * model / step
    return dataclasses.replace(split, doubt=_doubt(split, shares))


def _saved_share(ratio: Measurement | None) -> tuple[float, float]:
    """The interval of the share of the time that an experiment saves."""
    low, high = (ratio.interval or (ratio.value, ratio.value)) if ratio else (1, 1)
    return max(0, 1 - 1 / low), max(0, 1 - 1 / high)


def _doubt(split: Split, shares: dict[str, tuple[float, float]]) -> str:
    alone = math.inf if split.input_alone is None else split.input_alone
    if split.input > max(split.step / 3, split.overhead or 0) and alone < split.input / 4:
        return (
            f"a step seems to wait {split.input * 1000:.2g} ms for input that takes"
            f" {alone * 1000:.2g} ms alone"
        )
    for part, (low, high) in shares.items():
        high = min(high, 2 * alone / split.step) if "input" in part else high
        if low < _SMALL and high > _LARGE:
            return f"the turns vary so much that {low:.0%} to {high:.0%} of a step {part}"
    return ""
