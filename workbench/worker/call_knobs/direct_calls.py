"""The `direct_calls` knob: `predict_on_batch`, `test_on_batch` or `train_on_batch` for one batch.

A dry run sees only the first rounds, and a batch may grow later. So unless more rows are harmless,
or the source rules them out, the patch counts the rows and keeps the old call for larger data.
"""

import ast

from workbench.capture.reading import find_all
from workbench.compat.keras_2 import SEQUENCE_ARGUMENTS
from workbench.dry_run.record import (
    DATA_ARGUMENTS,
    DEFAULT_BATCH_SIZE,
    ON_BATCH,
    SAME_ON_BATCH,
    CallSite,
)
from workbench.worker.call_knobs.arguments import arguments_of, fits_one_batch, is_repeatable
from workbench.worker.declined import Declined, decline_if
from workbench.worker.editing.fit_call import as_operand
from workbench.worker.editing.program import Program
from workbench.worker.editing.source import At, Call

_KEPT = (*DATA_ARGUMENTS, *SAME_ON_BATCH)
# These may vary from call to call: they do not matter for one batch, or the patch tests them.
_MAY_VARY = ("verbose", "shuffle", "batch_size", "epochs", *SEQUENCE_ARGUMENTS)
_HISTORY = "{module}.SimpleNamespace(history={{name: [value] for name, value in {logs}.items()}})"


class DirectCall:
    def __init__(self, program: Program, call: Call, facts: CallSite, may_be_shared: bool) -> None:
        """Raise Declined if the call cannot be rewritten.

        If it `may_be_shared` with models of other libraries, the patch tests for that too.
        """
        decline_if(facts.against_direct_call)
        self._program = program
        self._call = call
        self._may_be_shared = may_be_shared
        self._source = call.source
        self._facts = facts
        self._arguments = arguments_of(call, facts)
        self._parent = At(*call).parent
        self._is_used = not isinstance(self._parent, ast.Expr)
        self._needs_history = self._is_used and facts.kind == "fit"
        self._check_arguments()
        if self._is_used and facts.kind != "predict" and not facts.resets_metrics:
            raise Declined(
                f"this Keras's {ON_BATCH[facts.kind]} returns a mean over all its calls so far"
            )
        # The expression whose value the script reads: the call, or one number of its History.
        self._whole: ast.expr = call.node
        self._metric = ""
        if facts.kind == "fit":
            self._follow_history()

    def write(self) -> None:
        source = self._source
        condition = " and ".join(self._tests())
        as_written = _in_one_line(source.current(self._whole))
        self._edit_call()
        direct = _in_one_line(self._direct_code())
        if not condition:
            if self._needs_history:
                source.replace(self._whole, direct)
        elif isinstance(self._parent, ast.Expr):
            branches = f"if {condition}:\n    {direct}\nelse:\n    {as_written}"
            source.replace_block(self._parent, self._parent, branches)
        else:
            choice = f"{direct} if {condition} else {as_written}"
            stands_alone = isinstance(At(source, self._whole).parent, ast.Assign | ast.Return)
            source.replace(self._whole, choice if stands_alone else f"({choice})")
        if self._facts.shows_progress:
            self._program.remarks.append("A call on one batch no longer shows a progress bar.")

    def _check_arguments(self) -> None:
        if next(iter(self._arguments), None) != "x":
            raise Declined("`x` is not its first argument")
        for name, value in self._arguments.items():
            is_fixed = isinstance(value, ast.Constant) or ast.unparse(value) == "[]"
            may_go = is_fixed or (name in _MAY_VARY and is_repeatable(value))
            if name not in _KEPT and not may_go:
                raise Declined(f"its `{name}` is computed, and may matter in a later call")

    # What the script does with the History of `fit`.

    def _follow_history(self) -> None:
        if self._reads_history_of_the_model():
            raise Declined("the script reads the model's `history`, which only fit sets")
        if not self._is_used:
            return
        source = self._source
        history, metric, epoch, *_ = [*source.scopes.ancestors(self._call.node), None, None]
        if isinstance(history, ast.Assign):
            is_kept_for_history = all(map(self._is_only_read_for_history, history.targets))
        else:
            is_kept_for_history = _is_history(history)
        if not is_kept_for_history:
            raise Declined("the script needs the History that it returns")
        if isinstance(metric, ast.Subscript) and isinstance(epoch, ast.Subscript):
            is_chain = metric.value is history and epoch.value is metric
            if is_chain and ast.unparse(epoch.slice) in {"0", "-1"}:
                self._whole = epoch
                self._metric = source.current(metric.slice)

    def _reads_history_of_the_model(self) -> bool:
        assert self._call.receiver
        model = _last_name(self._call.receiver)
        trees = [source.tree for source in self._program.sources]
        for node in filter(_is_history, find_all(ast.Attribute, *trees)):
            if _last_name(node.value) == model or _is_history(node.value):
                return True
        return False

    def _is_only_read_for_history(self, target: ast.expr) -> bool:
        if not isinstance(target, ast.Name):
            return False
        scope = At(self._source, target).scope
        is_global = scope is self._source.tree or bool(find_all(ast.Global, scope))
        roots = [source.tree for source in self._program.sources] if is_global else [scope]
        for_history = {node.value for node in filter(_is_history, find_all(ast.Attribute, *roots))}
        reads = [name for name in find_all(ast.Name, *roots) if isinstance(name.ctx, ast.Load)]
        return all(name in for_history for name in reads if name.id == target.id)

    # The new code.

    def _tests(self) -> list[str]:
        """Return what must hold for a call to be one step."""
        tests = []
        if not self._is_always_one_batch():  # first, since it may name the inputs
            tests.append(f"len({self._first_input()}) <= {self._batch_size()}")
        if self._may_be_shared:
            assert self._call.receiver
            method = ON_BATCH[self._facts.kind]
            tests.append(f'hasattr({self._operand(self._call.receiver)}, "{method}")')
        epochs = self._arguments.get("epochs")
        if epochs and not isinstance(epochs, ast.Constant):
            tests.append(f"{self._operand(epochs)} == 1")
        return tests

    def _is_always_one_batch(self) -> bool:
        facts = self._facts
        if facts.is_ever_on_more:
            return False
        # On more rows it would predict the same.
        if facts.kind == "predict" and len(facts.rows) == 1:
            return True
        return fits_one_batch(self._first_part(), self._arguments.get("batch_size"), facts)

    def _first_part(self) -> ast.expr:
        """Return `x`, or its first array if the call lists them."""
        x = self._arguments["x"]
        if isinstance(x, ast.List | ast.Tuple) and not isinstance(x.elts[0], ast.Starred):
            return x.elts[0] if self._facts.first_input == "[0]" else x
        return x

    def _first_input(self) -> str:
        """Return code for the first array, and name it if it must be evaluated only once."""
        part = self._first_part()
        path = self._facts.first_input if part is self._arguments["x"] else ""
        if is_repeatable(part):
            return self._operand(part) + path
        name = self._program.unused_name("inputs")
        naming = f"{name} := {_in_one_line(self._operand(part))}"
        self._source.replace(part, name)
        return f"({naming}){path}" if path else naming

    def _batch_size(self) -> str:
        size = self._arguments.get("batch_size")
        if size is None or isinstance(size, ast.Constant):
            (seen,) = self._facts.batch_sizes
            return str(seen or DEFAULT_BATCH_SIZE)
        if None in self._facts.batch_sizes:
            return f"({self._operand(size)} or {DEFAULT_BATCH_SIZE})"
        return self._operand(size)

    def _edit_call(self) -> None:
        source, node = self._call
        assert self._call.receiver
        source.forget_setting(node, "batch_size")
        source.replace(
            node.func, f"{self._operand(self._call.receiver)}.{ON_BATCH[self._facts.kind]}"
        )
        for name, value in self._arguments.items():
            if conversion := self._facts.conversions.get(name):
                source.append(value, conversion)
            if name not in _KEPT:
                source.rewrite_argument(node, value, [])
            elif value in node.args[2:]:  # its position differs in the other method
                source.rewrite_argument(node, value, [f"{name}={source.current(value)}"])
        if self._needs_history:
            source.add_argument(node, "return_dict", "True")

    def _direct_code(self) -> str:
        """Return the edited call, in a form that has the value of `_whole`."""
        source, node = self._call
        if not self._needs_history:
            return source.current(node)
        if self._metric:
            return f"{source.current(node)}[{self._metric}]"
        module = self._program.module("types", source)
        return _HISTORY.format(module=module, logs=source.current(node))

    def _operand(self, node: ast.expr) -> str:
        return as_operand(node, self._source.current(node))


def _in_one_line(code: str) -> str:
    """Join an expression's lines, whose indentation would be wrong in a new place."""
    return ast.unparse(ast.parse(code, mode="eval")) if "\n" in code else code


def _is_history(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "history"


def _last_name(node: ast.expr) -> str:
    """Return `net` for `agent.net` and for `self.net`."""
    return ast.unparse(node).rpartition(".")[2]
