"""Which part limits a step, and the most that removing a part could win."""

from collections.abc import Iterable

from workbench.config.knobs import knobs_that_save
from workbench.config.traits import Cost
from workbench.questions.diagnose.calls import StageCost
from workbench.results.step_times import Split
from workbench.results.trial import Trial

_EXPLAINS = 0.25  # the least share of a wait that the stages must account for


def limiting_part(split: Split) -> Cost | None:
    """Return "input", "overhead" or "compute", or None for a balanced step.

    Knobs can reduce input and overhead, so they come first once either takes a third of the step.
    """
    launching = (split.overhead or 0) + (split.recompiling or 0)
    if max(split.input, launching) >= split.step / 3:
        return "input" if split.input >= launching else "overhead"
    return "compute" if split.compute >= 2 / 3 * split.step else None


def doubt(split: Split, costs: list[StageCost]) -> str:
    """Return why the split gives no verdict, or nothing if it gives one."""
    if split.doubt or not costs or limiting_part(split) != "input":
        return split.doubt
    stages = sum(cost.seconds for cost in costs)
    if stages >= _EXPLAINS * split.input:
        return ""
    return (
        f"a step seems to wait {split.input * 1000:.2g} ms for input whose stages take"
        f" {stages * 1000:.2g} ms"
    )


def ceiling(split: Split, part: Cost, trials: Iterable[Trial]) -> str:
    """Return the most that removing the part could win, such as "3.6×".

    That is computed. So it is left out if a setting that acts on this part has measured more.
    """
    gain = split.most_gain(part)
    digits = 0 if gain >= 10 else 1
    for trial in trials:
        acts_on_part = trial.config.to_dict().keys() & knobs_that_save(part)
        if acts_on_part and (trial.speedup or 0) > round(gain, digits):
            return ""
    return f"{gain:.{digits}f}×"
