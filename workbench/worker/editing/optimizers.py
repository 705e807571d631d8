"""Edit the call that makes the user's optimizer, or give `compile` another."""

import ast
from typing import Any

from workbench.capture.reading import argument, callee
from workbench.compat import keras_private
from workbench.config import Config
from workbench.worker.editing.definitions import Outside, spreads
from workbench.worker.editing.expressions import constructor
from workbench.worker.editing.model import Edits
from workbench.worker.editing.program import Call, Program
from workbench.worker.editing.source import At, nodes_of


def edit_own_optimizer(edits: Edits, own: Any, new: Any, written: Config) -> bool:
    """Change the optimizer where it is made, and return whether that was possible."""
    program, config = edits.program, edits.config
    found = _own_constructor(edits, own)
    if not found or program.origins.trained:  # an earlier training was not measured with the change
        return False
    source, call = found
    rate = keras_private.learning_rate_of(new)
    if config.optimizer:
        kept = argument(call, "learning_rate", 0)
        keeps_rate = kept and isinstance(config.optimizer, str) and config.learning_rate is None
        spelt_out = {"learning_rate": source.text(kept)} if kept and keeps_rate else {}
        source.replace(call, constructor(new, program.module("keras", source), spelt_out))
        if not keeps_rate:
            _remark_on_names(edits, call)
        return True
    if config.learning_rate is not None:
        if not isinstance(rate, float) or not isinstance(written.learning_rate, float):
            return False
        if _may_change_rate(program):
            return False
        source.set_argument(
            call, "learning_rate", 0, repr(config.learning_rate), was=written.learning_rate
        )
    if config.accumulate:
        source.set_argument(
            call, "gradient_accumulation_steps", None, repr(new.gradient_accumulation_steps)
        )
    return True


def replace_in_compile(edits: Edits, new: Any) -> bool:
    """Return whether the user's call of `compile` could take the new optimizer."""
    assert edits.compile
    source, call = edits.compile
    code = constructor(new, edits.program.module("keras", source))
    if given := argument(call, "optimizer", 0):
        source.replace(given, code)
        _remark_on_names(edits, given)
    elif call.args or spreads(call)[1:]:
        return False
    elif spreads(call):
        source.merge_key(spreads(call)[0], "optimizer", code)
        _remark_on_names(edits, spreads(call)[0], "the one in ")
    else:
        source.add_argument(call, "optimizer", code)
    return True


def _may_change_rate(program: Program) -> bool:
    """Whether the code sets an optimizer's rate once it is made, or loads one.

    The rate must then be set after that.
    """
    if any(next(program.calls_of(name), None) for name in ("load_weights", "restore", "set_value")):
        return True
    for source, node in nodes_of(program.sources):
        if isinstance(node, ast.Attribute) and node.attr in {"learning_rate", "lr"}:
            is_set = (
                isinstance(node.ctx, ast.Store)
                or getattr(source.scopes.parents[node], "attr", "") == "assign"
            )
            if is_set and ast.unparse(node.value) != "self":
                return True
    return False


def _remark_on_names(edits: Edits, replaced: ast.expr, within: str = "") -> None:
    called = {
        part
        for node in ast.walk(replaced)
        if isinstance(node, ast.Call)
        for part in ast.walk(node.func)
    }
    if any(isinstance(node, ast.Name) and node not in called for node in ast.walk(replaced)):
        edits.program.remarks.append(
            f"The new optimizer takes the place of {within}`{ast.unparse(replaced)}`."
        )


def _own_constructor(edits: Edits, own: Any) -> Call | None:
    """Return the call of Keras's class that makes the optimizer of this `compile`, and of no other."""
    assert edits.compile
    end = _optimizer_of(edits, edits.compile)
    if not (end and isinstance(end.node, ast.Call) and type(own).__module__.startswith("keras.")):
        return None
    others = [found for found in edits.program.calls_of("compile") if found != edits.compile]
    if callee(end.node) != type(own).__name__ or any(
        _optimizer_of(edits, other) == end for other in others
    ):
        return None
    return end.source, end.node


def _optimizer_of(edits: Edits, compiling: Call) -> At | None:
    definitions = edits.program.definitions
    try:
        passed = definitions.passed(*compiling, "optimizer", 0)
    except Outside:
        return None
    return definitions.trail(passed[0]).end if len(passed) == 1 else None
