"""Each way to run a model, as a function from flat arrays to flat arrays."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.compat import optional
from workbench.compat.interfaces import ModelLike
from workbench.errors import WorkloadError
from workbench.questions.compress.record import Runtime
from workbench.questions.compress.worker.evaluator import Predict, in_chunks
from workbench.questions.compress.worker.examples import Arrays, Examples
from workbench.worker.knobs.xla import xla_obstacle


def in_tensorflow(runtime: Runtime, model: ModelLike, examples: Examples) -> Predict:
    def call(*inputs: Any) -> Any:
        return model(examples.packed(list(inputs)), training=False)

    def predict(*inputs: Any) -> Any:
        return model.predict(examples.packed(list(inputs)), batch_size=len(inputs[0]), verbose=0)

    if runtime == "xla" and (obstacle := xla_obstacle(model)):
        raise WorkloadError(f"{obstacle}. Use tf_function.")
    traced = tf.function(call, examples.specs(), autograph=False, jit_compile=runtime == "xla")
    return _on_arrays({"keras_predict": predict, "keras_call": call}.get(runtime, traced))


def in_saved_model(folder: Path) -> Predict:
    loaded = tf.saved_model.load(str(folder))
    return _on_arrays(
        lambda *inputs: loaded.serve(*inputs)
    )  # the closure keeps its variables alive


def _on_arrays(run: Callable[..., Any]) -> Predict:
    def predict(inputs: Arrays) -> Arrays:
        outputs = run(*map(tf.convert_to_tensor, inputs))
        return list(map(np.asarray, tf.nest.flatten(outputs)))

    return predict


def in_litert(model: bytes | Path, names: list[str]) -> Predict:
    load = optional.litert().Interpreter
    interpreter = load(str(model)) if isinstance(model, Path) else load(model_content=model)
    run = interpreter.get_signature_runner()
    outputs = [f"output_{place}" for place in range(len(run.get_output_details()))]
    takes_batches = run.get_input_details()[names[0]]["shape_signature"][0] == -1

    def predict(arrays: Arrays) -> Arrays:
        found = run(**dict(zip(names, arrays, strict=True)))
        return [found[name] for name in outputs]

    def one_at_a_time(arrays: Arrays) -> Arrays:
        return predict(arrays) if len(arrays[0]) == 1 else in_chunks(predict, arrays, 1)

    return predict if takes_batches else one_at_a_time
