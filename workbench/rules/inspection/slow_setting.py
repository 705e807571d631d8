"""Settings that cost time, and that no knob removes, mostly since that would change learning."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.describe import optimizers_of, parameters_of
from workbench.capture.origins import layer_location
from workbench.compat.keras_private import all_layers
from workbench.compat.libraries import is_a, library_of, weights_of
from workbench.config.pins import is_cpu
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.diagnose.worker.inspection import ModelSettings
from workbench.results.finding_kinds import FindingKind
from workbench.worker.source_lines import calls_of

SLOW_SETTING = FindingKind("slow_setting", "a slow setting", "warning")

_LARGE_TABLE = 1_000_000  # parameters
_FEW_ROWS = 0.1  # the share of a table's rows that a batch can touch
# What cuDNN's kernel needs of an LSTM or a GRU.
_CUDNN_ACTIVATIONS = {"activation": "tanh", "recurrent_activation": "sigmoid"}
_CUDNN_FLAGS = {"unroll": False, "use_bias": True, "reset_after": True, "use_cudnn": True}


@ModelSettings.rule(order=20)
def loop_reads_a_tensor(settings: ModelSettings) -> Iterator[Hypothesis]:
    setup = settings.setup
    if setup.workload.capabilities.has_fit or not setup.model.step.waits_at:
        return
    where = setup.model.step.waits_at
    on_cpu = is_cpu(setup.devices.names[0])
    ending = "; on this CPU it costs little." if on_cpu else "."
    yield hypothesis(
        SLOW_SETTING,
        setup.model.name,
        where,
        f"The loop reads a tensor's value in each step{in_brackets(where)}. On a GPU, Python then"
        f" waits for each step before it launches the next{ending}",
        change="# Keep the tensors, or a keras.metrics.Mean, and read them once in an epoch.",
        severity="info" if on_cpu else "warning",
    )


@ModelSettings.rule()
def unfused_recurrent_layer(settings: ModelSettings) -> Iterator[Hypothesis]:
    setup = settings.setup
    on_cpu = is_cpu(setup.devices.names[0])
    path = "cuDNN's fused kernel"
    if on_cpu:
        path = "its fused path: one product on a CPU, and cuDNN on a GPU"
    seen = set()
    for layer in all_layers(setup.model):
        recurrent = layer.forward_layer if is_a(layer, "layers.Bidirectional") else layer
        if layer in seen or not is_a(recurrent, "layers.LSTM", "layers.GRU"):
            continue
        seen.update(all_layers(layer))
        slow = ["recurrent_dropout"] if recurrent.recurrent_dropout else []
        if not on_cpu:
            slow += _against_cudnn(recurrent)
        if not slow:
            continue
        names = " and ".join(slow)
        where = layer_location(layer, setup.workload.origins)
        message = (
            f"{names} takes the {type(recurrent).__name__} `{layer.name}`{in_brackets(where)} off"
            f" {path}."
        )
        if set(slow) - {"unroll", "use_cudnn"}:
            message += " Removing that changes what is learnt, so no knob does it."
        instead = ", and use dropout= or a Dropout layer" if recurrent.recurrent_dropout else ""
        change = f"# Leave out {names}{instead}."
        yield hypothesis(SLOW_SETTING, layer.name, where, message, change=change)


def _against_cudnn(recurrent: Any) -> Iterator[str]:
    """Yield the names of the layer's arguments that rule cuDNN out."""
    for name, needed in _CUDNN_ACTIVATIONS.items():
        if getattr(recurrent, name) is not library_of(recurrent).activations.get(needed):
            yield name
    for name, flag in _CUDNN_FLAGS.items():
        if bool(getattr(recurrent, name, flag)) != flag:
            yield name


@ModelSettings.rule()
def float64(settings: ModelSettings) -> Iterator[Hypothesis]:
    workload = settings.setup.workload
    wide = [each for each in all_layers(settings.setup.model) if each.compute_dtype == "float64"]
    wide = [
        each for each in wide if not is_a(each, "Model") and (weights_of(each) or not each.built)
    ]
    if not wide:
        return
    first, *others = wide
    where = layer_location(first, workload.origins)
    change = 'dtype="float32"'
    if workload.description.settings.floatx == "float64":
        where = next(iter(calls_of(workload.origins, "set_floatx")), where)
        change = 'keras.config.set_floatx("float32")'
    compute = f"and {len(others)} more compute" if others else "computes"
    message = (
        f"`{first.name}` {compute} in float64{in_brackets(where)}, which is slower than float32, on"
        " most GPUs many times. float32 rounds more, which can change what is learnt."
    )
    yield hypothesis(SLOW_SETTING, first.name, where, message, change=change)


@ModelSettings.rule()
def dense_update_of_an_embedding(settings: ModelSettings) -> Iterator[Hypothesis]:
    setup = settings.setup
    optimizer = next(iter(optimizers_of(setup.model).values()), None)
    if optimizer is None:
        return
    if type(optimizer) is keras.optimizers.SGD and not (
        optimizer.momentum or optimizer.weight_decay
    ):
        return  # plain SGD updates only the rows that were used
    large = max(_LARGE_TABLE, (parameters_of(setup.model) or 0) / 2)
    for layer in all_layers(setup.model):
        is_table = isinstance(layer, keras.layers.Embedding) and layer.trainable
        if not is_table or layer.input_dim * layer.output_dim < large:
            continue
        batch = next(iter(setup.quick_batches()))
        inputs = batch[0] if isinstance(batch, tuple) else batch
        ids = sum(math.prod(part.shape) for part in tf.nest.flatten(inputs, expand_composites=True))
        if ids < _FEW_ROWS * layer.input_dim:
            where = layer_location(layer, setup.workload.origins)
            message = (
                f"{type(optimizer).__name__} updates all {layer.input_dim:,} rows of the Embedding"
                f" `{layer.name}`{in_brackets(where)} in each step, although a batch has only"
                f" {ids:,} values. A larger batch, a smaller vocabulary or plain SGD costs less,"
                " and each changes what is learnt."
            )
            yield hypothesis(SLOW_SETTING, layer.name, where, message)
