"""Get a patch from the one worker that writes it, for tests that run the patch themselves."""

import subprocess
from pathlib import Path

import pytest

from tests import helpers
from workbench.questions.code.calls import WriteCode


def written(bench, **knobs):
    """Return the patch that `bench.code` would give to the last check."""
    if knobs.get("strategy") == "mirrored" and helpers.KERAS_3_8:
        pytest.skip("This Keras gets a call of the workbench's fit, which has a test of its own.")
    context = helpers.run_context(bench, **knobs)
    with context.running():
        return context.ask(WriteCode(takes_step=False))
    raise AssertionError(context.answer())


def applied(patch):
    """Return a copy of the one script that a diff changes, after `patch` has applied it."""
    (script,) = map(Path, patch.changes)
    copy = script.with_name("patched.py")
    command = ["patch", "--binary", "--fuzz=0", "-p0", "-o", copy]
    subprocess.run(command, input=bytes(patch), cwd=script.parent, check=True)
    return copy


def assert_is_complete(patch):
    assert "left out" not in patch and not patch.needs_a_hand, patch
