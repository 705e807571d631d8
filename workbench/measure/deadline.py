"""`Deadline`: the end of the time budget, in the form of a cancel event."""

import threading
import time


class Deadline(threading.Event):
    """An event that is set once the user cancels or the time is up.

    Workers take it as their cancel event, so the clock stops them just as the user would.
    """

    def __init__(self, cancel: threading.Event, budget: float) -> None:
        super().__init__()
        self.cancel = cancel
        self.budget = budget
        self.reserved = 0.0  # seconds before the end that belong to later steps
        for_result = min(0.5, budget / 5)
        self.end = time.monotonic() + budget - for_result

    @property
    def left(self) -> float:
        """The seconds that the present step may still take."""
        return self.end - self.reserved - time.monotonic()

    def is_set(self) -> bool:
        return self.cancel.is_set() or self.left <= 0

    def set(self) -> None:
        """Cancel the whole run, unless it is only the clock that has stopped a nested question."""
        if self.left > 0:
            self.cancel.set()
