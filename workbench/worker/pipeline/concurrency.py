"""Why the user's code must not run in several threads at once, or ahead of the training."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture import effects
from workbench.capture.building import build
from workbench.capture.stages import Stage
from workbench.compat import tensorflow_private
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
    if _parts_drawing_stages(stage, pipeline, script):
        return (
            f"the {stage.name} would let the stages before and after it draw from one generator at"
            " the same time"
        )
    if (reason := why_order_matters(stage, script)) or not stage.calls_python:
        return reason
    problem = _order_of_python(behaviour.of_stage(stage, _SECONDS), script)
    return problem and f"the {stage.name} {problem}"


def _parts_drawing_stages(stage: Stage, pipeline: Stage, script: ScriptFacts) -> bool:
    """A parallel map reads its input in a thread of its own."""
    earlier = set(stage.walk())
    reaches = {
        part: effects.reach_of(part.function)
        for part in pipeline.walk()
        if part.calls_python and part is not stage
    }
    drawing = [part for part, reach in reaches.items() if behaviour.named_generators(reach)]
    is_between = len({part in earlier for part in drawing}) == 2
    return is_between and (
        script.seeds_python or any(behaviour.names_seeding(reaches[part]) for part in drawing)
    )


def why_order_matters(stage: Stage, script: ScriptFacts) -> str | None:
    """Return why the results of a map's TensorFlow operations depend on the order of its calls."""
    problem = _order_of_operations(stage, script)
    return problem and f"the {stage.name} {problem}"


def why_one_worker(data: Any, script: ScriptFacts) -> str | None:
    """Return why a PyDataset must not get several threads."""
    if reason := why_whole_epochs(data, script):
        return reason
    problem = _order_of_python(behaviour.of_py_dataset(data, _SECONDS), script)
    return problem and f"`{name_of(data)}` {problem}"


def why_whole_epochs(data: Any, script: ScriptFacts) -> str | None:
    if script.steps_per_epoch and data.num_batches and script.steps_per_epoch < data.num_batches:
        return (
            f"with workers, Keras starts `{name_of(data)}` anew in each epoch, and steps_per_epoch"
            " covers only a part"
        )
    return None


def name_of(data: Any) -> str:
    return type(getattr(data, "sequence", data)).__name__


def _order_of_python(seen: Behaviour, script: ScriptFacts) -> str | None:
    if seen.reseeds:
        return "seeds a generator that all threads would share"
    if seen.kept:
        return f"keeps `{seen.kept}` from call to call, which threads would change under each other"
    return (
        _UNREPEATABLE if any(_is_seeded(each, seen, script) for each in seen.generators) else None
    )


def _is_seeded(generator: Any, seen: Behaviour, script: ScriptFacts) -> bool:
    if isinstance(generator, np.random.Generator):
        entropy = getattr(generator.bit_generator.seed_seq, "entropy", None)
        return not isinstance(entropy, int) or entropy < _FRESH_ENTROPY
    is_named = any(generator is value for value in seen.reach.values.values())
    return script.seeds_python or (is_named and generator in seen.own_generators)


def _order_of_operations(stage: Stage, script: ScriptFacts) -> str | None:
    draws = any(map(tensorflow_private.is_draw, stage.operations))
    assigns = any(
        name.startswith(("Assign", "ResourceScatter", "Rng")) for name in stage.operations
    )
    if draws and (script.seeds_tensorflow or _has_own_seed(stage)):
        return _UNREPEATABLE
    if not assigns:
        return None
    values = effects.reach_of(stage.function).values.values()
    layers = [part for value in values if is_a(value, "layers.Layer") for part in all_layers(value)]
    # Keras's random layers assign only the state of their generators.
    if any(
        isinstance(value, tf.Variable | tf.random.Generator | keras.random.SeedGenerator)
        for value in values
    ):
        return (
            "changes a variable or a generator in each call, which threads would do under each"
            " other"
        )
    is_seeded = script.seeds_python or any(
        getattr(layer, "seed", None) is not None for layer in layers
    )
    return _UNREPEATABLE if is_seeded else None


def _has_own_seed(stage: Stage) -> bool:
    """Whether an operation was given a seed, as two are that must draw alike for an image and its mask."""
    assert stage.input
    with tensorflow_private.graphs_seeded(None):
        graph = tensorflow_private.traced(stage.function, build(stage.input).element_spec)
    nodes = (
        node for node in tensorflow_private.nodes_of(graph) if tensorflow_private.is_draw(node.op)
    )
    return any("seed2" in node.attr and node.attr["seed2"].i for node in nodes)
