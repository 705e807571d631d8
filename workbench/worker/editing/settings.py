"""Put each new value where the old one is written: in the call, or in the definition that the call takes it from."""

import ast
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from workbench.capture.origins import place
from workbench.capture.reading import argument, callee
from workbench.worker.editing.definitions import Definitions, Outside, Trail, member_access, spreads
from workbench.worker.editing.imports import imports_tensorflow
from workbench.worker.editing.scopes import FUNCTIONS
from workbench.worker.editing.source import At, Setting, Source, nodes_of

_REPORTING = frozenset({"print", "debug", "info", "warning", "log", "log_param", "log_params"})
_INFERENCE = frozenset({"predict", "evaluate"})
_ARITHMETIC = frozenset({"min", "max", "round", "int", "ceil", "floor"})
# Which no config holds.
_MEASURES = frozenset({"shape", "size", "samples", "n", "num_replicas_in_sync"})


@dataclass
class SettingNotes:
    remarks: list[str] = field(default_factory=list)
    by_hand: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Request:
    setting: Setting
    given: ast.expr | None  # the argument, if the call spells it out
    trail: Trail

    @property
    def ends(self) -> set[ast.AST]:
        return {end.node for end in self.trail.ends}

    @property
    def where(self) -> str:
        return place(self.setting.source.file, (self.given or self.setting.call).lineno)

    @property
    def origin(self) -> str:
        """The code that the call takes the value from."""
        call = self.setting.call
        hidden = [*(keyword for keyword in call.keywords if not keyword.arg), *_starred(call)]
        return ast.unparse(self.given or hidden[0])


class Settings:
    """Decides on several settings together, since one name may feed more than one of them."""

    def __init__(
        self,
        definitions: Definitions,
        can_hold: Callable[[At, str, Source], bool],
        superseded: set[ast.AST],
    ) -> None:
        """`can_hold` says if code for one source can be written at a node.

        Uses among `superseded` do not count.
        """
        self._definitions = definitions
        self._can_hold = can_hold
        self._superseded = superseded
        self.outcome = SettingNotes()

    def write(self, settings: list[Setting]) -> None:
        requests = [self._request(setting) for setting in settings]
        quotients = {
            request: divisor
            for request in requests
            if (divisor := self._divisor_of(request, requests))
        }
        overridden = set()
        for request in requests:
            if request not in quotients and not self._write(request, requests, quotients):
                overridden.add(request)
        for request, divisor in quotients.items():
            if divisor in overridden or not _follows(request, divisor):
                self._override(request, "is computed")

    def _request(self, setting: Setting) -> _Request:
        trail = Trail()
        try:
            for at in self._definitions.passed(
                setting.source, setting.call, setting.name, setting.position
            ):
                trail.join(self._definitions.trail(at))
        except Outside as outside:
            trail.is_outside, trail.option = True, outside.option
        return _Request(setting, _spelt_out(setting), trail)

    def _write(
        self, request: _Request, requests: list[_Request], quotients: dict[_Request, _Request]
    ) -> bool:
        """Return whether the value changes where it comes from, so that what is computed from it follows."""
        setting, trail = request.setting, request.trail
        if not request.given and not trail.ends and (not trail.is_outside or setting.was is None):
            self._add(request)
            return False
        if request.given and not self._has_names(At(setting.source, request.given)):
            setting.source.replace(request.given, setting.value)
            return False
        values = [literal_value(end.node) for end in trail.ends]
        is_another_value = (
            setting.was is not None
            and _COMPUTED not in values
            and not any(_is_same(setting.was, value) for value in values)
        )
        if is_another_value or trail.is_outside or any(map(self._is_computed_outside, trail.ends)):
            self._leave_to_the_user(request)
            return True
        if _COMPUTED in values or any(value != values[0] for value in values):
            self._override(
                request, "is not a literal" if len(values) == 1 else "is set in several places"
            )
            return False
        if not all(self._can_hold(end, setting.value, setting.source) for end in trail.ends):
            self._override(request, "is set before TensorFlow is imported")
            return False
        served = [
            other
            for other in requests
            if other.setting.value == setting.value and other.ends <= request.ends
        ]
        computed = [other for other, divisor in quotients.items() if divisor in served]
        if use := next(self._other_uses(request, served, computed), None):
            where = place(use.source.file, getattr(use.node, "lineno", 0))
            self._override(
                request, f"is also used at {where}, which was measured with the old value"
            )
            return False
        for source, node in trail.ends:
            assert isinstance(node, ast.expr)
            source.replace(node, setting.value)
        return True

    def _add(self, request: _Request) -> None:
        setting = request.setting
        if request.trail.is_outside and spreads(setting.call):
            self._override(request, "may hold it too")
        else:
            setting.source.add_argument(setting.call, setting.name, setting.value)

    def _override(self, request: _Request, reason: str) -> None:
        """Give the call a value of its own, and say so."""
        setting = request.setting
        if request.given:
            setting.source.replace(request.given, setting.value)
        elif options := options_with(self._definitions, setting):
            setting.source.merge_key(options, setting.name, setting.value)
        else:
            self._leave_to_the_user(request)
            return
        self.outcome.remarks.append(
            f"`{request.origin}` {reason}. So the call at {request.where} gets"
            f" {setting.name}={setting.value} of its own."
        )

    def _leave_to_the_user(self, request: _Request) -> None:
        setting = request.setting
        value = "-1" if setting.value.endswith(".AUTOTUNE") else setting.value
        if request.trail.option and is_literal(value):
            action = f"run the script with {request.trail.option}={value}"
        elif request.given:
            action = f"set `{request.origin}` to {value}"
        else:
            action = f"set {setting.name} to {value} in `{request.origin}`"
        self.outcome.by_hand.append(
            f"{action}, for the {setting.name} of {callee(setting.call)} at {request.where}"
        )

    def _has_names(self, at: At) -> bool:
        """Whether an expression reads something of the user's, unlike `32` or `tf.data.AUTOTUNE`."""
        names = [At(at.source, node) for node in ast.walk(at.node) if isinstance(node, ast.Name)]
        ends = [self._definitions.trail(name).end for name in names]
        return not all(end and _is_tensorflow(end) for end in ends)

    def _is_computed_outside(self, at: At, depth: int = 0) -> bool:
        """Whether arithmetic starts from a value that is not in the sources, as in `2 * cfg["batch"]`."""
        source, node = at
        operands: list[ast.expr] = []
        if isinstance(node, ast.BinOp):
            operands = [node.left, node.right]
        elif isinstance(node, ast.Call) and callee(node) in _ARITHMETIC:
            operands = node.args
        for operand in operands if depth < 10 else ():
            if any(getattr(part, "attr", "") in _MEASURES for part in ast.walk(operand)):
                continue
            trail = self._definitions.trail(At(source, operand))
            if trail.is_outside or any(
                self._is_computed_outside(end, depth + 1) for end in trail.ends
            ):
                return True
        return False

    def _divisor_of(self, request: _Request, requests: list[_Request]) -> _Request | None:
        """For a number of steps that is written as `rows // BATCH`, return the request that changes `BATCH`."""
        end = request.trail.end
        if not (end and isinstance(end.node, ast.BinOp) and isinstance(end.node.op, ast.FloorDiv)):
            return None
        divisor = self._definitions.trail(At(end.source, end.node.right))
        for other in requests:
            is_same_text = other.given and ast.unparse(other.given) == ast.unparse(end.node.right)
            is_same = is_same_text if divisor.is_outside else divisor.ends == other.trail.ends
            if (
                is_same
                and other.setting.name == "batch_size"
                and not any(self._other_uses(request, [request], []))
            ):
                return other
        return None

    def _other_uses(
        self, request: _Request, served: list[_Request], computed: list[_Request]
    ) -> Iterator[At]:
        """Yield the places that would get the new value too, though nothing was measured with it there."""
        definitions = self._definitions
        # What reads the argument itself, within a class of the user's, gets the new value in any
        # case.
        arguments = {other.given for other in served}
        reads = [at for at in nodes_of(definitions.sources) if _is_read(at.node)]
        reads = [
            at
            for at in reads
            if at.node in arguments or not arguments & definitions.trail(at).links
        ]
        uses = [at for at in reads if request.ends & definitions.trail(at).links]
        passing_on = {link for use in uses for link in definitions.trail(use).links - {use.node}}
        accounted = passing_on | self._superseded | request.ends
        accounted |= {link for other in served for link in other.trail.links}
        accounted |= {part for other in computed for end in other.ends for part in ast.walk(end)}
        keys = {access[1] for link in request.trail.links if (access := member_access(link))} - {
            None
        }
        unclear = [
            at for at in reads if _reads_member(at, keys) and definitions.trail(at).is_outside
        ]
        for at in (*uses, *unclear):
            if at.node not in accounted and not _is_harmless(at, request.setting):
                yield at
        yield from self._other_spreads(request, served, {use.node for use in uses} | request.ends)

    def _other_spreads(
        self, request: _Request, served: list[_Request], holders: set[ast.AST]
    ) -> Iterator[At]:
        """Yield the other calls that get the value within `*` or `**`."""
        own_calls = {other.setting.call for other in served} | self._superseded
        for source, call in nodes_of(self._definitions.sources):
            if not isinstance(call, ast.Call) or call in own_calls or callee(call) in _REPORTING:
                continue
            called = self._definitions.trail(At(source, call.func)).end
            is_followed = called and isinstance(called.node, (*FUNCTIONS, ast.ClassDef))
            if is_followed or _is_inference(call, request.setting):
                continue
            for spread in (*spreads(call), *(starred.value for starred in _starred(call))):
                ends = self._definitions.trail(At(source, spread)).ends
                if any(holders.intersection(ast.walk(end.node)) for end in ends):
                    yield At(source, spread)


_COMPUTED = object()


def literal_value(node: ast.AST) -> object:
    is_negative = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)
    if isinstance(node, ast.Constant):
        return node.value
    if is_negative and isinstance(getattr(node, "operand", None), ast.Constant):
        return ast.literal_eval(node)
    return _COMPUTED


def is_literal(code: str) -> bool:
    return literal_value(ast.parse(code, mode="eval").body) is not _COMPUTED


def options_with(definitions: Definitions, setting: Setting) -> ast.expr | None:
    """Return the one dictionary after `**` that holds the argument, or may hold it."""
    candidates = []
    for options in spreads(setting.call):
        try:
            if definitions.member(At(setting.source, options), setting.name):
                return options
        except Outside:
            candidates.append(options)
    return candidates[0] if len(candidates) == 1 else None


def _spelt_out(setting: Setting) -> ast.expr | None:
    """An argument before the first `*` has a known position."""
    leading = setting.call.args[: (setting.position or 0) + 1]
    if setting.position == len(leading) - 1 and not any(
        isinstance(value, ast.Starred) for value in leading
    ):
        return leading[-1]
    return argument(setting.call, setting.name, None)


def _is_same(was: object, written: object) -> bool:
    if isinstance(was, float) and isinstance(written, float):
        return math.isclose(was, written, rel_tol=1e-5)  # Keras keeps it in float32
    return str(was) == str(written)  # an option's default can be a string


def _is_tensorflow(at: At) -> bool:
    return isinstance(at.node, ast.alias) and imports_tensorflow(at.source.scopes.parents[at.node])


def _starred(call: ast.Call) -> list[ast.Starred]:
    return [value for value in call.args if isinstance(value, ast.Starred)]


def _follows(steps: _Request, batch: _Request) -> bool:
    """Whether `rows // BATCH` comes to the measured number of steps, whatever the number of rows."""
    old_steps, old_size = steps.setting.was, batch.setting.was
    if not (isinstance(old_steps, int) and isinstance(old_size, int)):
        return False
    factor, rest = divmod(int(batch.setting.value), old_size)
    return not rest and steps.setting.value == str(old_steps // factor)


def _is_read(node: ast.AST) -> bool:
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        return isinstance(node.ctx, ast.Load)
    return isinstance(node, ast.Call)


def _reads_member(at: At, keys: Collection[object]) -> bool:
    """A method does not count: `rows.batch(...)` is no use of `cfg.batch`."""
    access = member_access(at.node)
    is_called = getattr(at.source.scopes.parents[at.node], "func", None) is at.node
    return access is not None and access[1] in keys and not is_called


def _is_inference(call: ast.Call, setting: Setting) -> bool:
    return setting.name.endswith("batch_size") and callee(call) in _INFERENCE


def _is_harmless(use: At, setting: Setting) -> bool:
    """Whether the value is only reported there, or is the batch size of `predict` or `evaluate`."""
    for outer in use.source.scopes.ancestors(use.node):
        if isinstance(outer, ast.Call) and callee(outer) in _REPORTING:
            return not isinstance(outer.func, ast.Attribute) or ast.unparse(
                outer.func.value
            ) not in {"np", "math"}
        if isinstance(outer, ast.Call) and _is_inference(outer, setting):
            return use.node is argument(outer, "batch_size", 1 if callee(outer) == "predict" else 2)
    return False
