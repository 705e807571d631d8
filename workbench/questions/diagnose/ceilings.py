"""The most that removing a part of the step could win.

It is computed, so a measurement above it overrules it.
"""

from collections.abc import Iterable

from workbench.results.step_times import Split
from workbench.results.trial import Trial

_KNOBS = {
    "input": {"cache", "prefetch", "parallel_map", "vectorize", "processes"},
    "overhead": {"steps_per_execution", "eager"},
    "recompiling": {"xla"},
    "compute": {"xla", "precision", "allocator", "precompute", "trim_padding"},
}


def ceiling(split: Split, part: str, trials: Iterable[Trial]) -> str:
    """Return it as in "3.6×", or nothing if a setting that acts on this part measured more."""
    gain = split.most_gain(part)
    shown = round(gain, 0 if gain >= 10 else 1)
    acting = [trial for trial in trials if trial.config.to_dict().keys() & _KNOBS[part]]
    if any((trial.speedup or 0) > shown for trial in acting):
        return ""
    return f"{shown:.0f}×" if gain >= 10 else f"{shown:.1f}×"
