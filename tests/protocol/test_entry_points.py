"""The calls between the kernel and its workers are typed on both sides."""

import importlib
import subprocess
import sys

import pytest

import workbench.worker.main  # noqa: F401 - for the shared handlers
from tests.helpers import ROOT
from workbench.protocol.entry_point import EntryPoint

WRONG = """\
from workbench.measure.context import RunContext
from workbench.protocol.job import Job
from workbench.questions.check.calls import CountEpoch, EpochSize

def kernel(context: RunContext) -> str:
    context.ask(CountEpoch(batch_size="32"))
    return context.ask(CountEpoch(batch_size=32))

@CountEpoch.handler
def wrong_reply(job: Job[EpochSize], call: CountEpoch) -> str:
    job.send(0.5)
    return str(call.batch)
"""


@pytest.mark.quick
def test_every_entry_point_has_its_handler():
    for path in (ROOT / "workbench").rglob("calls.py"):
        importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    calls = EntryPoint.__subclasses__()
    assert len(calls) > 15
    assert [
        call for call in calls if call.find_handler().__annotations__.get("call", call) is not call
    ] == []


def test_mypy_sees_a_wrong_call_on_either_side(tmp_path):
    (path := tmp_path / "wrong.py").write_text(WRONG)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", path], cwd=ROOT, capture_output=True, text=True, check=False
    )
    lines = [int(line.split(":")[1]) for line in done.stdout.splitlines() if ": error:" in line]
    assert lines == [6, 7, 9, 11, 12], done.stdout
