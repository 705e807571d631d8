"""Time the callbacks of `fit`.

Keras's own write into the worker's folder, and the user's run only if asked.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from workbench.capture.arguments import watches_batches
from workbench.capture.building import file_folder
from workbench.capture.live import restore_callbacks
from workbench.capture.origins import definition, position
from workbench.compat.libraries import is_a, library_of, progress_bar
from workbench.protocol.job_costs import CallbackCost
from workbench.worker.loop import Loop
from workbench.worker.pipeline import samples
from workbench.worker.setup import Setup

PROGRESS_BAR = "the progress bar"
_SECONDS, _MOST_CALLS = 0.15, 200
_DISTURBS = 0.1  # the share of a call from which a callback also slows the step after it
_SLOW_EPOCH_END = 1.0  # seconds; one that takes longer is timed twice in all, and not in each round
_PATHS = {
    "ModelCheckpoint": "filepath",
    "CSVLogger": "filename",
    "TensorBoard": "log_dir",
    "BackupAndRestore": "backup_dir",
}
_HARMLESS = (
    "EarlyStopping",
    "History",
    "LearningRateScheduler",
    "ProgbarLogger",
    "ReduceLROnPlateau",
    "SwapEMAWeights",
    "TerminateOnNaN",
)
_HOOKS = (
    "on_train_batch_end",
    "on_batch_end",
    "on_train_batch_begin",
    "on_epoch_end",
    "on_epoch_begin",
)


class _Timed:
    def __init__(self, callback: Any, steps: int) -> None:
        self.callback = callback
        self.once, self.saves_per_epoch = 0.0, 1.0
        self.epoch_ends: list[float] = []
        self.calls: list[float] = []
        _redirect(callback)
        if is_a(callback, "callbacks.ModelCheckpoint", "callbacks.BackupAndRestore"):
            # A sample of batches could miss a save.
            if isinstance(callback.save_freq, int) and callback.save_freq:
                self.saves_per_epoch, callback.save_freq = steps / callback.save_freq, "epoch"
            vars(callback)["save_best_only"] = False  # as if each epoch were the best so far


class CallbackTimer:
    def __init__(
        self, setup: Setup, loop: Loop, with_own: bool, verbose: object, steps: int
    ) -> None:
        self._setup, self._loop, self._steps, self._epoch = setup, loop, steps, 0
        self._slowdown: list[float] = []  # of a call, beyond the callbacks' own time
        workload, self.left_out = setup.workload, dict(setup.workload.left_out)
        if reason := workload.left_behind.get("callbacks"):
            self.left_out["the callbacks"] = f"they could not be copied. {reason.rstrip('.')}"
        given = [] if reason else restore_callbacks(workload, setup.model)
        self.may_stop_early = any(is_a(callback, "callbacks.EarlyStopping") for callback in given)
        if not with_own:
            why = "it may send anything; callbacks=True runs it"
            self.left_out |= {
                type(callback).__name__: why for callback in given if _is_own(callback)
            }
            given = [callback for callback in given if not _is_own(callback)]
        if verbose and not any(is_a(callback, "callbacks.ProgbarLogger") for callback in given):
            given.append(progress_bar(setup.model))
        setup.readback.steady &= not any(map(_is_own, given))  # they may have changed anything
        self._timed = [_Timed(callback, steps) for callback in given]
        for timed in self._timed:
            started = time.perf_counter()
            timed.callback.set_model(setup.model)
            timed.callback.set_params(
                {"verbose": 1 if verbose == "auto" else verbose, "epochs": 2**31, "steps": steps}
            )
            timed.callback.on_train_begin({})
            timed.once = time.perf_counter() - started

    @property
    def in_validation(self) -> list[Any]:
        return [timed.callback for timed in self._timed if _is_own(timed.callback)]

    def time(self, validation_logs: dict[str, Any], step_seconds: float) -> None:
        """One more round: some batches and an epoch's end.

        The first has two ends, since the first can cost more.
        """
        logs = {name: _plain(value) for name, value in self._loop.logs.items()}
        for is_sampled in (True, False) if not self._epoch else (True,):
            ending = [
                t
                for t in self._timed
                if len(t.epoch_ends) < 2 or t.epoch_ends[-1] < _SLOW_EPOCH_END
            ]
            begins = [_seconds(timed.callback.on_epoch_begin, self._epoch, {}) for timed in ending]
            if is_sampled:
                self._time_batches(logs, step_seconds * self._setup.model.steps_per_execution)
            for timed, begin in zip(ending, begins, strict=True):
                timed.epoch_ends.append(
                    begin
                    + _seconds(timed.callback.on_epoch_end, self._epoch, logs | validation_logs)
                )
            self._epoch += 1
        self._setup.model.stop_training = False

    def _time_batches(self, logs: dict[str, Any], call_seconds: float) -> None:
        watching = [timed for timed in self._timed if watches_batches(timed.callback)]
        calls = iter(range(10**9))

        def hooks() -> float:
            step = next(calls) % max(1, self._steps - 1)  # a progress bar treats the last one apart
            for timed in watching:
                begin = _seconds(timed.callback.on_train_batch_begin, step, {})
                timed.calls.append(
                    begin + _seconds(timed.callback.on_train_batch_end, step, dict(logs))
                )
            return sum(timed.calls[-1] for timed in watching)

        own = _mean_of(hooks) if watching else 0.0
        if (
            own < _DISTURBS * call_seconds
            or call_seconds > _SECONDS
            or self._setup.strategy.replicas > 1
        ):
            return
        with self._loop.apart(
            samples.filled(self._setup.quick_batches().take(1).cache()).repeat()
        ) as train:

            def call() -> float:
                return _seconds(train) + _seconds(self._setup.devices.synchronise)

            def call_after_hooks() -> float:
                hooks()
                return call()

            alone = _mean_of(call)
            self._slowdown.append(_mean_of(call_after_hooks) - alone)

    def costs(self) -> list[CallbackCost]:
        calls = self._steps / (self._setup.readback.effective.steps_per_execution or 1)
        per_call = [fmean(timed.calls[1:] or timed.calls or [0]) for timed in self._timed]
        slowdown = 1 + max(0.0, fmean(self._slowdown or [0])) / (sum(per_call) or 1)
        found = []
        for timed, each_call in zip(self._timed, per_call, strict=True):
            ends, in_batches = fmean(timed.epoch_ends[1:]), calls * each_call * slowdown
            once = timed.once + max(0.0, timed.epoch_ends[0] - ends) + sum(timed.calls[:1])
            callback, ends = timed.callback, ends * timed.saves_per_epoch
            name = PROGRESS_BAR if (name := type(callback).__name__) == "ProgbarLogger" else name
            where = position(
                next(filter(None, (definition(getattr(callback, hook)) for hook in _HOOKS)), None)
            )
            found.append(
                CallbackCost(
                    name=name,
                    once=once,
                    each_epoch=ends + in_batches,
                    in_batches=in_batches > ends,
                    **where,
                )
            )
        return found


def _is_own(callback: Any) -> bool:
    """All but those of Keras that are known to do no harm here.

    A later Keras may have one that writes elsewhere.
    """
    return type(callback) not in {
        getattr(library_of(callback).callbacks, name, None) for name in (*_PATHS, *_HARMLESS)
    }


def _redirect(callback: Any) -> None:
    """Give the callback a new folder, also in the paths that Keras has derived from it.

    A subclass's own paths stay.
    """
    for name in (name for kind, name in _PATHS.items() if is_a(callback, f"callbacks.{kind}")):
        old, folder = Path(getattr(callback, name)), Path(tempfile.mkdtemp(dir=file_folder()))
        vars(callback)[name] = str(folder if name.endswith("dir") else folder / old.name)
        for key, value in list(vars(callback).items()):
            is_private_path = (
                key.startswith("_") and key.endswith(("_path", "_dir")) and isinstance(value, str)
            )
            if is_private_path and Path(value).is_relative_to(old):
                vars(callback)[key] = str(folder / Path(value).relative_to(old))


def _plain(value: Any) -> Any:
    return float(value) if getattr(value, "shape", None) == () else value


def _seconds(function: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def _mean_of(timing: Callable[[], float]) -> float:
    found, deadline = [timing(), timing()], time.perf_counter() + _SECONDS
    while len(found) < _MOST_CALLS and time.perf_counter() < deadline:
        found.append(timing())
    return fmean(found[1:])
