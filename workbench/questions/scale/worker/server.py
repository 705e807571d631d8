"""The schemes with a parameter server.

A worker gets the weights and a round's number, and answers with a gradient. A synchronous server
waits for one answer from each team of workers. With teams of one that is plain SGD, and with larger
teams it need not wait for stragglers. An asynchronous server applies each answer as it comes.
"""

import queue
import threading
import time
from typing import Any

import tensorflow as tf

from workbench.protocol.messages import Turn
from workbench.questions.scale.calls import TurnRequest
from workbench.questions.scale.worker.replica import Replica
from workbench.worker.strategies.flat import assign_flat, flattened
from workbench.worker.strategies.link import Link

_END = -1  # in the place of a round's number


def _packet(replica: Replica, round_: int) -> Any:
    """Return the weights as one vector, with the round's number at its end."""
    return flattened([*(variable.value for variable in replica.split.trained), round_])


def work_for_server(replica: Replica, link: Link, request: TurnRequest) -> None:
    template = _packet(replica, 0)
    while True:
        packet = link.transmit("weights", 0, [link.rank], template)
        round_ = int(packet[-1])
        if round_ == _END:
            return
        assign_flat(packet[:-1], replica.split.trained)
        gradients = replica.gradients(request, round_)
        link.transmit("gradient", link.rank, [0], tf.add_n(list(gradients.values())))


class Server:
    def __init__(self, replica: Replica, link: Link, request: TurnRequest, rounds: range) -> None:
        self._replica = replica
        self._link = link
        self._request = request
        self._rounds = rounds
        self._workers = range(request.scheme.workers)
        self._inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in self._workers]
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.staleness: float | None = None

    def run(self) -> Turn:
        """Train for the rounds. Answers that nobody waits for are not timed."""
        threads = [
            threading.Thread(target=self._serve, args=(worker,), daemon=True)
            for worker in self._workers
        ]
        for thread in threads:
            thread.start()
        if self._request.scheme.name == "async_server":
            turn = self._asynchronously()
        else:
            turn = self._in_rounds()
        for inbox, thread in zip(self._inboxes, threads, strict=True):
            inbox.put(None)
            thread.join()
        return turn

    def dismiss(self) -> None:
        for worker in self._workers:
            self._link.broadcast("weights", 0, [worker + 1], _packet(self._replica, _END))

    def _serve(self, worker: int) -> None:
        """Send a worker each packet in its inbox, and file its answer under the packet's tag."""
        template = tf.zeros(self._replica.split.size)
        try:
            for packet, already_multicast, tag in iter(self._inboxes[worker].get, None):
                self._link.transmit("weights", 0, [worker + 1], packet, already_multicast)
                gradient = self._link.transmit("gradient", worker + 1, [0], template)
                self._answers.put((worker, tag, gradient))
        except tf.errors.OpError as error:
            self._answers.put(error)

    def _answer(self) -> Any:
        answer = self._answers.get()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _in_rounds(self) -> Turn:
        started = time.perf_counter()
        team_size = self._request.scheme.redundancy
        idle = list(self._workers)
        for round_ in self._rounds:
            packet = _packet(self._replica, round_)
            for index, worker in enumerate(idle):
                self._inboxes[worker].put((packet, index > 0, round_))
            idle = []
            sums: dict[int, Any] = {}  # by team
            while len(sums) < len(self._workers) // team_size:
                worker, answered, gradient = self._answer()
                if answered == round_:
                    sums.setdefault(worker // team_size, gradient)
                    idle.append(worker)
                else:  # this answer is for an earlier round, so the worker joins the current one
                    self._inboxes[worker].put((packet, True, round_))
            total = tf.add_n([sums[team] for team in sorted(sums)])
            self._replica.update(total / self._replica.examples(round_))
        seconds = time.perf_counter() - started
        return Turn(sum(map(self._replica.examples, self._rounds)), seconds)

    def _asynchronously(self) -> Turn:
        started = time.perf_counter()
        replica = self._replica
        rounds = dict.fromkeys(self._workers, self._rounds[0])  # each worker is at its own
        updates = len(self._rounds) * len(self._workers)
        examples = staleness = 0
        for worker in self._workers:
            self._inboxes[worker].put((_packet(replica, rounds[worker]), False, 0))
        for version in range(updates):
            worker, seen, gradient = self._answer()
            rows = replica.examples(rounds[worker], [worker])
            replica.update(gradient / rows)
            examples += rows
            staleness += version - seen
            rounds[worker] += 1
            # In a longer run, nobody would wait for the straggler's last answer.
            is_straggler = self._request.straggler and worker == self._workers[-1]
            if not (is_straggler and 0 < version == updates - 1):
                turn = Turn(examples, time.perf_counter() - started)
            if version + len(self._workers) < updates:
                self._inboxes[worker].put((_packet(replica, rounds[worker]), False, version + 1))
        self.staleness = staleness / updates
        return turn
