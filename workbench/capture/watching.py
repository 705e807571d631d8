"""Note which call makes each dataset and layer, while a worker runs the user's script or functions."""

import functools
import itertools
import sys
import types
import weakref
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.origins import Origins, Site, Stack, encoding_of, in_its_cell, is_users, source_text
from workbench.capture.stages import made_at
from workbench.compat import keras_private
from workbench.compat.notebook import timed_at

_layers: weakref.WeakKeyDictionary[Any, Stack] = weakref.WeakKeyDictionary()
_compiles: weakref.WeakKeyDictionary[Any, Stack] = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=4096)
def _site(code: types.CodeType, file: str, instruction: int, columns: int) -> Site:
    line, end_line, _, end_column = next(itertools.islice(code.co_positions(), instruction // 2, None))
    return Site(file, line or 0, (end_line or 0, (end_column or 0) + columns))


def users_stack(outside: str = "") -> Stack:
    """The user's running calls, without those within their own method named `outside`."""
    sites: list[Site] = []
    frame: types.FrameType | None = sys._getframe()  # noqa: SLF001
    while frame:
        code = frame.f_code
        overriding = code.co_name == outside and isinstance(frame.f_locals.get("self"), keras.Model)
        if is_users(code.co_filename) and not overriding:
            code, columns = in_its_cell(code), at.columns if (at := timed_at(code)) else 0
            sites.append(_site(code, code.co_filename, frame.f_lasti, columns))
        frame = frame.f_back
    return tuple(reversed(sites))


@functools.cache
def watch() -> None:
    """Start recording. Never call this in the kernel: it patches TensorFlow's and Keras's classes permanently."""
    init, compile_ = tf.data.Dataset.__init__, keras_private.COMPILE_OWNER.compile
    watch_layers()

    def dataset_init(dataset: Any, *args: Any, **kwargs: Any) -> None:
        init(dataset, *args, **kwargs)
        if stack := users_stack():
            made_at[dataset] = stack[-1]

    @functools.wraps(compile_)
    def compile_model(model: Any, *args: Any, **kwargs: Any) -> Any:
        _compiles[model] = users_stack(outside="compile")
        return compile_(model, *args, **kwargs)

    tf.data.Dataset.__init__ = dataset_init
    keras_private.COMPILE_OWNER.compile = compile_model


@functools.cache
def watch_layers() -> None:
    new = keras.layers.Layer.__new__

    @functools.wraps(new)
    def new_layer(cls: Any, *args: Any, **kwargs: Any) -> Any:
        layer = new(cls, *args, **kwargs)
        _layers[layer] = users_stack()
        return layer

    keras.layers.Layer.__new__ = staticmethod(new_layer)


def made_by(layer: Any) -> Site | None:
    """The user's call that made the layer, if that was watched."""
    return next(reversed(_layers.get(layer, ())), None)


def watched_origins(model: Any, script: str | None = None) -> Origins:
    parts = set(keras_private.all_layers(model))
    layers = {layer.name: stack for layer, stack in _layers.items() if stack and layer in parts}
    fit = users_stack(outside="fit")[-1:] if script else ()
    compiles = _compiles.get(model, ())
    sites = [*fit, *compiles, *made_at.values(), *itertools.chain(*layers.values())]
    sources = {file: source_text(file) for file in {site.file for site in sites}}
    trained = model.train_function is not None
    encodings = {file: encoding_of(file) for file in sources if Path(file).is_file()}
    return Origins(
        sources,
        encodings=encodings,
        script=script,
        fit=next(iter(fit), None),
        compile=compiles,
        layers=layers,
        trained=trained,
    )
