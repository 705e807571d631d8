"""The edits that turn the user's pipeline into a rewritten one, whichever knobs rewrote it."""

import ast
import itertools
from collections.abc import Collection

from workbench.capture.reading import argument, callee, end_of
from workbench.capture.stages import AUTOTUNE, METHODS, Stage
from workbench.worker.editing.program import Call, Program
from workbench.worker.editing.scopes import INLINE_SCOPES
from workbench.worker.editing.source import Source

# The arguments that knobs change, each with its position in its method.
_ARGUMENTS = {
    "batch_size": 0,
    "buffer_size": 0,
    "count": 0,
    "num_parallel_calls": 1,
    "deterministic": 2,
    "force_synchronous": 3,
    "use_unbounded_threadpool": 4,
}
_SWITCHES = ("inject_prefetch", "map_parallelization", "map_and_batch_fusion")


class PipelineEdits:
    """A stage keeps its `identity` through a rewrite, which tells what was changed, moved, added or removed."""

    def __init__(self, program: Program, old: Stage, new: Stage) -> None:
        self.program, self.old, self.new = program, old, new
        self.before = {stage.identity: stage for stage in old.walk()}
        self.moved: set[object] = set()
        self.added: dict[tuple[Source, ast.expr], str] = {}
        source, fit = program.fit
        given = argument(fit, "x", 0)
        self.fit_data = (source, given) if given else None  # the data in the call of fit

    def edit(self) -> None:
        self._follow(self.new, is_last=True)
        for (source, node), text in self.added.items():
            source.append(node, text)
        staying = {stage.identity for stage in self.new.walk()} - self.moved
        removed: dict[ast.expr, Source] = {}
        for identity, stage in self.before.items():
            if identity not in staying:
                if found := self._own_call(stage):
                    found[0].remove_method(found[1])
                    removed[found[1]] = found[0]
                elif stage.kind != "prefetch":  # a helper's own prefetch does no harm
                    self.program.by_hand(f"remove the {stage.name}")
        for call, source in removed.items():
            self._remove_if_idle(source, source.scopes.statement_of(call), removed)

    def _remove_if_idle(
        self, source: Source, statement: ast.stmt, removed: Collection[ast.expr]
    ) -> None:
        """Remove a statement of which only `rows = rows` is left, and an `if` that held nothing else."""
        if not isinstance(statement, ast.Assign):
            return
        value = statement.value
        while value in removed and (source, value) not in self.added:
            assert isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute)
            value = value.func.value
        if list(map(ast.unparse, statement.targets)) != [ast.unparse(value)]:
            return
        parent = source.scopes.parents[statement]
        is_alone = isinstance(parent, ast.If) and parent.body == [statement] and not parent.orelse
        is_elif = getattr(source.scopes.parents.get(parent), "orelse", None) == [parent]
        if isinstance(parent, ast.If) and is_alone and not is_elif and not _has_call(parent.test):
            statement = parent
        source.remove(statement)

    def _follow(self, last: Stage, is_last: bool = False) -> None:
        chain = last.chain()
        for stage in chain:
            for branch in stage.inputs:
                if branch is not stage.input:
                    self._follow(branch)
        rank = {stage.identity: index for index, stage in enumerate(self.old.walk())}
        ranks = [rank.get(stage.identity) for stage in chain]
        waiting: list[Stage] = []
        anchor = chain[0]
        for index, stage in enumerate(chain):
            own = ranks[index]
            others = ranks[:index] if stage.kind in {"shuffle", "repeat"} else []
            if stage.kind == "map":
                others = [
                    other
                    for other, part in zip(ranks[:index], chain, strict=False)
                    if part.kind == "batch"
                ]
            later = ranks[index + 1 :] if stage.kind in {"take", "skip"} else []
            jumped = own is not None and (
                any(other is not None and other > own for other in others)
                or any(other is not None and other < own for other in later)
            )
            if own is None or jumped:
                self.moved |= {stage.identity}
                waiting.append(stage)
                continue
            self._add(waiting, anchor, following=stage)
            waiting, anchor = [], stage
            self._change(self.before[stage.identity], stage)
        if waiting and is_last and self.fit_data and not self._is_safe_end(anchor):
            self._append(self.fit_data, waiting)
        else:
            self._add(waiting, anchor, following=None)

    def _is_safe_end(self, stage: Stage) -> bool:
        """Whether methods can go after its call.

        A helper may return several datasets, and a loop may rerun a line.
        """
        stages_from_call = sum(other.site == stage.site for other in self.before.values())
        return self._own_call(stage) is not None and stages_from_call == 1

    def _add(self, stages: list[Stage], anchor: Stage, following: Stage | None) -> None:
        found = self.program.call(anchor.site)
        if stages and found and not (following and following.site == anchor.site):
            self._append(found, stages)
        elif stages:
            self.program.by_hand(
                f"add {''.join(self._method(stage, None) for stage in stages)} after the"
                f" {anchor.name}"
            )

    def _append(self, at: tuple[Source, ast.expr], stages: list[Stage]) -> None:
        methods = [
            self._under_its_condition(stage, at, self._method(stage, at)) for stage in stages
        ]
        self.added[at] = self.added.get(at, "") + "".join(methods)

    def _under_its_condition(self, stage: Stage, at: tuple[Source, ast.expr], method: str) -> str:
        """A stage that moves out of `if training:` must still spare the other data."""
        found = self._own_call(stage)
        if not (found and stage.identity in self.before and found[0] is at[0]):
            return method
        source, call = found
        if not (conditions := _conditions(source, call, at[1])):
            return method
        names = [
            part for test in conditions for part in ast.walk(test) if isinstance(part, ast.Name)
        ]
        if any(map(_has_call, conditions)) or not all(
            _means_the_same(source, name, at[1]) for name in names
        ):
            self.program.by_hand(f"let the {stage.name}, which has moved, keep its condition")
            return method
        test = conditions[0] if len(conditions) == 1 else ast.BoolOp(ast.And(), conditions)
        data = self.program.unused_name("dataset")
        return f".apply(lambda {data}: {data}{method} if {ast.unparse(test)} else {data})"

    def _method(self, stage: Stage, at: tuple[Source, ast.expr] | None) -> str:
        source = at[0] if at else None
        if stage.kind == "options":
            settings = stage.arguments["options"].experimental_optimization
            self._switch_off([name for name in _SWITCHES if getattr(settings, name) is False])
            return ""
        if as_written := self._as_written(stage, at):
            return as_written
        if stage.kind == "map":
            return self._map(stage, source)
        values = [
            self._value(name, stage.arguments[name], source)
            for name in ("batch_size", "buffer_size", "count")
            if name in stage.arguments and (stage.kind, stage.arguments[name]) != ("repeat", -1)
        ]
        # Under a global seed, TensorFlow gives each shuffle one of its own, and will again.
        call = self._own_call(stage)
        given = call and (
            argument(call[1], "seed", 1)
            or next((k.value for k in call[1].keywords if not k.arg), None)
        )
        if (
            (seed := stage.arguments.get("seed")) is not None
            and given
            and ast.unparse(given) != "None"
        ):
            values.append(f"seed={seed}")
        if stage.arguments.get("reshuffle_each_iteration") is False:
            values.append("reshuffle_each_iteration=False")
        method = f".{stage.kind}({', '.join(values)})"
        if call and any(
            isinstance(part, ast.Name) for value in call[1].args for part in ast.walk(value)
        ):
            self.program.remarks.append(
                f"`{method}` takes the place of `{call[0].method_text(call[1])}`."
            )
        return method

    def _as_written(self, stage: Stage, at: tuple[Source, ast.expr] | None) -> str | None:
        """Return the user's own code for a stage that has only moved, if its names mean the same at the new place."""
        found, old = self._own_call(stage), self.before.get(stage.identity)
        if not (found and at and old and found[0] is at[0]):
            return None
        if any(old.arguments.get(name) != stage.arguments.get(name) for name in _ARGUMENTS):
            return None
        source, call = found
        parts = [part for given in (*call.args, *call.keywords) for part in ast.walk(given)]
        if not all(
            _means_the_same(source, part, at[1]) for part in parts if isinstance(part, ast.Name)
        ):
            return None
        return source.method_text(call)

    def _map(self, stage: Stage, source: Source | None) -> str:
        """A map that has moved keeps the text of its function."""
        call = self._own_call(stage)
        given = call and argument(call[1], "map_func", 0)
        values = [call[0].text(given) if call and given else stage.label]
        for name in (
            "num_parallel_calls",
            "deterministic",
            "force_synchronous",
            "use_unbounded_threadpool",
        ):
            if (value := stage.arguments.get(name)) or (name, value) == ("deterministic", False):
                values.append(f"{name.removeprefix('force_')}={self._value(name, value, source)}")
        return f".map({', '.join(values)})"

    def _switch_off(self, names: list[str]) -> None:
        if self.fit_data is None:
            self.program.by_hand(f"turn off {' and '.join(names)} in tf.data.Options")
            return
        options = self.program.unused_name("data_options")
        if f".with_options({options})" not in (added := self.added.get(self.fit_data, "")):
            self.program.before_fit(
                f"{options} = {self.program.module('tensorflow')}.data.Options()"
            )
            self.added[self.fit_data] = f"{added}.with_options({options})"
        self.program.before_fit(
            *(f"{options}.experimental_optimization.{name} = False" for name in names)
        )

    def _value(self, name: str, value: object, source: Source | None) -> str:
        if value == AUTOTUNE and name in {"num_parallel_calls", "buffer_size"}:
            return f"{self.program.module('tensorflow', source) if source else 'tf'}.data.AUTOTUNE"
        return repr(value)

    def _change(self, old: Stage, new: Stage) -> None:
        for name, position in _ARGUMENTS.items():
            value = new.arguments.get(name)
            if (value or None) == (old.arguments.get(name) or None):
                continue
            keyword = "synchronous" if name == "force_synchronous" else name
            helper = self.program.call(new.site)
            if found := self._own_call(new):
                if value is not None or argument(found[1], keyword, position):
                    code = self._value(name, value, found[0])
                    found[0].set_argument(found[1], keyword, position, code, was=_number(old, name))
            elif helper and name == "batch_size" and _takes_batch_size(helper[1]):
                helper[0].set_argument(
                    helper[1],
                    name,
                    1 if "csv" in callee(helper[1]) else None,
                    str(value),
                    _number(old, name),
                )
            elif name == "buffer_size" and self.fit_data:
                self._append(self.fit_data, [new])
            elif name == "batch_size" and self.fit_data:
                self._append(self.fit_data, [Stage("rebatch", new.make, {name: value})])
                self.program.by_hand(
                    f"give the {new.name} {name}={value}. The rebatch below does the same, at a"
                    " cost"
                )
            elif name in {"batch_size", "num_parallel_calls", "count"}:
                self.program.by_hand(f"give the {new.name} {name}={self._value(name, value, None)}")

    def _own_call(self, stage: Stage) -> Call | None:
        """The call of the stage's own method, if the user wrote one."""
        found = self.program.call(stage.site)
        is_method = found and isinstance(found[1].func, ast.Attribute)
        return (
            found
            if found and is_method and callee(found[1]) in METHODS.get(stage.kind, (stage.kind,))
            else None
        )


def can_move(program: Program, first: Stage, last: Stage) -> bool:
    """Whether the line of `first` can move behind that of `last`: no other code may use a dataset in between."""
    chain = last.chain()
    calls = [program.call(stage.site) for stage in chain[chain.index(first) :]]
    if not all(calls):
        return True  # the change is then described in words
    for (source, call), (other, following) in itertools.pairwise(filter(None, calls)):
        receiver = getattr(following.func, "value", None)
        if receiver is call or following is call:
            continue
        (*outer, before), (*block, after) = (
            source.statements_around(end_of(call)),
            other.statements_around(end_of(following)),
        )
        # Out of a block such as `if training:`, it would apply to other data too.
        if (
            other is not source
            or outer != block
            or not isinstance(receiver, ast.Name)
            or getattr(before, "value", None) is not call
        ):
            return False
        is_rebound = receiver.id in map(ast.unparse, getattr(after, "targets", []))
        uses = [
            node
            for node in ast.walk(source.tree)
            if isinstance(node, ast.Name) and node.id == receiver.id
        ]
        later = [
            use for use in uses if end_of(use) > end_of(call) and isinstance(use.ctx, ast.Load)
        ]
        is_final = is_rebound or isinstance(after, ast.Return)
        if any(
            use is not receiver and (not is_final or end_of(use) < end_of(receiver))
            for use in later
        ):
            return False
    return True


def _conditions(source: Source, call: ast.Call, elsewhere: ast.expr) -> list[ast.expr]:
    """Return the tests, within its function, that a call depends on and the other place does not.

    Outermost first.
    """
    scopes = source.scopes
    shared = set(scopes.ancestors(elsewhere))
    tests: list[ast.expr] = []
    if scopes.scope_of(call) is not scopes.scope_of(elsewhere):
        return tests
    for inner, outer in itertools.pairwise([call, *scopes.ancestors(call)]):
        if outer in shared:
            break
        if isinstance(outer, ast.If | ast.IfExp) and inner is not outer.test:
            is_taken = inner in outer.body if isinstance(outer, ast.If) else inner is outer.body
            tests.insert(0, outer.test if is_taken else ast.UnaryOp(ast.Not(), outer.test))
    return tests


def _has_call(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Call) for part in ast.walk(node))


def _means_the_same(source: Source, name: ast.Name, elsewhere: ast.expr) -> bool:
    scopes = source.scopes
    bindings = scopes.bindings(name.id, name)
    if scopes.statement_of(name) is scopes.statement_of(elsewhere):
        return True
    if bindings and isinstance(scopes.scope_of(bindings[0]), INLINE_SCOPES):
        return True
    first, last = sorted([scopes.statement_of(name).lineno, scopes.statement_of(elsewhere).lineno])
    is_rebound = any(first <= getattr(binding, "lineno", 0) <= last for binding in bindings)
    return bindings == scopes.bindings(name.id, elsewhere) and not is_rebound


def _number(stage: Stage, name: str) -> int | None:
    """Return the batch size or count that the user's call gave.

    Other arguments are not recorded as they were given.
    """
    return stage.arguments.get(name) if name in {"batch_size", "count"} else None


def _takes_batch_size(call: ast.Call) -> bool:
    known = "_dataset_from_" in callee(call) or callee(call) == "make_csv_dataset"
    return known or argument(call, "batch_size", None) is not None
