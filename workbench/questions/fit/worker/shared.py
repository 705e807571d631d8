"""`SharedState`: what a training changes besides the weights.

The same changes go to the other tasks, the checkpoints and the kernel.
"""

import contextlib
import itertools
import pickle
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture import changes, holders
from workbench.capture.building import build
from workbench.capture.callbacks import is_variable
from workbench.capture.changes import Change, Watch
from workbench.capture.holders import Holder, Reached
from workbench.capture.rebinding import function_for
from workbench.capture.stages import Stage
from workbench.capture.state import variables_of
from workbench.capture.training_objects import DATA, MODEL, are_arrays
from workbench.compat.datasets import take_apart
from workbench.compat.libraries import inner_optimizer
from workbench.errors import WorkloadError
from workbench.questions.fit.worker.plain_values import NotPlainError, from_plain, to_plain
from workbench.questions.fit.worker.setup import FitSetup
from workbench.worker.feed import batch_size_of

_WATCHED_IN_EACH_STEP = 10_000_000  # bytes of an array
Saved = list[list[Any]]  # in a checkpoint: a holder's key, a slot, and its value


class SharedState:
    def __init__(
        self, setup: FitSetup, own_optimizers: Mapping[str, Any], own_batch_size: int | None
    ) -> None:
        """Make it once the knobs are set, or it would take their changes for the training's."""
        self._setup = setup
        self._known = setup.objects.known
        self._places = self._known.places()
        self._names_in_code: set[str] = set()
        for each in itertools.chain(*self._known.parts.values()):
            if type(each) is types.FunctionType:
                self._names_in_code.update(holders.names_in(each.__code__))

        callbacks = [(type(each).__name__, each) for each in setup.callbacks]
        model = [("model", setup.model), *self._users_objects(MODEL)]
        arguments = setup.unrewritten().arguments
        sources = {"x": arguments["x"], "validation_data": (setup.own_validation or {}).get("x")}
        data = [(name, source) for name, source in sources.items() if not are_arrays(source)]
        self._follow_optimizers(own_optimizers, callbacks + model)

        self._of_steps = self._holders(model + data)
        self._of_callbacks = Watch(self._without_weights(callbacks + model))
        of_data = []
        # What a PyDataset derives from a batch size that is not the user's must stay in the worker.
        if batch_size_of(arguments) == own_batch_size:
            of_data = self._without_weights(data + self._users_objects(DATA))
        watched = set(map(_identity, self._of_callbacks.holders))
        self._of_data = Watch(holder for holder in of_data if _identity(holder) not in watched)
        self._traced = Watch(self._traced_holders(sources.values()))
        self._in_checkpoints: dict[tuple[Holder, Any], None] = {}

    def _users_objects(self, part: str) -> list[Reached]:
        """Return the user's objects in a part. Only a library's private attributes lead to some."""
        objects = self._known.parts.get(part, ())
        wrapped = {id(each.value) for each in objects if isinstance(each, keras.Variable)}
        return [
            (type(each).__name__, each)
            for each in objects
            if isinstance(each, tf.Variable) or holders.is_users_code(each)
            if id(each) not in wrapped
        ]

    def _holders(self, roots: Iterable[Reached]) -> list[Holder]:
        return holders.holders_in(roots, self._names_in_code)

    def _without_weights(self, roots: list[Reached]) -> list[Holder]:
        """Return the holders, but not the weights and the optimizers' state, which travel apart."""
        variables = variables_of(self._setup.model)
        weights = variables["model"] + variables["optimizer"]
        own = {id(each) for weight in weights for each in (weight, weight.value)}
        return [
            holder
            for holder in self._holders(roots)
            if not (isinstance(holder, holders.Variable) and id(holder.target) in own)
        ]

    def _traced_holders(self, sources: Iterable[Any]) -> list[Holder]:
        """Return the holders of Python values that the pipelines' functions read while traced."""
        roots = [("", stage.function) for stage in _stages_in(sources) if stage.kind != "generator"]
        live = (holders.Variable, holders.Foreign)
        return [holder for holder in self._holders(roots) if type(holder) not in live]

    def _follow_optimizers(self, own: Mapping[str, Any], roots: list[Reached]) -> None:
        """Where a knob has replaced an optimizer, give the new one to all that held the old one."""
        replaced = {}
        for attribute, old in own.items():
            new = inner_optimizer(vars(self._setup.model)[attribute])
            if new is not old:
                replaced[id(old)] = new
                if is_variable(old.learning_rate):
                    replaced[id(old.learning_rate)] = new.learning_rate
        if not replaced:
            return
        for holder in self._holders(roots):
            if isinstance(holder, holders.Items | holders.Attributes | holders.Cell):
                for slot, value in holder.mark().items():
                    if id(value) in replaced:
                        holder.set(slot, replaced[id(value)])

    def as_first_traced(self) -> contextlib.AbstractContextManager[None]:
        """Undo the changes to traced values within a block that builds a pipeline anew.

        Under Keras a pipeline's graphs keep the Python values that they began with.
        """
        return self._traced.undone()

    @contextlib.contextmanager
    def passed_on(self, every_step: bool) -> Iterator[None]:
        """Give every task the changes that the chief's callbacks make in this block.

        Every task must enter it.
        """
        strategy = self._setup.strategy
        if strategy.seed is None:  # no other task runs the user's code
            yield
            return
        chosen = [each for each in self._of_steps if not (every_step and _is_slow_to_watch(each))]
        watch = Watch(chosen if strategy.leads else ())
        yield
        found = []
        for holder, slot in watch.changed():
            with contextlib.suppress(WorkloadError):  # `for_the_kernel` reports it
                if content := changes.packed(holder, slot, self._places):
                    found.append((holder.key, content))
        if not strategy.agree(bool(found)):
            return
        received = self._from_chief(pickle.dumps(found))
        if not strategy.leads:
            by_key = {holder.key: holder for holder in chosen}
            for key, content in pickle.loads(received):
                by_key[key].set(*changes.unpacked(content, self._known))

    def _from_chief(self, content: bytes) -> bytes:
        """Return the chief's bytes, padded. Tasks can only exchange short notes and variables."""
        # Powers of two keep the number of different collectives small.
        size = self._setup.strategy.agree(2 ** max(10, len(content).bit_length()))
        numbers = np.frombuffer(content.ljust(size), np.int32)
        carrier = keras.Variable(numbers, dtype="int32", trainable=False)
        self._setup.strategy.share([carrier])
        return bytes(carrier.numpy().tobytes())

    def for_checkpoint(self) -> Saved:
        """Return the plain values that have changed, in this run or in those that it resumed."""
        self._in_checkpoints |= dict.fromkeys(self._of_callbacks.changed())
        saved = []
        for holder, slot in self._in_checkpoints:
            if not isinstance(holder, holders.Foreign | holders.Stateful):
                with contextlib.suppress(NotPlainError):
                    saved.append(to_plain([holder.key, slot, holder.get(slot)]))
        return saved

    def resume(self, saved: Saved) -> None:
        by_key = {holder.key: holder for holder in self._of_callbacks.holders}
        for key, slot, value in from_plain(saved):
            holder = by_key.get(key)  # the user's code may have changed since
            if isinstance(holder, holders.Array) and np.shape(value) != tuple(holder.target.shape):
                continue
            if holder:
                holder.set(slot, value)
                self._in_checkpoints[holder, slot] = None

    def for_the_kernel(self, warn: Callable[[str], None], diverged: bool) -> list[Change]:
        # The user's model may not have built its metrics. Its next fit would then not reset the
        # sums that it got.
        self._setup.model.reset_metrics()
        changed = [*self._of_callbacks.changed(), *self._of_data.changed()]
        if self._setup.workload.script and any(self._traced.changed()):
            changed += self._freeze_functions()
        found = []
        for holder, slot in changed:
            if diverged and isinstance(holder, holders.Variable) and _has_nan(holder.get(slot)):
                continue
            name = holder.name_of(slot)
            place = self._places.get(id(holder.target))
            try:
                if not place and isinstance(holder, holders.Globals):
                    raise WorkloadError(f"the worker imported the module {holder.label} for itself")
                if place and (content := changes.packed(holder, slot, self._places)):
                    found.append(Change(type(holder), place, name, content))
            except WorkloadError as error:
                warn(changes.left_in_the_worker(name, error))
        return found

    def _freeze_functions(self) -> Iterator[tuple[Holder, str]]:
        """Have a script's pipelines keep their outdated traces, as its own datasets would."""
        for stage in _stages_in(self._setup.objects.parts[DATA].values()):
            if not stage.function:
                continue
            with self.as_first_traced():
                traces = take_apart(build(stage)).traces
            for key in traces.keys() & stage.arguments.keys():
                function = function_for(traces[key], stage.arguments[key])
                if function is not stage.arguments[key]:
                    stage.arguments[key] = function
                    yield holders.Items(stage.arguments, stage.name), key


def _identity(holder: Holder) -> tuple[type, int]:
    return type(holder), id(holder.target)


def _stages_in(sources: Iterable[Any]) -> list[Stage]:
    return [stage for source in sources if isinstance(source, Stage) for stage in source.walk()]


def _is_slow_to_watch(holder: Holder) -> bool:
    """Return whether it may hold the data, which is too much to look at in each step."""
    if type(holder) is holders.Array:
        return bool(holder.target.nbytes > _WATCHED_IN_EACH_STEP)
    return isinstance(holder, holders.Foreign | holders.Stateful)


def _has_nan(values: Any) -> bool:
    return values.dtype.kind == "f" and bool(np.isnan(values).any())
