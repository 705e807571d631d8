"""`replay`: the front door to results that were measured elsewhere."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from workbench.teaching.machines import Source

if TYPE_CHECKING:
    from workbench.teaching.replay_panel import Replay


def replay(*sources: Source | Mapping[str, Source], hidden: bool = True) -> "Replay":
    """A panel that steps through results files, without TensorFlow. Each result is `hidden` until it is revealed."""
    from workbench.teaching.replay_panel import Replay  # ipywidgets is slow to import

    if not isinstance(hidden, bool):
        raise TypeError(f"hidden must be True or False, but got {hidden!r}.")
    return Replay(sources, hidden)
