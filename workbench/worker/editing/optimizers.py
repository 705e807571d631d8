"""Edit the call that makes the user's optimizer, or give `compile` another."""

import ast
from typing import Any

from workbench.capture.loops import syntax
from workbench.capture.reading import find_all
from workbench.compat import keras_private
from workbench.compat.interfaces import OptimizerLike
from workbench.config import Config
from workbench.worker.editing.definitions import Outside
from workbench.worker.editing.expressions import constructor
from workbench.worker.editing.model import Edits
from workbench.worker.editing.program import Program
from workbench.worker.editing.source import At, Call, nodes_of


def edit_own_optimizer(edits: Edits, own: OptimizerLike, new: Any, written: Config) -> bool:
    """Change the optimizer where it is made, and return whether that was possible.

    `written` has the user's own settings.
    """
    program = edits.program
    config = edits.config
    call = _call_that_makes(own, edits)
    if not call or program.origins.trained:  # an earlier training was not measured with the change
        return False
    if config.optimizer:
        rate = call.argument("learning_rate", 0)
        kept = {}
        if rate and isinstance(config.optimizer, str) and config.learning_rate is None:
            kept["learning_rate"] = call.source.text(rate)
        else:
            _remark_if_names_are_lost(program, call.node)
        call.source.replace(call.node, constructor(new, program.module("keras", call.source), kept))
        return True
    if config.learning_rate is not None:
        rates = keras_private.learning_rate_of(new), written.learning_rate
        has_a_schedule = not all(isinstance(rate, float) for rate in rates)
        if has_a_schedule or _may_change_rate(program):
            return False
        call.set_argument("learning_rate", 0, repr(config.learning_rate), written.learning_rate)
    if config.accumulate:
        steps = new.gradient_accumulation_steps
        call.set_argument("gradient_accumulation_steps", None, repr(steps))
    return True


def replace_in_compile(edits: Edits, new: OptimizerLike) -> bool:
    """Give the user's call of `compile` a new optimizer, and return whether that was possible."""
    assert edits.compile
    source, call = edits.compile
    code = constructor(new, edits.program.module("keras", source))
    options = syntax.double_starred_arguments(call)
    if given := edits.compile.argument("optimizer", 0):
        source.replace(given, code)
        _remark_if_names_are_lost(edits.program, given)
    elif call.args or len(options) > 1:  # it is not known which of them holds the optimizer
        return False
    elif options:
        source.merge_key(options[0], "optimizer", code)
        _remark_if_names_are_lost(edits.program, options[0], "the one in ")
    else:
        source.add_argument(call, "optimizer", code)
    return True


def _may_change_rate(program: Program) -> bool:
    """Return whether the code sets or loads a learning rate, which would undo an earlier edit."""
    if any(program.calls_of("load_weights", "restore", "set_value")):
        return True
    for at in nodes_of(program.sources):
        if isinstance(at.node, ast.Attribute) and at.node.attr in {"learning_rate", "lr"}:
            is_set = syntax.is_stored(at.node) or getattr(at.parent, "attr", "") == "assign"
            if is_set and ast.unparse(at.node.value) != "self":
                return True
    return False


def _remark_if_names_are_lost(program: Program, replaced: ast.expr, within: str = "") -> None:
    """Say so if the replaced code reads variables, which then no longer have an effect."""
    functions = syntax.nodes_in(*(call.func for call in syntax.calls_in(replaced)))
    if not functions.issuperset(find_all(ast.Name, replaced)):
        code = ast.unparse(replaced)
        program.remarks.append(f"The new optimizer takes the place of {within}`{code}`.")


def _call_that_makes(optimizer: OptimizerLike, edits: Edits) -> Call | None:
    """Return the call of Keras's class that makes the optimizer, if no other `compile` gets it."""
    assert edits.compile
    program = edits.program
    cls = type(optimizer)
    made = _optimizer_of(program, edits.compile)
    if not (made and syntax.is_call_of(made.node, cls.__name__)):
        return None
    others = [call for call in program.calls_of("compile") if call != edits.compile]
    is_shared = any(_optimizer_of(program, other) == made for other in others)
    if is_shared or not cls.__module__.startswith("keras."):
        return None
    return Call(made.source, made.node)


def _optimizer_of(program: Program, compiling: Call) -> At | None:
    try:
        passed = program.definitions.passed(*compiling, "optimizer", 0)
    except Outside:
        return None
    return program.definitions.trail(passed[0]).end if len(passed) == 1 else None
