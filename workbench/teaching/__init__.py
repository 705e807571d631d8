"""For a class: a replay of saved results, and several machines side by side."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from workbench.errors import BadTypeError
from workbench.results.registry import register_view
from workbench.teaching.machines import SideBySide, Source

if TYPE_CHECKING:
    from workbench.teaching.replay_panel import Replay


def replay(*sources: Source | Mapping[str, Source], hidden: bool = True) -> "Replay":
    """Step through saved results in a panel that asks for a guess before it reveals each.

    It measures nothing, and needs no TensorFlow.

    Args:
        *sources: Paths of results files, `Results` from `wb.load`, or a dict from a machine's name
            to either. Without a dict, a machine is named after its file, or after its folder where
            files share a name.
        hidden: Whether each result stays hidden until Reveal is pressed. Defaults to True.

    Returns:
        A panel, which shows as a cell's last line.

    Raises:
        ValueError: If no source is given, or one is damaged or holds no results.

    Example:
        ```python
        wb.replay("laptop.json", "server.json")
        ```
    """
    from workbench.teaching.replay_panel import Replay  # ipywidgets is slow to import

    if not isinstance(hidden, bool):
        raise BadTypeError(f"hidden must be True or False, but got {hidden!r}.")
    return Replay(sources, hidden)


register_view(SideBySide, f"{__name__}.machines_view:VIEW")
