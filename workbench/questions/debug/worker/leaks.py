"""Watch the memory of real training, and run the rules in `rules/memory/`."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.capture.callbacks import is_users_callback
from workbench.capture.live import restore_callbacks, restore_validation
from workbench.capture.watching import users_stack
from workbench.compat import keras_private
from workbench.protocol.job import Job
from workbench.protocol.rules import Evidence, Hypothesis, errors_in
from workbench.questions.debug.calls import FindLeaks, LeakReport
from workbench.questions.debug.worker.growth import Growth
from workbench.worker.loop import Controller
from workbench.worker.retracing import TraceCounter
from workbench.worker.setup import Setup
from workbench.worker.timing import turns
from workbench.worker.validation import in_memory

# It is told of the steps since its last call, and returns whether to go on.
KeepGoing = Callable[[int], bool]


@FindLeaks.handler
def find_leaks(job: Job[float | LeakReport], call: FindLeaks) -> LeakReport:
    watch = MemoryWatch(Setup(job.workload, job.config).apply(), call)
    job.send(0.5)
    found = list(watch.hypotheses())
    trend = watch.trend
    if trend is None:
        watch.notes.append("The steps are too slow to look for a leak in the time given.")
    elif not errors_in(found):  # what grew was no leak
        trend = replace(trend, grows=False)
    found += map(Hypothesis, watch.traces.findings())
    return LeakReport(found, trend, watch.notes)


@dataclass
class RunCounts:
    """What happened in one stretch of training."""

    by_epoch: bool = False  # it was paced by its epochs, and not by its steps
    epochs: int = 0
    predict_calls: Counter[tuple[str, int]] = field(default_factory=Counter)  # by the user's line


class MemoryWatch(Evidence):
    """A stretch of real training, with the trend of its memory. Rules can `train` more."""

    folder = "memory"

    def __init__(self, setup: Setup, call: FindLeaks) -> None:
        self.setup = setup
        self.room = call.room
        self.notes: list[str] = []
        self._loop = setup.new_loop()
        self.traces = TraceCounter(self.notes)
        self.latest = RunCounts()
        self._count_predict_calls()
        self.callbacks = self._users_callbacks() if call.callbacks else []
        self._loop.first_step(setup.warm_up_arguments())
        # TensorFlow's caches and shuffle buffers grow too, but no further than the data.
        arguments = setup.quick_arguments()
        self.validation: dict[str, Any] = {}  # as arguments of `fit`, since callbacks may read it
        if self.callbacks and (validation := restore_validation(setup.workload)):
            self.validation["validation_data"] = in_memory(validation, 1)[0]

        growth = Growth(call.seconds, call.longest, call.room // 2)
        self.train(arguments | self.validation, self.callbacks, growth.keep_going)
        self.first = self.latest
        self.steps = growth.steps
        self.trend = growth.trend()

    def _count_predict_calls(self) -> None:
        predict = keras_private.FIT_OWNER.predict

        @functools.wraps(predict)
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.latest.predict_calls.update((site.file, site.line) for site in users_stack()[-1:])
            return predict(*args, **kwargs)

        keras_private.FIT_OWNER.predict = counted

    def _users_callbacks(self) -> list[Any]:
        workload = self.setup.workload
        if reason := workload.left_behind.get("callbacks"):
            self.notes.append(f"Your callbacks did not run. {reason}")
            return []
        found = list(filter(is_users_callback, restore_callbacks(workload, self.setup.model)))
        names = ", ".join(type(callback).__name__ for callback in found)
        self.notes.append(
            f"These callbacks ran: {names}." if found else "fit has no callbacks of your own."
        )
        return found

    def train(
        self,
        arguments: dict[str, Any],
        callbacks: Sequence[Any],
        keep_going: KeepGoing,
        by_epoch: bool = False,
    ) -> None:
        """Train until `keep_going`, which is asked after each call or each epoch, says no."""

        def control() -> Controller[None]:
            self.latest = RunCounts(by_epoch)
            steps = 1 if by_epoch else self.setup.model.steps_per_execution
            yield from turns.one_call()
            while True:
                epoch_ended = yield
                self.latest.epochs += epoch_ended
                if epoch_ended == by_epoch and not keep_going(steps):
                    return

        self._loop.run(arguments, control(), callbacks)
