"""Find the calls that made live objects, by reading the cells or the file that ran.

The kernel does not record those calls.
"""

import ast
import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import tensorflow as tf

from workbench.capture.origins import (
    FoundLoop,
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
from workbench.compat.libraries import is_a, is_from_keras, outermost_layers
from workbench.compat.notebook import cell_history, typed_history

_DEEPEST = 200
N = TypeVar("N", bound=ast.AST)
_Subjects = tuple[ast.AST | None, ast.expr | None]  # the model and the data of a training
_Call = tuple[Site, ast.Call]


@dataclass(frozen=True)
class _Statement:
    file: str
    node: ast.stmt

    def site(self, call: ast.Call) -> Site:
        return Site(self.file, call.func.end_lineno or call.lineno, end_of(call))

    @functools.cached_property
    def calls(self) -> list[ast.Call]:
        return sorted(find_all(ast.Call, self.node), key=end_of)

    @functools.cached_property
    def extended(self) -> set[str]:
        """The variables on which the statement calls `compile`, `add` or `append`."""
        names = set()
        for call in self.calls:
            match call.func:
                case ast.Attribute(ast.Name(name), "compile" | "add" | "append"):
                    names.add(name)
        return names

    @functools.cached_property
    def bound(self) -> set[str]:
        """The names that the statement assigns to or defines."""
        targets = getattr(self.node, "targets", [getattr(self.node, "target", None)])
        return {getattr(self.node, "name", ""), *(name.id for name in find_all(ast.Name, *targets))}


def end_of(node: ast.expr | ast.stmt) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def find_all(kind: type[N], *roots: ast.AST | None) -> list[N]:
    """Return the nodes of this class in these trees."""
    return [node for root in roots if root for node in ast.walk(root) if isinstance(node, kind)]


def callee(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def argument(call: ast.Call, name: str, position: int | None) -> ast.expr | None:
    plain = not any(isinstance(value, ast.Starred) for value in call.args)
    if position is not None and plain and position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def read_origins(
    model: ModelLike, x: Any, further: Sequence[str], loop: FoundLoop | None
) -> tuple[Origins, Any]:
    """Return the origins, and `x` with the sites of its stages, as far as the source tells.

    `further` names files to keep besides those in which a part was made.
    """
    origins = Origins(trained=getattr(model, "train_function", None) is not None)
    try:
        return _read(replace(origins), model, x, further, loop) or (origins, x)
    except Exception as error:  # noqa: BLE001 - no source, however odd, may prevent a snapshot
        return replace(origins, unread=f"{type(error).__name__}: {error}"), x


def subjects_of(call: ast.Call) -> tuple[ast.expr | None, ast.expr | None] | None:
    """Return the model or step, and the data, if the call starts or hands over a training."""
    match callee(call):
        case "fit":
            return getattr(call.func, "value", None), argument(call, "x", 0)
        case "Workbench":
            return argument(call, "model", 0), argument(call, "x", 1)
        case "from_step":
            return argument(call, "step", 0), argument(call, "data", 1)
    return None


def _read(
    origins: Origins, model: ModelLike, x: Any, further: Sequence[str], loop: FoundLoop | None
) -> tuple[Origins, Any] | None:
    stack = users_stack(outside="fit")
    if not stack:
        return None
    origins.fit = fit = loop.header if loop else stack[-1]
    origins.sources, ran = _ran_until((*stack[:-1], fit))
    subjects: _Subjects | None = None
    if loop:
        subjects = _subjects_in(loop, ran)
        ran.append(_Statement(fit.file, ast.Pass()))  # stands for the call that a loop lacks
    elif handing_over := _call_at(fit, ran):
        subjects = subjects_of(handing_over)
    if not subjects:
        return None
    model_node, data_node = subjects
    sites = [fit]
    if model_node:
        calls = [
            (step.site(call), call) for step in _making_of(model_node, ran) for call in step.calls
        ]
        origins.layers = _layer_sites(model, calls)
        origins.compile = tuple(site for site, call in calls if callee(call) == "compile")[-1:]
        sites += itertools.chain(origins.compile, *origins.layers.values())
    if isinstance(x, Stage):
        if data_node:
            x = _with_sites(x, list(_calls_behind(data_node, ran)))
        sites += [stage.site for stage in x.chain() if stage.site]
    used = {site.file for site in sites}
    further_names = {cell_label(file) or file for file in further}
    used |= {file for file in origins.sources if (cell_label(file) or file) in further_names}
    _add_surroundings(origins, used)
    return origins, x


def _subjects_in(loop: FoundLoop, ran: list[_Statement]) -> _Subjects:
    """Return the loop, which stands for its model, and the expression for its data."""
    for node in find_all(ast.expr, loop.node, *(step.node for step in ran)):
        if loop.lines.data and end_of(node) == loop.lines.data.end:
            return loop.node, node
    return loop.node, None


def _add_surroundings(origins: Origins, used: set[str]) -> None:
    """Add what edits need besides: the modules that may define values, and the cells as typed."""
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
    """Return the sources, and the statements that led to the innermost call.

    They are followed through the helper functions that are running.
    """
    site = stack[-1]
    text = source_text(site.file)
    if len(stack) > 1 and _share_globals(stack[-2].file, site.file):
        caller = stack[-2]
        sources, ran = _ran_until(stack[:-1])
        running = [
            each for each in find_all(ast.FunctionDef, ast.parse(text)) if _holds(each, site)
        ]
        call = _call_at(caller, ran)
        if call and running and ast.unparse(call.func) == running[-1].name:
            sources[site.file] = text
            parameters = _passed(running[-1], call, caller.file)
            return sources, ran[:-1] + parameters + _in_order(site.file, running[-1].body, site)
    sources = _earlier_cells(site.file) | {site.file: text}
    ran = []
    for file, source in sources.items():
        with contextlib.suppress(SyntaxError, ValueError):
            ran += _in_order(file, ast.parse(source).body, site if file == site.file else None)
    return sources, ran


def _share_globals(file: str, other: str) -> bool:
    return file == other or bool(cell_label(file) and cell_label(other))


def _holds(node: ast.stmt, site: Site) -> bool:
    return node.lineno <= site.line <= end_of(node)[0]


def _call_at(site: Site, ran: list[_Statement]) -> ast.Call | None:
    calls = (call for last in ran[-1:] for call in last.calls)
    return next((call for call in calls if end_of(call) == site.end), None)


def _passed(function: ast.FunctionDef, call: ast.Call, file: str) -> list[_Statement]:
    """Return an assignment for each parameter of `function` that `call` passes an argument for."""
    return [
        _Statement(file, ast.Assign([ast.Name(parameter.arg)], value))
        for position, parameter in enumerate(function.args.args)
        if (value := argument(call, parameter.arg, position))
    ]


def _earlier_cells(file: str) -> dict[str, str]:
    number = (cell_label(file) or "").removeprefix("cell ")
    if not number.isdigit():
        return {}
    cells = enumerate(cell_history()[: int(number)])
    return {f"<notebook cell {index}>": f"{text}\n" for index, text in cells if index}


def _in_order(file: str, body: list[ast.stmt], until: Site | None = None) -> list[_Statement]:
    """Flatten a body into simple statements and definitions, up to and with the call `until`."""
    found = []
    for node in body:
        if until and node.lineno > until.end[0]:
            break
        is_running = until and _holds(node, until)
        is_definition = isinstance(node, ast.FunctionDef | ast.ClassDef) and not is_running
        if is_definition or not hasattr(node, "body"):
            found.append(_Statement(file, node))
            continue
        for item in getattr(node, "items", []):  # of a `with`
            found.append(_Statement(file, ast.Expr(item.context_expr)))
        found += _in_order(file, node.body + getattr(node, "orelse", []), until)
    return found


def _until_bound(name: str, ran: list[_Statement]) -> list[_Statement]:
    """Return the statements up to and with the last one that bound a name; none if none did."""
    for index in reversed(range(len(ran))):
        if name in ran[index].bound:
            return ran[: index + 1]
    return []


def _calls_behind(
    value: ast.expr, ran: list[_Statement], depth: int = 0, item: int | None = None
) -> Iterator[_Call]:
    """Yield the chain of calls that gave a value in the last statement of `ran`, latest first.

    With `item`, the value is a tuple, and only that item of it is followed.
    """
    if depth > _DEEPEST:
        return
    depth += 1
    if isinstance(value, ast.Tuple) and item is not None and item < len(value.elts):
        yield from _calls_behind(value.elts[item], ran, depth)
    elif isinstance(value, ast.Name):
        ran = _until_bound(value.id, ran[:-1])
        node = ran[-1].node if ran else None
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            unpacked = list(map(ast.unparse, getattr(target, "elts", [])))
            if value.id in unpacked:
                item = unpacked.index(value.id)
            yield from _calls_behind(node.value, ran, depth, item)
    elif isinstance(value, ast.Call):
        defining = _until_bound(ast.unparse(value.func), ran)
        function = defining[-1].node if defining else None
        if isinstance(function, ast.FunctionDef):
            body = _in_order(defining[-1].file, function.body)
            last = body[-1].node
            if isinstance(last, ast.Return) and last.value:
                parameters = _passed(function, value, ran[-1].file)
                yield from _calls_behind(last.value, ran[:-1] + parameters + body, depth, item)
            return
        yield ran[-1].site(value), value
        if isinstance(value.func, ast.Attribute) and hasattr(tf.data.Dataset, value.func.attr):
            yield from _calls_behind(value.func.value, ran, depth)


def _with_sites(pipeline: Stage, calls: list[_Call]) -> Stage:
    chain = pipeline.chain()
    for index, stage in reversed(list(enumerate(chain))):
        for at, (site, call) in enumerate(calls):
            if _made(call, stage):
                chain[index] = replace(stage, site=site)
                del calls[: at + 1]  # those that matched no stage stood in a branch not taken
                break
        else:
            if calls and (len(calls) == 1 or index == 0):
                # The call is of a source, or of a helper that makes several stages.
                chain[index] = replace(stage, site=calls[-1][0])
    return linked(chain)


def _made(call: ast.Call, stage: Stage) -> bool:
    maps_a_lambda = stage.kind == "map" and isinstance(argument(call, "map_func", 0), ast.Lambda)
    if maps_a_lambda and stage.label != "<lambda>":
        return False
    return callee(call) in METHODS.get(stage.kind, (stage.kind,))


def _making_of(model: ast.AST, ran: list[_Statement]) -> list[_Statement]:
    """Return the statements that the model depends on, and those that extend it, in order."""
    chosen: set[int] = set()
    trees = [(model, len(ran) - 1)]
    while trees:
        tree, before = trees.pop()
        for name in {each.id for each in find_all(ast.Name, tree)}:
            binding = len(_until_bound(name, ran[:before])) - 1
            if binding >= 0:
                extending = [at for at in range(binding, before) if name in ran[at].extended]
                for at in {binding, *extending} - chosen:
                    chosen.add(at)
                    trees.append((ran[at].node, at))
    return [ran[index] for index in sorted(chosen)]


def _layer_sites(model: ModelLike, calls: list[_Call]) -> dict[str, Stack]:
    """Match the layers with the calls of their classes: by their names, or else in order."""
    layers = sorted(keras_private.all_layers(model), key=_creation_number)
    found = {}
    for layer in layers:
        callees = {type(layer).__name__}
        if is_a(layer, "Model") and layer in outermost_layers(model):
            callees.add("Model")
        if is_a(layer, "layers.InputLayer"):
            callees.add("Input")
        named = {}
        unnamed = []
        for site, call in calls:
            if callee(call) in callees:
                match argument(call, "name", None):
                    case ast.Constant(str(name)):
                        named[name] = site
                    case _:
                        unnamed.append(site)
        others = [each for each in layers if type(each) is type(layer) and each.name not in named]
        if layer.name in named:
            found[layer.name] = named[layer.name]
        elif len(unnamed) in {1, len(others)}:
            found[layer.name] = unnamed[others.index(layer) % len(unnamed)]
    order = [site for site, _ in calls]
    # A subclass is made before the layers in its __init__, though they stand above its call.
    first = "" if is_from_keras(type(model)) else model.name
    oldest_first = sorted(found, key=lambda name: (name != first, order.index(found[name])))
    return {name: (found[name],) for name in oldest_first}


def _creation_number(layer: LayerLike) -> int:
    """Return the number in a layer's name: Keras numbers those of a class as they are made."""
    suffix = layer.name.rpartition("_")[2]
    return int(suffix) if suffix.isdecimal() else 0
