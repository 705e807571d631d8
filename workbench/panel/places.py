"""Which cells show a panel.

A cell that runs again takes its old panels off the page, and nobody tells the kernel.
"""

import weakref
from typing import TypeVar

from workbench.compat.notebook import running_cell

P = TypeVar("P")


class Places(weakref.WeakKeyDictionary[P, dict[str, str]]):
    """For each panel, the cells that show it, each with the run of that cell."""

    def show(self, shown: P) -> list[P]:
        """Note that the running cell shows this panel.

        Return the others that are now on the page nowhere.
        """
        cell, run = running_cell()
        self.setdefault(shown, {})[cell] = run
        gone = []
        for panel, cells in list(self.items()):
            if cell and cells.get(cell, run) != run:
                del cells[cell]
                if not cells:
                    gone.append(panel)
        return gone
