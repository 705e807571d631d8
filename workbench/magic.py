"""`%%workbench`: run a cell up to its `fit` or its loop, and show the panel in its place."""

import ast
import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.getipython import get_ipython
from IPython.core.magic_arguments import MagicArgumentParser

from workbench.bench import Workbench, snapshot_folder
from workbench.capture.interception import Interception
from workbench.capture.origins import is_users, register_source
from workbench.compat import file_writers
from workbench.compat.notebook import cell_history, run_cell
from workbench.dry_run.harmless import Harmless
from workbench.dry_run.refusals import refusal_after_skipping
from workbench.errors import UserError, WorkloadError, is_expected
from workbench.live_model import LiveModel
from workbench.runner import created
from workbench.runner.scratch import new_folder, remove_folder
from workbench.sandbox import Stop
from workbench.sandbox.guard import FileGuard
from workbench.views.text import plain


class _Ended(BaseException):
    """Leaves the cell, past its own `except Exception`."""


_PARSER = MagicArgumentParser("%%workbench")
_PARSER.add_argument("name", nargs="?", help="The variable that keeps the Workbench.")
_PARSER.add_argument(
    "--fit-index", type=int, default=0, help="Which of the cell's trainings to take, from 0."
)
_PARSER.add_argument("--skip-earlier", action="store_true", help="Skip the trainings before it.")


def workbench(line: str, cell: str) -> None:
    """Run this cell up to its `fit` or its training loop, and show the panel.

    %%workbench [name] [--fit-index N] [--skip-earlier]
    """
    shell: Any = get_ipython()
    options = _PARSER.parse_argstring(line.partition("#")[0])
    if options.name and not options.name.isidentifier():
        raise UsageError(
            f"{options.name!r} is no name for a variable. Write it as in `%%workbench bench`."
        )
    try:
        bench = _take(shell, cell, options.fit_index, options.skip_earlier)
    except UserError as error:
        if not is_expected(error):
            raise
        # IPython shows these lines in the place of a traceback.
        lines = [f"{type(error).__name__}: {plain(str(error))}"]
        vars(error)["_render_traceback_"] = lambda: lines
        raise error.with_traceback(None) from None
    if options.name:
        shell.user_ns[options.name] = bench
    bench.panel().show()


def _take(shell: Any, cell: str, fit_index: int, skip_earlier: bool) -> Workbench:
    source = shell.transform_cell(f"# %%workbench\n{cell}")  # so that each line keeps its number
    file = f"<notebook cell {max(1, len(cell_history()) - 1)}>"
    register_source(file, source)
    tree = ast.parse(source, file)
    outcome: list[Workbench | Exception] = []

    def end(find: Callable[[], Any]) -> NoReturn:
        interception.close()
        if skipper:
            skipper.close()
        try:
            with snapshot_folder() as folder:
                outcome.append(Workbench._from_live(LiveModel.of(folder, find(), cell)))  # noqa: SLF001
        except Exception as error:  # noqa: BLE001 - it is raised below, where the cell cannot catch it
            outcome.append(error)
        raise _Ended

    def stop(action: str) -> NoReturn:
        def refuse() -> NoReturn:
            raise WorkloadError(message)

        message = refusal_after_skipping(action)
        end(refuse)

    skipping = _skipping(stop) if skip_earlier else contextlib.nullcontext()
    with (
        contextlib.suppress(_Ended),
        skipping as skipper,
        Interception(fit_index, skipper, end) as interception,
    ):
        run_cell(shell, tree, file)
    if not outcome:
        raise WorkloadError(interception.refuse_ending("The cell"))
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


@contextlib.contextmanager
def _skipping(stop: Stop) -> Iterator[Harmless]:
    """Guard the files while trainings are skipped, since the kernel can have no private view.

    The kernel's other threads are left alone.
    """
    folder = new_folder("cell-")
    cell_thread = threading.current_thread()

    def is_the_cell() -> bool:
        if threading.current_thread() is cell_thread:
            return True
        return any(is_users(file) for file, _ in file_writers.stack())

    def guard_files() -> FileGuard:
        guard = FileGuard(folder / created.NAME, [Path("/")], stop, is_the_cell)
        return harmless.enter_context(guard)

    try:
        with Harmless(guard_files, stop, is_the_cell) as harmless:
            yield harmless
    finally:
        created.stamp(folder)
        remove_folder(folder)


def register(shell: Any) -> None:
    shell.register_magic_function(workbench, "cell")
