"""`KernelTraining`: a training that one panel started.

It belongs to the kernel, so every panel follows it.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from workbench.errors import message_for
from workbench.measure.options import OnProgress, Progress, RunOptions, Task
from workbench.panel.live_loss import LiveLoss
from workbench.questions.fit.record import Training
from workbench.session import Session


class Follower(Protocol):
    session: Session
    follow: Callable[["KernelTraining"], None]


_followers = weakref.WeakSet[Follower]()
_underway: "KernelTraining | None" = None
_lock = threading.RLock()  # so that a panel that opens now misses neither a training nor its end


def start_following(follower: Follower) -> None:
    with _lock:
        _followers.add(follower)
        if _underway:
            follower.follow(_underway)


def stop_following(follower: Follower) -> None:
    with _lock:
        _followers.discard(follower)


class KernelTraining:
    """Its weights go to the model that it started from, whatever has become of its panel."""

    def __init__(self, session: Session, fit: Task[Training]) -> None:
        self.session = session
        self._fit = fit
        self.progress = Progress("starting", 0)
        self.loss = LiveLoss()
        self.result: Training | None = None
        self.problem: Exception | None = None
        self.is_underway = False
        self.ended = threading.Event()

    def stop(self) -> None:
        self._fit.options.limits.cancel.set()

    def work(self, options: RunOptions, _: OnProgress) -> None:
        """Train and record the result, which more Workbenches than one may get."""
        self._set_underway(True)
        try:
            self.result = self._fit.work(options, self._on_progress)
            self._record(self.result)
        except Exception as error:  # noqa: BLE001 - every panel shows it, since its own may be gone
            self.problem = error
        finally:
            self._set_underway(False)
            self.ended.set()

    def _record(self, result: Training) -> None:
        """Record it in each Workbench on this model, as if that one had trained itself."""
        self.session.record(result)
        with _lock:
            others = {follower.session for follower in _followers} - {self.session}
        for session in others:
            if session.shares_model_with(self.session) and not session.closed:
                session.renew_snapshot()
                session.record(result)

    def _on_progress(self, progress: Progress) -> None:
        self.progress = progress
        self.loss.add(progress.losses)
        self._tell_followers()

    def _set_underway(self, is_underway: bool) -> None:
        global _underway
        with _lock:
            self.is_underway = is_underway
            _underway = self if is_underway else None
            self._tell_followers()

    def _tell_followers(self) -> None:
        with _lock:
            for follower in list(_followers):
                try:
                    follower.follow(self)
                except Exception as error:  # noqa: BLE001 - log it; it must not cost the weights
                    message_for(error)
