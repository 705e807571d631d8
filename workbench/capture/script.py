"""Run a script or a notebook up to one of its trainings, and take the snapshot there."""

import importlib.util
import linecache
import os
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from workbench.capture.backend import check_backend
from workbench.capture.interception import Interception
from workbench.capture.watching import watch
from workbench.compat.notebook import unwrapped
from workbench.errors import WorkloadError


def run_to_training(script: Path, args: Sequence[str], interception: Interception) -> NoReturn:
    """The interception ends the process, so that no `except` or `finally` of the script runs."""
    watch()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(script)
    sys.argv[:] = [str(script), *args]
    sys.path.insert(0, str(script.parent))
    try:
        with interception:
            if script.suffix.lower() == ".ipynb":
                _run_notebook(script, main, interception.later_cells)
            else:
                _run_python(script, main)
    except SystemExit as request:
        if request.code:
            raise
    finally:
        check_backend()
    raise WorkloadError(interception.refuse_ending(script.name))


def _run_python(script: Path, main: types.ModuleType) -> None:
    source = importlib.util.decode_source(script.read_bytes())  # follows a byte-order mark or a coding line
    exec(compile(source, str(script), "exec", dont_inherit=True), vars(main))


def _run_notebook(notebook: Path, main: types.ModuleType, waiting: list[tuple[str, str]]) -> None:
    import nbformat
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    try:
        cells = nbformat.reads(notebook.read_text(encoding="utf-8-sig"), as_version=4).cells
    except Exception as error:
        raise WorkloadError(f"{notebook.name} is not a notebook that can be read. Save it again.") from error

    class Shell(InteractiveShell):
        def enable_gui(self, gui: Any = None) -> None:
            """There is no window, so `%matplotlib` has nothing to start."""

    os.chdir(notebook.parent)  # where Jupyter runs it
    shell: Any = Shell.instance(user_module=main, config=Config({"HistoryManager": {"enabled": False}}))
    typed = [unwrapped(cell.source) for cell in cells if cell.cell_type == "code"]
    names = [f"<{notebook.name} cell {number}>" for number in range(1, len(typed) + 1)]
    waiting += zip(names, map(shell.input_transformer_manager.transform_cell, typed), strict=True)
    for name, text in zip(names, typed, strict=True):
        del waiting[0]
        source = shell.transform_cell(text)
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        with shell.builtin_trap:
            exec(compile(source, name, "exec", dont_inherit=True), vars(main))
