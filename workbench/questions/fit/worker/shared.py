"""`SharedState`: what a training changes besides the weights, for the other tasks, the checkpoints and the kernel."""

import contextlib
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
from workbench.errors import WorkloadError
from workbench.questions.fit.worker.setup import FitSetup
from workbench.worker.feed import batch_size_of

_WATCHED_IN_EACH_STEP = 10_000_000  # bytes of an array
Saved = list[list[Any]]  # in a checkpoint: a holder's key, a slot, and its value


class SharedState:
    def __init__(
        self, setup: FitSetup, own_optimizers: Mapping[str, Any], own_batch_size: int | None
    ) -> None:
        """Make it once the knobs are set, so that it takes none of their changes for the training's."""
        self._setup, self._known = setup, setup.objects.known
        self._places = self._known.places()
        everything = [each for part in self._known.parts.values() for each in part]
        codes = [each.__code__ for each in everything if type(each) is types.FunctionType]
        self._named = {name for code in codes for name in holders.names_in(code)}

        callbacks = [(type(each).__name__, each) for each in setup.callbacks]
        model = [("model", setup.model), *self._users_objects(MODEL)]
        sources = [
            ("x", setup.unrewritten().arguments["x"]),
            ("validation_data", (setup.own_validation or {}).get("x")),
        ]
        data = [(name, source) for name, source in sources if not are_arrays(source)]
        self._follow_optimizers(own_optimizers, self._holders([*callbacks, *model]))

        self._of_steps = self._holders([*model, *data])
        self._of_callbacks = Watch(self._without_weights(self._holders([*callbacks, *model])))
        # What a PyDataset derives from a batch size that is not the user's must stay here.
        is_resized = batch_size_of(setup.unrewritten().arguments) != own_batch_size
        of_data = [] if is_resized else [*data, *self._users_objects(DATA)]
        watched = {(type(holder), id(holder.target)) for holder in self._of_callbacks.holders}
        others = self._without_weights(self._holders(of_data))
        self._of_data = Watch(
            holder for holder in others if (type(holder), id(holder.target)) not in watched
        )
        self._traced = Watch(self._traced_holders(source for _, source in data))
        self._in_checkpoints: dict[tuple[Holder, Any], None] = {}

    def _users_objects(self, part: str) -> list[Reached]:
        """Return those in a part, for whatever is reached only through a library's private attributes."""
        objects = self._known.parts.get(part, ())
        found = [
            each for each in objects if isinstance(each, tf.Variable) or holders.is_users_code(each)
        ]
        wrapped = {id(each.value) for each in objects if isinstance(each, keras.Variable)}
        return [(type(each).__name__, each) for each in found if id(each) not in wrapped]

    def _holders(self, roots: Iterable[Reached]) -> list[Holder]:
        return holders.holders_in(roots, self._named)

    def _without_weights(self, found: list[Holder]) -> list[Holder]:
        """The weights and the optimizers' state travel by themselves."""
        variables = variables_of(self._setup.model)
        weights = [*variables["model"], *variables["optimizer"]]
        own = {id(each) for weight in weights for each in (weight, weight.value)}
        return [
            holder
            for holder in found
            if not (isinstance(holder, holders.Variable) and id(holder.target) in own)
        ]

    def _traced_holders(self, sources: Iterable[Any]) -> list[Holder]:
        stages = [
            stage for source in sources if isinstance(source, Stage) for stage in source.walk()
        ]
        found = self._holders(("", stage.function) for stage in stages if stage.kind != "generator")
        return [
            holder for holder in found if type(holder) not in (holders.Variable, holders.Foreign)
        ]

    def _follow_optimizers(self, own: Mapping[str, Any], found: list[Holder]) -> None:
        """Where a knob has replaced an optimizer, give the new one to all that held the old one."""
        replaced = {}
        for attribute, old in own.items():
            new = vars(self._setup.model)[attribute]
            new = getattr(new, "inner_optimizer", new)
            if new is not old:
                replaced[id(old)] = new
                if is_variable(rate := old.learning_rate):
                    replaced[id(rate)] = new.learning_rate
        for holder in found if replaced else ():
            if isinstance(holder, holders.Items | holders.Attributes | holders.Cell):
                for slot, value in holder.mark().items():
                    if id(value) in replaced:
                        holder.set(slot, replaced[id(value)])

    def as_first_traced(self) -> contextlib.AbstractContextManager[None]:
        """For building a pipeline anew.

        Under Keras its graphs keep the Python values that they began with.
        """
        return self._traced.undone()

    @contextlib.contextmanager
    def passed_on(self, every_step: bool = False) -> Iterator[None]:
        """Give every task the changes that the chief's callbacks make in this block.

        Every task must enter it.
        """
        strategy = self._setup.strategy
        if strategy.seed is None:  # no other task runs the user's code
            yield
            return
        chosen = [
            holder for holder in self._of_steps if not (every_step and _is_slow_to_watch(holder))
        ]
        watch = Watch(chosen if strategy.leads else ())
        yield
        found = []
        for holder, slot in watch.changed():
            with contextlib.suppress(WorkloadError):  # `for_the_kernel` reports it
                if content := changes.packed(holder, slot, self._places):
                    found.append((holder.key, content))
        if strategy.agree(bool(found)):
            found, by_key = (
                pickle.loads(self._from_chief(pickle.dumps(found))),
                {each.key: each for each in chosen},
            )
            for key, content in () if strategy.leads else found:
                by_key[key].set(*changes.unpacked(content, self._known))

    def _from_chief(self, content: bytes) -> bytes:
        """Tasks can only exchange short notes and variables.

        Few sizes keep the number of collectives small.
        """
        size = self._setup.strategy.agree(2 ** max(10, len(content).bit_length()))
        carrier = keras.Variable(
            np.frombuffer(content.ljust(size), np.int32), dtype="int32", trainable=False
        )
        self._setup.strategy.share([carrier])
        return bytes(carrier.numpy().tobytes())

    def for_checkpoint(self) -> Saved:
        """Return the plain values that have changed, also before the checkpoint that this run resumed from."""
        self._in_checkpoints |= dict.fromkeys(self._of_callbacks.changed())
        saved = []
        for holder, slot in self._in_checkpoints:
            if not isinstance(holder, holders.Foreign | holders.Stateful):
                with contextlib.suppress(_NotPlainError):
                    saved.append([holder.key, _plain(slot), _plain(holder.get(slot))])
        return saved

    def resume(self, saved: Saved) -> None:
        by_key = {holder.key: holder for holder in self._of_callbacks.holders}
        for key, slot, value in _from_plain(saved):
            holder = by_key.get(key)  # the user's code may have changed since
            is_array = isinstance(holder, holders.Array)
            if holder and (not is_array or np.shape(value) == tuple(holder.target.shape)):
                holder.set(slot, value)
                self._in_checkpoints[holder, slot] = None

    def for_the_kernel(self, warn: Callable[[str], None], diverged: bool) -> list[Change]:
        # The user's model may not have built its metrics. Its next fit would then not reset the
        # sums that it got.
        self._setup.model.reset_metrics()
        found = []
        for holder, slot in (
            *self._of_callbacks.changed(),
            *self._of_data.changed(),
            *self._frozen_functions(),
        ):
            name, place = holder.name_of(slot), self._places.get(id(holder.target))
            if diverged and isinstance(holder, holders.Variable) and _has_nan(holder.get(slot)):
                continue
            try:
                if not place and isinstance(holder, holders.Globals):
                    raise WorkloadError(f"the worker imported the module {holder.label} for itself")
                if place and (content := changes.packed(holder, slot, self._places)):
                    found.append(Change(type(holder), place, name, content))
            except WorkloadError as error:
                warn(changes.left_in_the_worker(name, error))
        return found

    def _frozen_functions(self) -> Iterator[tuple[Holder, str]]:
        """Have a script's pipelines keep the traces that this training has outdated, as its own datasets would."""
        if not (self._setup.workload.script and any(self._traced.changed())):
            return
        pipelines = [
            each for each in self._setup.objects.parts[DATA].values() if isinstance(each, Stage)
        ]
        for stage in (
            stage for pipeline in pipelines for stage in pipeline.walk() if stage.function
        ):
            with self.as_first_traced():
                traces = take_apart(build(stage)).traces
            for key in traces.keys() & stage.arguments.keys():
                function = function_for(traces[key], stage.arguments[key])
                if function is not stage.arguments[key]:
                    stage.arguments[key] = function
                    yield holders.Items(stage.arguments, stage.name), key


def _is_slow_to_watch(holder: Holder) -> bool:
    """Whether it may hold the data, which is too much to look at in each step."""
    if isinstance(holder, holders.Foreign | holders.Stateful):
        return True
    return type(holder) is holders.Array and bool(holder.target.nbytes > _WATCHED_IN_EACH_STEP)


def _has_nan(values: Any) -> bool:
    return values.dtype.kind == "f" and bool(np.isnan(values).any())


class _NotPlainError(Exception):
    pass


def _plain(value: Any) -> Any:
    """Return it as JSON values and arrays.

    A tuple, and a dict whose keys may be numbers, are marked as such.
    """
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        value = value.numpy()
    if isinstance(value, list):
        return list(map(_plain, value))
    if type(value) is tuple:
        return {"tuple": list(map(_plain, value))}
    if type(value) is dict:
        return {"dict": [[_plain(key), _plain(item)] for key, item in value.items()]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiub":
        return value
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise _NotPlainError


def _from_plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_from_plain, value))
    if isinstance(value, dict):
        return (
            tuple(_from_plain(value["tuple"]))
            if "tuple" in value
            else dict(_from_plain(value["dict"]))
        )
    return value
