"""Note which call makes each dataset and layer, while a worker runs the user's script or functions."""

import functools
import itertools
import linecache
import sys
import types
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from workbench.capture.origins import (
    Origins,
    Site,
    Stack,
    encoding_of,
    imported_modules,
    in_its_cell,
    is_users,
    source_text,
)
from workbench.capture.stages import made_at
from workbench.capture.summaries import watch_writers
from workbench.compat import keras_private, libraries
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.compat.notebook import code_cells, timed_at

_layers: weakref.WeakKeyDictionary[Any, Stack] = weakref.WeakKeyDictionary()
_compiles: weakref.WeakKeyDictionary[Any, Stack] = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=4096)
def _site(code: types.CodeType, file: str, instruction: int, columns: int) -> Site:
    line, end_line, _, end_column = next(
        itertools.islice(code.co_positions(), instruction // 2, None)
    )
    return Site(file, line or 0, (end_line or 0, (end_column or 0) + columns))


class Running(NamedTuple):
    frame: types.FrameType
    site: Site


def users_stack(outside: str = "") -> Stack:
    return tuple(running.site for running in users_frames(outside))


def users_frames(outside: str = "") -> list[Running]:
    """The user's running calls, outermost first, without those within their own method named `outside`."""
    found = []
    frame: types.FrameType | None = sys._getframe()  # noqa: SLF001
    while frame:
        code = frame.f_code
        overriding = code.co_name == outside and libraries.is_a(frame.f_locals.get("self"), "Model")
        if is_users(code.co_filename) and not overriding:
            code, columns = in_its_cell(code), at.columns if (at := timed_at(code)) else 0
            found.append(Running(frame, _site(code, code.co_filename, frame.f_lasti, columns)))
        frame = frame.f_back
    return found[::-1]


@functools.cache
def watch() -> None:
    """Start recording.

    Never call this in the kernel: it patches TensorFlow's and Keras's classes permanently.
    """
    init = tf.data.Dataset.__init__
    watch_layers()
    watch_writers()
    libraries.with_each(_watch_compile)

    def dataset_init(dataset: Any, *args: Any, **kwargs: Any) -> None:
        init(dataset, *args, **kwargs)
        if stack := users_stack():
            made_at[dataset] = stack[-1]

    tf.data.Dataset.__init__ = dataset_init


def _watch_compile(library: Any) -> None:
    # Keras does not compile a model that it loads if any class below this one has a `compile` of
    # its own.
    owner: Any = next(cls for cls in library.Model.__mro__ if "compile" in vars(cls))
    compile_ = owner.compile

    @functools.wraps(compile_)
    def compile_model(model: ModelLike, *args: Any, **kwargs: Any) -> Any:
        _compiles[model] = users_stack(outside="compile")
        return compile_(model, *args, **kwargs)

    owner.compile = compile_model


@functools.cache
def watch_layers() -> None:
    libraries.with_each(_watch_layers)


def _watch_layers(library: Any) -> None:
    new = library.layers.Layer.__new__

    @functools.wraps(new)
    def new_layer(cls: Any, *args: Any, **kwargs: Any) -> Any:
        layer = new(cls, *args, **kwargs)
        _layers[layer] = users_stack()
        return layer

    library.layers.Layer.__new__ = staticmethod(new_layer)


def made_by(layer: LayerLike) -> Site | None:
    """The user's call that made the layer, if that was watched."""
    return next(reversed(_layers.get(layer, ())), None)


def watched_origins(
    model: ModelLike, script: str | None = None, further: Iterable[str] = ()
) -> Origins:
    """`further` names files to keep besides those in which a part was made."""
    parts = set(keras_private.all_layers(model))
    layers = {layer.name: stack for layer, stack in _layers.items() if stack and layer in parts}
    fit = users_stack(outside="fit")[-1:] if script else ()
    compiles = _compiles.get(model, ())
    sites = [*fit, *compiles, *made_at.values(), *itertools.chain(*layers.values())]
    typed = _cells_that_ran(Path(script)) if script else {}
    running = [site.file for site in users_stack()] if script else []
    files = sorted({*further, *running, *(site.file for site in sites)} - typed.keys())
    sources = {file: source_text(file) for file in [*typed, *files]}
    modules = imported_modules(sources.values())
    sources |= {file: source_text(file) for file in modules.values()}
    trained = getattr(model, "train_function", None) is not None
    encodings = {file: encoding_of(file) for file in sources if Path(file).is_file()}
    return Origins(
        sources,
        modules=modules,
        typed=typed,
        command_line=tuple(sys.argv[1:]) if script else (),
        encodings=encodings,
        script=script,
        fit=next(iter(fit), None),
        compile=compiles,
        layers=layers,
        trained=trained,
    )


def _cells_that_ran(script: Path) -> dict[str, str]:
    """Return a notebook's cells so far, as typed.

    One that makes no layer may still start TensorFlow.
    """
    if script.suffix.lower() != ".ipynb":
        return {}
    return {file: text for file, text in code_cells(script).items() if file in linecache.cache}
