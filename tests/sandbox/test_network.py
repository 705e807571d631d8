"""From its first training on, a dry run sends nothing.

The server is the test's own, on loopback.
"""

import contextlib
import socket
import socketserver
import threading

import pytest

import workbench as wb
from tests import helpers
from workbench.dry_run.record import DryRunPlan
from workbench.protocol.calls import DryRunScript

OPENING = """
import ctypes, socket, subprocess, threading, urllib.request
ADDRESS = ("127.0.0.1", {port})
early = socket.create_connection(ADDRESS)
early.sendall(b"hello")
def send(*_):
    socket.create_connection(ADDRESS).sendall(b"model")
def natively(*_):
    libc, new = ctypes.CDLL(None), socket.socket()
    address = b"\\2\\0" + ADDRESS[1].to_bytes(2) + socket.inet_aton(ADDRESS[0]) + bytes(8)
    libc.connect(new.fileno(), address, 16)
    for connection in (new, early):
        libc.send(connection.fileno(), b"model", 5, socket.MSG_NOSIGNAL)
model = small()
"""
FIT = "model.fit(x, y, epochs=2, verbose=0)\n"
IN_CALLBACK = (
    "model.fit(x, y, epochs=2, verbose=0,"
    " callbacks=[keras.callbacks.LambdaCallback(on_epoch_end={})])"
)


@pytest.fixture
def server():
    class Listener(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                while data := self.request.recv(100):
                    heard.append(data)
                    self.request.sendall(b"!")

    heard = []
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Listener) as listening:
        listening.heard, listening.daemon_threads = heard, True
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        yield listening
        listening.shutdown()


def dry_run(take, server, body):
    bench = take(OPENING.format(port=server.server_address[1]) + body)
    with contextlib.closing(
        helpers.run_context(bench).start(DryRunScript(DryRunPlan(), {}))
    ) as client:
        return client.receive()


def all_heard(server):
    # Whatever was sent has arrived before its answer.
    with socket.create_connection(server.server_address) as last:
        last.sendall(b"last")
        last.recv(1)
    return set(server.heard) - {b"last"}


@pytest.mark.parametrize(
    ("body", "stopped"),
    helpers.long_except(
        [
            (
                FIT + "urllib.request.urlopen('http://%s:%d' % ADDRESS, b'model')",
                "train.py:30 would connect to 127.",
            ),
            (
                FIT + "try: early.sendall(b'model')\nexcept BaseException: send()",
                "train.py:30 would send over a",
            ),
            (FIT + "subprocess.run(['echo', 'model'])", "train.py:30 would run `echo model`"),
            (IN_CALLBACK.format("send"), "train.py:21 would connect"),
            (FIT + "natively()", ""),
            (IN_CALLBACK.format("natively"), ""),
            (
                FIT + "thread = threading.Thread(target=send); thread.start(); thread.join()",
                "train.py:21 would conn",
            ),
            (
                FIT + "socket.socket(type=socket.SOCK_DGRAM).sendto(b'model', ADDRESS)",
                "train.py:30 would send to",
            ),
            (
                "for a, b in rows.batch(64):\n    model.train_on_batch(a, b)\nsend()",
                "train.py:21 would connect",
            ),
        ],
        *range(4),
        5,
    ),
)
def test_nothing_is_sent_after_the_first_training_has_begun(take, server, body, stopped):
    ending = dry_run(take, server, body).ending
    assert (ending.kind, ending.reason[: len(stopped)]) == (
        "stopped" if stopped else "end",
        stopped,
    )
    assert all_heard(server) == {b"hello"}


def test_the_training_data_is_still_read_and_trackers_are_off(take, server):
    body = """
def fetched():
    for start in range(0, 64, 32):
        with socket.create_connection(ADDRESS) as connection:
            connection.sendall(b"rows")
            connection.recv(1)
        yield x[start : start + 32], y[start : start + 32]
signature = tf.TensorSpec((32, 4)), tf.TensorSpec((32,))
train = tf.data.Dataset.from_generator(fetched, output_signature=signature)
model.fit(train, verbose=0)
model.fit(train, verbose=0)
assert os.environ["WANDB_MODE"] == "disabled"
assert os.environ["MLFLOW_TRACKING_URI"].startswith("file:")
send()
"""
    record = dry_run(take, server, body)
    assert ([training.rows for training in record.trainings], record.ending.kind) == (
        [64, 64],
        "stopped",
    )
    assert all_heard(server) == {b"hello", b"rows"}


def test_the_answer_says_what_was_not_seen_and_skipping_sends_nothing_either(take, server):
    body = OPENING.format(port=server.server_address[1]) + FIT + "send()\n" + FIT
    checked = take(body).code(wb.Config(steps_per_execution=4)).splitlines()[0]
    assert (
        "train.py:21 would connect to 127.0.0.1 (what follows was not seen), and agree in updates"
        in checked
    )
    with pytest.raises(
        wb.WorkloadError, match=r"train\.py:21 would connect .* Leave skip_earlier out"
    ):
        take(body, fit_index=1, skip_earlier=True)
    assert all_heard(server) == {b"hello"}
