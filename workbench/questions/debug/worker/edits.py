"""The edits of the user's source that remedies share.

Each raises `NoEdit` where the source has no place for it.
"""

import ast
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from workbench.capture.origins import cell_label
from workbench.capture.reading import argument, callee
from workbench.compat.interfaces import LayerLike
from workbench.config import Config
from workbench.protocol.patch import Patch
from workbench.worker.editing.definitions import Outside
from workbench.worker.editing.model import Edits
from workbench.worker.editing.program import Call, Program
from workbench.worker.editing.source import At, Source
from workbench.worker.setup import Setup

Edit = Callable[[Edits], None]
_ACTIVATION_LAYERS = {"Softmax", "ReLU"}


class NoEdit(Exception):
    """Its text is the reason, to follow "since"."""


def patch_of(setup: Setup, edit: Edit) -> Patch:
    origins = setup.workload.origins
    program = setup.new_program()
    edits = Edits(program, setup.model, Config())
    edit(edits)
    edits.finish()
    if any(map(cell_label, origins.sources)) and not origins.typed_cell:
        program.remarks.append(
            "Then run the cells again, from the one that makes the model or the first that changed."
        )
    patch = program.text()
    if patch.needs_a_hand or not patch.changes_something:
        raise NoEdit("what has to change is not written out in your Python")
    if origins.script and not patch.sources:
        raise NoEdit("your call of fit was not found in the script")
    return patch


def source_of(program: Program, file: str) -> Source | None:
    """A cell that has run goes by two file names."""
    label = cell_label(file)
    same = (
        each
        for each in program.sources
        if each.file == file or (label and cell_label(each.file) == label)
    )
    return next(same, None)


def require_new_weights(edits: Edits) -> None:
    """For an edit that only acts on a model which starts from its initializers."""
    program = edits.program
    loaders = ("load_weights", "set_weights", "load_model", "restore")
    if program.origins.trained or any(next(program.calls_of(name), None) for name in loaders):
        raise NoEdit("the model starts from weights that were trained or loaded")


def _maker(edits: Edits, layer: LayerLike, changing: Sequence[Any]) -> Call:
    """Return the call of Keras's class that makes this layer, and none but those that are `changing` with it."""
    stacks = edits.program.origins.layers
    site = stacks.get(layer.name, (None,))[-1]
    found = edits.program.call(site)
    if not (
        found
        and callee(found[1]) == type(layer).__name__
        and type(layer).__module__.startswith("keras.")
    ):
        raise NoEdit(f"no call of a Keras layer in your source makes `{layer.name}`")
    if {name for name, stack in stacks.items() if stack[-1] == site} - {
        each.name for each in changing
    }:
        raise NoEdit(f"the line that makes `{layer.name}` makes other layers too")
    return found


def set_on_layers(edits: Edits, layers: Sequence[Any], name: str, value: str) -> None:
    """Give each of these layers the string `value` for its argument `name`."""
    for layer in layers:
        _set_on_layer(edits, layer, layers, name, f'"{value}"')


def _set_on_layer(
    edits: Edits, layer: LayerLike, changing: Sequence[Any], name: str, code: str
) -> None:
    source, call = _maker(edits, layer, changing)
    parameters = list(inspect.signature(type(layer).__init__).parameters)[1:]
    if name not in parameters:
        raise NoEdit(f"`{layer.name}` takes no {name}")
    source.set_argument(call, name, parameters.index(name), code)


def set_last_activation(edits: Edits, layer: LayerLike, old: str, new: str | None) -> None:
    """`old` is the activation that the graph shows at the layer's end; empty for none."""
    kind = type(layer).__name__
    if kind in _ACTIVATION_LAYERS:
        source, call = _maker(edits, layer, [layer])
        kept = [
            f"{name}={source.text(given)}"
            for name in ("name", "dtype")
            if (given := argument(call, name, None))
        ]
        made, arguments = ("Activation", [f'"{new}"', *kept]) if new else ("Identity", kept)
        source.replace(
            call, f"{edits.program.module('keras', source)}.layers.{made}({', '.join(arguments)})"
        )
        return
    own = getattr(getattr(layer, "activation", None), "__name__", None)
    if own != (old or "linear") or hasattr(layer, "recurrent_activation"):
        raise NoEdit(f"the output's activation is no argument of `{layer.name}`")
    if new or kind == "Activation":
        _set_on_layer(edits, layer, [layer], "activation", f'"{new or "linear"}"')
    else:
        _set_on_layer(edits, layer, [layer], "activation", "None")


def _given_loss(edits: Edits, place: int) -> At:
    """Return what the user's `compile` has for the loss of the output at this place."""
    unknown = NoEdit("the loss is not written out in a call of compile")
    if not edits.compile:
        raise unknown
    definitions = edits.program.definitions
    try:
        passed = definitions.passed(*edits.compile, "loss", 1)
    except Outside:
        raise unknown from None
    if len(passed) != 1:
        raise unknown
    names = list(getattr(edits.model, "output_names", None) or [""])
    source, node = definitions.trail(passed[0]).end or passed[0]
    if isinstance(node, ast.List | ast.Tuple) and len(node.elts) == len(names):
        return At(source, node.elts[place])
    if isinstance(node, ast.Dict) and place < len(names):
        by_name = {
            getattr(key, "value", None): value
            for key, value in zip(node.keys, node.values, strict=True)
        }
        if names[place] in by_name:
            return At(source, by_name[names[place]])
    if names[1:] or isinstance(edits.model.loss, dict | list | tuple):
        raise NoEdit("this output has no loss of its own in the call of compile")
    return passed[0]


def set_loss(edits: Edits, place: int, name: str) -> None:
    source, node = _given_loss(edits, place)
    assert isinstance(node, ast.expr)
    source.replace(node, f'"{name}"')


def give_logits_to(edits: Edits, place: int, loss: Any, class_name: str) -> None:
    """Set `from_logits` where the loss is made.

    A name or a function takes no argument, so it becomes an object.
    """
    program = edits.program
    position = list(inspect.signature(type(loss).__init__).parameters)[1:]
    if not edits.compile:
        made = list(program.calls_of(class_name))
        if len(made) != 1 or "from_logits" not in position:
            raise NoEdit("no single call in your source makes the loss")
        made[0][0].set_argument(made[0][1], "from_logits", position.index("from_logits"), "True")
        return
    given = _given_loss(edits, place)
    end = program.definitions.trail(given).end
    if (
        end
        and isinstance(end.node, ast.Call)
        and callee(end.node) == type(loss).__name__ == class_name
    ):
        end.source.set_argument(end.node, "from_logits", position.index("from_logits"), "True")
    elif type(loss).__name__ != class_name or (end and isinstance(end.node, ast.Constant)):
        assert isinstance(given.node, ast.expr)
        keras_name = program.module("keras", given.source)
        given.source.replace(given.node, f"{keras_name}.losses.{class_name}(from_logits=True)")
    else:
        raise NoEdit("no call in your source makes the loss")


def before_compile(edits: Edits) -> tuple[Source, ast.stmt, str]:
    """Return the statement that compiles the model, with its source and the model's variable there."""
    if edits.compile:
        source, call = edits.compile
        model = getattr(call.func, "value", None)
        statement = source.scopes.statement_of(call)
        if isinstance(model, ast.Name) and getattr(statement, "value", None) is call:
            return source, statement, model.id
    raise NoEdit("no statement of the form model.compile(...) was found")
