"""Put each new value where the old one is written: in the call, or in a definition.

For `fit(x, batch_size=BATCH)`, the line `BATCH = 32` changes, unless other code reads `BATCH` too.
That code was measured with the old value, so the call then gets a value of its own.
"""

import ast
import contextlib
import itertools
import math
from dataclasses import dataclass

from workbench.capture.loops.syntax import (
    DEFINITIONS,
    double_starred_arguments,
    is_call_of,
    nodes_in,
    starred_arguments,
)
from workbench.capture.reading import argument, callee, find_all
from workbench.worker.editing.definitions import (
    REFERENCES,
    Definitions,
    Outside,
    Trail,
    is_target,
    member_access,
)
from workbench.worker.editing.imports import Imports, imports_tensorflow
from workbench.worker.editing.source import At, Call, Setting, calls_of, nodes_of

_REPORTING = {"print", "debug", "info", "warning", "log", "log_param", "log_params"}
# The position of `batch_size` in the methods where it changes no result.
_INFERENCE = {"predict": 1, "evaluate": 2}
_ARITHMETIC = {"min", "max", "round", "int", "ceil", "floor"}
# Attributes that describe the data or the machine, and that no config file sets.
_SIZES = {"shape", "size", "samples", "n", "num_replicas_in_sync"}
_DEEPEST_ARITHMETIC = 10
_NO_LITERAL = object()


@dataclass(eq=False)
class _Request:
    """A setting, with what the sources say about the value that the call gets now."""

    call: Call
    name: str
    value: str
    was: object
    argument: ast.expr | None  # None if the call lacks it, or has it within `*` or `**`
    trail: Trail

    @property
    def ends(self) -> set[ast.AST]:
        return {end.node for end in self.trail.ends}

    @property
    def place(self) -> str:
        return At(self.call.source, self.argument or self.call.node).place

    @property
    def origin(self) -> str:
        """The code that the call takes the value from."""
        if self.argument:
            return ast.unparse(self.argument)
        if options := double_starred_arguments(self.call.node):
            return f"**{ast.unparse(options[0])}"
        return f"*{ast.unparse(starred_arguments(self.call.node)[0])}"


class Settings:
    """Writes several settings together, since one name may feed more than one of them."""

    def __init__(self, definitions: Definitions, imports: Imports, ignored: set[ast.AST]) -> None:
        """It does not matter if the nodes in `ignored` get a new value too."""
        self._definitions = definitions
        self._trail = definitions.trail
        self._imports = imports
        self._ignored = ignored
        self._requests: list[_Request] = []
        # For each number of steps that is written as `rows // BATCH`, the request for `BATCH`.
        self._divisors: dict[_Request, _Request] = {}
        self.remarks: list[str] = []
        self.by_hand: list[str] = []

    def write(self, settings: list[Setting]) -> None:
        self._requests = list(map(self._request, settings))
        for request in self._requests:
            if divisor := self._divisor_of(request):
                self._divisors[request] = divisor
        changed_at_origin = []
        for request in self._requests:
            if request not in self._divisors and self._write(request):
                changed_at_origin.append(request)
        for steps, batch_size in self._divisors.items():
            if batch_size not in changed_at_origin or not _divides_exactly(steps, batch_size):
                self._override(steps, "is computed")

    def _request(self, setting: Setting) -> _Request:
        call, name, position, value, was = setting
        trail = Trail()
        try:
            for passed in self._definitions.passed(*call, name, position):
                trail.join(self._trail(passed))
        except Outside as outside:
            trail = Trail(is_outside=True, option=outside.option)
        # Only the arguments before the first `*` have a known position.
        leading = list(itertools.takewhile(_is_single, call.node.args))
        written = call.argument(name)
        if position is not None and position < len(leading):
            written = leading[position]
        return _Request(call, name, value, was, written, trail)

    def _write(self, request: _Request) -> bool:
        """Return whether the value changes at its origin, and with it what is computed from it."""
        source, call = request.call
        trail = request.trail
        is_missing = not request.argument and not trail.ends
        if is_missing and (not trail.is_outside or request.was is None):
            if trail.is_outside and double_starred_arguments(call):
                self._override(request, "may hold it too")
            else:
                source.add_argument(call, request.name, request.value)
            return False
        if request.argument and not self._reads_a_variable(At(source, request.argument)):
            source.replace(request.argument, request.value)
            return False
        if self._comes_from_outside(request):
            self._leave_to_the_user(request)
            return True
        if reason := self._why_definition_stays(request):
            self._override(request, reason)
            return False
        for end in trail.ends:
            assert isinstance(end.node, ast.expr)
            end.source.replace(end.node, request.value)
        return True

    def _override(self, request: _Request, reason: str) -> None:
        """Give the call a value of its own, and say why."""
        source = request.call.source
        if request.argument:
            source.replace(request.argument, request.value)
        elif options := self._definitions.options_with(request.call, request.name):
            source.merge_key(options, request.name, request.value)
        else:
            self._leave_to_the_user(request)
            return
        self.remarks.append(
            f"`{request.origin}` {reason}. So the call at {request.place} gets"
            f" {request.name}={request.value} of its own."
        )

    def _leave_to_the_user(self, request: _Request) -> None:
        value = "-1" if request.value.endswith(".AUTOTUNE") else request.value
        if request.trail.option and is_literal(value):
            action = f"run the script with {request.trail.option}={value}"
        elif request.argument:
            action = f"set `{request.origin}` to {value}"
        else:
            action = f"set {request.name} to {value} in `{request.origin}`"
        self.by_hand.append(
            f"{action}, for the {request.name} of {request.call.name} at {request.place}"
        )

    def _reads_a_variable(self, at: At) -> bool:
        """Return whether it reads something of the user's, unlike `32` or `tf.data.AUTOTUNE`."""
        for name in find_all(ast.Name, at.node):
            end = self._trail(At(at.source, name)).end
            if not (end and isinstance(end.node, ast.alias) and imports_tensorflow(end.parent)):
                return True
        return False

    def _comes_from_outside(self, request: _Request) -> bool:
        trail = request.trail
        if trail.is_outside or any(map(self._is_computed_from_outside, trail.ends)):
            return True
        literals = list(map(_literal_value, request.ends))
        if request.was is None or _NO_LITERAL in literals:
            return False
        # If the call got none of the literals, something that we have not seen replaces them.
        return not any(_is_same(request.was, literal) for literal in literals)

    def _is_computed_from_outside(self, at: At, depth: int = 0) -> bool:
        """Return whether it is arithmetic on a value from outside, as `2 * cfg["batch"]` may be."""
        source, node = at
        if depth == _DEEPEST_ARITHMETIC:
            return False
        operands = []
        if isinstance(node, ast.BinOp):
            operands = [node.left, node.right]
        elif is_call_of(node, *_ARITHMETIC):
            operands = node.args
        for operand in operands:
            if any(part.attr in _SIZES for part in find_all(ast.Attribute, operand)):
                continue
            trail = self._trail(At(source, operand))
            if trail.is_outside:
                return True
            if any(self._is_computed_from_outside(end, depth + 1) for end in trail.ends):
                return True
        return False

    def _why_definition_stays(self, request: _Request) -> str:
        """Return why the value cannot change where it is defined, or "" if it can."""
        literals = list(map(_literal_value, request.ends))
        if literals == [_NO_LITERAL]:
            return "is not a literal"
        if _NO_LITERAL in literals or len(set(literals)) > 1:
            return "is set in several places"
        if not is_literal(request.value):
            # Code such as `tf.data.AUTOTUNE` is valid only in the call's source, after an import.
            for source, node in request.trail.ends:
                is_safe = self._imports.is_safe_before(source, node)
                if source is not request.call.source or not is_safe:
                    return "is set before TensorFlow is imported"
        agreeing = [
            other
            for other in self._requests
            if other.value == request.value and other.ends <= request.ends
        ]
        if use := self._other_use(request, agreeing):
            return f"is also used at {use.place}, which was measured with the old value"
        return ""

    def _divisor_of(self, request: _Request) -> _Request | None:
        """Return the request that changes `BATCH`, if this value is written `rows // BATCH`."""
        end = request.trail.end
        if not (end and isinstance(end.node, ast.BinOp) and isinstance(end.node.op, ast.FloorDiv)):
            return None
        divisor = self._trail(At(end.source, end.node.right))
        for other in self._requests:
            is_same = divisor.ends == other.trail.ends
            if divisor.is_outside:
                is_same = bool(other.argument) and other.origin == ast.unparse(end.node.right)
            if is_same and other.name == "batch_size" and not self._other_use(request, [request]):
                return other
        return None

    def _other_use(self, request: _Request, agreeing: list[_Request]) -> At | None:
        """Return a place that would get the new value too, though it was measured with the old one.

        The requests in `agreeing` want the new value.
        """
        # What reads their arguments, within a class of the user's, gets the new value in any case.
        arguments = {other.argument for other in agreeing}
        reads = [
            at
            for at in nodes_of(self._definitions.sources)
            if _is_read(at.node)
            and (at.node in arguments or arguments.isdisjoint(self._trail(at).links))
        ]
        uses = [at for at in reads if request.ends & self._trail(at).links]

        expected = self._ignored | request.ends
        for use in uses:  # a read that only passes the value on to another is no use itself
            expected |= self._trail(use).links - {use.node}
        for other in agreeing:
            expected |= other.trail.links
        for steps, batch_size in self._divisors.items():
            if batch_size in agreeing:
                expected |= nodes_in(*steps.ends)

        # Where an object cannot be followed, a member with the same name may be the same one.
        keys = set(map(_key_of, request.trail.links)) - {None}
        possible_uses = [
            at
            for at in reads
            if _key_of(at.node) in keys and not _is_called(at) and self._trail(at).is_outside
        ]
        for use in uses + possible_uses:
            if use.node not in expected and not _is_harmless(use, request.name):
                return use
        holders = request.ends.union(use.node for use in uses)
        return self._other_unpacking(request, agreeing, holders)

    def _other_unpacking(
        self, request: _Request, agreeing: list[_Request], holders: set[ast.AST]
    ) -> At | None:
        """Return the `*` or `**` through which another call gets one of the nodes in `holders`."""
        expected = self._ignored.union(other.call.node for other in agreeing)
        for call in calls_of(self._definitions.sources):
            if call.node in expected or call.name in _REPORTING:
                continue
            called = self._definitions.called_by(call)
            if called and isinstance(called.node, DEFINITIONS):  # its parameters have been followed
                continue
            if request.name.endswith("batch_size") and call.name in _INFERENCE:
                continue
            for unpacked in double_starred_arguments(call.node) + starred_arguments(call.node):
                at = At(call.source, unpacked)
                if any(holders & nodes_in(end.node) for end in self._trail(at).ends):
                    return at
        return None


def is_literal(code: str) -> bool:
    return _literal_value(ast.parse(code, mode="eval").body) is not _NO_LITERAL


def _literal_value(node: ast.AST) -> object:
    """Return the value of a constant such as `32` or `-1`."""
    if isinstance(node, ast.Constant | ast.UnaryOp):
        with contextlib.suppress(ValueError):
            return ast.literal_eval(node)
    return _NO_LITERAL


def _is_single(argument: ast.expr) -> bool:
    return not isinstance(argument, ast.Starred)


def _is_same(was: object, written: object) -> bool:
    if isinstance(was, float) and isinstance(written, float):
        return math.isclose(was, written, rel_tol=1e-5)  # Keras keeps it in float32
    return str(was) == str(written)  # an option's default can be a string


def _divides_exactly(steps: _Request, batch_size: _Request) -> bool:
    """Return whether `rows // BATCH` comes to the measured steps, whatever the number of rows."""
    if not (isinstance(steps.was, int) and isinstance(batch_size.was, int)):
        return False
    factor, rest = divmod(int(batch_size.value), batch_size.was)
    return rest == 0 and steps.value == str(steps.was // factor)


def _is_read(node: ast.AST) -> bool:
    return isinstance(node, (*REFERENCES, ast.Call)) and not is_target(node)


def _key_of(node: ast.AST) -> object:
    access = member_access(node)
    return access[1] if access else None


def _is_called(at: At) -> bool:
    """Return whether it is a method: `rows.batch(8)` is no use of `cfg.batch`."""
    return getattr(at.parent, "func", None) is at.node


def _is_harmless(use: At, name: str) -> bool:
    """Return whether the value is only reported, or is the batch size of an inference."""
    for outer in use.source.scopes.ancestors(use.node):
        if is_call_of(outer, *_REPORTING):
            return ast.unparse(outer.func) not in {"np.log", "math.log"}
        if is_call_of(outer, *_INFERENCE) and name.endswith("batch_size"):
            return use.node is argument(outer, "batch_size", _INFERENCE[callee(outer)])
    return False
