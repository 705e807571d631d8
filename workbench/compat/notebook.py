"""What differs between IPython 7, which Colab has, and later ones."""

import linecache
import sys
from pathlib import Path


def cell_history() -> list[str]:
    """The cells that this kernel has run, by their number. Empty outside IPython."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return list(shell.history_manager.input_hist_parsed) if shell and shell.history_manager else []


def cell_number(file: str) -> int | None:
    """The number under which this kernel last ran the cell that was compiled as `file`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell and hasattr(shell.compile, "format_code_name"):
        named = shell.compile.format_code_name(file)
        return int(named[1].strip("In[]")) if named else None
    if not shell or Path(file).exists() or not (text := "".join(linecache.getlines(file)).strip()):
        return None
    return max((number for number, cell in enumerate(cell_history()) if cell.strip() == text), default=None)
