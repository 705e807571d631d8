"""The progress bar of a blocking call."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

_FORMAT = "{percentage:3.0f}% |{bar:20}| {elapsed} {desc}"


class _CellOutput:
    """A file for tqdm that updates one output of a cell.

    Printed bars would all stay in an executed notebook.
    """

    encoding = "utf-8"

    def __init__(self) -> None:
        from IPython.display import display

        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        if self._handle and text.strip("\r"):
            self._handle.update({"text/plain": text.strip()}, raw=True)

    def flush(self) -> None:
        pass


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float, str], None]]:
    from tqdm import tqdm

    # The bar is text in notebooks too, since a widget would leave a stale bar in the saved file.
    ipython = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
    in_notebook = hasattr(ipython, "kernel")
    file: Any = _CellOutput() if in_notebook else sys.stderr
    disable = False if in_notebook else None  # with None, tqdm hides the bar when output is piped
    with tqdm(
        total=100, leave=False, file=file, disable=disable, bar_format=_FORMAT, miniters=0
    ) as bar:

        def show(activity: str, done: float, printed: str) -> None:
            if printed:
                bar.write(printed, sys.stdout)
                sys.stdout.flush()
            bar.set_description_str(activity, refresh=False)
            bar.update(max(0, round(done * 100) - bar.n))

        yield show
