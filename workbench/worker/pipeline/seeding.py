"""Make the data a function of a seed, so that other processes, and a resumed run, draw the same batches."""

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
    """Every source of randomness gets a seed. The user's own seeds stay."""
    places = itertools.count()

    def change(stage: Stage) -> Stage:
        own = mixed(seed, next(places))
        if "seed" in stage.arguments and stage.arguments["seed"] is None:
            # A shuffle that never changes may split the data, so its copy in the validation data
            # must agree.
            return stage.changed(seed=mixed(seed) if _is_fixed(stage) else own)
        return _traced_under(stage, own) if _draws(stage) else stage

    def frozen_by_cache(stage: Stage) -> Stage:
        return (
            stage.with_inputs(lambda part: part.rewritten(_fixed))
            if stage.kind == "cache"
            else stage
        )

    return pipeline.rewritten(change).rewritten(frozen_by_cache)


def for_pass(pipeline: Stage, seed: int) -> Stage:
    """A pipeline that `seeded` gave, with new draws behind its caches, which stay as they are."""
    places = itertools.count()

    def change(stage: Stage) -> Stage:
        if stage.kind == "cache":
            return stage
        stage, own = stage.with_inputs(change), mixed(seed, next(places))
        if "seed" in stage.arguments and not _is_fixed(stage):
            return stage.changed(seed=own)
        return _traced_under(stage, own) if _draws(stage) else stage

    return change(pipeline)


def _is_fixed(stage: Stage) -> bool:
    return stage.arguments.get("reshuffle_each_iteration") is False


def _fixed(stage: Stage) -> Stage:
    return stage.changed(reshuffle_each_iteration=False) if stage.kind == "shuffle" else stage


def _draws(stage: Stage) -> bool:
    return any(
        "Random" in name or "Shuffle" in name or "Multinomial" in name for name in stage.operations
    )


def _traced_under(stage: Stage, seed: int) -> Stage:
    make = stage.make.args[0] if getattr(stage.make, "func", None) is _make_seeded else stage.make  # type: ignore[attr-defined]
    return dataclasses.replace(stage, make=functools.partial(_make_seeded, make, seed))


def _make_seeded(make: Any, seed: int, /, **arguments: Any) -> Any:
    with tensorflow_private.graphs_seeded(seed):
        return make(**arguments)


@contextlib.contextmanager
def shared_randomness(seed: int, model: ModelLike, seed_graphs: bool) -> Iterator[None]:
    """For the randomness outside a pipeline's stages: Python's, NumPy's, that of Keras's random layers in a map, and
    with `seed_graphs` that of any function which is traced within."""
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
