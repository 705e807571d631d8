"""Each way to run a model, as a function from flat arrays to flat arrays."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.compat import optional
from workbench.compat.interfaces import ModelLike
from workbench.errors import WorkloadError
from workbench.questions.compress.record import Runtime
from workbench.questions.compress.worker.evaluator import Predict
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
    run = {"keras_predict": predict, "keras_call": call}.get(runtime, traced)
    return lambda inputs: list(
        map(np.asarray, tf.nest.flatten(run(*map(tf.convert_to_tensor, inputs))))
    )


def in_litert(model: bytes | Path, names: list[str]) -> Predict:
    load = optional.litert().Interpreter
    interpreter = load(str(model)) if isinstance(model, Path) else load(model_content=model)
    run = interpreter.get_signature_runner()
    outputs = [f"output_{place}" for place in range(len(run.get_output_details()))]
    inputs = run.get_input_details()

    def predict(arrays: Arrays) -> Arrays:
        found = run(**dict(zip(names, arrays, strict=True)))
        return [found[name] for name in outputs]

    def one_at_a_time(arrays: Arrays) -> Arrays:
        if len(arrays[0]) == 1:
            return predict(arrays)
        rows = [
            predict([array[row : row + 1] for array in arrays]) for row in range(len(arrays[0]))
        ]
        return [np.concatenate(parts) for parts in zip(*rows, strict=True)]

    return predict if inputs[names[0]]["shape_signature"][0] == -1 else one_at_a_time
