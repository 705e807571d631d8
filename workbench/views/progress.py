"""The progress bar of a blocking call."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float, str], None]]:
    from tqdm import tqdm

    # As text, in notebooks too: a widget would leave a stale bar in the saved file. Off when output is piped.
    in_notebook = "ipykernel" in sys.modules
    with tqdm(
        total=100,
        leave=False,
        file=sys.stdout if in_notebook else sys.stderr,
        disable=False if in_notebook else None,
        bar_format="{percentage:3.0f}% |{bar:20}| {elapsed} {desc}",
        miniters=0,
    ) as bar:

        def show(activity: str, done: float, printed: str) -> None:
            if printed:
                bar.write(printed, sys.stdout)
                sys.stdout.flush()
            bar.set_description_str(activity, refresh=False)
            bar.update(max(0, round(done * 100) - bar.n))

        yield show
