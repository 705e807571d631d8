"""The classes that are hooked while the user's code runs. Importing this imports no TensorFlow."""

from typing import Any

from workbench.compat.versions import private


def update_methods(library: Any) -> list[tuple[type, str]]:
    """List the classes and methods through which all updates of this Keras's optimizers go."""
    base = library.optimizers.Optimizer
    if library.__name__ == "keras":
        return [(base, "apply")]
    return [(base, "apply_gradients"), (library.optimizers.legacy.Optimizer, "apply_gradients")]


def variable_class() -> Any:
    """Return the class of what `tf.Variable(...)` gives."""
    return private("tensorflow.python.ops.resource_variable_ops:ResourceVariable")


def lifted_variable_class() -> Any:
    """Return the class whose methods a variable has that was made within a `tf.function`."""
    return private("tensorflow.python.ops.resource_variable_ops:BaseResourceVariable")


def function_class() -> Any:
    """Return the class of what `tf.function(...)` gives."""
    return private("tensorflow.python.eager.polymorphic_function.polymorphic_function:Function")


def shuffle_class() -> Any:
    return private("tensorflow.python.data.ops.shuffle_op:_ShuffleDataset")
