"""What the user's Python does besides computing: whether it draws, seeds, or keeps something from call to call."""

import ast
import contextlib
import gc
import hashlib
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
from workbench.worker.pipeline import spread

NUMPY: Any = np.random.random.__self__  # type: ignore[attr-defined]
PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SEEDING = frozenset({"seed", "set_state", "setstate", "set_seed", "set_random_seed"})
_ELEMENTS, _BATCHES = 256, 32


@dataclass(frozen=True)
class Behaviour:
    differs: bool  # the same inputs gave other results
    # Those that outlive a call and that it may draw from, NUMPY and PYTHON first.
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
        return [
            generator
            for generator in self.generators
            if generator is not NUMPY and generator is not PYTHON
        ]


def of_stage(stage: Stage, seconds: float) -> Behaviour:
    """Run a stage twice on elements from all over its input, for about `seconds` each time."""
    reach, count = effects.reach_of(stage.function), 8 * _ELEMENTS
    if stage.input:
        takes_datasets = any(
            isinstance(s, tf.data.DatasetSpec)
            for s in tf.nest.flatten(build(stage.input).element_spec)
        )
        if takes_datasets:  # which cannot be held
            supply = spread.across(stage.input, _ELEMENTS)
        else:
            supply = spread.repeatable_sample(stage.input, _ELEMENTS, seconds / 3)
        count = int(build(stage.input).cardinality())
        stage = stage.after(supply)
    if stage.kind == "map":
        stage = stage.changed(
            num_parallel_calls=None, deterministic=None, use_unbounded_threadpool=False
        )
    dataset = spread.on_demand(then(stage, "take", count=8 * _ELEMENTS))

    def is_whole(seen: int, has_ended: bool) -> bool:
        return seen == count if stage.input else has_ended and seen < count

    return _watch(reach, lambda: iter(dataset), seconds, is_whole)


def writes_into(upstream: Stage, later: list[Stage], seconds: float) -> bool:
    """Whether these stages change the elements of `upstream` in place, as `image += noise` in Python does."""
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
    reach = Reach(
        {"self": own},
        ("__getitem__", *(name for name, held in vars(own).items() if type(held) is int)),
    )
    return _watch(
        reach, lambda: map(data.__getitem__, places), seconds, lambda seen, _: seen == length
    )


def _watch(
    reach: Reach,
    start: Callable[[], Iterator[Any]],
    seconds: float,
    is_whole: Callable[[int, bool], bool],
) -> Behaviour:
    named, reseeds = named_generators(reach), names_seeding(reach)
    with moved_generators() as moved, _noting_seeds() as seeds:
        elements = start()
        first = list(map(_digest, spread.within(elements, seconds, least=2)))
        has_ended = len(first) > 2 and next(elements, None) is None
        del elements
        # The first pass may open files or fill a cache of its own, which changes no result.
        before = _state(reach)
        elements = start()
        second = [_digest(element) for _, element in zip(first[:1], elements, strict=False)]
        changed = side_effects.changes(before, _state(reach), private_too=True)
        second += [_digest(element) for _, element in zip(first[1:], elements, strict=False)]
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
    return next(
        (
            name
            for name in map(effects.last_name, [*changed, *iterators, *counters])
            if name in needed
        ),
        "",
    )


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
    found = [
        value
        for value in _in_order([NUMPY, PYTHON, *found])
        if type(value) is not random.SystemRandom
    ]
    states = list(map(_state_of, found))
    moved: list[Any] = []
    try:
        yield moved
    finally:
        for generator, state in zip(found, states, strict=True):
            if pickle.dumps(_state_of(generator)) != pickle.dumps(state) and not _names_files(
                generator
            ):
                moved.append(generator)
                _set_state(generator, state)


def _names_files(generator: Any) -> bool:
    """Whether it is the one from which `tempfile` draws names, also for AutoGraph."""
    holders = (
        gc.get_referrers(generator)
        if type(generator) is random.Random and generator is not PYTHON
        else []
    )
    return any(
        type(each).__module__ == "tempfile" or (type(each) is dict and "_rng_pid" in each)
        for each in holders
    )


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (
        generator.getstate()
        if isinstance(generator, random.Random)
        else generator.get_state(legacy=False)
    )


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


@contextlib.contextmanager
def _noting_seeds() -> Iterator[list[Any]]:
    """Give a list of the seeds that the global generators get within the block, also from libraries."""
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
    """Whether the user's code sets the state of a generator that outlives a call."""
    by_function = any(getattr(value, "__name__", "") in _SEEDING for value in _named_values(reach))
    calls = {callee(node) for node in effects.nodes_in(reach) if isinstance(node, ast.Call)}
    return by_function or bool(reach.holds(*_GENERATORS) and calls & _SEEDING)


def _makes_unseeded_generator(reach: Reach) -> bool:
    calls = (node for node in effects.nodes_in(reach) if isinstance(node, ast.Call))
    return any(
        callee(c) in {"default_rng", "RandomState", "Random"} and not (c.args or c.keywords)
        for c in calls
    )


def _named_values(reach: Reach) -> Iterator[Any]:
    """Yield the functions that the user's code names, by a global or through modules as in `np.random.rand`."""

    def value_of(node: ast.AST, space: dict[str, Any]) -> Any:
        if isinstance(node, ast.Attribute):
            owner = value_of(node.value, space)
            return vars(owner).get(node.attr) if isinstance(owner, types.ModuleType) else None
        return space.get(node.id) if isinstance(node, ast.Name) else None

    for function in reach.functions:
        space = {
            name: value for name, value in function.__globals__.items() if name in reach.outer_names
        }
        nodes = (node for root in syntax_of(function) for node in ast.walk(root))
        yield from (value for node in nodes if callable(value := value_of(node, space)))
