"""Note which call makes each dataset and layer, while a worker runs the user's script or functions."""

import functools
import itertools
import sys
import types
import weakref
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.origins import Origins, Site, Stack, is_users, source_text
from workbench.capture.stages import made_at
from workbench.compat import keras_private

_layers: weakref.WeakKeyDictionary[Any, Stack] = weakref.WeakKeyDictionary()
_compiles: weakref.WeakKeyDictionary[Any, Stack] = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=4096)
def _site(code: types.CodeType, file: str, instruction: int) -> Site:
    line, end_line, _, end_column = next(itertools.islice(code.co_positions(), instruction // 2, None))
    return Site(file, line or 0, (end_line or 0, end_column or 0))


def users_stack(outside: str = "") -> Stack:
    """The user's running calls, without those within their own method named `outside`."""
    sites: list[Site] = []
    frame: types.FrameType | None = sys._getframe()  # noqa: SLF001
    while frame:
        code = frame.f_code
        overriding = code.co_name == outside and isinstance(frame.f_locals.get("self"), keras.Model)
        if is_users(code.co_filename) and not overriding:
            sites.append(_site(code, code.co_filename, frame.f_lasti))
        frame = frame.f_back
    return tuple(reversed(sites))


@functools.cache
def watch() -> None:
    """Start recording. Never call this in the kernel: it patches TensorFlow's and Keras's classes permanently."""
    init, new, compile_ = tf.data.Dataset.__init__, keras.layers.Layer.__new__, keras_private.FIT_OWNER.compile

    def dataset_init(dataset: Any, *args: Any, **kwargs: Any) -> None:
        init(dataset, *args, **kwargs)
        if stack := users_stack():
            made_at[dataset] = stack[-1]

    @functools.wraps(new)
    def new_layer(cls: Any, *args: Any, **kwargs: Any) -> Any:
        layer = new(cls, *args, **kwargs)
        _layers[layer] = users_stack()
        return layer

    @functools.wraps(compile_)
    def compile_model(model: Any, *args: Any, **kwargs: Any) -> Any:
        _compiles[model] = users_stack(outside="compile")
        return compile_(model, *args, **kwargs)

    tf.data.Dataset.__init__ = dataset_init
    keras.layers.Layer.__new__ = staticmethod(new_layer)
    keras_private.FIT_OWNER.compile = compile_model


def watched_origins(model: Any, script: str | None = None) -> Origins:
    parts = set(keras_private.all_layers(model))
    layers = {layer.name: stack for layer, stack in _layers.items() if stack and layer in parts}
    fit = users_stack(outside="fit")[-1:] if script else ()
    compiles = _compiles.get(model, ())
    sites = [*fit, *compiles, *made_at.values(), *itertools.chain(*layers.values())]
    sources = {file: source_text(file) for file in {site.file for site in sites}}
    trained = model.train_function is not None
    return Origins(sources, script=script, fit=next(iter(fit), None), compile=compiles, layers=layers, trained=trained)
