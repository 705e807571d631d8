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
from workbench.measure import machine, workers
from workbench.results.base import Displayable
from workbench.results.files import unused_name
from workbench.results.results_file import Results
from workbench.views.view import view_of


def start() -> None:
    """Call it before TensorFlow is imported: the workers then load meanwhile, and the kernel leaves them the GPU."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # else it calls the lack of a GPU an error
    workers.launcher.warm()
    here = machine.this_machine([])
    print(f"This machine: {here.processor}. CPU cores: {here.cores}.")


def fashion_mnist() -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """10,000 images of 28 × 28 × 1 bytes, and their classes from 0 to 9."""

    def read(name: str, header: int) -> NDArray[np.uint8]:
        packed = (bundled("data") / "fashion-mnist" / f"t10k-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header).copy()

    return read("images-idx3", 16).reshape(-1, 28, 28, 1), read("labels-idx1", 8)


def sms_spam() -> pd.DataFrame:
    """Text messages, in the columns `text` and `spam`."""
    return pd.read_csv(bundled("data") / "sms-spam" / "sms-spam.csv", keep_default_na=False)


def census() -> pd.DataFrame:
    """The Adult data set: a row for each person, with `income` as "<=50K" or ">50K"."""
    return pd.read_csv(bundled("data") / "adult" / "adult.csv")


def score(result: object, guesses: str | Sequence[str]) -> None:
    """Print each guess against what `result` measured. A guess of "?" is none."""
    given = [guesses] if isinstance(guesses, str) else list(guesses)
    for index, item in enumerate(view_of(result).quiz(result) if isinstance(result, Displayable) else []):
        guess = " ".join(str(given[index]).split()).casefold() if index < len(given) else "?"
        chosen = next((choice for choice in item.choices if choice.casefold() == guess), None)
        # No error: the measurement before it took a while, and must still be shown.
        advice = f' "{guess}" is none of: {", ".join(item.choices)}.' * (chosen is None and guess != "?")
        print(f"{item.prompt}{'.' * (not item.prompt.endswith('?'))} {item.mark(chosen)}{advice}")


def check(claims: Mapping[str, Any]) -> None:
    """Print which of an exercise's claims hold."""
    for claim, holds in claims.items():
        print("✓" if holds else "✗", claim)
    print("Solved." if all(claims.values()) else "Not yet. Change your cell above, run it, and run this one again.")


def keep(name: str, *benches: Workbench) -> Path:
    """Save the results of these Workbenches in the current folder, for `wb.replay`. It never overwrites a file."""
    results = sorted((result for bench in benches for result in bench.results), key=lambda result: result.started)
    return Results(results).save(f"{unused_name(name, '.json')}.json")
