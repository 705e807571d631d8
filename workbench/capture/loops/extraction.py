"""Make a `LoopStep` of a running loop.

Its statements are compiled anew, and keep their file and their lines.
"""

import ast
import copy
import linecache
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from workbench.capture.loops import statements, syntax
from workbench.capture.loops.reach import Reach, holds_variables
from workbench.capture.loops.running_loop import RunningLoop, rounds_of, space_of, value_in
from workbench.capture.loops.step import (
    LOSS_NAME,
    Core,
    Groups,
    LoopStep,
    name_of,
    names_in,
    returned_names,
)
from workbench.capture.loops.step_model import StepModel, is_eager, reachable_layers
from workbench.capture.origins import EXTRACT, LoopLines, Site, place, source_text
from workbench.capture.reading import callee, end_of
from workbench.errors import WorkloadError

_CORES, _BATCH, _INDEX = "_cores", "_batch", "_index"
_EXTRACTED = "train_step"


@dataclass(frozen=True)
class TakenLoop:
    model: StepModel
    arguments: dict[str, Any]  # those of `fit` that stand for it
    lines: LoopLines
    left_out: dict[str, str]
    remarks: list[str]


def take(loop: RunningLoop) -> TakenLoop:
    return _Extraction(loop).taken()


class _Replacing(ast.NodeTransformer):
    """Works on a copy, in which the nodes are found by their places."""

    def __init__(self, new: Sequence[tuple[ast.expr, ast.expr]]) -> None:
        self._new = {self._key(old): other for old, other in new}

    @staticmethod
    def _key(node: ast.AST) -> tuple[Any, ...]:
        return ast.dump(node), *(getattr(node, name, None) for name in ("lineno", "col_offset"))

    def visit(self, node: ast.AST) -> Any:
        other = self._new.get(self._key(node)) if hasattr(node, "lineno") else None
        return self.generic_visit(node) if other is None else _placed(copy.deepcopy(other), node)

    def of(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        return [self.visit(copy.deepcopy(statement)) for statement in block]


def _placed(new: Any, old: ast.AST) -> Any:
    for part in ast.walk(new):
        ast.copy_location(part, old)
    return new


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _Extraction:
    def __init__(self, loop: RunningLoop) -> None:
        self.loop, self.file, frame = loop, loop.site.file, loop.frames[-1].frame
        self.globals, self.locals = (
            frame.f_globals,
            {} if frame.f_locals is frame.f_globals else dict(frame.f_locals),
        )
        # The body's; its functions must see what it sets.
        self.space = loop.space if self.locals else self.globals
        self.own_loops = syntax.loops_among(loop.places)
        self.calls = statements.core_calls(loop)
        self.span = [] if self.calls else statements.core_span(loop)
        self.parameters, self.results = self._interface()
        self.body = list(loop.node.body)
        if self.span:
            self.cores = [self._extracted_core()]
            call = syntax.call_text(_EXTRACTED, self.parameters, self.results)
            at = self.body.index(self.span[0])
            self.body[at : at + len(self.span)] = [_placed(ast.parse(call).body[0], self.span[0])]
            self.core_calls = [
                part for part in ast.walk(self.body[at]) if isinstance(part, ast.Call)
            ]
        else:
            self.cores, self.core_calls = list(map(self._called_core, self.calls)), self.calls

    def taken(self) -> TakenLoop:
        loop, pruning = (
            self.loop,
            statements.Pruning(self.loop, [*self.core_calls, self.loop.batch]),
        )
        reaching = Reach.of([*self.span, *self.calls], loop.space)
        body = pruning.of(self.body, set(reaching.outer_names))
        is_trivial = len(body) == 1 and getattr(body[0], "value", None) is self.core_calls[0]
        is_trivial &= set(
            syntax.stored([*self.own_loops[:-1], *filter(None, [loop.number])])
        ).isdisjoint(set(syntax.loaded(body)) - set(syntax.stored([loop.batch])))
        used = [*self.span, *body]
        line = statements.value_read_at(body)
        step = LoopStep(
            tuple(self.cores),
            self._function(body),
            self._why_no_groups(body, pruning, reaching) or self._groups(body),
            self._uses(used),
            frozenset(
                part.attr
                for node in used
                for part in ast.walk(node)
                if isinstance(part, ast.Attribute)
            ),
            self._begin_epoch(body),
            self._rebound(),
            not is_trivial,
            (self.file, line) if line else None,
            reachable_layers(loop.reach, loop.space),
        )
        span = (
            (syntax.start_of(self.span[0]), syntax.start_of(self.span[-1])) if self.span else None
        )
        sites = tuple(Site(self.file, call.lineno, end_of(call)) for call in self.calls)
        lines = LoopLines(loop.data, sites, span, self.parameters, self.results)
        epochs, remarks = self._epochs()
        arguments = {"x": loop.dataset, "epochs": epochs, "steps_per_epoch": loop.steps}
        if pruning.left_out:
            remarks.append(
                f"A burst leaves out {self._places(pruning.left_out)}, which may write, send or"
                " read other data."
            )
        if pruning.leaves_at:
            remarks.append(
                f"The loop can end early, at {self._places(pruning.leaves_at)}. A burst goes on."
            )
        return TakenLoop(StepModel(step), arguments, lines, self._left_out(pruning), remarks)

    def _uses(self, used: list[ast.stmt]) -> dict[str, Any]:
        batch = self.loop.batch
        of_the_data = (
            syntax.loaded([batch]) if isinstance(batch, ast.Call) else syntax.stored([batch])
        )
        return {
            name: self.loop.space[name]
            for name in syntax.read_first(used, of_the_data)
            if name in self.loop.space
        }

    def _places(self, lines: Sequence[int]) -> str:
        first, *more = sorted(set(lines))
        return place(self.file, first) + (
            f" and line{'s' * bool(more[1:])} {', '.join(map(str, more))}" if more else ""
        )

    def _holds_a_core(self, statement: ast.stmt) -> bool:
        return any(part in self.core_calls for part in ast.walk(statement))

    def _called_core(self, call: ast.Call) -> Core:
        function = value_in(call.func, self.loop.space)
        setting = (
            each
            for each in ast.walk(self.loop.node)
            if isinstance(each, ast.Assign) and each.value is call
        )
        named = next((names_in(each.targets[0]) for each in setting), ())
        own = returned_names(function)
        results = (
            named if any(map(LOSS_NAME.search, named)) and len(named) >= len(own) else own or named
        )
        is_plain = not any(isinstance(part, ast.Starred) for part in call.args) and all(
            k.arg for k in call.keywords
        )
        return Core(
            function,
            name_of(function),
            is_eager(Reach.of([call], self.loop.space, "python")),
            results,
            is_plain,
        )

    def _interface(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The parameters and the results of the function that the span makes."""
        if not self.span:
            return (), ()
        body, made = self.loop.node.body, syntax.stored(self.span)
        varying = {*self.locals, *syntax.stored(self.own_loops[:1])}
        parameters = [
            name
            for name in syntax.read_first(self.span)
            if name in varying and name not in self._inner_only()
        ]
        later = [statement for each in reversed(self.loop.places) for statement in each.later]
        read = {
            *syntax.read_first([*body[body.index(self.span[-1]) + 1 :], *later]),
            *syntax.read_first(self.own_loops[:1]),
        }
        read |= (
            set(syntax.read_first(body[body.index(self.span[-1]) + 1 :]))
            | Reach.of([*body, *later], self.loop.space).outer_names
        )
        return tuple(parameters), tuple(
            name for name in made if name in read or name in self._losses()
        )

    def _inner_only(self) -> set[str]:
        """Variables that the span sets under a condition, and that have no value before it."""
        before = self.loop.node.body[: self.loop.node.body.index(self.span[0])]
        return set(syntax.stored(self.span)) - {
            *self.loop.space,
            *syntax.stored([*before, self.loop.batch]),
        }

    def _losses(self) -> list[str]:
        calls = (
            part
            for statement in self.span
            for part in ast.walk(statement)
            if isinstance(part, ast.Call)
        )
        given = [
            call.args[0] for call in calls if callee(call) in {"gradient", "minimize"} and call.args
        ]
        names = [node.id for node in given if isinstance(node, ast.Name)]
        return list(dict.fromkeys(names)) or list(
            filter(LOSS_NAME.search, syntax.stored(self.span))
        )

    def _extracted_core(self) -> Core:
        """AutoGraph reads a function's source, so this one gets a text of its own."""
        first, last, file = self.span[0], self.span[-1], self.file + EXTRACT
        lines = source_text(self.file).encode().splitlines()[first.lineno - 1 : last.end_lineno]
        lines[-1] = lines[-1][: last.end_col_offset]
        before = lines[0][: first.col_offset]
        margin = before.removesuffix(before.lstrip()) or b" "
        # After a `;` or a `:`; a statement without effect keeps the columns as they are.
        if before.strip():
            lines[0] = (margin + b"0;").ljust(len(before)) + lines[0][first.col_offset :]
        header = ["\n"] * (first.lineno - 2) + [
            f"def {_EXTRACTED}({', '.join(self.parameters)}):\n"
        ]
        text = [
            *header,
            *(f"{line.decode()}\n" for line in lines),
            f"{margin.decode()}return {', '.join(self.results)}\n",
        ]
        if any(part is self.loop.batch for statement in self.span for part in ast.walk(statement)):
            raise self._not_taken("reads its batch in the midst of its training")
        try:
            code = compile("".join(text), file, "exec", dont_inherit=True)
        except SyntaxError as error:
            raise self._not_taken(
                f"has a body that cannot be made a function ({error.msg})"
            ) from error
        linecache.cache[file] = (sum(map(len, text)), None, text, file)
        function = types.FunctionType(_inner_code(code), self.globals)
        losses = self._losses()
        names = tuple(
            (
                "loss"
                if [name] == losses
                else name.replace("loss", "part")
                if len(losses) == 1
                else name
            )
            for name in self.results
        )
        return Core(
            function,
            "the loop",
            is_eager(Reach.of(self.span, self.loop.space, "python")),
            names,
            True,
        )

    def _not_taken(self, why: str) -> WorkloadError:
        return WorkloadError(
            f"The loop at {place(self.file, self.loop.node.lineno)} {why}. Write its step as a"
            " function, and call wb.Workbench.from_step(train_step, data, epochs=3)."
        )

    def _function(
        self,
        body: Sequence[ast.stmt],
        new: Sequence[tuple[ast.expr, ast.expr]] = (),
        takes_batch: bool = True,
    ) -> Any:
        loop = self.loop
        cores = [
            (call.func, _expression(f"{_CORES}[{at}]")) for at, call in enumerate(self.core_calls)
        ]
        from_next = isinstance(loop.batch, ast.Call)
        pairs = [] if from_next or not takes_batch else [(loop.batch, _BATCH)]
        pairs += (
            [(loop.number, f"{loop.numbers.start} + {loop.numbers.step} * {_INDEX}")]
            if loop.number
            else []
        )
        setting = [
            _placed(ast.Assign([copy.deepcopy(target)], _expression(text)), target)
            for target, text in pairs
        ]
        replacing = _Replacing(
            [*cores, *new, *([(loop.batch, _expression(_BATCH))] if from_next else [])]
        )
        # For `continue`.
        once = _placed(ast.parse(f"for {_INDEX} in ({_INDEX},): pass").body[0], loop.node)
        once.body = [*setting, *replacing.of(body)]
        return self._compiled(f"{_CORES}, {_BATCH}, {_INDEX}", [once], syntax.stored(once.body))

    def _compiled(self, parameters: str, body: list[ast.stmt], names: Sequence[str]) -> Any:
        declared = f"global {', '.join(names)}" if names else "pass"
        function = _placed(ast.parse(f"def loop({parameters}): {declared}").body[0], self.loop.node)
        function.body += body
        code = compile(
            ast.fix_missing_locations(ast.Module([function], [])),
            self.file,
            "exec",
            dont_inherit=True,
        )
        return types.FunctionType(_inner_code(code), self.space)

    def _why_no_groups(self, body: list[ast.stmt], pruning: statements.Pruning, core: Reach) -> str:
        """In groups, the rest of the body runs after the steps, and does not get their batches."""
        loop, call = self.loop, self.core_calls[0]
        is_for = (
            isinstance(loop.node, ast.For) and (header := syntax.header_of(loop.node)) is not None
        )
        if not (is_for and header and loop.data and loop.data.end == end_of(header.data)):
            return "the loop does not read straight from a dataset"
        if (
            len(self.core_calls) > 1
            or not self._holds_a_core(body[0])
            or any(syntax.blocks_of(body[0]))
        ):
            return "the loop does not begin with one step for each batch"
        if any(running is not loop.frames[-1] for running, _ in loop.outer_loops):
            return "the loop's function is called anew for each epoch"
        if lines := [*pruning.left_out, *pruning.leaves_at]:
            return f"{self._places(lines[:1])} would run too late"
        batch = set(syntax.stored([loop.batch]))
        if varying := [name for name in syntax.loaded([call]) if name in self._rebound() - batch]:
            return f"the step gets `{varying[0]}`, which the loop changes"
        rest = _Replacing([(call, _expression("None"))]).of(body)
        later = [statement for each in reversed(loop.places) for statement in each.later]
        if read := [name for name in syntax.read_first([*rest, *later]) if name in batch]:
            return f"`{read[0]}` is also read outside the step"
        trained = {id(value) for value in core.values.values() if holds_variables(value)}
        shared = [
            name
            for name, value in Reach.of(rest, loop.space).values.items()
            if id(value) in trained
        ]
        return f"the loop reads `{shared[0]}` between two steps" if shared else ""

    def _groups(self, body: list[ast.stmt]) -> Groups:
        call = self.core_calls[0]
        step = self._function([ast.copy_location(ast.Return(call), call)])
        return Groups(step, self._function(body, [(call, _expression(_BATCH))], takes_batch=False))

    def _rebound(self) -> frozenset[str]:
        inside = {id(part) for statement in self.span for part in ast.walk(statement)}
        parts = [
            part
            for node in (self.loop.node, *(each for _, each in self.loop.outer_loops))
            for part in ast.walk(node)
        ]
        set_ = [
            part
            for part in parts
            if id(part) not in inside and isinstance(getattr(part, "ctx", None), ast.Store)
        ]
        names = {part.id for part in set_ if isinstance(part, ast.Name)}
        names |= {f".{part.attr}" for part in set_ if isinstance(part, ast.Attribute)}
        names |= {
            name
            for part in set_
            if isinstance(part, ast.Subscript)
            for name in syntax.loaded([part.value])
        }
        return frozenset(names - {".learning_rate", ".lr"})  # these go into an optimizer's variable

    def _epochs(self) -> tuple[int | None, list[str]]:
        if not self.loop.outer_loops:
            return (1, []) if isinstance(self.loop.node, ast.For) else (None, [])
        running, outer = self.loop.outer_loops[0]
        if rounds := rounds_of(outer, space_of(running)):
            return len(rounds), []
        return None, [
            f"The number of epochs could not be read from {place(running.site.file, outer.lineno)}."
        ]

    def _begin_epoch(self, body: list[ast.stmt]) -> Any:
        """It counts the epoch, and empties what the user's code empties before the loop."""
        loop = self.loop
        if not loop.outer_loops:
            return None
        running, outer = loop.outer_loops[0]
        inner = (
            loop.places[[each.statement for each in loop.places].index(outer) + 1 :]
            if outer in self.own_loops
            else loop.places
        )
        before = [
            statement
            for each in inner
            for statement in each.block[: each.block.index(each.statement)]
        ]
        resets = [
            each
            for each in before
            if isinstance(each, ast.Assign) and self._starts_afresh(each.value)
        ]
        resets = [each for each in resets if set(syntax.stored([each])) & set(syntax.loaded(body))]
        name, rounds = (
            getattr(getattr(outer, "target", None), "id", ""),
            rounds_of(outer, space_of(running)),
        )
        if rounds and name in loop.space:
            resets.append(
                _placed(
                    ast.parse(f"{name} = {rounds!r}[{_INDEX} % {len(rounds)}]").body[0], loop.node
                )
            )
        return self._compiled(_INDEX, list(map(copy.deepcopy, resets)), syntax.stored(resets))

    def _starts_afresh(self, node: ast.expr) -> bool:
        """A constant, an empty container, or a new metric."""
        if isinstance(node, ast.Call):
            made = value_in(node.func, self.loop.space)
            return (
                isinstance(made, type)
                and ".metrics." in made.__module__
                and statements.is_harmless(node, self.loop)
            )
        return all(
            isinstance(part, ast.Constant | ast.List | ast.Tuple | ast.Dict | ast.Load)
            for part in ast.walk(node)
        )

    def _left_out(self, pruning: statements.Pruning) -> dict[str, str]:
        found = {}
        if pruning.left_out:
            found[f"the code at {self._places(pruning.left_out)}"] = (
                "it may write, send or read other data"
            )
        for running, outer in self.loop.outer_loops[:1]:
            line = self.loop.node.lineno if outer in self.own_loops else running.site.line
            rest = [
                each for each in outer.body if not each.lineno <= line <= (each.end_lineno or 0)
            ]
            if costly := [each for each in rest if not statements.is_harmless(each, self.loop)]:
                found[
                    f"the rest of each epoch, from {place(running.site.file, costly[0].lineno)}"
                ] = "only the steps are taken"
        return found


def _inner_code(module: types.CodeType) -> types.CodeType:
    return next(constant for constant in module.co_consts if isinstance(constant, types.CodeType))
