"""For a class: the lessons' helpers, a replay of saved results, and several machines side by side."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from workbench.errors import BadTypeError
from workbench.results.registry import register_view
from workbench.teaching.machines import SideBySide, Source

if TYPE_CHECKING:
    from workbench.teaching.replay_panel import Replay


def replay(*sources: Source | Mapping[str, Source], hidden: bool = True) -> "Replay":
    """A panel that steps through results files, without TensorFlow. Each result is `hidden` until it is revealed."""
    from workbench.teaching.replay_panel import Replay  # ipywidgets is slow to import

    if not isinstance(hidden, bool):
        raise BadTypeError(f"hidden must be True or False, but got {hidden!r}.")
    return Replay(sources, hidden)


register_view(SideBySide, f"{__name__}.machines_view:VIEW")
