"""What several test modules share."""

import dataclasses
import functools
import importlib.metadata
import re
import shutil
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from packaging.version import Version

import workbench as wb
from workbench.measure import workers
from workbench.measure.arguments import read_options
from workbench.measure.candidate import Candidate
from workbench.measure.context import RunContext
from workbench.results.context import Machine, Snapshot
from workbench.runner.process import Limits
from workbench.runner.scratch import new_folder

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "cases"
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "data" / "README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
OLDER_KERAS = Version(importlib.metadata.version("keras")) < Version("3.16")
KERAS_3_8 = importlib.metadata.version("keras").startswith("3.8.")
LONG = pytest.mark.long
QUICK = 0.1  # an effort that gives the fewest turns

PRELUDE = """\
import os, sys, time
import keras
import numpy as np
import tensorflow as tf
from keras import layers

x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
y = (x[:, 0] > 0).astype("float32")
rows = tf.data.Dataset.from_tensor_slices((x, y))

def small(*first, **options):
    model = keras.Sequential([*(first or [keras.Input((4,))]), layers.Dense(8), layers.Dense(1, "sigmoid")])
    model.compile(options.pop("optimizer", "sgd"), "binary_crossentropy", **options)
    return model
"""  # noqa: E501 - a user's text


# What the examples in the manual and the docstrings take for granted.
TRAINING = """
def build_model():
    hidden, top = layers.Dense(8, name="dense"), layers.Dense(1, "sigmoid", name="top")
    model = keras.Sequential([keras.Input((4,)), hidden, top])
    model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
    return model

def build_data():
    return tf.data.Dataset.from_tensor_slices((x, y)).map(lambda a, b: (a * 2, b)).batch(16)

model, val = build_model(), build_data()
train = build_data()
"""


def script(folder, body, name="train.py"):
    path = folder / name
    path.write_text(PRELUDE + textwrap.dedent(body))
    return path


def files_in(folder):
    """What each file holds, and None for each folder."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def burst(bench, **knobs):
    """Run one real worker for one turn, without a baseline: for tests of what a knob does."""
    candidate = Candidate(bench._session.folder, wb.Config(**knobs), Limits(timeout=120))
    candidate.run_alone(1)
    candidate.done = True
    return candidate.trial(bench._session.snapshot)


def good_burst(bench, **knobs):
    trial = burst(bench, **knobs)
    assert trial.status == "ok", trial.message
    return trial


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    return [process for process in processes if is_alive(process)]


def live_workers(recursive=False):
    return alive(psutil.Process(workers.launcher.pid).children(recursive))


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return value


SNAPSHOT = Snapshot(
    id="0a1b2c3d", name="net", parameters=108_000, taken="2026-01-01T00:00:00+00:00"
)
MACHINE = Machine(
    system="Linux x86_64", processor="cpu", cores=2, memory=10**10, gpus=[], versions={"keras": "3"}
)


def made_up_trial(speedup=None, verdict=None, knobs=None, **fields):
    defaults = {
        "config": wb.Config(**knobs or {}),
        "snapshot": SNAPSHOT,
        "status": "ok",
        "effective": wb.Config(**{"batch_size": 32, "xla": False, **(knobs or {})}),
        "throughput": 1000.0 * (speedup or 1),
        "speedup": speedup or 1.0,
        "interval": speedup and (speedup * 0.93, speedup * 1.07),
        "verdict": verdict,
        "peak_host_memory": 400_000_000,
        "startup": 1.0,
    }
    return wb.Trial(**defaults | fields)


def made_up_comparison(*trials, **baseline):
    return wb.Comparison(
        baseline=made_up_trial(**baseline),
        trials=list(trials),
        machine=MACHINE,
        started=SNAPSHOT.taken,
        seconds=3.0,
    )


def static_html(panel):
    """What a saved notebook would hold of it, without the plots."""
    return "".join(bundle.get("text/html", "") for bundle in panel._fallback._bundles)


@functools.cache
def _captured(path):
    return wb.Workbench.from_script(path)


def from_shared_snapshot(path):
    """A Workbench of its own, with a copy of a snapshot that is taken once for all tests."""
    workload = _captured(path)._live.workload
    folder = shutil.copytree(workload.folder, new_folder("snapshot-"), dirs_exist_ok=True)
    (copy := dataclasses.replace(workload, folder=folder)).store()
    return wb.Workbench._from_workload(copy)


def case(name):
    return from_shared_snapshot(CASES / f"{name}.py")


def long_except(cases, *kept):
    """For `parametrize`: mark all cases `long` but those at these places or with these values."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if {place, _key(case)} & {*kept} else LONG,
        )
        for place, case in enumerate(cases)
    ]


def _key(case):
    return case if isinstance(case, str) else getattr(case, "stem", None)


def line_of(finding):
    """The text of the line that a finding names."""
    return Path(finding.file).read_text().splitlines()[finding.line - 1]


def kinds(diagnosis):
    return [(finding.kind, finding.name) for finding in diagnosis.findings]


def problems(results):
    """The messages of whatever was not measured: a result, or a trial, point or variant in it."""
    parts = [
        part
        for r in results
        for name in ("trials", "points", "variants")
        for part in getattr(r, name, ())
    ]
    parts += [
        result.baseline if isinstance(result, wb.Comparison) else result for result in results
    ]
    # A budget's end cancels.
    return [part.message for part in parts if part.status not in {"ok", "cancelled"}]


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_context(bench, **knobs):
    """For tests that call one entry point of a worker, without the question around it."""
    return RunContext(read_options(bench._session.workload, wb.Config(**knobs)), lambda _: None)
