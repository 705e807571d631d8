"""Find the calls that made live objects by reading the cells or the file that ran: the kernel does not record them."""

import ast
import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from workbench.capture.origins import (
    Origins,
    Site,
    Stack,
    cell_label,
    imported_modules,
    source_text,
)
from workbench.capture.stages import METHODS, Stage, linked
from workbench.capture.watching import users_stack
from workbench.compat import keras_private
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.compat.libraries import is_a, outermost_layers
from workbench.compat.notebook import cell_history, typed_history

_DEEPEST = 200


@dataclass(frozen=True)
class _Statement:
    file: str
    node: ast.stmt

    def site(self, call: ast.Call) -> Site:
        return Site(self.file, call.func.end_lineno or call.lineno, end_of(call))

    @functools.cached_property
    def calls(self) -> list[ast.Call]:
        found = [node for node in ast.walk(self.node) if isinstance(node, ast.Call)]
        return sorted(found, key=lambda call: self.site(call).end)

    @functools.cached_property
    def extended(self) -> set[str]:
        """The variables on which the statement calls `compile`, `add` or `append`."""
        calls = (call for call in self.calls if callee(call) in {"compile", "add", "append"})
        return {getattr(getattr(call.func, "value", None), "id", "") for call in calls}

    @functools.cached_property
    def bound(self) -> set[str]:
        targets = getattr(self.node, "targets", None) or [getattr(self.node, "target", ast.Pass())]
        names = {
            part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)
        }
        return names | {getattr(self.node, "name", "")}


def end_of(node: ast.expr | ast.stmt) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def callee(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def argument(call: ast.Call, name: str, position: int | None) -> ast.expr | None:
    plain = not any(isinstance(value, ast.Starred) for value in call.args)
    if position is not None and plain and position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


# A loop's header, its statement, and the expression for its data.
LoopAt = tuple[Site, ast.stmt, Site | None]


def read_origins(
    model: ModelLike, x: Any, further: Sequence[str] = (), loop: LoopAt | None = None
) -> tuple[Origins, Any]:
    """The origins, and `x` with the sites of its stages. What the source does not tell stays unknown.

    `further` names files to keep besides those in which a part was made.
    """
    origins = Origins(trained=getattr(model, "train_function", None) is not None)
    try:
        return _read(replace(origins), model, x, further, loop) or (origins, x)
    except Exception as error:  # noqa: BLE001 - no source, however odd, may keep a snapshot from being taken
        return replace(origins, unread=f"{type(error).__name__}: {error}"), x


def subjects_of(call: ast.Call) -> tuple[ast.expr | None, ast.expr | None] | None:
    """What a call that hands over a training names for the model or step, and for the data."""
    if callee(call) == "fit":
        return getattr(call.func, "value", None), argument(call, "x", 0)
    names = {"Workbench": ("model", "x"), "from_step": ("step", "data")}.get(callee(call))
    return names and (argument(call, names[0], 0), argument(call, names[1], 1))


def _read(
    origins: Origins, model: ModelLike, x: Any, further: Sequence[str], loop: LoopAt | None
) -> tuple[Origins, Any] | None:
    if not (stack := users_stack(outside="fit")):
        return None
    fit = loop[0] if loop else stack[-1]
    origins.sources, ran = _ran_until((*stack[:-1], fit))
    name: ast.AST | None
    if loop:
        _, name, at = loop
        nodes = (part for each in (name, *(step.node for step in ran)) for part in ast.walk(each))
        data = next(
            (
                part
                for part in nodes
                if at and isinstance(part, ast.expr) and end_of(part) == at.end
            ),
            None,
        )
        ran.append(_Statement(fit.file, ast.Pass()))
    elif (call := _call_at(fit, ran)) and (subjects := subjects_of(call)):
        name, data = subjects
    else:
        return None

    origins.fit = fit
    if name is not None:
        making = _making_of(name, ran)
        origins.layers = _layer_sites(model, making)
        compiles = [
            (step, call) for step in making for call in step.calls if callee(call) == "compile"
        ]
        origins.compile = tuple(step.site(call) for step, call in compiles[-1:])
    if isinstance(x, Stage) and data is not None:
        x = _with_sites(x, list(_calls_behind(data, ran)))
    sites = [stack[-1] for stack in (origins.compile, *origins.layers.values()) if stack]
    sites += [stage.site for stage in x.chain() if stage.site] if isinstance(x, Stage) else []
    used = {fit.file, *(site.file for site in sites)}
    used |= {
        file
        for file in origins.sources
        if (cell_label(file) or file) in {cell_label(f) or f for f in further}
    }
    _add_surroundings(origins, used)
    return origins, x


def _add_surroundings(origins: Origins, used: set[str]) -> None:
    """Add what edits need besides the calls: the modules that may define values, and the cells as typed."""
    sources = origins.sources
    origins.background = frozenset(
        file for file in sources.keys() - used if "import " not in sources[file]
    )
    origins.cells = {file: label for file in sources if (label := cell_label(file))}
    typed = {f"cell {number}": text for number, text in enumerate(typed_history())}
    origins.typed = {file: typed[label] for file, label in origins.cells.items() if label in typed}
    origins.command_line = () if origins.cells else tuple(sys.argv[1:])
    origins.modules = imported_modules(sources.values())
    origins.sources = {file: source_text(file) for file in origins.modules.values()} | sources


def _ran_until(stack: Stack) -> tuple[dict[str, str], list[_Statement]]:
    """The sources, and the statements that led to the innermost call, also through the helpers that are running."""
    site = stack[-1]
    text = source_text(site.file)
    if len(stack) > 1 and (
        stack[-2].file == site.file or (cell_label(stack[-2].file) and cell_label(site.file))
    ):
        sources, ran = _ran_until(stack[:-1])
        functions = (
            node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)
        )
        running = [node for node in functions if node.lineno <= site.line <= (node.end_lineno or 0)]
        call = _call_at(stack[-2], ran)
        if call and running and getattr(call.func, "id", None) == running[-1].name:
            inside = [
                *_passed(running[-1], call, stack[-2].file),
                *_in_order(site.file, running[-1].body, site),
            ]
            return sources | {site.file: text}, [*ran[:-1], *inside]
    sources = (_earlier_cells(label) if (label := cell_label(site.file)) else {}) | {
        site.file: text
    }
    ran = []
    for file, source in sources.items():
        with contextlib.suppress(SyntaxError, ValueError):
            ran += _in_order(file, ast.parse(source).body, site if file == site.file else None)
    return sources, ran


def _call_at(site: Site, ran: list[_Statement]) -> ast.Call | None:
    return next(
        (call for last in ran[-1:] for call in last.calls if last.site(call).end == site.end), None
    )


def _passed(function: ast.FunctionDef, call: ast.Call, file: str) -> list[_Statement]:
    """An assignment for each parameter of `function`, of the argument that `call` passes for it."""
    given = (
        (each.arg, argument(call, each.arg, position))
        for position, each in enumerate(function.args.args)
    )
    return [
        _Statement(file, ast.Assign([ast.Name(name)], value))
        for name, value in given
        if value is not None
    ]


def _earlier_cells(label: str) -> dict[str, str]:
    number = int(label[5:]) if label[5:].isdigit() else 0
    return {
        f"<notebook cell {index}>": f"{text}\n"
        for index, text in enumerate(cell_history()[:number])
        if index
    }


def _in_order(file: str, body: list[ast.stmt], until: Site | None = None) -> list[_Statement]:
    """A body's simple statements and definitions, with blocks flattened, up to and including the call `until`."""
    found = []
    for node in body:
        if until and node.lineno > until.end[0]:
            break
        running = until and node.lineno <= until.line <= (node.end_lineno or 0)
        if not hasattr(node, "body") or (
            isinstance(node, ast.FunctionDef | ast.ClassDef) and not running
        ):
            found.append(_Statement(file, node))
            continue
        found += [
            _Statement(file, ast.Expr(item.context_expr)) for item in getattr(node, "items", [])
        ]
        found += _in_order(file, [*node.body, *getattr(node, "orelse", [])], until)
    return found


def _binding(name: str, ran: list[_Statement]) -> int | None:
    """The index of the statement that last bound a name."""
    return next((index for index in reversed(range(len(ran))) if name in ran[index].bound), None)


def _calls_behind(
    value: ast.expr, ran: list[_Statement], depth: int = 0, item: int | None = None
) -> Iterator[tuple[Site, ast.Call]]:
    """The chain of calls that gave a value in the last statement of `ran`, or one `item` of it; latest first."""
    if depth > _DEEPEST:
        return
    if isinstance(value, ast.Tuple) and item is not None and item < len(value.elts):
        yield from _calls_behind(value.elts[item], ran, depth + 1)
    elif isinstance(value, ast.Name) and (index := _binding(value.id, ran[:-1])) is not None:
        if isinstance(node := ran[index].node, ast.Assign | ast.AnnAssign) and node.value:
            unpacked = [
                getattr(part, "id", "")
                for part in getattr(getattr(node, "targets", [0])[0], "elts", [])
            ]
            item = unpacked.index(value.id) if value.id in unpacked else item
            yield from _calls_behind(node.value, ran[: index + 1], depth + 1, item)
    elif isinstance(value, ast.Call):
        index = _binding(value.func.id, ran) if isinstance(value.func, ast.Name) else None
        if index is not None and isinstance(function := ran[index].node, ast.FunctionDef):
            body = _in_order(ran[index].file, function.body)
            if isinstance(last := body[-1].node, ast.Return) and last.value:
                bound = _passed(function, value, ran[-1].file)
                yield from _calls_behind(last.value, [*ran[:-1], *bound, *body], depth + 1, item)
            return
        yield ran[-1].site(value), value
        if isinstance(value.func, ast.Attribute) and hasattr(tf.data.Dataset, value.func.attr):
            yield from _calls_behind(value.func.value, ran, depth + 1)


def _with_sites(pipeline: Stage, calls: list[tuple[Site, ast.Call]]) -> Stage:
    chain = pipeline.chain()
    for index, stage in reversed(list(enumerate(chain))):
        # A call that matches no stage stood in a branch that was not taken.
        if (
            found := next((at for at, (_, call) in enumerate(calls) if _made(call, stage)), None)
        ) is not None:
            chain[index], calls = replace(stage, site=calls[found][0]), calls[found + 1 :]
        elif calls and (len(calls) == 1 or index == 0):
            # A source, or a helper that makes several stages.
            chain[index] = replace(stage, site=calls[-1][0])
    return linked(chain)


def _made(call: ast.Call, stage: Stage) -> bool:
    given = argument(call, "map_func", 0) if stage.kind == "map" else None
    is_lambda = stage.label == "<lambda>"
    return callee(call) in METHODS.get(stage.kind, (stage.kind,)) and (
        is_lambda or not isinstance(given, ast.Lambda)
    )


def _making_of(model: ast.AST, ran: list[_Statement]) -> list[_Statement]:
    """The statements that the model's value depends on, and those that call its methods, in order."""
    chosen: set[int] = set()
    trees: list[tuple[ast.AST, int]] = [(model, len(ran) - 1)]
    while trees:
        tree, before = trees.pop()
        for name in {part.id for part in ast.walk(tree) if isinstance(part, ast.Name)}:
            if (index := _binding(name, ran[:before])) is None:
                continue
            later = [at for at in range(index, before) if name in ran[at].extended]
            new = {index, *later} - chosen
            chosen |= new
            trees += [(ran[at].node, at) for at in new]
    return [ran[index] for index in sorted(chosen)]


def _layer_sites(model: ModelLike, making: list[_Statement]) -> dict[str, Stack]:
    calls = [(step.site(call), call) for step in making for call in step.calls]
    layers = sorted(keras_private.all_layers(model), key=_creation_number)
    found: dict[str, Site] = {}
    outermost = [layer for layer in outermost_layers(model) if is_a(layer, "Model")]
    for layer in layers:
        alike = [other for other in layers if type(other) is type(layer)]
        names = {type(layer).__name__, *(("Model",) if layer in outermost else ())}
        if is_a(layer, "layers.InputLayer"):
            names.add("Input")
        name_arguments = [
            (site, argument(call, "name", None)) for site, call in calls if callee(call) in names
        ]
        makers = [(site, getattr(node, "value", None)) for site, node in name_arguments]
        taken = {name for _, name in makers}
        unnamed = [site for site, name in makers if not isinstance(name, str)]
        others = [other for other in alike if other.name not in taken]
        if named := [site for site, name in makers if name == layer.name]:
            found[layer.name] = named[-1]
        elif len(unnamed) in {1, len(others)}:
            found[layer.name] = unnamed[others.index(layer) % len(unnamed)]
    order = [site for site, _ in calls]
    # A subclass is made before the layers in its __init__, though they stand above its call.
    first = "" if type(model).__module__.startswith(("keras.", "tf_keras.")) else model.name
    oldest_first = sorted(found, key=lambda name: (name != first, order.index(found[name])))
    return {name: (found[name],) for name in oldest_first}


def _creation_number(layer: LayerLike) -> int:
    """Keras numbers the layers of a class as they are made."""
    suffix = layer.name.rpartition("_")[2]
    return int(suffix) if suffix.isdecimal() else 0
