"""Ask the self-test's script a question, without a progress bar or warnings of its own."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from workbench.capture.workload import ProcessEnvironment, Script
from workbench.config import Config
from workbench.live_model import LiveModel
from workbench.measure.intake import capture_in_worker
from workbench.measure.options import Task
from workbench.protocol.calls import CaptureScript
from workbench.questions.compare.record import Comparison
from workbench.questions.compare.run import compare_task
from workbench.questions.compress.options import CompressOptions
from workbench.questions.compress.run import compress_task
from workbench.runner.scratch import new_folder
from workbench.self_test.checkup import succeeded
from workbench.session import R, Session

_SCRIPT = Path(__file__).with_name("script.py")
_EFFORT = 0.1


@contextlib.contextmanager
def opened(recurrent: bool = False, ballast: int = 0) -> Iterator[Session]:
    args = ["lstm" if recurrent else "dense", str(ballast)]
    call = CaptureScript(Script(_SCRIPT, args, 0, ProcessEnvironment()))
    workload = capture_in_worker(call, "TensorFlow did not start.", new_folder("snapshot-"))
    with contextlib.closing(Session(LiveModel(workload))) as session:
        yield session


def ask(session: Session, task: Task[R]) -> R:
    return session.run(task, lambda _: None)


def compared(session: Session, *configs: Config) -> Comparison:
    return ask(session, compare_task(session.workload, configs, _EFFORT))


def export_to_litert(session: Session) -> None:
    options = CompressOptions.read(variants=["litert_float32"])
    compression = ask(session, compress_task(session.workload, options))
    succeeded(compression, *compression.variants)
