"""Paused workers, kept so that the next measurement need not start them again."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from workbench.runner import memory
from workbench.runner.process import Worker

K = TypeVar("K")
V = TypeVar("V")


class WarmPool(Generic[K, V]):
    """Holds the latest workers, each with a caller's value, within a count and a memory budget."""

    def __init__(self, most: int = 6, idle_seconds: float = 300) -> None:
        self.most, self.idle_seconds = most, idle_seconds
        self._entries: list[tuple[K, Worker, V]] = []  # oldest first
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def take(self, key: K) -> tuple[Worker, V] | None:
        """Hand over a live worker kept under `key`. It is the caller's until it is kept again."""
        with self._lock:
            for index, (kept, worker, value) in reversed(list(enumerate(self._entries))):
                if kept == key:
                    del self._entries[index]
                    if worker.is_paused():
                        return worker, value
                    worker.close()
        return None

    def keep(self, key: K, worker: Worker, value: V) -> None:
        with self._lock:
            self._entries.append((key, worker, value))
            while self._entries and (len(self._entries) > self.most or self._over_budget()):
                self._entries.pop(0)[1].close()
            if self._timer:
                self._timer.cancel()
            self._timer = threading.Timer(self.idle_seconds, self.release)
            self._timer.daemon = True
            self._timer.start()

    def release(self, chosen: Callable[[K], bool] = lambda _: True) -> None:
        with self._lock:
            ending = [entry for entry in self._entries if chosen(entry[0])]
            self._entries = [entry for entry in self._entries if entry not in ending]
            for _, worker, _ in ending:
                worker.close()

    def _over_budget(self) -> bool:
        # The budget is a quarter of the memory that would be free without these workers.
        held = sum(worker.private_memory() for _, worker, _ in self._entries)
        return held > (memory.spare() + held) / 4
