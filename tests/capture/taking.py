"""Take the first loop of a script in the test's own process, without a worker or a snapshot."""

import contextlib
from unittest import mock

import tensorflow as tf

from tests import helpers
from workbench.capture.loops import extraction, running_loop
from workbench.capture.watching import users_frames


class _Taken(BaseException):
    pass


def first_loop(folder, body):
    """Return the RunningLoop and the TakenLoop, or None if the script ends without a loop."""
    script = helpers.script(folder, body)
    real_iter = tf.data.Dataset.__iter__

    def consider(dataset, iterated_at=None):
        frames = [running for running in users_frames() if running.site.file == str(script)]
        if loop := running_loop.find(frames, dataset, iterated_at):
            raise _Taken(loop, extraction.take(loop))
        return frames[-1].site

    def iterate(dataset):
        site = consider(dataset)

        def batches():
            for batch in real_iter(dataset):
                consider(dataset, site)
                yield batch

        return batches()

    with mock.patch.object(tf.data.Dataset, "__iter__", iterate), contextlib.chdir(folder):
        try:
            exec(compile(script.read_text(), str(script), "exec"), {"__name__": "__main__"})
        except _Taken as taken:
            return taken.args
    return None
