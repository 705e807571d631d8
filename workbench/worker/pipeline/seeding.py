"""Make the data a function of a seed, so that other processes and resumed runs draw alike."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import random
import zlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from workbench.capture.stages import Stage
from workbench.compat import tensorflow_private
from workbench.compat.interfaces import ModelLike


def mixed(*parts: object) -> int:
    return 1 + zlib.crc32(repr(parts).encode()) % 2**30


def seeded(pipeline: Stage, seed: int) -> Stage:
    """Give every source of randomness a seed. The user's own seeds stay."""
    places = itertools.count()

    def change(stage: Stage) -> Stage:
        own = mixed(seed, next(places))
        if "seed" in stage.arguments and stage.arguments["seed"] is None:
            # A shuffle that never changes may split the data, so its copy in the validation data
            # must agree.
            return stage.changed(seed=mixed(seed) if _is_fixed(stage) else own)
        return _traced_under(stage, own) if _draws(stage) else stage

    def frozen_by_cache(stage: Stage) -> Stage:
        if stage.kind == "cache":
            return stage.with_inputs(lambda part: part.rewritten(_fixed))
        return stage

    return pipeline.rewritten(change).rewritten(frozen_by_cache)


def for_pass(pipeline: Stage, seed: int) -> Stage:
    """Give a `seeded` pipeline new draws behind its caches, which stay as they are."""
    places = itertools.count()

    def change(stage: Stage) -> Stage:
        if stage.kind == "cache":
            return stage
        stage = stage.with_inputs(change)
        own = mixed(seed, next(places))
        if "seed" in stage.arguments and not _is_fixed(stage):
            return stage.changed(seed=own)
        return _traced_under(stage, own) if _draws(stage) else stage

    return change(pipeline)


def reshuffled(pipeline: Stage, seed: int) -> Stage:
    """Give the shuffles another order for each `seed`. Random maps are left alone."""
    defaults = itertools.count(1_000, 1_000)

    def change(stage: Stage) -> Stage:
        if stage.kind != "shuffle" or _is_fixed(stage):
            return stage
        return stage.changed(seed=(stage.arguments["seed"] or next(defaults)) + seed + 1)

    return pipeline.rewritten(change)


def _is_fixed(stage: Stage) -> bool:
    """Tell whether it is a shuffle that never changes its order, and so may split the data."""
    return stage.arguments.get("reshuffle_each_iteration") is False


def _fixed(stage: Stage) -> Stage:
    return stage.changed(reshuffle_each_iteration=False) if stage.kind == "shuffle" else stage


def _draws(stage: Stage) -> bool:
    return any(
        "Random" in name or "Shuffle" in name or "Multinomial" in name for name in stage.operations
    )


def _traced_under(stage: Stage, seed: int) -> Stage:
    make = stage.make
    if isinstance(make, functools.partial) and make.func is _make_seeded:
        make = make.args[0]  # the new seed replaces the earlier one
    return dataclasses.replace(stage, make=functools.partial(_make_seeded, make, seed))


def _make_seeded(make: Any, seed: int, /, **arguments: Any) -> Any:
    with tensorflow_private.graphs_seeded(seed):
        return make(**arguments)


@contextlib.contextmanager
def shared_randomness(seed: int, model: ModelLike, seed_graphs: bool) -> Iterator[None]:
    """Seed the randomness outside a pipeline's stages.

    That is Python's, NumPy's, and that of Keras's random layers in a map. With `seed_graphs`, it is
    also that of any function which is traced within the block.
    """
    random.seed(seed)
    np.random.seed(seed)
    of_model = {id(variable) for variable in model.variables}
    for generator in _generators():
        if id(generator.state) not in of_model:
            generator.state.assign([mixed(seed, generator.name), 0])
    with tensorflow_private.graphs_seeded(seed) if seed_graphs else contextlib.nullcontext():
        yield


@functools.cache
def _generators() -> list[Any]:
    return [value for value in gc.get_objects() if type(value) is keras.random.SeedGenerator]
