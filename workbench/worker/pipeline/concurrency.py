"""Why the user's code must not run in several threads at once, or ahead of the training."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture import effects
from workbench.capture.building import build
from workbench.capture.stages import Stage
from workbench.compat import image_flows, tensorflow_private
from workbench.compat.keras_private import all_layers
from workbench.compat.libraries import is_a
from workbench.worker.pipeline import behaviour
from workbench.worker.pipeline.behaviour import Behaviour
from workbench.worker.pipeline.variation import changing_input
from workbench.worker.script_facts import ScriptFacts

_SECONDS = 0.08
_UNREPEATABLE = (
    "draws from a seeded generator, whose numbers threads would take in another order in each run"
)
_FRESH_ENTROPY = 2**64  # NumPy takes 128 bits from the system, and nobody types so long a seed


def why_not_ahead(pipeline: Stage, script: ScriptFacts) -> str | None:
    """Return why no element may be made before the step that needs it.

    No buffer outlasts a whole pass.
    """
    if not (script.steps_per_epoch or script.has_batch_callbacks):
        return None
    for stage in pipeline.walk():
        if reason := changing_input(stage, script.changing):
            return f"{reason}, and batches that are prepared ahead would miss the change"
    return None


def why_serial(stage: Stage, pipeline: Stage, script: ScriptFacts) -> str | None:
    """Return why the calls of a map must not overlap."""
    if _is_between_draws(stage, pipeline, script):
        return (
            f"the {stage.name} would let the stages before and after it draw from one generator at"
            " the same time"
        )
    reason = why_order_matters(stage, script)
    if reason or not stage.calls_python:
        return reason
    return _why_python_needs_order(f"the {stage.name}", behaviour.of_stage(stage, _SECONDS), script)


def _is_between_draws(stage: Stage, pipeline: Stage, script: ScriptFacts) -> bool:
    """Tell whether stages before and after it draw from a seeded generator.

    A parallel map reads its input in a thread of its own, so they would draw at the same time.
    """
    earlier = set(stage.walk())
    sides = set()
    is_seeded = script.seeds_python
    for part in pipeline.walk():
        if part.calls_python and part is not stage:
            reach = effects.reach_of(part.function)
            if behaviour.named_generators(reach):
                sides.add(part in earlier)
                is_seeded |= behaviour.names_seeding(reach)
    return len(sides) == 2 and is_seeded


def why_order_matters(stage: Stage, script: ScriptFacts) -> str | None:
    """Return why the results of a map's TensorFlow operations depend on the order of its calls."""
    unrepeatable = f"the {stage.name} {_UNREPEATABLE}"
    draws = any(map(tensorflow_private.is_draw, stage.operations))
    if draws and (script.seeds_tensorflow or _has_own_seed(stage)):
        return unrepeatable
    if not any(name.startswith(("Assign", "ResourceScatter", "Rng")) for name in stage.operations):
        return None
    values = effects.reach_of(stage.function).values.values()
    stateful = tf.Variable | tf.random.Generator | keras.random.SeedGenerator
    if any(isinstance(value, stateful) for value in values):
        return (
            f"the {stage.name} changes a variable or a generator in each call, which threads would"
            " do under each other"
        )
    # Keras's random layers assign only the state of their generators.
    layers = [part for value in values if is_a(value, "layers.Layer") for part in all_layers(value)]
    if script.seeds_python or any(getattr(layer, "seed", None) is not None for layer in layers):
        return unrepeatable
    return None


def why_one_worker(data: Any, script: ScriptFacts) -> str | None:
    """Return why a PyDataset must not get several threads."""
    return _why_each_pass_is_cut(data, script) or _why_python_needs_order(
        f"`{name_of(data)}`", behaviour.of_py_dataset(data, _SECONDS), script
    )


def why_whole_epochs(data: Any, script: ScriptFacts) -> str | None:
    """Return why a PyDataset must not get processes, which Keras starts anew in each epoch."""
    if image_flows.is_cached(data):
        return "each epoch's processes would start with an empty cache of images"
    return _why_each_pass_is_cut(data, script)


def _why_each_pass_is_cut(data: Any, script: ScriptFacts) -> str | None:
    if script.steps_per_epoch and data.num_batches and script.steps_per_epoch < data.num_batches:
        return (
            f"with workers, Keras starts `{name_of(data)}` anew in each epoch, and steps_per_epoch"
            " covers only a part"
        )
    return None


def name_of(data: Any) -> str:
    return type(getattr(data, "sequence", data)).__name__


def _why_python_needs_order(subject: str, seen: Behaviour, script: ScriptFacts) -> str | None:
    if seen.reseeds:
        return f"{subject} seeds a generator that all threads would share"
    if seen.kept:
        return (
            f"{subject} keeps `{seen.kept}` from call to call, which threads would change under"
            " each other"
        )
    if any(_is_seeded(each, seen, script) for each in seen.generators):
        return f"{subject} {_UNREPEATABLE}"
    return None


def _is_seeded(generator: Any, seen: Behaviour, script: ScriptFacts) -> bool:
    if isinstance(generator, np.random.Generator):
        entropy = getattr(generator.bit_generator.seed_seq, "entropy", None)
        return not isinstance(entropy, int) or entropy < _FRESH_ENTROPY
    is_named = any(generator is value for value in seen.reach.values.values())
    return script.seeds_python or (is_named and generator in seen.own_generators)


def _has_own_seed(stage: Stage) -> bool:
    """Tell whether an operation has a seed, as have two that draw alike for image and mask."""
    assert stage.input
    with tensorflow_private.graphs_seeded(None):
        graph = tensorflow_private.traced(stage.function, build(stage.input).element_spec)
    return any(
        tensorflow_private.is_draw(node.op) and "seed2" in node.attr and node.attr["seed2"].i
        for node in tensorflow_private.nodes_of(graph)
    )
