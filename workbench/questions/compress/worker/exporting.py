"""A Keras model as standard files, without its optimizer."""

import contextlib
import functools
import inspect
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.questions.compress.worker.examples import Examples
from workbench.worker import explain

_SCOPE = re.compile(r"\bL(\d+)(?:_\d+)?/")


def parts_of(model: ModelLike) -> list[Any]:
    return [
        layer for layer in keras_private.all_layers(model) if not isinstance(layer, keras.Model)
    ]


def layers_named_in(text: str, model: ModelLike) -> list[Any]:
    """Return the innermost layer of each exported operation that a name or an error mentions."""
    parts = parts_of(model)
    paths = map(_SCOPE.findall, re.split(r"[;\s\"]", text))
    innermost = dict.fromkeys(int(path[-1]) for path in paths if path)
    return [parts[place] for place in innermost if place < len(parts)]


@contextlib.contextmanager
def _layers_for_export(model: ModelLike) -> Iterator[None]:
    """Trace each layer in a scope with its number, and without cuDNN.

    Names alone would mislead: `dense` is traced as `dense_1`. Beside a GPU, Keras traces LSTM and
    GRU as CudnnRNNV3, which neither LiteRT nor a CPU can run.
    """

    def scoped(call: Any, place: int) -> Any:
        @functools.wraps(call)
        def in_scope(*args: Any, **kwargs: Any) -> Any:
            with tf.name_scope(f"L{place}"):
                return call(*args, **kwargs)

        return in_scope

    with contextlib.ExitStack() as stack:
        for place, layer in enumerate(parts_of(model)):
            changes = {"call": scoped(layer.call, place)}
            if hasattr(layer, "use_cudnn"):
                changes["use_cudnn"] = False
            stack.enter_context(mock.patch.dict(vars(layer), changes))
        yield


def write_saved_model(
    model: ModelLike, examples: Examples, folder: Path, batch: int | None = None
) -> Path:
    names = examples.names

    def serve(*inputs: Any, **named: Any) -> dict[str, Any]:
        arrays = [*inputs, *(named[name] for name in names[len(inputs) :])]
        outputs = tf.nest.flatten(model(examples.packed(arrays), training=False))
        return {f"output_{place}": output for place, output in enumerate(outputs)}

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    serve.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])  # type: ignore[attr-defined]
    module = tf.Module()  # Keras's ExportArchive would write each weight twice
    with _layers_for_export(model):
        module.serve = tf.function(serve, examples.specs(batch), autograph=False)
        traced = module.serve.get_concrete_function()
        module.weights = list(traced.variables)
        module.tables = keras_private.lookup_tables(model)
        tf.saved_model.save(module, str(folder), signatures=traced)
    return folder


def write_keras(model: ModelLike, path: Path) -> str:
    """Save the model. Return why Keras cannot do so, or nothing if it can."""
    try:
        with keras_private.uncompiled(model):
            model.save(path)
    except Exception as error:  # noqa: BLE001 - the user's get_config can raise anything
        return explain.cause(error)
    return ""


def custom_objects(model: ModelLike) -> list[str]:
    classes = {type(layer) for layer in keras_private.all_layers(model)}
    return sorted(cls.__name__ for cls in classes if not cls.__module__.startswith("keras."))


def sizes(path: Path) -> dict[str, int]:
    """Return the bytes on disk, and after the compression that zip and gzip use."""
    contents = [file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file()]
    return {
        "size": sum(map(len, contents)),
        "compressed_size": sum(len(zlib.compress(part)) for part in contents),
    }
