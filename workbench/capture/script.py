"""Run a script or a notebook up to one of its calls of `fit`, and take the snapshot there."""

import functools
import importlib.util
import linecache
import os
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from workbench.capture.backend import check_backend
from workbench.capture.watching import watch
from workbench.compat import keras_private
from workbench.compat.notebook import unwrapped
from workbench.errors import WorkloadError


def run_to_fit(
    script: Path, args: Sequence[str], fit_index: int, on_fit: Callable[[Any, Sequence[Any], dict[str, Any]], NoReturn]
) -> NoReturn:
    """`on_fit` gets the model and the arguments, and ends the process: no `except` or `finally` of the script runs."""
    real_fit = keras_private.FIT_OWNER.fit
    calls = 0

    @functools.wraps(real_fit)
    def fit(model: Any, *fit_args: Any, **fit_kwargs: Any) -> Any:
        nonlocal calls
        calls += 1
        if calls <= fit_index:
            return real_fit(model, *fit_args, **fit_kwargs)
        return on_fit(model, fit_args, fit_kwargs)

    keras_private.FIT_OWNER.fit = fit
    watch()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(script)
    sys.argv[:] = [str(script), *args]
    sys.path.insert(0, str(script.parent))
    try:
        (_run_notebook if script.suffix.lower() == ".ipynb" else _run_python)(script, main)
    except SystemExit as request:
        if request.code:
            raise
    finally:
        check_backend()
    if calls:
        raise WorkloadError(f"{script.name} calls fit {calls} time(s), so fit_index must be below {calls}.")
    raise WorkloadError(
        f"{script.name} ended without calling model.fit. Give the script that trains a Keras model, "
        "with the arguments that make it train. A hand-written training loop cannot be taken."
    )


def _run_python(script: Path, main: types.ModuleType) -> None:
    source = importlib.util.decode_source(script.read_bytes())  # follows a byte-order mark or a coding line
    exec(compile(source, str(script), "exec", dont_inherit=True), vars(main))


def _run_notebook(notebook: Path, main: types.ModuleType) -> None:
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
    for number, cell in enumerate((cell for cell in cells if cell.cell_type == "code"), start=1):
        name, source = f"<{notebook.name} cell {number}>", shell.transform_cell(unwrapped(cell.source))
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        with shell.builtin_trap:
            exec(compile(source, name, "exec", dont_inherit=True), vars(main))
