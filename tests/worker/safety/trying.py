"""Apply knobs to a script without a worker, and run the patch that they give."""

import concurrent.futures
import contextlib
import functools
import gc
import io
import multiprocessing
import os
import runpy
import tempfile
import types
from pathlib import Path
from unittest import mock

from tests.questions.code.plain_python import in_new_process

SCRIPTS = Path(__file__).with_name("scripts")


class _AtFit(BaseException):
    pass


@contextlib.contextmanager
def _older_objects_hidden():
    """Proofs collect garbage and look for random generators, which is slow among all objects."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def _snapshot(script):
    """Run a script up to its first `fit`, as if nothing had been seeded, and give the snapshot."""
    import keras
    import numpy as np
    import tensorflow as tf

    from workbench.capture.live import Caught, capture
    from workbench.worker.knobs import read_knobs
    from workbench.worker.knobs.threads import Threads

    @functools.wraps(keras.Model.fit)
    def fit(self, *args, **kwargs):
        raise _AtFit(capture(Path(folder), Caught(self, args, kwargs), read_knobs, script))

    def forget_seeds():
        np.random.set_bit_generator(np.random.MT19937())
        tf.random.set_seed(None)

    forget_seeds()
    with (
        tempfile.TemporaryDirectory(dir=script.parent) as folder,
        contextlib.chdir(script.parent),
        _older_objects_hidden(),
    ):
        try:
            with mock.patch.object(keras.Model, "fit", fit):
                exec(compile(script.read_text(), str(script), "exec"), {"__name__": "__main__"})
        except _AtFit as caught:
            workload = caught.args[0]
        # The tests' own files are on the stack too, and they set seeds.
        workload.origins.sources = {str(script): workload.origins.sources[str(script)]}
        workload.origins.modules = {}
        try:
            keras.config.disable_traceback_filtering()  # as in a worker
            with mock.patch.object(Threads, "configure_process"):  # TensorFlow has started
                yield workload
        finally:
            forget_seeds()
            keras.config.enable_traceback_filtering()
            tf.config.run_functions_eagerly(False)


def applied(script, **knobs):
    """Return the script's model and data under these knobs, in this process.

    The lines of its stages are not known.
    """
    from workbench.config import Config
    from workbench.worker.setup import Setup

    with _snapshot(script) as workload:
        return Setup(workload, Config(**knobs)).apply()


def read_back(setup, knob):
    """Return the value in effect of a knob that needs no step to tell it."""
    (handler,) = (handler for handler in setup.knobs if knob in handler.names)
    return handler.read_back(setup.unrewritten())[knob]


def code_for(script, **knobs):
    """Return the patch for these knobs, from this process."""
    from workbench.config import Config
    from workbench.questions.code.calls import WriteCode

    with _snapshot(script) as workload:
        job = types.SimpleNamespace(workload=workload, config=Config(**knobs))
        return WriteCode.find_handler()(job, WriteCode(takes_step=False))


def _patch(script, knobs):
    from workbench.capture.watching import watch

    watch()
    patch = code_for(script, **knobs)
    assert "left out" not in patch and not patch.needs_a_hand, patch
    return patch.sources[str(script)]


def patched(script, **knobs):
    """Return a copy of the script with the patch for these knobs, all of which must apply."""
    path = script.with_name("patched.py")
    path.write_text(in_new_process(_patch, script, knobs))
    return path


def _printed(script):
    os.chdir(script.parent)
    multiprocessing.set_start_method("fork", force=True)  # as in plain Python on Linux
    with contextlib.redirect_stdout(io.StringIO()) as output:
        names = runpy.run_path(str(script), run_name="__main__")
    for value in names.values():
        if isinstance(value, concurrent.futures.Executor):
            value.shutdown()
    return output.getvalue()


def printed(script):
    """Return what the script prints in a process of its own."""
    return in_new_process(_printed, script)


def case(folder, name, *replacements):
    """Return a copy of one of the scripts here, with pairs of old and new text."""
    text = (SCRIPTS / f"{name}.py").read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    (path := folder / f"{name}.py").write_text(text)
    return path
