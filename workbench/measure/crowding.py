"""`Crowding`: what every question does when its workers do not fit in memory together.

A paused worker keeps its memory, on a GPU too. So a worker that runs out of memory beside others is
tried again alone, and if it then fits, the question goes on with one worker at a time.
"""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from workbench.measure import workers
from workbench.measure.client import RunFailed

T = TypeVar("T")
IN_ALTERNATE_BURSTS = "The workers did not fit in memory together and ran in alternate bursts."


class HasWorker(Protocol):
    @property
    def has_worker(self) -> bool: ...

    def stop(self) -> None: ...


class Crowding:
    """One question and those nested in it share one."""

    def __init__(self) -> None:
        self.one_at_a_time = False
        self._members: set[HasWorker] = set()

    def watch(self, members: Iterable[HasWorker]) -> None:
        self._members.update(members)

    @property
    def workers_alive(self) -> int:
        return len(workers.warm) + sum(member.has_worker for member in self._members)

    def make_room(self) -> None:
        """End every worker of this question, and the warm ones.

        A candidate gets a new one with its next turn.
        """
        workers.warm.release()
        for member in self._members:
            member.stop()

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
        before, self.one_at_a_time = self.one_at_a_time, True
        try:
            return attempt()
        except RunFailed:
            self.one_at_a_time = before
            raise
