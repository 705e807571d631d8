"""An exception from what a graph or XLA cannot do, and any that no other rule explains."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workbench.capture.origins import definition
from workbench.compat import tensorflow_private
from workbench.config import Config, changed
from workbench.protocol.rules import Hypothesis
from workbench.results.finding_kinds import FindingKind
from workbench.worker.explain import BY_A_KNOB, Culprit, RaisedError

GRAPH_ERROR = FindingKind("graph_error", "an error in the graph", quiz_answer="the graph")
_ADVICE = {
    r"indices\[[\d,]*\] = -?\d+ is not in": "Give the Embedding an input_dim above the largest id.",
    r"as a Python `?bool|[Ii]terating over a symbolic|cannot be interpreted as an integer": (
        "Python cannot branch or loop on a tensor in a traced step: use keras.ops.where, cond or"
        " fori_loop."
    ),
    r"singleton tf.Variables|variables on a non-first call|cannot add new elements of state": (
        "Make variables and layers once, in __init__ or build, and not in call or train_step."
    ),
    r"has no attribute 'numpy'|convert a symbolic tf.Tensor": (
        "A traced tensor has no value yet: use keras.ops in the place of NumPy."
    ),
    r"No gradients provided": (
        "Compute the loss from the model's output, by differentiable operations."
    ),
}


@RaisedError.rule(order=20)
def known_mistake(raised: RaisedError) -> Iterator[Hypothesis]:
    for pattern, advice in _ADVICE.items():
        if raised.says(pattern):
            yield _graph_error(raised, advice)


@RaisedError.rule(order=100)
def any_other_error(raised: RaisedError) -> Iterator[Hypothesis]:
    knobs = raised.config.to_dict()
    if _is_from_xla(raised.error):
        advice = "XLA cannot compile this step: try xla=False."
        yield _graph_error(raised, advice, changed(raised.config, xla=False))
    elif knobs:
        advice = f"Unless the code as written fails too, try without {' or '.join(knobs)}."
        yield _graph_error(raised, advice)
    else:
        yield _graph_error(raised, "Fix this error, and make a new Workbench.")


def _graph_error(raised: RaisedError, advice: str, fix: Config | None = None) -> Hypothesis:
    function = _users_xla_function(raised.error)
    if function:
        raised = replace(raised, culprit=Culprit(None, function.__name__, definition(function)))
        fix = None
        advice = (
            f"Your own jit_compile=True on `{function.__name__}` asks for XLA, whatever the knob"
            " xla says. Remove it there, or move what XLA lacks out of that function."
        )
    # An optimizer meets an unknown variable if `trainable` changed without a new `compile`.
    may_be_symptom = raised.says("Unknown variable")
    return raised.explained(GRAPH_ERROR, advice, fix=fix, may_be_symptom=may_be_symptom)


def _is_from_xla(error: BaseException) -> bool:
    return bool(re.search("XLA|tf2xla", str(error)))


def _users_xla_function(error: BaseException) -> Any:
    """Return the user's own `tf.function(jit_compile=True)` that XLA could not compile, if any."""
    if not _is_from_xla(error):
        return None
    names = re.findall(r"__(?:inference|forward)_(?:_+backward_)?(\w+?)_\d+", str(error))
    for function in tensorflow_private.functions_compiled_by_xla():
        is_users = definition(function) and not hasattr(function, BY_A_KNOB)
        if is_users and function.__name__.strip("<>") in names:
            return function
    return None
