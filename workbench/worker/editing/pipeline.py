"""Edit the user's tf.data pipeline into a rewritten one, whichever knobs rewrote it."""

import ast
import itertools
from collections.abc import Sequence
from typing import Any

from workbench.capture.loops.syntax import (
    INLINE_SCOPES,
    calls_in,
    double_starred_arguments,
    start_of,
)
from workbench.capture.reading import end_of, find_all
from workbench.capture.stages import AUTOTUNE, METHODS, Stage
from workbench.worker.editing.program import Program
from workbench.worker.editing.source import Call, Source

# The arguments that knobs change, each with its position in its method.
_SIZES = {"batch_size": 0, "buffer_size": 0, "count": 0}
_MAP_OPTIONS = {
    "num_parallel_calls": 1,
    "deterministic": 2,
    "force_synchronous": 3,
    "use_unbounded_threadpool": 4,
}
_ARGUMENTS = _SIZES | _MAP_OPTIONS
# The optimizations that a knob may turn off in tf.data.Options.
_OPTIMIZATIONS = ("inject_prefetch", "map_parallelization", "map_and_batch_fusion")

_Dataset = tuple[Source, ast.expr]  # an expression to which stages can be appended


class PipelineEdits:
    """Compares two pipelines, in which a stage keeps its `identity`, and edits the source to match.

    A stage that has moved is written anew at its new place, and removed from its old one.
    """

    def __init__(self, program: Program, old: Stage, new: Stage) -> None:
        self._program = program
        self._new = new
        self._old = {stage.identity: stage for stage in old.walk()}
        self._old_order = {stage.identity: index for index, stage in enumerate(old.walk())}
        self._moved: set[object] = set()  # the identities of moved and of new stages
        self._appended: dict[_Dataset, str] = {}
        given = program.fit.argument("x", 0)
        self._data_of_fit = (program.fit.source, given) if given else None

    def edit(self) -> None:
        self._edit_chain(self._new)
        for (source, node), methods in self._appended.items():
            source.append(node, methods)
        staying = {stage.identity for stage in self._new.walk()} - self._moved
        removed = []
        for stage in self._old.values():
            if stage.identity in staying:
                continue
            if call := self._own_call(stage):
                call.source.remove_method(call.node)
                removed.append(call)
            elif stage.kind != "prefetch":  # a helper's own prefetch does no harm
                self._program.by_hand(f"remove the {stage.name}")
        vanishing = {call.node: call.receiver for call in removed if call not in self._appended}
        for call in removed:
            _remove_if_empty(call, vanishing)

    def _edit_chain(self, last: Stage) -> None:
        """Edit the stages up to `last`, and those of the pipelines that join them."""
        chain = last.chain()
        for stage in chain:
            for branch in stage.inputs:
                if branch is not stage.input:
                    self._edit_chain(branch)
        anchor = chain[0]  # the latest stage that stays where it is
        waiting: list[Stage] = []  # the stages to write after it
        for stage in chain:
            if self._is_new_or_moved(stage, chain):
                self._moved.add(stage.identity)
                waiting.append(stage)
                continue
            self._insert(waiting, anchor, following=stage)
            self._change_arguments(stage)
            anchor = stage
            waiting = []
        if last is self._new and self._data_of_fit and not self._ends_only_this(anchor):
            self._append(self._data_of_fit, waiting)
        else:
            self._insert(waiting, anchor, following=None)

    def _is_new_or_moved(self, stage: Stage, chain: list[Stage]) -> bool:
        """Return whether to write the stage anew.

        Where two stages have changed places, their kinds tell which of them a knob has moved.
        """
        order = self._old_order
        if stage.identity not in order:
            return True
        own = order[stage.identity]
        index = chain.index(stage)
        if stage.kind in {"take", "skip"}:  # these move towards the source
            return any(order.get(other.identity, own) < own for other in chain[index + 1 :])
        passed = []
        if stage.kind in {"shuffle", "repeat"}:
            passed = chain[:index]
        elif stage.kind == "map":
            passed = [other for other in chain[:index] if other.kind == "batch"]
        return any(order.get(other.identity, own) > own for other in passed)

    def _ends_only_this(self, stage: Stage) -> bool:
        """Return whether methods after the stage's call would apply to nothing but that stage.

        A helper may return several datasets, and a loop may rerun a line.
        """
        stages_from_call = sum(other.site == stage.site for other in self._old.values())
        return self._own_call(stage) is not None and stages_from_call == 1

    def _insert(self, stages: list[Stage], anchor: Stage, following: Stage | None) -> None:
        if not stages:
            return
        call = self._program.call(anchor.site)
        is_within_a_helper = following and following.site == anchor.site
        if call and not is_within_a_helper:
            self._append(call, stages)
        else:
            methods = "".join(self._method(stage, None) for stage in stages)
            self._program.by_hand(f"add {methods} after the {anchor.name}")

    def _append(self, dataset: _Dataset, stages: list[Stage]) -> None:
        methods = [self._conditional_method(stage, dataset) for stage in stages]
        self._appended[dataset] = self._appended.get(dataset, "") + "".join(methods)

    def _conditional_method(self, stage: Stage, dataset: _Dataset) -> str:
        """Return the stage's method. One from within `if training:` must still spare other data."""
        method = self._method(stage, dataset)
        source, destination = dataset
        call = self._call_to_move(stage, source)
        conditions = _conditions(call, destination) if call else []
        if not conditions:
            return method
        if calls_in(*conditions) or not _mean_the_same(source, conditions, destination):
            self._program.by_hand(f"let the {stage.name}, which has moved, keep its condition")
            return method
        test = conditions[0] if len(conditions) == 1 else ast.BoolOp(ast.And(), conditions)
        name = self._program.unused_name("dataset")
        return f".apply(lambda {name}: {name}{method} if {ast.unparse(test)} else {name})"

    def _method(self, stage: Stage, dataset: _Dataset | None) -> str:
        """Return code such as `.batch(32)`, to append to `dataset` or else to show in a remark."""
        if stage.kind == "options":
            self._turn_off_optimizations(stage)
            return ""
        if dataset and (as_written := self._as_written(stage, dataset)):
            return as_written
        source = dataset[0] if dataset else None
        if stage.kind == "map":
            return self._map_method(stage, source)

        arguments = stage.arguments
        codes = [self._code(name, arguments[name], source) for name in _SIZES if name in arguments]
        if stage.kind == "repeat" and arguments.get("count") == -1:  # for ever
            codes = []
        call = self._own_call(stage)
        # Under a global seed, TensorFlow gives each shuffle one of its own, and will again.
        if arguments.get("seed") is not None and call and _gives_a_seed(call):
            codes.append(f"seed={arguments['seed']}")
        if arguments.get("reshuffle_each_iteration") is False:
            codes.append("reshuffle_each_iteration=False")
        method = f".{stage.kind}({', '.join(codes)})"
        if call and find_all(ast.Name, *call.node.args):
            old = call.source.method_text(call.node)
            self._program.remarks.append(f"`{method}` takes the place of `{old}`.")
        return method

    def _as_written(self, stage: Stage, dataset: _Dataset) -> str | None:
        """Return the user's own code for a stage that has only moved, if it is valid there."""
        source, destination = dataset
        call = self._call_to_move(stage, source)
        if not call:
            return None
        old = self._old[stage.identity]
        if any(old.arguments.get(name) != stage.arguments.get(name) for name in _ARGUMENTS):
            return None
        if not _mean_the_same(source, [*call.node.args, *call.node.keywords], destination):
            return None
        return source.method_text(call.node)

    def _map_method(self, stage: Stage, source: Source | None) -> str:
        """Return a call of `map`. One that has moved keeps the text of its function."""
        codes = [stage.label]
        call = self._own_call(stage)
        if call and (function := call.argument("map_func", 0)):
            codes = [call.source.text(function)]
        for name in _MAP_OPTIONS:
            value = stage.arguments.get(name)
            if value or (name == "deterministic" and value is False):
                codes.append(f"{_keyword(name)}={self._code(name, value, source)}")
        return f".map({', '.join(codes)})"

    def _turn_off_optimizations(self, stage: Stage) -> None:
        program = self._program
        wanted = stage.arguments["options"].experimental_optimization
        names = [name for name in _OPTIMIZATIONS if getattr(wanted, name) is False]
        if not self._data_of_fit:
            program.by_hand(f"turn off {' and '.join(names)} in tf.data.Options")
            return
        options = program.unused_name("data_options")
        method = f".with_options({options})"
        appended = self._appended.get(self._data_of_fit, "")
        if method not in appended:
            program.before_fit(f"{options} = {program.module('tensorflow')}.data.Options()")
            self._appended[self._data_of_fit] = appended + method
        for name in names:
            program.before_fit(f"{options}.experimental_optimization.{name} = False")

    def _code(self, name: str, value: object, source: Source | None) -> str:
        """Return code for the value of an argument."""
        if value == AUTOTUNE and name in {"num_parallel_calls", "buffer_size"}:
            tf = self._program.module("tensorflow", source) if source else "tf"
            return f"{tf}.data.AUTOTUNE"
        return repr(value)

    def _change_arguments(self, stage: Stage) -> None:
        old = self._old[stage.identity]
        for name in _ARGUMENTS:
            was = old.arguments.get(name)
            # None, False and 0 all mean the default.
            if (stage.arguments.get(name) or None) != (was or None):
                # Only these two are recorded as the user's call gave them.
                self._set_argument(stage, name, was if name in {"batch_size", "count"} else None)

    def _set_argument(self, stage: Stage, name: str, was: object) -> None:
        value = stage.arguments.get(name)
        position = _ARGUMENTS[name]
        helper = self._program.call(stage.site)
        if call := self._own_call(stage):
            if value is not None or call.argument(_keyword(name), position):
                code = self._code(name, value, call.source)
                call.set_argument(_keyword(name), position, code, was)
        elif name == "batch_size" and helper and _takes_batch_size(helper):
            helper.set_argument(name, 1 if "csv" in helper.name else None, str(value), was)
        elif name == "buffer_size" and self._data_of_fit:
            self._append(self._data_of_fit, [stage])
        elif name in {"batch_size", "num_parallel_calls", "count"}:
            action = f"give the {stage.name} {name}={self._code(name, value, None)}"
            if name == "batch_size" and self._data_of_fit:
                self._append(self._data_of_fit, [Stage("rebatch", stage.make, {name: value})])
                action += ". The rebatch below does the same, at a cost"
            self._program.by_hand(action)

    def _own_call(self, stage: Stage) -> Call | None:
        """Return the call of the stage's own method, unless a library's helper has made it."""
        call = self._program.call(stage.site)
        if call and call.receiver and call.name in METHODS.get(stage.kind, [stage.kind]):
            return call
        return None

    def _call_to_move(self, stage: Stage, source: Source) -> Call | None:
        """Return the call of a stage that the user's pipeline has, if it is in this source."""
        call = self._own_call(stage)
        return call if call and call.source is source and stage.identity in self._old else None


def can_move(program: Program, first: Stage, last: Stage) -> bool:
    """Return whether the code of `first` can move behind that of `last`.

    No other code may use one of the datasets in between.
    """
    chain = last.chain()
    calls = [program.call(stage.site) for stage in chain[chain.index(first) :]]
    if not all(calls):
        return True  # the change is then described in words
    return all(itertools.starmap(_feeds_only, itertools.pairwise(filter(None, calls))))


def _feeds_only(call: Call, following: Call) -> bool:
    """Return whether the dataset that `call` makes is used by nothing but `following`."""
    source, node = call
    variable = following.receiver
    if node in (variable, following.node):
        return True
    *outer, making = source.statements_around(end_of(node))
    *outer_of_following, using = following.source.statements_around(end_of(following.node))
    # Out of a block such as `if training:`, the stage would apply to other data too.
    if following.source is not source or outer != outer_of_following:
        return False
    if not isinstance(variable, ast.Name) or getattr(making, "value", None) is not node:
        return False
    is_rebound = variable.id in map(ast.unparse, getattr(using, "targets", []))
    is_gone_afterwards = is_rebound or isinstance(using, ast.Return)
    for name in find_all(ast.Name, source.tree):
        if name.id != variable.id or name is variable or not isinstance(name.ctx, ast.Load):
            continue
        reads_another_value = is_gone_afterwards and end_of(name) > end_of(variable)
        if end_of(name) > end_of(node) and not reads_another_value:
            return False
    return True


def _remove_if_empty(removed: Call, vanishing: dict[ast.Call, ast.expr | None]) -> None:
    """Remove a statement of which only `rows = rows` is left, and an `if` that held nothing else.

    `vanishing` maps each removed call that gets no new methods to what is left of it.
    """
    scopes = removed.source.scopes
    statement = scopes.statement_of(removed.node)
    if not isinstance(statement, ast.Assign):
        return
    left: Any = statement.value
    while left in vanishing:
        left = vanishing[left]
    if list(map(ast.unparse, statement.targets)) != [ast.unparse(left)]:
        return
    parent = scopes.parents[statement]
    if isinstance(parent, ast.If) and parent.body == [statement] and not parent.orelse:
        is_elif = getattr(scopes.parents[parent], "orelse", None) == [parent]
        if not is_elif and not calls_in(parent.test):
            statement = parent
    removed.source.remove(statement)


def _conditions(call: Call, destination: ast.expr) -> list[ast.expr]:
    """Return the tests that the call depends on and the destination does not, outermost first."""
    scopes = call.source.scopes
    if scopes.scope_of(call.node) is not scopes.scope_of(destination):
        return []
    shared = set(scopes.ancestors(destination))
    tests: list[ast.expr] = []
    for inner, outer in itertools.pairwise([call.node, *scopes.ancestors(call.node)]):
        if outer in shared:
            break
        if isinstance(outer, ast.If | ast.IfExp) and inner is not outer.test:
            if_true = outer.body if isinstance(outer, ast.If) else [outer.body]
            test = outer.test if inner in if_true else ast.UnaryOp(ast.Not(), outer.test)
            tests.insert(0, test)
    return tests


def _mean_the_same(source: Source, code: Sequence[ast.AST], destination: ast.expr) -> bool:
    """Return whether all names in the code would have the same values at the destination."""
    scopes = source.scopes
    there = scopes.statement_of(destination)
    for name in find_all(ast.Name, *code):
        here = scopes.statement_of(name)
        bindings = scopes.bindings(name.id, name)
        moves_along = bindings and isinstance(scopes.scope_of(bindings[0]), INLINE_SCOPES)
        if here is there or moves_along:
            continue
        first, last = sorted([here.lineno, there.lineno])
        is_rebound = any(first <= start_of(binding)[0] <= last for binding in bindings)
        if is_rebound or bindings != scopes.bindings(name.id, destination):
            return False
    return True


def _keyword(name: str) -> str:
    """Return the keyword of the public method for an argument of a stage."""
    return "synchronous" if name == "force_synchronous" else name


def _gives_a_seed(shuffle: Call) -> bool:
    seed = shuffle.argument("seed", 1)
    if seed:
        return ast.unparse(seed) != "None"
    return bool(double_starred_arguments(shuffle.node))


def _takes_batch_size(helper: Call) -> bool:
    is_known = "_dataset_from_" in helper.name or helper.name == "make_csv_dataset"
    return is_known or helper.argument("batch_size") is not None
