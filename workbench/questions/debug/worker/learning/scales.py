"""`unscaled_input`: an input or a column whose scale stalls training."""

import ast
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.reading import argument
from workbench.compat.interfaces import LayerLike
from workbench.compat.keras_private import all_layers
from workbench.compat.libraries import overrides
from workbench.questions.debug.worker.edits import NoEdit, before_compile, require_new_weights
from workbench.questions.debug.worker.findings import Where, in_brackets
from workbench.questions.debug.worker.inputs import input_name
from workbench.questions.debug.worker.learning.sample import inputs_of, with_inputs
from workbench.questions.debug.worker.learning.suspicion import Suspicion
from workbench.questions.debug.worker.learning.trials import Remedy
from workbench.worker.activations import around_layer_calls
from workbench.worker.editing.model import Edits
from workbench.worker.editing.source import Source

_LARGE, _SMALL, _MOST_VALUES = 15.0, 0.02, 2_000_000
_MOST_WRITTEN = 64  # columns whose statistics a patch spells out


@dataclass(frozen=True)
class Scale:
    """Of one input: for each column of a table, and else for each channel."""

    path: tuple[Any, ...]
    mean: Any
    deviation: Any
    is_table: bool
    is_whole: bool  # it holds only whole numbers

    @property
    def size(self) -> Any:
        return np.hypot(self.mean, self.deviation)


def scales_of(batches: Sequence[Any]) -> dict[int, Scale]:
    """Of the inputs that hold quantities, by their place."""
    found = {}
    for place, (path, first) in enumerate(keras.tree.flatten_with_path(inputs_of(batches[0]))):
        if not (
            isinstance(first, tf.Tensor)
            and first.shape.rank
            and (first.dtype.is_floating or first.dtype.is_integer)
        ):
            continue
        some = batches[: max(1, _MOST_VALUES // first.shape.num_elements())]
        arrays = [
            np.asarray(keras.tree.flatten(inputs_of(batch))[place], "float64") for batch in some
        ]
        has_columns = first.shape.rank > 1 and len({each.shape[-1] for each in arrays}) == 1
        values = np.concatenate(
            [each.reshape(-1, each.shape[-1] if has_columns else 1) for each in arrays]
        )
        found[place] = Scale(
            tuple(path),
            values.mean(0),
            values.std(0),
            first.shape.rank == 2,
            bool((values % 1 == 0).all()),
        )
    return found


def rescaled(batch: Any, changes: dict[int, tuple[Any, Any]]) -> Any:
    """Each of these inputs times its factor, plus its offset."""
    flat = keras.tree.flatten(inputs := inputs_of(batch))
    for place, (factor, offset) in changes.items():
        flat[place] = tf.cast(tf.cast(flat[place], tf.float64) * factor + offset, tf.float32)
    return with_inputs(batch, keras.tree.pack_sequence_as(inputs, flat))


def _sizes_at_kernels(predictor: Any, batch: Any) -> list[float]:
    """The largest column that reaches each layer with a kernel, in the order of their calls."""
    sizes = []

    def noting(original: Any, layer: LayerLike, /, *args: Any, **kwargs: Any) -> Any:
        outputs = original(layer, *args, **kwargs)
        has_kernel = hasattr(getattr(layer, "cell", layer), "kernel") and layer.trainable
        if (
            has_kernel
            and args
            and isinstance(args[0], tf.Tensor)
            and not tf.is_symbolic_tensor(args[0])
        ):
            values = np.asarray(args[0], "float64")
            sizes.append(float(np.sqrt((values.reshape(-1, values.shape[-1]) ** 2).mean(0)).max()))
        return outputs

    with around_layer_calls(noting):
        predictor(inputs_of(batch), training=True)
    return sizes


def suspicions(
    predictor: Any, batches: Sequence[Any], where: Where, are_arrays: bool
) -> Iterator[Suspicion]:
    has_ids = any(
        isinstance(
            layer,
            keras.layers.Embedding | keras.layers.IntegerLookup | keras.layers.CategoryEncoding,
        )
        for layer in all_layers(predictor)
    )
    scales = {
        place: scale
        for place, scale in scales_of(batches).items()
        if not (has_ids and scale.is_whole)
    }
    if not scales or not (reaching := _sizes_at_kernels(predictor, batches[0])):
        return
    scale = max(scales.values(), key=lambda each: each.size.max())
    changes: dict[int, tuple[Any, Any]]
    factor = None  # for an input that is too small
    size, called = scale.size, input_name(predictor, (0, *scale.path))
    if size.max() > _LARGE and max(reaching) > _LARGE:
        large = {at: each for at, each in scales.items() if each.size.max() > _LARGE}
        changes = {
            at: (1 / (spread := np.where(each.deviation, each.deviation, 1)), -each.mean / spread)
            for at, each in large.items()
        }
    elif 0 < reaching[0] < _SMALL:
        factor = float(f"{1 / reaching[0]:.3g}")
        changes = dict.fromkeys(scales, (factor, 0))
    else:
        return
    column = (
        int(size.argmax())
        if scale.is_table and len(size) > 1 and np.median(size) < size.max() / 5
        else None
    )
    part = called[1] if column is None else f"column {column} of {called[1]}"
    others = "" if column is None else f", where most columns have {np.median(size):.2g}"
    seen = (
        f"values of about {size.max():,.3g}{others}"
        if size.max() > _LARGE
        else f"values of only {reaching[0]:.2g} when it reaches the first weights"
    )
    yield Suspicion(
        "unscaled_input",
        called[0],
        where,
        f"{part[0].upper()}{part[1:]}{in_brackets(where)} has {seen}. Weights start out made for"
        " about 1.",
        "Standardise it within the model, so that all data gets the same.",
        lambda edits: _write_scaling(edits, inputs_of(batches[0]), scale, factor, are_arrays),
        Remedy(
            "it standardised",
            of_data=lambda sample: sample.mapped(lambda batch: rescaled(batch, changes)),
        ),
        column=column,
    )


def _write_scaling(
    edits: Edits, inputs: Any, scale: Scale, factor: float | None, are_arrays: bool
) -> None:
    """Put the model behind a layer that scales its input, just before it is compiled."""
    program, own = edits.program, edits.model
    source, compiling, model = before_compile(edits)
    require_new_weights(edits)
    has_one_of_each = isinstance(inputs, tf.Tensor) and not isinstance(
        own.loss, dict | list | tuple
    )
    if (
        not has_one_of_each
        or inputs.shape.rank < 2
        or len(getattr(own, "output_names", None) or ()) > 1
    ):
        raise NoEdit(
            "only a model with one input of columns or channels, and one output, can be put behind"
            " a layer"
        )
    if any(overrides(own, method) for method in ("train_step", "test_step", "compute_loss")):
        raise NoEdit("a model around yours would not run your own step")
    if any(isinstance(node, ast.arg) for node in source.scopes.bindings(model, compiling)):
        raise NoEdit("the model is compiled in a function that only receives it")
    keras_name, layer = program.module("keras", source), program.unused_name("scaling")
    data = _data_at(edits, source, compiling) if are_arrays and scale.deviation.all() else None
    if factor:
        lines = [f"{layer} = {keras_name}.layers.Rescaling({factor:g})"]
    elif data:
        array = f'{program.module("numpy", source)}.asarray({data}, "float32")'
        lines = [f"{layer} = {keras_name}.layers.Normalization()", f"{layer}.adapt({array})"]
    else:
        lines = [f"{layer} = {keras_name}.layers.Normalization(", *_statistics(scale), ")"]
    declared = getattr(own, "input_shape", None)
    shape = (
        tuple(declared[1:]) if declared else (*[None] * (inputs.shape.rank - 2), inputs.shape[-1])
    )
    around = f"{model} = {keras_name}.Sequential([{keras_name}.Input({shape}), {layer}, {model}])"
    source.insert_before(compiling, [*lines, around])


def _data_at(edits: Edits, source: Source, statement: ast.stmt) -> str | None:
    """Return the variable that `fit` gets its inputs from, if it holds them already at this statement."""
    fit_source, fit = edits.program.fit
    given = argument(fit, "x", 0)
    if not isinstance(given, ast.Name) or fit_source is not source:
        return None
    if source.scopes.scope_of(fit) is not source.scopes.scope_of(statement):
        return None
    between = [
        node for node in source.nodes if statement.lineno <= getattr(node, "lineno", 0) < fit.lineno
    ]
    is_touched = any(isinstance(node, ast.Name) and node.id == given.id for node in between)
    return None if is_touched else given.id


def _statistics(scale: Scale) -> list[str]:
    """Return the arguments of a Normalization, with each mean as exact as its column's spread needs."""
    if len(scale.mean) > _MOST_WRITTEN:
        raise NoEdit(
            "the data does not exist yet where the model is compiled, and has too many columns to"
            " spell out"
        )
    spreads = np.where(scale.deviation, scale.deviation, 1)
    pairs = zip(scale.mean.tolist(), spreads.tolist(), strict=True)
    means = [round(mean, 2 - math.floor(math.log10(spread))) for mean, spread in pairs]
    variances = [float(f"{spread**2:.3g}") for spread in spreads]
    arguments = (f"mean={means},", f"variance={variances},")
    return [
        line
        for text in arguments
        for line in textwrap.wrap(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
    ]
