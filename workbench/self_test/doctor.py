"""Describe the environment, and try in it what the workbench does."""

import contextlib
import platform
import tempfile
import time
from pathlib import Path

import pynvml

from workbench.capture.backend import check_backend
from workbench.compat import versions
from workbench.config import Config
from workbench.measure import gpus, workers
from workbench.measure.arguments import read_options
from workbench.measure.context import RunContext
from workbench.measure.machine import this_machine
from workbench.protocol.calls import ListMissingNames
from workbench.questions.profile.run import profile_task
from workbench.results.plurals import counted
from workbench.self_test.checkup import Checkup, Examiner, NotAsExpected, expect, succeeded
from workbench.self_test.on_gpu import examine_gpu
from workbench.self_test.workloads import ask, compared, export_to_litert, opened
from workbench.session import Session
from workbench.views import wording
from workbench.views.progress import progress_bar

_PACKAGES = (
    "tf-workbench",
    "tensorflow",
    "keras",
    "numpy",
    "pandas",
    "matplotlib",
    "pydantic",
    "ipython",
    "ipykernel",
    "ipywidgets",
    "jupyterlab",
    "jupyterlab-widgets",
    "tensorboard",
    "xprof",
    "ai-edge-litert",
)


def doctor() -> Checkup:
    """Test whether this environment works, and say what is missing.

    It lists the versions and devices, and trains a tiny model in real workers to compare, report,
    profile and export it. That takes under a minute. With a GPU it also tests how its memory is
    shared and read, and takes most of that memory for a moment.

    Returns:
        A checkup, which prints as text to paste into a bug report, each failure with its remedy.
        Its `ok` says whether no test failed.

    Example:
        ```python
        print(wb.doctor())
        ```
    """
    began = time.monotonic()
    with progress_bar() as show, contextlib.ExitStack() as stack:
        examiner = Examiner(lambda name, done: show(name, done / (done + 4), ""))
        checkup = examiner.checkup
        workers.launcher.warm()
        machine = this_machine([], versions.installed(*_PACKAGES))
        checkup.facts["versions"] = wording.versions(machine)
        checkup.facts["machine"] = (
            f"{platform.platform()}, {machine.processor}, {counted(machine.cores, 'core')},"
            f" {wording.size(machine.memory)}"
        )
        _examine_driver(examiner)
        session = None
        with examiner.test("a script is taken up to its fit"):
            check_backend()
            session = stack.enter_context(opened())
        if session:
            _examine_versions(examiner, session)
            _examine_questions(examiner, session)
        else:
            examiner.note("all other tests", "not run", "They need that one.")
    checkup.seconds = time.monotonic() - began
    return checkup


def _examine_driver(examiner: Examiner) -> None:
    try:
        cards = gpus.read_cards()
    except pynvml.NVMLError as error:
        examiner.note(
            "NVIDIA's driver",
            "FAILED",
            f"It is installed, but does not answer ({error}). Run nvidia-smi; after an update of"
            " the driver, restart the machine.",
        )
        return
    examiner.checkup.facts["NVIDIA"] = "; ".join(map(_describe, cards)) or "no GPU"


def _describe(card: gpus.Card) -> str:
    if not card.total:
        return f"{card.name}, whose memory the driver does not tell (as under MIG)"
    return f"{card.name}, {card.used / 1e6:,.0f} of {card.total / 1e6:,.0f} MB in use"


def _examine_versions(examiner: Examiner, session: Session) -> None:
    examiner.checkup.facts["devices"] = ", ".join(session.workload.devices)
    untested = versions.untested(session.machine.versions)
    examiner.note(
        "TensorFlow and Keras are of tested versions", "warning" if untested else "ok", untested
    )
    with examiner.test("they have the private names that are used"):
        context = RunContext(read_options(session.workload), lambda _: None)
        if missing := context.ask(ListMissingNames()):
            raise versions.lacking("`, `".join(missing))


def _examine_questions(examiner: Examiner, session: Session) -> None:
    before = session.workload.gpu.read()
    comparison = None
    with examiner.test("compare"):
        comparison = compared(session, Config(batch_size=64, prefetch=2))
        session.record(comparison)
        succeeded(comparison.baseline, *comparison.trials)
        effective = comparison.trials[0].effective
        expect(effective.batch_size == 64, "The batch size did not take effect.")
    with tempfile.TemporaryDirectory() as folder:
        with examiner.test("the panel and a report are drawn"):
            _draw(examiner, session, Path(folder))
        with examiner.test("profile"):
            profile = ask(session, profile_task(session.workload, None, folder))
            succeeded(profile)
            expect(profile.layers, "No time was assigned to a layer.")
    if before and comparison and session.machine.gpus:  # the GPU's tests export a model too
        examine_gpu(examiner, session, comparison, before)
        return
    with examiner.test("compress exports to LiteRT"):
        export_to_litert(session)
    if before:
        with examiner.test("GPU: TensorFlow finds it"):
            if problem := session.gpu_status().warning:
                raise NotAsExpected(problem)
    else:
        examiner.note(
            "GPU", "not run", " ".join(session.gpu_notices()) or "NVIDIA's driver shows none."
        )


def _draw(examiner: Examiner, session: Session, folder: Path) -> None:
    from workbench.compat.widgets import frontend_problem  # ipywidgets is slow to import
    from workbench.panel.panel import Panel

    Panel(session)
    session.results.report(folder / "report.html")
    if problem := frontend_problem():
        examiner.note("widgets", "warning", problem)
