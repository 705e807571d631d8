"""What the user's Python does besides computing: whether it draws, seeds, or keeps state."""

import ast
import contextlib
import gc
import hashlib
import itertools
import pickle
import random
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from workbench.capture import effects
from workbench.capture.building import build, then
from workbench.capture.loops.reach import Reach
from workbench.capture.loops.syntax import syntax_of
from workbench.capture.reading import callee
from workbench.capture.stages import Stage, linked
from workbench.worker import side_effects
from workbench.worker.pipeline import samples, spread

NUMPY: Any = np.random.random.__self__  # type: ignore[attr-defined]
PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SEEDING = frozenset({"seed", "set_state", "setstate", "set_seed", "set_random_seed"})
_ELEMENTS = 256
_BATCHES = 32


@dataclass(frozen=True)
class Behaviour:
    differs: bool  # the same inputs gave other results
    # The random generators that outlive a call and that it may draw from, NUMPY and PYTHON first.
    generators: list[Any]
    reseeds: bool  # it sets the state of one of them
    kept: str  # the name of a value that a call changes, and on which a later call depends
    counts: bool  # a call changes some value, whether or not the user's own code reads it
    reach: Reach

    @property
    def is_random(self) -> bool:
        return self.differs or bool(self.generators)

    @property
    def own_generators(self) -> list[Any]:
        return [each for each in self.generators if each not in (NUMPY, PYTHON)]


def of_stage(stage: Stage, seconds: float) -> Behaviour:
    """Run a stage twice on elements from all over its input, for about `seconds` each time."""
    reach = effects.reach_of(stage.function)
    count = 8 * _ELEMENTS
    if stage.input:
        specs = tf.nest.flatten(build(stage.input).element_spec)
        if any(isinstance(spec, tf.data.DatasetSpec) for spec in specs):  # these cannot be held
            supply = spread.across(stage.input, _ELEMENTS)
        else:
            supply = spread.repeatable_sample(stage.input, _ELEMENTS, seconds / 3)
        count = samples.cardinality(stage.input)
        stage = stage.after(supply)
    if stage.kind == "map":
        stage = stage.changed(
            num_parallel_calls=None, deterministic=None, use_unbounded_threadpool=False
        )
    dataset = spread.on_demand(then(stage, "take", count=8 * _ELEMENTS))

    def is_whole(seen: int, has_ended: bool) -> bool:
        if stage.input:
            return seen == count
        return has_ended and seen < count

    return _watch(reach, lambda: iter(dataset), seconds, is_whole)


def writes_into(upstream: Stage, later: list[Stage], seconds: float) -> bool:
    """Tell whether these stages change their input in place, as `image += noise` does."""
    held = spread.held_sample(upstream, _ELEMENTS, seconds)
    before = list(map(_digest, build(held)))
    with moved_generators():
        for _ in spread.within(spread.on_demand(linked([held, *later])), seconds, least=2):
            pass
    return before != list(map(_digest, build(held)))


def of_py_dataset(data: Any, seconds: float) -> Behaviour:
    """Ask a PyDataset twice for batches from all over it."""
    own = getattr(data, "sequence", data)
    length = data.num_batches
    places = spread.positions(length or _BATCHES, _BATCHES).tolist()
    counters = [name for name, held in vars(own).items() if type(held) is int]
    reach = Reach({"self": own}, ("__getitem__", *counters))
    return _watch(
        reach, lambda: map(data.__getitem__, places), seconds, lambda seen, _: seen == length
    )


def _watch(
    reach: Reach,
    start: Callable[[], Iterator[Any]],
    seconds: float,
    is_whole: Callable[[int, bool], bool],
) -> Behaviour:
    """Run over the same elements twice, and note what differs.

    `is_whole` tells from their number, and from whether they ended, if they were all the data.
    """
    named = named_generators(reach)
    reseeds = names_seeding(reach)
    with moved_generators() as moved, _noting_seeds() as seeds:
        elements = start()
        first = list(map(_digest, spread.within(elements, seconds, least=2)))
        has_ended = len(first) > 2 and next(elements, None) is None
        del elements
        # The first pass may open files or fill a cache of its own, which changes no result.
        before = _state(reach)
        elements = start()
        second = list(map(_digest, itertools.islice(elements, len(first[:1]))))
        changed = side_effects.changes(before, _state(reach), private_too=True)
        second += map(_digest, itertools.islice(elements, len(first[1:])))
        changed += side_effects.changes(before, _state(reach), private_too=True)
    differs = first != second
    if not is_whole(len(first), has_ended):  # the other elements may take another branch
        moved += named
        differs |= _makes_unseeded_generator(reach)
    return Behaviour(
        differs,
        _in_order(moved),
        reseeds or bool(seeds),
        _kept(reach, changed),
        bool(changed),
        reach,
    )


def _state(reach: Reach) -> side_effects.State:
    now = Reach({"self": reach.values["self"]}, reach.attributes)
    return {
        label: side_effects.summary(v)
        for label, v in now.values.items()
        if not isinstance(v, _GENERATORS)
    }


def _kept(reach: Reach, changed: list[str]) -> str:
    iterators = [
        label
        for label, value in reach.values.items()
        if isinstance(value, Iterator) and label != "self"
    ]
    counted = effects.Writes.of(effects.nodes_in(reach)).counted
    counters = [label for label in reach.values if effects.last_name(label) in counted]
    needed = effects.consulted(reach)
    names = map(effects.last_name, changed + iterators + counters)
    return next((name for name in names if name in needed), "")


def _digest(element: Any) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for part in tf.nest.flatten(element, expand_composites=True):
        values = np.asarray(part)
        digest.update(pickle.dumps(values.tolist()) if values.dtype == object else values.tobytes())
    return digest.digest()


def _in_order(generators: Iterable[Any]) -> list[Any]:
    distinct = {id(generator): generator for generator in generators}.values()
    return sorted(distinct, key=lambda generator: (generator is not NUMPY, generator is not PYTHON))


@contextlib.contextmanager
def moved_generators() -> Iterator[list[Any]]:
    """Give a list that, after the block, holds the generators which were drawn from.

    Each gets its state back.
    """
    found = [value for value in gc.get_objects() if issubclass(type(value), _GENERATORS)]
    found = _in_order([NUMPY, PYTHON, *found])
    found = [value for value in found if type(value) is not random.SystemRandom]
    states = list(map(_state_of, found))
    moved: list[Any] = []
    try:
        yield moved
    finally:
        for generator, state in zip(found, states, strict=True):
            has_moved = pickle.dumps(_state_of(generator)) != pickle.dumps(state)
            if has_moved and not _names_files(generator):
                moved.append(generator)
                _set_state(generator, state)


def _names_files(generator: Any) -> bool:
    """Tell whether it is the one from which `tempfile` draws names, also for AutoGraph."""
    if type(generator) is not random.Random or generator is PYTHON:
        return False
    return any(
        type(holder).__module__ == "tempfile" or (type(holder) is dict and "_rng_pid" in holder)
        for holder in gc.get_referrers(generator)
    )


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


@contextlib.contextmanager
def _noting_seeds() -> Iterator[list[Any]]:
    """Give a list of the seeds that the global generators get in the block, also from libraries."""
    seeds: list[Any] = []

    def noting(generator: Any) -> Callable[..., None]:
        def seed(*args: Any, **kwargs: Any) -> None:
            seeds.append(args)
            generator.seed(*args, **kwargs)

        return seed

    with (
        mock.patch.object(np.random, "seed", noting(NUMPY)),
        mock.patch.object(random, "seed", noting(PYTHON)),
    ):
        yield seeds


def named_generators(reach: Reach) -> list[Any]:
    """Return the generators that the user's code names, also in branches that no sample takes."""
    owners = (getattr(value, "__self__", None) for value in _named_values(reach))
    return _in_order(
        value for value in (*reach.values.values(), *owners) if isinstance(value, _GENERATORS)
    )


def names_seeding(reach: Reach) -> bool:
    """Tell whether the user's code sets the state of a generator that outlives a call."""
    by_function = any(getattr(value, "__name__", "") in _SEEDING for value in _named_values(reach))
    by_method = any(callee(call) in _SEEDING for call in calls_in(reach))
    return by_function or bool(by_method and reach.holds(*_GENERATORS))


def calls_in(reach: Reach) -> list[ast.Call]:
    return [node for node in effects.nodes_in(reach) if isinstance(node, ast.Call)]


def _makes_unseeded_generator(reach: Reach) -> bool:
    return any(
        callee(call) in {"default_rng", "RandomState", "Random"}
        and not (call.args or call.keywords)
        for call in calls_in(reach)
    )


def _named_values(reach: Reach) -> Iterator[Any]:
    """Yield the functions that the user's code names: globals, or as in `np.random.rand`."""

    def value_of(node: ast.AST, space: dict[str, Any]) -> Any:
        if isinstance(node, ast.Attribute):
            owner = value_of(node.value, space)
            return vars(owner).get(node.attr) if isinstance(owner, types.ModuleType) else None
        return space.get(node.id) if isinstance(node, ast.Name) else None

    for function in reach.functions:
        space = {
            name: value for name, value in function.__globals__.items() if name in reach.outer_names
        }
        for root in syntax_of(function):
            yield from filter(callable, (value_of(node, space) for node in ast.walk(root)))
