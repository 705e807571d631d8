"""`Crowding`: what every question does when its workers do not fit in memory together.

A paused worker keeps its memory, on a GPU too. So a worker that runs out of memory beside others is
tried again alone, and if it then fits, the question goes on with one worker at a time.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from workbench.measure import workers
from workbench.measure.candidate import Candidate
from workbench.measure.client import RunFailed, WorkerClient

T = TypeVar("T")
IN_ALTERNATE_BURSTS = "The workers did not fit in memory together and ran in alternate bursts."


class Crowding:
    """The workers of one question and of those nested in it."""

    def __init__(self) -> None:
        self.one_at_a_time = False
        self.candidates: set[Candidate] = set()
        self.clients: list[WorkerClient[Any, Any]] = []

    @property
    def workers_alive(self) -> int:
        clients = sum(not client.worker.is_closed for client in self.clients)
        return len(workers.warm) + clients + sum(each.has_worker for each in self.candidates)

    def make_room(self) -> None:
        """End every worker of this question, and the warm ones.

        A candidate gets a new one with its next turn.
        """
        workers.warm.release()
        for candidate in self.candidates:
            candidate.stop()
        for client in self.clients:
            client.close()

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`.

        If it runs out of memory beside other workers, end them and call it again.
        """
        try:
            return attempt()
        except RunFailed as failed:
            if not (failed.may_be_crowding and self.workers_alive):
                raise
        self.make_room()
        before = self.one_at_a_time
        self.one_at_a_time = True
        try:
            return attempt()
        except RunFailed:
            self.one_at_a_time = before
            raise
