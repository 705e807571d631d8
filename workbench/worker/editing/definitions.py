"""`Definitions`: follow a value back to where the user's Python spells it out.

For `fit(x, batch_size=cfg.batch)`, that may be the `32` in `class cfg: batch = 32`. The way can
lead through variables, parameters, dictionaries, classes, modules and command-line options.
"""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.capture.loops.syntax import (
    FUNCTIONS,
    double_starred_arguments,
    is_call_of,
    last_name,
)
from workbench.capture.reading import argument, find_all
from workbench.worker.editing import bindings, command_line
from workbench.worker.editing.source import At, Call, Source, calls_of, nodes_of

Key = str | int  # of a member: the name of an attribute, or the key or index of an item
REFERENCES = (ast.Name, ast.Attribute, ast.Subscript)
# Classes whose members are the keyword arguments of their call.
_RECORDS = {
    "dict",
    "OrderedDict",
    "SimpleNamespace",
    "Namespace",
    "EasyDict",
    "edict",
    "AttrDict",
    "Munch",
}
_CONVERSIONS = {"int", "float", "bool", "vars"}
_MUTATORS = {"update", "setdefault", "pop", "clear", "merge_from_file"}
_ENVIRONMENT = {"environ", "argv"}


class Outside(Exception):
    """The sources do not tell what a value is: it may come from a file or the command line."""

    def __init__(self, option: str = "") -> None:
        self.option = option  # the command-line option that gave it, if one did


@dataclass
class Trail:
    """The way from an expression back to where its value is spelt out."""

    ends: list[At] = field(default_factory=list)  # several, if the value may come from any of them
    links: set[ast.AST] = field(default_factory=set)  # the nodes on the way, the ends included
    is_outside: bool = False  # the value may also come from outside the sources
    option: str = ""  # the command-line option that gave it, if one did

    @property
    def end(self) -> At | None:
        """The one place that the value comes from."""
        return self.ends[0] if len(self.ends) == 1 and not self.is_outside else None

    def join(self, other: "Trail") -> None:
        self.ends += [end for end in other.ends if end not in self.ends]
        self.links |= other.links
        self.is_outside |= other.is_outside
        self.option = self.option or other.option


class _Mutation(NamedTuple):
    """A change to an object after it was made, such as `cfg["batch"] = 8` or `cfg.update(more)`."""

    owner: ast.expr
    key: Key | None  # None if it may change any member


class Definitions:
    """`member` and `passed` raise `Outside` if the sources do not tell. A `Trail` notes it."""

    def __init__(
        self,
        sources: list[Source],
        cells: list[Source],
        modules: Mapping[str, Source],
        words: Sequence[str],
    ) -> None:
        """`cells` share their global names, and are in order. `words` is the command line."""
        self.sources = sources
        self._cells = cells
        self._modules = modules
        self._words = words
        self._trails: dict[ast.AST, Trail] = {}

    def trail(self, at: At) -> Trail:
        if at.node in self._trails:
            return self._trails[at.node]
        # A definition that refers to itself finds this trail, and so does not recurse for ever.
        self._trails[at.node] = Trail([at], {at.node})
        trail = Trail(links={at.node})
        try:
            origins = self._origins(at)
            if not origins:
                trail.ends.append(at)
            for origin in origins:
                trail.join(self.trail(origin))
        except Outside as outside:
            trail.is_outside = True
            trail.option = outside.option
        self._trails[at.node] = trail
        return trail

    def member(self, owner: At, key: Key) -> list[At]:
        """Return what an attribute or an item of `owner` is set to: nothing if it has none."""
        trail = self.trail(owner)
        if trail.is_outside:
            raise Outside
        found = []
        for end in trail.ends:
            assignments = self._assignments_to_member(end, key)
            found += assignments
            if not any(assignment.always_runs for assignment in assignments):
                found += self._first_value_of_member(end, key)
        return found

    def length(self, sequence: At) -> int | None:
        """Return the number of items in a tuple or a list, if the sources show it."""
        end = self.trail(sequence).end
        if not (end and isinstance(end.node, ast.Tuple | ast.List)):
            return None
        if any(isinstance(item, ast.Starred) for item in end.node.elts):
            return None
        return len(end.node.elts)

    def passed(self, source: Source, call: ast.Call, name: str, position: int | None) -> list[At]:
        """Return what a call passes for a parameter, also within `*` and `**`."""
        if given := argument(call, name, position):
            return [At(source, given)]
        for value in call.args:
            if position is None:
                break
            if isinstance(value, ast.Starred):
                sequence = At(source, value.value)
                length = self.length(sequence)
                if length is None:
                    raise Outside
                if position < length:
                    return self.member(sequence, position)
                position -= length
            elif position == 0:
                return [At(source, value)]
            else:
                position -= 1
        return self._members(source, double_starred_arguments(call), name)

    def options_with(self, call: Call, name: str, may_guess: bool = True) -> ast.expr | None:
        """Return the dictionary after `**` that holds an argument, or the only one that may."""
        unknown = []
        for options in double_starred_arguments(call.node):
            try:
                if self.member(At(call.source, options), name):
                    return options
            except Outside:
                unknown.append(options)
        return unknown[0] if may_guess and len(unknown) == 1 else None

    def _members(self, source: Source, owners: list[ast.expr], key: Key) -> list[At]:
        return [found for owner in owners for found in self.member(At(source, owner), key)]

    # One step back along a trail.

    def _origins(self, at: At) -> list[At]:
        """Return the places that a node takes its value from: none if it makes the value itself."""
        source, node = at
        if is_target(node):
            return self._assigned_to(at)
        if isinstance(node, ast.Name):
            return self._bindings_of(at, node.id)
        if isinstance(node, ast.arg):
            return self._passed_for(at, node)
        if isinstance(node, ast.alias):
            return self._imported_by(at, node.name)
        if isinstance(node, ast.IfExp):
            return [At(source, node.body), At(source, node.orelse)]
        if isinstance(node, ast.BoolOp):
            return [At(source, value) for value in node.values]
        if access := member_access(node):
            return self._read_by(at, *access)
        if isinstance(node, ast.Call):
            return self._returned_by(Call(source, node))
        return []

    def _bindings_of(self, use: At, name: str) -> list[At]:
        sources = self._cells if use.source in self._cells else [use.source]
        found = bindings.reaching(use, name, sources)
        if found:
            return found
        for statement in find_all(ast.ImportFrom, *(source.tree for source in sources)):
            module = self._module(statement.module or "")
            if module and statement.names[0].name == "*":
                found += self.member(module, name)
        return found

    def _assigned_to(self, target: At) -> list[At]:
        source, node = target
        parent = target.parent
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr) and parent.value:
            return [At(source, parent.value)]
        statement = At(source, parent).parent
        if isinstance(parent, ast.Tuple | ast.List) and isinstance(statement, ast.Assign):
            whole = At(source, statement.value)
            index = list(ast.iter_child_nodes(parent)).index(node)
            if index == 0 and is_call_of(whole.node, "parse_known_args"):
                return [whole]
            if self.length(whole) == len(parent.elts):
                return self.member(whole, index)
        return []

    def _imported_by(self, alias: At, name: str) -> list[At]:
        statement = alias.parent
        if not isinstance(statement, ast.ImportFrom):
            module = self._module(name)
            return [module] if module else []
        package = statement.module or ""
        if module := self._module(f"{package}.{name}".lstrip(".")):
            return [module]
        if module := self._module(package):
            return self.member(module, name)
        if name in _ENVIRONMENT:
            raise Outside
        return []

    def _module(self, name: str) -> At | None:
        """Return a module of the user's. A relative import gives only the end of its name."""
        source = self._modules.get(name)
        ending = [module for whole, module in self._modules.items() if whole.endswith(f".{name}")]
        if not source and len(ending) == 1:
            source = ending[0]
        return At(source, source.tree) if source else None

    def _read_by(self, access: At, owner: ast.expr, key: Key | None) -> list[At]:
        source, node = access
        if key in _ENVIRONMENT:
            raise Outside
        if last_name(owner) == "FLAGS":  # Abseil's
            return self._default_of_option(str(key))
        trail = self.trail(At(source, owner))
        if not trail.is_outside and all(_is_from_a_library(end.node) for end in trail.ends):
            return []
        if key is None:
            raise Outside
        if found := self.member(At(source, owner), key):
            return found
        if isinstance(node, ast.Call) and len(node.args) > 1:  # the default of `get`
            return [At(source, node.args[1])]
        raise Outside

    def _returned_by(self, call: Call) -> list[At]:
        source, node = call
        if call.name in {"getenv", "input"}:
            raise Outside
        if call.name in _CONVERSIONS and not call.receiver and len(node.args) == 1:
            return [At(source, node.args[0])]
        default = call.argument("default", 0)
        if call.name in {"field", "Field"} and default:
            return [At(source, default)]
        function = self.called_by(call)
        if not (function and isinstance(function.node, FUNCTIONS)):
            return []
        returns = find_all(ast.Return, function.node)
        values = [At(function.source, statement.value) for statement in returns if statement.value]
        return [value for value in values if value.scope is function.node]

    def called_by(self, call: Call) -> At | None:
        """Return the definition or the import of what a call runs, if there is just one."""
        return self.trail(At(call.source, call.node.func)).end

    def _passed_for(self, at: At, parameter: ast.arg) -> list[At]:
        """Return what the callers of a function pass for one of its parameters."""
        function = at.scope
        if not isinstance(function, FUNCTIONS):
            return []
        if parameter in (function.args.vararg, function.args.kwarg):
            return []
        positional = function.args.posonlyargs + function.args.args
        owner = At(at.source, function).parent
        is_static = "staticmethod" in map(ast.unparse, function.decorator_list)
        if isinstance(owner, ast.ClassDef) and not is_static:
            if parameter in positional[:1]:  # `self` is any instance that the sources make
                instances = [At(*call) for call in self._calls[owner.name]]
                return instances or [At(at.source, owner)]
            positional = positional[1:]
        position = positional.index(parameter) if parameter in positional else None
        default = _default_of(parameter, function.args)

        callers = self._callers_of(at.source, function)
        if not callers:
            if self._words or not default:  # a library calls it, perhaps with the command line
                raise Outside
            return [At(at.source, default)]
        found = []
        for caller in callers:
            if passed := self.passed(*caller, parameter.arg, position):
                found += passed
            elif default:
                found.append(At(at.source, default))
            else:  # a decorator fills it in, as those of click do
                raise Outside
        return found

    def _callers_of(
        self, source: Source, function: ast.FunctionDef | ast.AsyncFunctionDef
    ) -> list[Call]:
        name = function.name
        owner = At(source, function).parent
        if name == "__init__" and isinstance(owner, ast.ClassDef):
            name = owner.name
        if name in self._called_indirectly:
            raise Outside
        return [call for call in self._calls[name] if self._may_call(call, function)]

    def _may_call(self, call: Call, function: ast.AST) -> bool:
        """Return False if a call with the function's name is known to mean something else."""
        # Such as `self.model.fit(...)`, within a method that is called `fit` too.
        if call.receiver and function in call.source.scopes.ancestors(call.node):
            return False
        called = self.called_by(call)
        return not called or called.node is function or isinstance(called.node, ast.ClassDef)

    @functools.cached_property
    def _calls(self) -> defaultdict[str, list[Call]]:
        """All calls, by the name of their function."""
        calls = defaultdict(list)
        for call in calls_of(self.sources):
            calls[call.name].append(call)
        return calls

    @functools.cached_property
    def _called_indirectly(self) -> set[str]:
        """The names of base classes, and of the functions in `functools.partial`."""
        named = []
        for _, node in nodes_of(self.sources):
            if isinstance(node, ast.ClassDef):
                named += node.bases
            elif is_call_of(node, "partial"):
                named += node.args[:1]
        return set(map(last_name, named))

    # The members of objects.

    @functools.cached_property
    def _mutations(self) -> dict[At, _Mutation]:
        found = {at: _mutation_by(at.node) for at in nodes_of(self.sources)}
        return {at: mutation for at, mutation in found.items() if mutation}

    def _assignments_to_member(self, end: At, key: Key) -> list[At]:
        """Return the assignments to a member, after the object was made at `end`."""
        found = []
        for at, mutation in self._mutations.items():
            owner = At(at.source, mutation.owner)
            if mutation.key in (key, None) and end in self.trail(owner).ends:
                if mutation.key is None:
                    raise Outside
                found.append(at)
        return found

    def _first_value_of_member(self, end: At, key: Key) -> list[At]:
        """Return the value that a member gets when the object is made at `end`."""
        source, node = end
        if isinstance(node, ast.Dict):
            return self._in_dictionary(source, zip(node.keys, node.values, strict=True), key)
        if isinstance(node, ast.Tuple | ast.List) and key in range(self.length(end) or 0):
            return [At(source, node.elts[int(key)])]
        if isinstance(node, ast.Module | ast.ClassDef):
            return self._in_namespace(end, str(key))
        if isinstance(node, ast.Call):
            return self._in_object(Call(source, node), key)
        function = end.scope
        if isinstance(function, FUNCTIONS) and node is function.args.kwarg:  # `**options`
            callers = self._callers_of(source, function)
            if callers:
                return [found for call in callers for found in self.passed(*call, str(key), None)]
        raise Outside

    def _in_dictionary(
        self, source: Source, pairs: Iterable[tuple[ast.expr | None, ast.expr]], key: Key
    ) -> list[At]:
        for own_key, value in reversed(list(pairs)):  # the last one with the key counts
            if own_key is None:  # `**other`
                if found := self.member(At(source, value), key):
                    return found
            elif not isinstance(own_key, ast.Constant):
                raise Outside
            elif own_key.value == key:
                return [At(source, value)]
        return []

    def _in_namespace(self, owner: At, name: str) -> list[At]:
        """Return the bindings of a name in a module, or in a class and its bases."""
        source, node = owner
        own = bindings.in_order(source, source.scopes.bound_in(node, name))
        if own or not isinstance(node, ast.ClassDef):
            return bindings.since_last_sure(own)
        found = []
        for base in node.bases:
            cls = self.trail(At(source, base)).end
            if cls and isinstance(cls.node, ast.ClassDef):
                found += self._in_namespace(cls, name)
        return found

    def _in_object(self, making: Call, key: Key) -> list[At]:
        name = str(key)
        if making.name in {"parse_args", "parse_known_args"}:
            if not command_line.reads_argv(making):
                raise Outside
            return self._default_of_option(name)
        if making.name in _RECORDS:
            copied = making.node.args[:1]  # as in `dict(other, a=1)`
            return self.passed(*making, name, None) or self._members(making.source, copied, key)
        cls = self.called_by(making)
        if not (cls and isinstance(cls.node, ast.ClassDef)):
            raise Outside
        if cls.source.scopes.bound_in(cls.node, "__init__"):
            return self._in_namespace(cls, name)
        # A dataclass or a named tuple, whose fields are its parameters.
        annotated = [line for line in cls.node.body if isinstance(line, ast.AnnAssign)]
        fields = [ast.unparse(line.target) for line in annotated]
        position = fields.index(name) if name in fields else None
        return self.passed(*making, name, position) or self._in_namespace(cls, name)

    def _default_of_option(self, name: str) -> list[At]:
        """Return the default of a command-line option, if that is the value that it had."""
        declared = []
        for call in calls_of(self.sources):
            option = command_line.declared_option(call)
            if option and option.name == name:
                declared.append((call.source, option))
        if len(declared) != 1:
            raise Outside
        source, option = declared[0]
        if not option.default or option.is_among(self._words) or self._calls["set_defaults"]:
            raise Outside(option.flags[-1] if option.takes_a_value else "")
        return [At(source, option.default)]


def member_access(node: ast.AST) -> tuple[ast.expr, Key | None] | None:
    """Return the owner and the key of `a.b`, `a["b"]` or `a.get("b")`. A computed key is None."""
    if isinstance(node, ast.Attribute):
        return node.value, node.attr
    if isinstance(node, ast.Subscript):
        return node.value, _constant_key(node.slice)
    if is_call_of(node, "get") and isinstance(node.func, ast.Attribute) and node.args:
        return node.func.value, _constant_key(node.args[0])
    return None


def _constant_key(node: ast.expr) -> Key | None:
    if isinstance(node, ast.Constant) and isinstance(node.value, Key):
        return node.value
    return None


def is_target(node: ast.AST) -> bool:
    """Return whether it is a variable or a member that is assigned to or deleted."""
    return isinstance(node, REFERENCES) and not isinstance(node.ctx, ast.Load)


def _mutation_by(node: ast.AST) -> _Mutation | None:
    access = member_access(node)
    if access and is_target(node):
        return _Mutation(*access)
    if is_call_of(node, *_MUTATORS) and isinstance(node.func, ast.Attribute):
        owner = node.func.value
        if isinstance(owner, ast.Attribute) and owner.attr == "__dict__":
            owner = owner.value
        return _Mutation(owner, None)
    if is_call_of(node, "setattr") and node.args:
        return _Mutation(node.args[0], None)
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.BitOr):
        return _Mutation(node.target, None)
    return None


def _is_from_a_library(end: ast.AST) -> bool:
    """Return whether a trail has ended at an import or an attribute, such as `tf` or `tf.data`.

    The trail of one that is the user's would have gone on.
    """
    return isinstance(end, ast.alias | ast.Attribute) and not is_target(end)


def _default_of(parameter: ast.arg, parameters: ast.arguments) -> ast.expr | None:
    positional = parameters.posonlyargs + parameters.args
    defaults = dict(zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True))
    defaults.update(zip(reversed(positional), reversed(parameters.defaults), strict=False))
    return defaults.get(parameter)
