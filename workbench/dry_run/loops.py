"""The user's own loops in a dry run: those that learn, or keep calling a model, are cut."""

import collections
import linecache
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.compat.interfaces import ModelLike, OptimizerLike, VariableLike
from workbench.compat.libraries import value_of, weights_of
from workbench.compat.tensorflow_private import unconverted
from workbench.dry_run import variation
from workbench.dry_run.cuts import Stretch, ends_a_call
from workbench.dry_run.record import INFERENCE_LOOP, CutKey, TrainingCall
from workbench.dry_run.recorder import Recorder
from workbench.dry_run.sources import PlainLoop
from workbench.dry_run.tally import Tally
from workbench.dry_run.values import sample_of, scalars_in

# A loop around `fit`, such as that of K-fold, gets this long: later lines may need all its rounds.
_FITS_SECONDS = 4.0
# A loop of calls on one batch goes on until it has made so many, in so many rounds and seconds.
_FEWEST_CALLS = 32
_FEWEST_ROUNDS = 8
_CALLS_SECONDS = 2.0
_MOST_CALLS_SECONDS = 6.0  # but no longer than this


class LoopWatcher:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.running: list[WatchedLoop] = []  # outermost first
        # The number of loops that learnt and have ended, at each depth.
        self.learning_loops: collections.Counter[int] = collections.Counter()
        self.training: TrainingCall | None = None
        self.tally: Tally | None = None
        self._optimizers: dict[int, Any] = {}
        self._variables: dict[int, Any] = {}  # that learn
        self._is_varied = False
        # How often each loop has called a model, by its function and its header.
        self.calling_loops: collections.Counter[tuple[str, str]] = collections.Counter()
        recorder.on_step_begin = self._note_step
        recorder.on_step_end = self._note_weights

    def new_loop(self) -> PlainLoop:
        return WatchedLoop(self) if self.recorder.is_in_users_code else PlainLoop()

    def note_gradient(self) -> None:
        """Take a gradient outside Keras's methods as the sign of a training.

        Within a graph, these notes come only once.
        """
        if not self.recorder.is_within_keras:
            self.begin_training()

    def note_optimizer(self, optimizer: OptimizerLike, /, *_: Any, **__: Any) -> None:
        if not self.recorder.is_within_keras:
            self._optimizers[id(optimizer)] = optimizer
            self.begin_training()

    def _note_step(self, model: ModelLike) -> None:
        self.begin_training()
        if getattr(model, "optimizer", None) is not None:
            self.note_optimizer(model.optimizer)

    def _note_weights(self, model: ModelLike) -> None:
        """Note them after the step, which may have built the model."""
        for variable in map(value_of, weights_of(model)):  # as an assignment would name it
            self._variables[id(variable)] = variable

    def note_assignment(self, variable: VariableLike, /, *_: Any, **__: Any) -> None:
        may_learn = self.training or any(loop.reads_dataset for loop in self.running)
        if not may_learn or self.recorder.is_within_keras:
            return
        if variable.trainable and variable.dtype.is_floating:
            self._variables[id(variable)] = variable
            self.begin_training()

    def begin_training(self) -> TrainingCall:
        self.training = self.training or self.recorder.begin_training("loop", None)
        return self.training

    def vary_once(self) -> None:
        if self._variables and not self._is_varied:
            self._is_varied = True
            variation.redraw(self.recorder.plan.variation, list(self._variables.values()))

    def end_training(self, logs: dict[str, float], updates: int, seconds: float) -> None:
        training = self.begin_training()
        self.training = None
        training.logs = logs
        training.updates = updates
        training.seconds = seconds
        training.outputs = sample_of([variable.numpy() for variable in self._variables.values()])
        training.shapes_vary = bool(self.tally and self.tally.shapes_vary)
        self.recorder.end_training(training)

    def updates(self) -> int:
        return sum(int(optimizer.iterations.numpy()) for optimizer in self._optimizers.values())

    def progress(self) -> tuple[int, bytes]:
        """Return a value that changes whenever something learns outside a `fit`."""
        if self._optimizers or not self._variables:
            return self.updates(), b""
        return 0, np.asarray(next(reversed(self._variables.values()))).tobytes()

    def tapped(self, dataset: Any) -> Any:
        """Count the batches if the innermost loop is about to go through this dataset."""
        if not (self.recorder.is_in_users_code and self.running and self.running[-1].is_starting):
            return dataset
        *outer, loop = self.running
        loop.is_starting = False
        loop.reads_dataset = True
        if not self.recorder.plan.is_thorough or any(each.reads_dataset for each in outer):
            return dataset
        loop.tally = tally = self.tally = self.tally or Tally(tf.distribute.get_strategy())
        tally.restart()
        if not self._is_varied:
            variation.reorder(self.recorder.plan.variation, dataset)

        def counted(*parts: Any) -> Any:
            tally.count(parts)
            return parts if type(dataset.element_spec) is tuple else parts[0]

        in_step = tf.data.Options()  # a batch that is fetched ahead must not count
        in_step.experimental_optimization.inject_prefetch = False
        return dataset.map(unconverted(counted)).with_options(in_step)


class WatchedLoop(PlainLoop):
    def __init__(self, watcher: LoopWatcher) -> None:
        super().__init__()
        self.is_starting = True
        self.reads_dataset = False
        self.tally: Tally | None = None
        self._watcher = watcher
        self._recorder = watcher.recorder
        self._rounds = 0
        self._inference_stretch: Stretch | None = None

    def __enter__(self) -> Any:
        watcher = self._watcher
        recorder = self._recorder
        depth = len(watcher.running)
        self._frame = sys._getframe(1)  # noqa: SLF001
        self._progress = watcher.progress()
        self._fits = recorder.fits
        self._one_step_fits = recorder.one_step_fits
        self._line = self._frame.f_lineno
        self._inferences = recorder.inferences
        self._site_calls = recorder.sites.calls
        self._one_step_calls = recorder.sites.one_step_calls
        self._began = time.monotonic()
        self._scalars = {} if depth else scalars_in(self._frame.f_locals)
        key = ("loop", depth, watcher.learning_loops[depth])
        seconds = recorder.seconds_for(is_examined=not recorder.is_past_examined)
        self._stretch = Stretch(recorder.cuts, key, seconds)
        watcher.running.append(self)
        recorder.open_loops += 1
        return self

    def __exit__(self, *error: object) -> None:
        watcher = self._watcher
        watcher.running.pop()
        self._recorder.open_loops -= 1
        has_learnt = watcher.progress() != self._progress
        if has_learnt or self._has_fitted:
            watcher.learning_loops[len(watcher.running)] += 1
        if any(error) or not has_learnt:
            return
        updates = watcher.updates() - self._progress[0]
        if self.tally:
            training = watcher.begin_training()
            training.epochs.append(
                self.tally.end_epoch(updates=updates, is_whole=self.is_exhausted)
            )
        if not watcher.running:
            scalars = scalars_in(self._frame.f_locals).items() - self._scalars.items()
            watcher.end_training(dict(scalars), updates, time.monotonic() - self._began)

    @property
    def _has_fitted(self) -> bool:
        return self._recorder.fits > self._fits

    def over(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.is_starting = False
            yield item
            if self._is_cut():
                return
        self.is_exhausted = True

    def goes_on(self) -> bool:
        if self.is_starting:
            self.is_starting = False
            return True
        return not self._is_cut()

    def _is_cut(self) -> bool:
        self._rounds += 1
        self._watcher.vary_once()
        is_cut = self._is_training_cut() or self._is_inference_cut()
        if is_cut:
            self._recorder.sites.note_cut(self._site_calls)
        return is_cut

    def _is_training_cut(self) -> bool:
        recorder = self._recorder
        one_step_calls = recorder.sites.one_step_calls - self._one_step_calls
        if self._has_fitted:
            seconds = time.monotonic() - self._began
            is_good_place = recorder.is_past_examined and seconds > _FITS_SECONDS
        elif recorder.is_preparing and recorder.one_step_fits > self._one_step_fits:
            is_good_place = False  # the examined fit is known by the number of those before it
        elif one_step_calls and not self.reads_dataset:
            is_good_place = self._has_shown_enough(one_step_calls)
        else:
            rounds_per_call = recorder.plan.steps_per_call if self.reads_dataset else 1
            is_good_place = ends_a_call(self._rounds, rounds_per_call)
        if not self._stretch.is_due(self._rounds, is_good_place):
            return False
        if self._has_trained:
            self._stretch.cut(self._rounds)
        return self._stretch.is_cut

    def _is_inference_cut(self) -> bool:
        """Cut a loop that only predicts or evaluates."""
        recorder = self._recorder
        calls = recorder.inferences - self._inferences
        if not calls or recorder.is_preparing:
            return False
        stretch = self._inference_stretch or Stretch(recorder.cuts, self._key_by_header(), 0.0)
        self._inference_stretch = stretch
        is_good_place = calls >= _FEWEST_CALLS and self._has_shown_enough(calls)
        if stretch.is_due(self._rounds, is_good_place) and not self._has_trained:
            stretch.cut(self._rounds)
            recorder.end_shortened_work()
        return stretch.is_cut

    @property
    def _has_trained(self) -> bool:
        return self._has_fitted or self._watcher.progress() != self._progress

    def _has_shown_enough(self, calls: int) -> bool:
        """Tell whether a loop of small calls may end. Later rounds can reach other calls."""
        seconds = time.monotonic() - self._began
        has_enough = calls >= _FEWEST_CALLS and self._rounds >= _FEWEST_ROUNDS
        return seconds > (_CALLS_SECONDS if has_enough else _MOST_CALLS_SECONDS)

    def _key_by_header(self) -> CutKey:
        """Return a key that holds even if a patch moves the loop, or adds one before it."""
        code = self._frame.f_code
        header = linecache.getline(code.co_filename, self._line).strip()
        name = (
            code.co_name,
            "while" if header.startswith("while") else header.partition(" in ")[0],
        )
        self._watcher.calling_loops[name] += 1
        return (INFERENCE_LOOP, *name, self._watcher.calling_loops[name])
