"""`Definitions`: follow a value back through names, parameters, dictionaries, classes and modules to its text."""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from workbench.capture.reading import argument, callee, end_of
from workbench.worker.editing import command_line
from workbench.worker.editing.scopes import FUNCTIONS
from workbench.worker.editing.source import At, Source, nodes_of

Key = str | int
_RECORDS = frozenset(
    {
        "dict",
        "OrderedDict",
        "SimpleNamespace",
        "Namespace",
        "EasyDict",
        "edict",
        "AttrDict",
        "Munch",
    }
)
_CONVERSIONS = frozenset({"int", "float", "bool", "vars"})
_MUTATORS = frozenset({"update", "setdefault", "pop", "clear", "merge_from_file"})
_ENVIRONMENT = frozenset({"environ", "argv"})


@dataclass
class Trail:
    # Where the value is written out; several if it may come from any.
    ends: list[At] = field(default_factory=list)
    # The nodes on the way there, the ends included.
    links: set[ast.AST] = field(default_factory=set)
    # It may come from something other than the user's Python, such as a file.
    is_outside: bool = False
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


class Outside(Exception):
    """The sources do not tell what a value is."""

    def __init__(self, option: str = "") -> None:
        self.option = option


class Definitions:
    def __init__(
        self,
        sources: list[Source],
        shared: list[Source],
        modules: Mapping[str, Source],
        words: Sequence[str],
    ) -> None:
        """`shared` are the sources with common names, in the order in which they ran.

        `words` is the command line.
        """
        self.sources = sources
        self._shared = shared
        self._modules = modules
        self._words = words
        self._trails: dict[ast.AST, Trail] = {}

    def trail(self, at: At) -> Trail:
        if at.node in self._trails:
            return self._trails[at.node]
        # Which a definition that refers to itself will find.
        self._trails[at.node] = Trail([at], {at.node})
        found = Trail(links={at.node})
        try:
            steps = self._steps(at)
        except Outside as outside:
            found.is_outside, found.option = True, outside.option
        else:
            found.ends = [] if steps else [at]
            for step in steps:
                found.join(self.trail(step))
        self._trails[at.node] = found
        return found

    def member(self, owner: At, key: Key) -> list[At]:
        """Return what an attribute or an item of `owner` is set to: nothing if it has none.

        Raises `Outside`.
        """
        trail = self.trail(owner)
        if trail.is_outside:
            raise Outside
        return [
            found
            for end in trail.ends
            for found in self._stored(end, key) or self._written_in(end, key)
        ]

    def length(self, sequence: At) -> int | None:
        end = self.trail(sequence).end
        if not (end and isinstance(end.node, ast.Tuple | ast.List)):
            return None
        if any(isinstance(item, ast.Starred) for item in end.node.elts):
            return None
        return len(end.node.elts)

    def passed(self, source: Source, call: ast.Call, name: str, position: int | None) -> list[At]:
        """Return what a call passes for a parameter, also within `*` and `**`. Raises `Outside`."""
        if given := argument(call, name, position):
            return [At(source, given)]
        for value in call.args:
            if position is None or position < 0:
                break
            if not isinstance(value, ast.Starred):
                if position == 0:
                    return [At(source, value)]
                position -= 1
                continue
            if (length := self.length(At(source, value.value))) is None:
                raise Outside
            if position < length:
                return self.member(At(source, value.value), position)
            position -= length
        return [
            found for options in spreads(call) for found in self.member(At(source, options), name)
        ]

    def _steps(self, at: At) -> list[At]:
        """Return the places that a node takes its value from: none if it makes the value itself."""
        source, node = at
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            return self._bindings(source, node)
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(
            node.ctx, ast.Load
        ):
            return self._assigned(at)
        if isinstance(node, ast.arg):
            return self._parameter(source, node)
        if isinstance(node, ast.alias):
            return self._imported(source, node)
        if isinstance(node, ast.IfExp):
            return [At(source, node.body), At(source, node.orelse)]
        if isinstance(node, ast.BoolOp):
            return [At(source, value) for value in node.values]
        if access := member_access(node):
            return self._accessed(at, *access)
        if isinstance(node, ast.Call):
            return self._returned(source, node)
        return []

    def _bindings(self, source: Source, use: ast.Name) -> list[At]:
        scopes = source.scopes
        own = scopes.bindings(use.id, use)
        is_local = bool(own) and own is not scopes.bound_in(source.tree, use.id)
        others = self._shared if source in self._shared and not is_local else [source]
        found: list[At] = []
        for other in others:
            nodes = own if other is source else other.scopes.bound_in(other.tree, use.id)
            found += sorted((At(other, node) for node in nodes), key=lambda at: _start(at.node))
        if not found:
            return self._from_star_imports(others, use.id)
        return self._reaching(found, At(source, use))

    def _reaching(self, bindings: list[At], use: At) -> list[At]:
        """Leave out the bindings that a later one has surely replaced by the time of the use."""
        scopes = use.source.scopes
        in_a_loop = any(
            isinstance(outer, ast.For | ast.While) for outer in scopes.ancestors(use.node)
        )
        is_deferred = any(
            at.source.scopes.scope_of(at.node) is not scopes.scope_of(use.node)
            for at in bindings
            if at.source is use.source
        )
        is_deferred |= (
            scopes.scope_of(use.node) is not use.source.tree
            and bindings[-1].source is not use.source
        )
        before = [at for at in bindings if self._precedes(at, use)]
        later = (
            [at for at in bindings if at not in before]
            if in_a_loop or is_deferred or not before
            else []
        )
        sure = [index for index, at in enumerate(before) if at.source.scopes.always_runs(at.node)]
        return [*before[max(sure, default=0) :], *later]

    def _precedes(self, binding: At, use: At) -> bool:
        if binding.source is not use.source:
            return self._shared.index(binding.source) < self._shared.index(use.source)
        statement = binding.source.scopes.statement_of(binding.node)
        if hasattr(statement, "body"):
            return _start(binding.node) <= _start(use.node)
        return end_of(statement) <= _start(use.node)

    def _from_star_imports(self, sources: list[Source], name: str) -> list[At]:
        imports = [node for _, node in nodes_of(sources) if isinstance(node, ast.ImportFrom)]
        modules = [self._module(node.module or "") for node in imports if node.names[0].name == "*"]
        return [
            found
            for module in modules
            if module
            for found in self.member(At(module, module.tree), name)
        ]

    def _assigned(self, target: At) -> list[At]:
        source, node = target
        parent = source.scopes.parents[node]
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr) and parent.value:
            return [At(source, parent.value)]
        statement = source.scopes.parents.get(parent)
        if isinstance(parent, ast.Tuple | ast.List) and isinstance(statement, ast.Assign):
            whole = At(source, statement.value)
            if _is_call_of(statement.value, "parse_known_args") and node is parent.elts[0]:
                return [whole]
            if self.length(whole) == len(parent.elts):
                return self.member(
                    whole, next(at for at, item in enumerate(parent.elts) if item is node)
                )
        return []

    def _imported(self, source: Source, alias: ast.alias) -> list[At]:
        statement = source.scopes.parents[alias]
        if not isinstance(statement, ast.ImportFrom):
            module = self._module(alias.name)
            return [At(module, module.tree)] if module else []
        if module := self._module(f"{statement.module or ''}.{alias.name}".lstrip(".")):
            return [At(module, module.tree)]
        if module := self._module(statement.module or ""):
            return self.member(At(module, module.tree), alias.name)
        if alias.name in _ENVIRONMENT:
            raise Outside
        return []

    def _module(self, name: str) -> Source | None:
        """A relative import gives only the end of a module's name."""
        ending = [module for whole, module in self._modules.items() if whole.endswith(f".{name}")]
        return self._modules.get(name) or (ending[0] if len(ending) == 1 else None)

    def _accessed(self, at: At, owner: ast.expr, key: Key | None) -> list[At]:
        source, node = at
        if key in _ENVIRONMENT:
            raise Outside
        if command_line.is_absl_flags(owner):
            return self._option(str(key))
        trail = self.trail(At(source, owner))
        if not trail.is_outside and all(self._is_library(end) for end in trail.ends):
            return []
        if key is None:
            raise Outside
        found = self.member(At(source, owner), key)
        if not found and isinstance(node, ast.Call) and node.args[1:]:  # the default of `get`
            return [At(source, node.args[1])]
        if not found:
            raise Outside
        return found

    def _is_library(self, end: At) -> bool:
        """Only a library's import or attribute, such as `tf.data`, is the end of a trail."""
        is_attribute = isinstance(end.node, ast.Attribute) and isinstance(end.node.ctx, ast.Load)
        return is_attribute or isinstance(end.node, ast.alias)

    def _returned(self, source: Source, call: ast.Call) -> list[At]:
        if callee(call) in {"getenv", "input"}:
            raise Outside
        if isinstance(call.func, ast.Name) and call.func.id in _CONVERSIONS and len(call.args) == 1:
            return [At(source, call.args[0])]
        if callee(call) in {"field", "Field"} and (default := argument(call, "default", 0)):
            return [At(source, default)]
        function = self.trail(At(source, call.func)).end
        if not (function and isinstance(function.node, FUNCTIONS)):
            return []
        returns = [node for node in ast.walk(function.node) if isinstance(node, ast.Return)]
        own = [node for node in returns if function.source.scopes.scope_of(node) is function.node]
        return [At(function.source, node.value) for node in own if node.value]

    def _parameter(self, source: Source, parameter: ast.arg) -> list[At]:
        function = source.scopes.scope_of(parameter)
        if not isinstance(function, FUNCTIONS) or parameter in (
            function.args.vararg,
            function.args.kwarg,
        ):
            return []
        positional = [*function.args.posonlyargs, *function.args.args]
        owner = source.scopes.parents[function]
        if isinstance(owner, ast.ClassDef) and "staticmethod" not in map(
            ast.unparse, function.decorator_list
        ):
            if parameter is positional[0]:
                return self._callers(owner.name) or [At(source, owner)]
            positional = positional[1:]
        position = positional.index(parameter) if parameter in positional else None
        default = _default_of(parameter, function.args)
        found = []
        for caller, call in self._callers_of(source, function):
            passed = self.passed(caller, call, parameter.arg, position)
            if passed:
                found += passed
            elif default:
                found.append(At(source, default))
            else:  # a decorator fills it in, as those of click do
                raise Outside
        if found:
            return found
        if not default or self._words:  # a library calls it, perhaps with words of the command line
            raise Outside
        return [At(source, default)]

    def _callers_of(self, source: Source, function: ast.AST) -> list[tuple[Source, ast.Call]]:
        assert isinstance(function, FUNCTIONS)
        owner = source.scopes.parents[function]
        name = (
            owner.name
            if isinstance(owner, ast.ClassDef) and function.name == "__init__"
            else function.name
        )
        if name in self._called_indirectly:
            raise Outside
        callers = []
        for caller, call in self._callers(name):
            assert isinstance(call, ast.Call)
            if not self._calls_another(At(caller, call.func), function):
                callers.append((caller, call))
        return callers

    def _calls_another(self, called: At, function: ast.AST) -> bool:
        """Whether a call with the function's name is known to mean something else, such as a model's own `fit`."""
        if isinstance(called.node, ast.Attribute) and function in called.source.scopes.ancestors(
            called.node
        ):
            return True
        end = self.trail(called).end
        return bool(end and end.node is not function and not isinstance(end.node, ast.ClassDef))

    def _callers(self, name: str) -> list[At]:
        return self._calls.get(name, [])

    @functools.cached_property
    def _calls(self) -> dict[str, list[At]]:
        calls = defaultdict(list)
        for at in nodes_of(self.sources):
            if isinstance(at.node, ast.Call):
                calls[callee(at.node)].append(at)
        return calls

    @functools.cached_property
    def _called_indirectly(self) -> set[str]:
        """The names of base classes, and of the functions in `functools.partial`."""
        named: list[ast.expr] = []
        for _, node in nodes_of(self.sources):
            if isinstance(node, ast.ClassDef):
                named += node.bases
            elif isinstance(node, ast.Call) and callee(node) == "partial":
                named += node.args[:1]
        return {ast.unparse(node).rpartition(".")[2] for node in named}

    @functools.cached_property
    def _stores(self) -> list[tuple[At, Key | None, At]]:
        """Each change of an attribute or item: its owner, its key if that is spelt out, and the node that does it."""
        stores: list[tuple[At, Key | None, At]] = []
        for at in nodes_of(self.sources):
            source, node = at
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(
                node.ctx, ast.Load
            ):
                stores.append((At(source, node.value), _key_of(node), at))
            elif (
                isinstance(node, ast.Call)
                and isinstance(node.func, ast.Attribute)
                and callee(node) in _MUTATORS
            ):
                owner = node.func.value
                if isinstance(owner, ast.Attribute) and owner.attr == "__dict__":
                    owner = owner.value
                stores.append((At(source, owner), None, at))
            elif isinstance(node, ast.Call) and callee(node) == "setattr" and node.args:
                stores.append((At(source, node.args[0]), None, at))
            elif isinstance(node, ast.AugAssign) and isinstance(node.op, ast.BitOr):
                stores.append((At(source, node.target), None, at))
        return stores

    def _stored(self, end: At, key: Key) -> list[At]:
        """Return the assignments to this member after the object was made."""
        found = []
        for owner, own_key, store in self._stores:
            if own_key in (key, None) and end in self.trail(owner).ends:
                if own_key is None:
                    raise Outside
                found.append(store)
        if found and not any(store.source.scopes.always_runs(store.node) for store in found):
            found += self._written_in(end, key)
        return found

    def _written_in(self, end: At, key: Key) -> list[At]:
        source, node = end
        if isinstance(node, ast.Dict):
            return self._in_pairs(source, zip(node.keys, node.values, strict=True), key)
        if (
            isinstance(node, ast.Tuple | ast.List)
            and isinstance(key, int)
            and key in range(self.length(end) or 0)
        ):
            return [At(source, node.elts[key])]
        if isinstance(node, ast.Module | ast.ClassDef):
            return self._in_namespace(end, str(key))
        if isinstance(node, ast.Call):
            return self._in_object(source, node, key)
        if isinstance(node, ast.arg):
            function = source.scopes.scope_of(node)
            is_options = isinstance(function, FUNCTIONS) and node is function.args.kwarg
            if is_options and (callers := self._callers_of(source, function)):
                return [
                    found for caller in callers for found in self.passed(*caller, str(key), None)
                ]
        raise Outside

    def _in_pairs(
        self, source: Source, pairs: Iterable[tuple[ast.expr | None, ast.expr]], key: Key
    ) -> list[At]:
        for own_key, value in reversed(list(pairs)):
            if own_key is None:
                if found := self.member(At(source, value), key):
                    return found
            elif not isinstance(own_key, ast.Constant):
                raise Outside
            elif own_key.value == key:
                return [At(source, value)]
        return []

    def _in_namespace(self, owner: At, name: str) -> list[At]:
        source, node = owner
        bindings = [At(source, binding) for binding in source.scopes.bound_in(node, name)]
        bindings.sort(key=lambda at: _start(at.node))
        sure = [index for index, at in enumerate(bindings) if source.scopes.always_runs(at.node)]
        if bindings or not isinstance(node, ast.ClassDef):
            return bindings[max(sure, default=0) :]
        return [found for base in node.bases for found in self._in_base(At(source, base), name)]

    def _in_base(self, base: At, name: str) -> list[At]:
        end = self.trail(base).end
        return self._in_namespace(end, name) if end and isinstance(end.node, ast.ClassDef) else []

    def _in_object(self, source: Source, call: ast.Call, key: Key) -> list[At]:
        if callee(call) in command_line.PARSERS:
            if not command_line.reads_argv(call):
                raise Outside
            return self._option(str(key))
        if callee(call) in _RECORDS:
            found = self.passed(source, call, str(key), None)
            return found or [
                each for first in call.args[:1] for each in self.member(At(source, first), key)
            ]
        cls = self.trail(At(source, call.func)).end
        if not (cls and isinstance(cls.node, ast.ClassDef)):
            raise Outside
        if cls.source.scopes.bound_in(cls.node, "__init__"):
            return self._in_namespace(cls, str(key))
        # A dataclass or a named tuple, whose fields are its parameters.
        fields = [
            ast.unparse(line.target) for line in cls.node.body if isinstance(line, ast.AnnAssign)
        ]
        position = fields.index(key) if isinstance(key, str) and key in fields else None
        return self.passed(source, call, str(key), position) or self._in_namespace(cls, str(key))

    def _option(self, name: str) -> list[At]:
        calls = [At(source, call) for source in self.sources for call in source.calls()]
        options = [
            option for at in calls if (option := command_line.declared(at)) and option.name == name
        ]
        if len(options) != 1:
            raise Outside
        (option,) = options
        if not option.default or option.is_among(self._words) or self._callers("set_defaults"):
            raise Outside(option.flags[-1] if option.takes_a_value else "")
        return [option.default]


def spreads(call: ast.Call) -> list[ast.expr]:
    """Return the dictionaries that follow `**`."""
    return [keyword.value for keyword in call.keywords if keyword.arg is None]


def member_access(node: ast.AST) -> tuple[ast.expr, Key | None] | None:
    """Return the owner and the key of `a.b`, `a["b"]` or `a.get("b")`."""
    if isinstance(node, ast.Attribute | ast.Subscript):
        return node.value, _key_of(node)
    if (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and node.func.attr == "get"
        and node.args
    ):
        return node.func.value, _constant_key(node.args[0])
    return None


def _is_call_of(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and callee(node) == name


def _key_of(node: ast.Attribute | ast.Subscript) -> Key | None:
    return node.attr if isinstance(node, ast.Attribute) else _constant_key(node.slice)


def _constant_key(node: ast.expr) -> Key | None:
    return (
        node.value if isinstance(node, ast.Constant) and isinstance(node.value, str | int) else None
    )


def _default_of(parameter: ast.arg, parameters: ast.arguments) -> ast.expr | None:
    positional = [*parameters.posonlyargs, *parameters.args]
    defaults: dict[ast.arg, ast.expr | None] = dict(
        zip(positional[::-1], parameters.defaults[::-1], strict=False)
    )
    defaults.update(zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True))
    return defaults.get(parameter)


def _start(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)
