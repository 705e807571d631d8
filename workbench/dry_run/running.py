"""`DryRun`: hook a recorder into TensorFlow and Keras, run the user's code, and say how it ended."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from workbench.capture.origins import place
from workbench.compat import libraries
from workbench.compat.hooked import update_methods, variable_class
from workbench.compat.hooks import Hooks
from workbench.compat.interfaces import OptimizerLike, VariableLike
from workbench.dry_run import sources
from workbench.dry_run.harmless import Harmless, about_to, running_lines
from workbench.dry_run.loops import LoopWatcher
from workbench.dry_run.record import DryRunPlan, DryRunRecord, Ending, TrainingCall
from workbench.dry_run.recorder import Recorder
from workbench.sandbox.files import Files

_METHODS = (
    "compile",
    "evaluate",
    "predict",
    "train_on_batch",
    "test_on_batch",
    "predict_on_batch",
    "save",
    "save_weights",
)
_ASSIGNMENTS = (
    "assign",
    "assign_add",
    "assign_sub",
    "scatter_add",
    "scatter_sub",
    "scatter_update",
)


class DryRun:
    """Its hooks stay for the rest of the process, which `finish` ends."""

    def __init__(
        self,
        plan: DryRunPlan,
        files: Files,
        is_examined: Callable[[list[TrainingCall]], bool],
        send: Callable[[DryRunRecord], None],
    ) -> None:
        self.hooks, self._plan, self._send = Hooks(), plan, send
        self._finishing = threading.Lock()
        files.stop = self._stop
        self.recorder = Recorder(plan, Harmless(files.protect_from_now, self._stop), is_examined)
        self.recorder.record.is_private = files.is_private
        self.recorder.on_examined_end = self._start_clock
        self._loops = LoopWatcher(self.recorder)
        sources.loop_makers.append(self._loops.new_loop)
        libraries.with_each(self._hook_keras)
        self._hook_tensorflow()

    def finish(self, ending: Ending) -> NoReturn:
        """Send the record, and end the process so that no `finally` or `atexit` of the script runs."""
        with self._finishing:
            self.recorder.record.ending = ending
            self._send(self.recorder.record)
            os._exit(0)

    def _stop(self, action: str) -> NoReturn:
        self.finish(
            Ending(
                "stopped", running_lines(in_main_thread=True), action.split()[0], about_to(action)
            )
        )

    def _start_clock(self) -> None:
        def end_late() -> None:
            lines = running_lines(in_main_thread=True)
            self.finish(
                Ending(
                    "late",
                    lines,
                    reason=f"the time ran out at {place(*lines[-1]) if lines else 'the end'}",
                )
            )

        threading.Timer(self._plan.seconds_afterwards, end_late).start()

    def _hook_keras(self, library: Any) -> None:
        self.hooks.around_method(library.Model, "fit", self.recorder.fit)
        for name in _METHODS:
            self.hooks.around_method(
                library.Model, name, functools.partial(self.recorder.call, name)
            )

        def update(real: Any, optimizer: OptimizerLike, /, *args: Any, **kwargs: Any) -> Any:
            self._loops.note_optimizer(optimizer)
            return real(optimizer, *args, **kwargs)

        for optimizer, method in update_methods(library):
            self.hooks.around_method(optimizer, method, update)

    def _hook_tensorflow(self) -> None:
        loops = self._loops

        def assign(real: Any, variable: VariableLike, /, *args: Any, **kwargs: Any) -> Any:
            loops.note_assignment(variable)
            return real(variable, *args, **kwargs)

        self.hooks.around_method(
            tf.data.Dataset, "__iter__", lambda real, dataset: real(loops.tapped(dataset))
        )
        self.hooks.before(tf.GradientTape, "gradient", lambda *_, **__: loops.note_gradient())
        for name in _ASSIGNMENTS:
            self.hooks.around_method(variable_class(), name, assign)
