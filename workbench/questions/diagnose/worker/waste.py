"""Settings of the model that cost time: eager steps, frozen layers that run again, padding, and slow layers."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.describe import optimizers_of, parameters_of
from workbench.capture.loops.step_model import StepModel
from workbench.capture.origins import definition, layer_location, line_of, place, position
from workbench.compat.interfaces import LayerLike
from workbench.compat.keras_private import all_layers
from workbench.compat.libraries import is_a, library_of, weights_of
from workbench.results.finding import Finding, FindingKind, Severity
from workbench.worker.editing.program import Program
from workbench.worker.knobs.precompute import plan_for
from workbench.worker.rewrites import padding
from workbench.worker.rewrites.proof import Unproven
from workbench.worker.setup import Setup

Where = tuple[str, int] | None
_MUCH_PADDING = 0.3
_MUCH_FROZEN = 0.5  # of the parameters
# Parameters, and the share of a table's rows that a batch can touch.
_LARGE_TABLE, _FEW_ROWS = 1_000_000, 0.1
_FUSED = {"activation": "tanh", "recurrent_activation": "sigmoid"}
_FUSED_FLAGS = {"unroll": False, "use_bias": True, "reset_after": True, "use_cudnn": True}


def waste(setup: Setup) -> list[Finding]:
    finders = (_eager, _waiting, _frozen, _padding, _recurrent, _float64, _embeddings)
    return [finding for find in finders for finding in find(setup)]


def _finding(
    kind: FindingKind,
    name: str,
    where: Where,
    message: str,
    change: str = "",
    severity: Severity = "warning",
) -> Finding:
    message = message.replace("{at}", f" ({place(*where)})" if where else "", 1)
    return Finding(
        kind=kind, severity=severity, name=name, message=message, change=change, **position(where)
    )


def _of(layer: LayerLike, setup: Setup) -> Where:
    return layer_location(layer, setup.workload.origins)


def _eager(setup: Setup) -> Iterator[Finding]:
    origins = setup.workload.origins
    if isinstance(setup.model, StepModel) and (
        plain := [core for core in setup.model.step.cores if core.is_eager]
    ):
        if setup.model.run_eagerly:
            what = plain[0].name if " " in plain[0].name else f"`{plain[0].name}`"
            message = f"No tf.function covers {what}{{at}}, so each step runs op by op in Python."
            yield _finding(
                "eager",
                plain[0].name,
                definition(plain[0].function) or line_of(origins.fit),
                message,
            )
        return
    if setup.model.run_eagerly and not tf.config.functions_run_eagerly():
        setting, where = "run_eagerly=True", line_of(*origins.compile[-1:], origins.fit)
    elif tf.config.functions_run_eagerly():
        calls = Program(origins, has_labels=False).calls_of("run_functions_eagerly")
        setting, where = (
            "run_functions_eagerly(True)",
            next(((s.file, call.lineno) for s, call in calls), None),
        )
    else:
        return
    yield _finding(
        "eager",
        setup.model.name,
        where,
        f"With {setting}{{at}}, each step runs op by op in Python.",
    )


def _waiting(setup: Setup) -> Iterator[Finding]:
    if isinstance(setup.model, StepModel) and (where := setup.model.step.waits_at):
        on_gpu = setup.devices.names[0].startswith("GPU")
        message = (
            "The loop reads a tensor's value in each step{at}. On a GPU, Python then waits for"
            " each step before it launches the"
            f" next{'' if on_gpu else '; on this CPU it costs little'}."
        )
        change = "# Keep the tensors, or a keras.metrics.Mean, and read them once in an epoch."
        yield _finding(
            "slow_setting",
            setup.model.name,
            where,
            message,
            change,
            "warning" if on_gpu else "info",
        )


def _frozen(setup: Setup) -> Iterator[Finding]:
    model = setup.model
    about = setup.workload.description
    if setup.config.precompute or "precompute" in about.unavailable or (about.epochs or 2) < 2:
        return
    if found := plan_for(setup):
        cut = found[0].cut
        layer = next((layer for layer in all_layers(model) if layer.name == cut.last), model)
        share = cut.parameters / max(cut.parameters, parameters_of(model) or 0)
        message = (
            f"The frozen layers up to `{cut.last}`{{at}} hold {share:.0%} of the weights, and"
            " compute the same outputs again in every epoch."
        )
        severity: Severity = "warning" if share >= _MUCH_FROZEN else "info"
        yield _finding("frozen_recomputed", cut.last, _of(layer, setup), message, severity=severity)


def _padding(setup: Setup) -> Iterator[Finding]:
    if "trim_padding" in setup.workload.description.unavailable:
        return
    try:
        found = padding.find(setup.model, padding.sample(setup.quick_batches()))
    except Unproven:  # there is none
        return
    if found.share >= _MUCH_PADDING and found.removable >= _MUCH_PADDING / 2:
        kinds = (keras.layers.Embedding, keras.layers.Masking)
        layer = next(
            (layer for layer in all_layers(setup.model) if isinstance(layer, kinds)), setup.model
        )
        message = (
            f"{found.share:.0%} of what `{layer.name}`{{at}} gets is padding: rows are"
            f" {found.length} long, and hold {sum(found.row_lengths) / len(found.row_lengths):.0f}"
            " on average."
        )
        yield _finding("padding", layer.name, _of(layer, setup), message)


def _recurrent(setup: Setup) -> Iterator[Finding]:
    on_gpu, seen = setup.devices.names[0].startswith("GPU"), set[Any]()
    for layer in all_layers(setup.model):
        is_pair = is_a(layer, "layers.Bidirectional")
        recurrent = layer.forward_layer if is_pair else layer
        if layer in seen or not is_a(recurrent, "layers.LSTM", "layers.GRU"):
            continue
        seen.update(all_layers(layer))
        slow = ["recurrent_dropout"] if recurrent.recurrent_dropout else []
        if on_gpu:
            slow += [
                name
                for name, usual in _FUSED.items()
                if getattr(recurrent, name) is not library_of(layer).activations.get(usual)
            ]
            slow += [
                name
                for name, usual in _FUSED_FLAGS.items()
                if bool(getattr(recurrent, name, usual)) != usual
            ]
        if not slow:
            continue
        path = (
            "cuDNN's fused kernel"
            if on_gpu
            else "its fused path: one product on a CPU, and cuDNN on a GPU"
        )
        learns = (
            ""
            if {*slow} <= {"unroll", "use_cudnn"}
            else " Removing that changes what is learnt, so no knob does it."
        )
        message = (
            f"{' and '.join(slow)} takes the {type(recurrent).__name__} `{layer.name}`{{at}} off"
            f" {path}.{learns}"
        )
        instead = ", and use dropout= or a Dropout layer" if "recurrent_dropout" in slow else ""
        change = f"# Leave out {' and '.join(slow)}{instead}."
        yield _finding("slow_setting", layer.name, _of(layer, setup), message, change)


def _float64(setup: Setup) -> Iterator[Finding]:
    wide = [layer for layer in all_layers(setup.model) if layer.compute_dtype == "float64"]
    if layers := [
        layer
        for layer in wide
        if not is_a(layer, "Model") and (weights_of(layer) or not layer.built)
    ]:
        is_global = setup.workload.description.settings.floatx == "float64"
        calls = (
            Program(setup.workload.origins, has_labels=False).calls_of("set_floatx")
            if is_global
            else iter(())
        )
        where = next(((source.file, call.lineno) for source, call in calls), _of(layers[0], setup))
        more = f" and {len(layers) - 1} more compute" if layers[1:] else " computes"
        message = (
            f"`{layers[0].name}`{more} in float64{{at}}, which is slower than float32, on most GPUs"
            " many times. float32 rounds more, which can change what is learnt."
        )
        change = 'keras.config.set_floatx("float32")' if is_global else 'dtype="float32"'
        yield _finding("slow_setting", layers[0].name, where, message, change)


def _embeddings(setup: Setup) -> Iterator[Finding]:
    optimizer = next(iter(optimizers_of(setup.model).values()), None)
    tables = [
        layer
        for layer in all_layers(setup.model)
        if isinstance(layer, keras.layers.Embedding) and layer.trainable
    ]
    tables = [layer for layer in tables if layer.input_dim * layer.output_dim >= _LARGE_TABLE]
    if not tables or optimizer is None:
        return
    if type(optimizer) is keras.optimizers.SGD and not (
        optimizer.momentum or optimizer.weight_decay
    ):
        return  # it updates only the rows that were used
    batch = next(iter(setup.quick_batches()))
    inputs = tf.nest.flatten(batch[0] if isinstance(batch, tuple) else batch, True)
    ids = sum(math.prod(part.shape) for part in inputs)
    for layer in tables:
        is_most = layer.input_dim * layer.output_dim >= 0.5 * (parameters_of(setup.model) or 0)
        if ids < _FEW_ROWS * layer.input_dim and is_most:
            message = (
                f"{type(optimizer).__name__} updates all {layer.input_dim:,} rows of the Embedding"
                f" `{layer.name}`{{at}} in each step, although a batch has only {ids:,} values. A"
                " larger batch, a smaller vocabulary or plain SGD costs less, and each changes"
                " what is learnt."
            )
            yield _finding("slow_setting", layer.name, _of(layer, setup), message)
