"""The schemes with a parameter server. A worker gets the weights and a round's number, and answers with a gradient.

A synchronous server waits for one answer from each team of workers. With teams of one that is plain
SGD, and with larger teams it need not wait for stragglers. An asynchronous server applies each
answer as it comes.
"""

import queue
import threading
import time
from typing import Any

import tensorflow as tf

from workbench.questions.scale.calls import TurnRequest
from workbench.questions.scale.worker.replica import Replica
from workbench.worker.strategies.link import Link

_END = -1


def _weights(replica: Replica, round_: int) -> Any:
    flat = [
        tf.reshape(tf.cast(variable.value, tf.float32), [-1]) for variable in replica.split.trained
    ]
    return tf.concat([*flat, [float(round_)]], 0)


def work_for_server(replica: Replica, link: Link, request: TurnRequest) -> None:
    template, trained = _weights(replica, 0), replica.split.trained
    while (
        round_ := int((packet := link.transmit("weights", 0, [link.rank], template))[-1])
    ) != _END:
        parts = tf.split(packet[:-1], [variable.shape.num_elements() for variable in trained])
        for variable, part in zip(trained, parts, strict=True):
            variable.value.assign(tf.reshape(tf.cast(part, variable.dtype), variable.shape))
        link.transmit(
            "gradient", link.rank, [0], tf.add_n(list(replica.gradients(request, round_).values()))
        )


class Server:
    def __init__(
        self, replica: Replica, link: Link, request: TurnRequest, first_round: int
    ) -> None:
        self._replica, self._link, self._request, self._first = replica, link, request, first_round
        self._workers = range(request.scheme.workers)
        self._inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in self._workers]
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(self) -> tuple[float, int, float | None]:
        """The seconds, the examples and the mean staleness.

        Answers that nobody waits for are not timed.
        """
        threads = [
            threading.Thread(target=self._serve, args=(worker,), daemon=True)
            for worker in self._workers
        ]
        for thread in threads:
            thread.start()
        started, is_asynchronous = time.perf_counter(), self._request.scheme.name == "async_server"
        ended, examples, staleness = self._asynchronous() if is_asynchronous else self._in_rounds()
        for inbox, thread in zip(self._inboxes, threads, strict=True):
            inbox.put(None)
            thread.join()
        return ended - started, examples, staleness

    def dismiss(self) -> None:
        for worker in self._workers:
            self._link.broadcast("weights", 0, [worker + 1], _weights(self._replica, _END))

    def _serve(self, worker: int) -> None:
        link, template = self._link, tf.zeros(self._replica.split.size)
        try:
            while request := self._inboxes[worker].get():
                packet, already_multicast, tag = request
                link.transmit("weights", 0, [worker + 1], packet, already_multicast)
                self._answers.put(
                    (worker, tag, link.transmit("gradient", worker + 1, [0], template))
                )
        except tf.errors.OpError as error:
            self._answers.put(error)

    def _answer(self) -> Any:
        if isinstance(answer := self._answers.get(), Exception):
            raise answer
        return answer

    def _in_rounds(self) -> tuple[float, int, None]:
        replica, team_size, idle, examples = (
            self._replica,
            self._request.scheme.redundancy,
            list(self._workers),
            0,
        )
        for round_ in range(self._first, self._first + self._request.rounds):
            packet, sums = _weights(replica, round_), dict[int, Any]()
            for index, worker in enumerate(idle):
                self._inboxes[worker].put((packet, index > 0, round_))
            idle = []
            while len(sums) < len(self._workers) // team_size:
                worker, answered, gradient = self._answer()
                if answered == round_:
                    sums.setdefault(worker // team_size, gradient)
                    idle.append(worker)
                else:  # this answer is for an earlier round, so the worker joins the current one
                    self._inboxes[worker].put((packet, True, round_))
            rows = replica.examples(self._workers, round_)
            replica.update(tf.add_n([sums[team] for team in sorted(sums)]) / rows)
            examples += rows
        return time.perf_counter(), examples, None

    def _asynchronous(self) -> tuple[float, int, float]:
        replica, rounds = self._replica, dict.fromkeys(self._workers, self._first)
        updates, examples, staleness = self._request.rounds * len(self._workers), 0, 0
        for worker in self._workers:
            self._inboxes[worker].put((_weights(replica, self._first), False, 0))
        for version in range(updates):
            worker, seen, gradient = self._answer()
            rows = replica.examples([worker], rounds[worker])
            replica.update(gradient / rows)
            examples, staleness, rounds[worker] = (
                examples + rows,
                staleness + version - seen,
                rounds[worker] + 1,
            )
            # In a longer run, nobody would wait for the straggler's last answer.
            if not (
                self._request.straggler
                and worker == self._workers[-1]
                and version == updates - 1 > 0
            ):
                ended, timed = time.perf_counter(), examples
            if version + len(self._workers) < updates:
                self._inboxes[worker].put((_weights(replica, rounds[worker]), False, version + 1))
        return ended, timed, staleness / updates
