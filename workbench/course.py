"""What the lessons need: their data, and the marking of guesses and exercises."""

import gzip
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.bench import Workbench
from workbench.bundle import bundled
from workbench.compat import memory_growth
from workbench.measure import gpus, machine, workers
from workbench.results.base import Displayable
from workbench.results.files import unused_name
from workbench.results.results_file import Results
from workbench.views.view import view_of

__all__ = ["census", "check", "fashion_mnist", "keep", "score", "sms_spam", "start"]


def start() -> None:
    """Prepare the kernel for a lesson, and print this machine's processor and cores.

    Call it before TensorFlow is imported. The workers then load while the kernel does, the kernel
    does not reserve the whole GPU, and without a GPU TensorFlow's own log is silent.

    Returns:
        None.

    Example:
        ```python
        from workbench import course
        course.start()
        ```
    """
    memory_growth.allow_unless_set()
    # TensorFlow logs the lack of a GPU as an error. With one, its log says why it is unused.
    if not gpus.cards():
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    workers.launcher.warm()
    here = machine.this_machine([], {})
    print(f"This machine: {here.processor}. CPU cores: {here.cores}.")


def fashion_mnist() -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Load the 10,000 test images of Fashion-MNIST, which come with this package.

    Returns:
        A tuple of two uint8 arrays: the images, of shape (10000, 28, 28, 1) with values from 0 to
        255, and their classes from 0 to 9.

    Example:
        ```python
        from workbench import course
        images, labels = course.fashion_mnist()
        ```
    """

    def read(name: str, header: int) -> NDArray[np.uint8]:
        packed = (bundled("data") / "fashion-mnist" / f"t10k-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header).copy()

    return read("images-idx3", 16).reshape(-1, 28, 28, 1), read("labels-idx1", 8)


def sms_spam() -> pd.DataFrame:
    """Load the SMS spam data set, which comes with this package.

    Returns:
        A `pandas.DataFrame` with a row for each message, and the columns `text` and `spam`.

    Example:
        ```python
        from workbench import course
        print(course.sms_spam()["text"].head())
        ```
    """
    return pd.read_csv(bundled("data") / "sms-spam" / "sms-spam.csv", keep_default_na=False)


def census() -> pd.DataFrame:
    """Load the Adult census data set, which comes with this package.

    Returns:
        A `pandas.DataFrame` with a row for each person. The label is `income`, which is "<=50K" or
        ">50K".

    Example:
        ```python
        from workbench import course
        print(course.census()["income"].value_counts())
        ```
    """
    return pd.read_csv(bundled("data") / "adult" / "adult.csv")


def score(result: object, guesses: str | Sequence[str]) -> None:
    """Print each guess beside what was measured.

    Args:
        result: A result of a Workbench, such as a `Comparison`.
        guesses: A guess, or a list with one for each of the questions that `wb.replay` asks about
            this result. For a comparison, each trial takes "faster", "slower" or "no clear
            difference". "?" skips a question.

    Returns:
        None.

    Example:
        ```python
        from workbench import course
        course.score(bench.compare(wb.Config(batch_size=64)), "faster")
        ```
    """
    if not isinstance(result, Displayable):
        return
    given = iter([guesses] if isinstance(guesses, str) else guesses)
    for item in view_of(result).quiz(result):
        guess = " ".join(str(next(given, "?")).split()).casefold()
        chosen = next((choice for choice in item.choices if choice.casefold() == guess), None)
        prompt = item.prompt if item.prompt.endswith("?") else f"{item.prompt}."
        line = f"{prompt} {item.mark(chosen)}"
        # An unknown guess raises no error: the measurement took a while, and must still be shown.
        if chosen is None and guess != "?":
            line += f' "{guess}" is none of: {", ".join(item.choices)}.'
        print(line)


def check(claims: Mapping[str, Any]) -> None:
    """Print which of an exercise's claims hold, and whether it is solved.

    Args:
        claims: A dict from each claim, in words, to whether it holds.

    Returns:
        None.

    Example:
        ```python
        from workbench import course
        course.check({"The model has one output.": model.output_shape[-1] == 1})
        ```
    """
    for claim, holds in claims.items():
        print("✓" if holds else "✗", claim)
    if all(claims.values()):
        print("Solved.")
    else:
        print("Not yet. Change your cell above, run it, and run this one again.")


def keep(name: str, *benches: Workbench) -> Path:
    """Save the results of some Workbenches in one new file, for `wb.replay`. It overwrites none.

    Args:
        name: The file's name without its ending. "lesson" gives lesson.json, or lesson-2.json if
            that exists.
        *benches: The Workbenches whose results are saved, in the order in which they were measured.

    Returns:
        The `Path` of the file.

    Example:
        ```python
        from workbench import course
        course.keep("lesson", bench)
        ```
    """
    results = [result for bench in benches for result in bench.results]
    results.sort(key=lambda result: result.started)
    return Results(results).save(f"{unused_name(name, '.json')}.json")
