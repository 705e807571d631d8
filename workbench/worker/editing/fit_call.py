"""The user's call of `fit`, for the knobs that give it other data or another model."""

import ast
import inspect
from collections.abc import Callable, Mapping

from workbench.capture.reading import argument
from workbench.compat.keras_private import FIT_OWNER
from workbench.worker.editing.definitions import Definitions, Outside, spreads
from workbench.worker.editing.settings import is_literal
from workbench.worker.editing.source import At, Source

_PARAMETERS = list(inspect.signature(FIT_OWNER.fit).parameters)[1:]
_CLOSED = (
    ast.Name,
    ast.Attribute,
    ast.Call,
    ast.Subscript,
    ast.Constant,
    ast.Tuple,
    ast.List,
    ast.Dict,
)


class FitCall:
    """It starts from the call as the earlier knobs have edited it.

    The arguments keep their order and their form.
    """

    def __init__(
        self,
        source: Source,
        call: ast.Call,
        definitions: Definitions,
        given: Mapping[str, object],
        named: Callable[[ast.expr, str], str],
        names: Mapping[ast.expr, str],
    ) -> None:
        """`named` gives code for a part of the call that can be used twice; `names` has the variables that it made."""
        self._source = source
        self._call = call
        self._definitions = definitions
        self._given = given
        self._named = named
        self._names = names
        self._changed: dict[str, str | None] = {}
        self._positions = self._parameters_by_position()
        self.model: str | None = None  # what to call `fit` on, if not the user's model

    def _parameters_by_position(self) -> dict[ast.expr, list[str]]:
        """Return the parameters that each positional argument fills: several if it has a `*`."""
        waiting = list(_PARAMETERS)
        positions = {}
        for value in self._call.args:
            count = self._length(value) if isinstance(value, ast.Starred) else 1
            positions[value], waiting = waiting[:count], waiting[count:]
        return positions

    def _length(self, starred: ast.Starred) -> int:
        if (length := self._definitions.length(At(self._source, starred.value))) is not None:
            return length
        leading = [name for name in ("x", "y", "batch_size") if name in self._given]
        positional = [
            name
            for name in leading
            if not argument(self._call, name, None) and not self._known_in(name)
        ]
        return max(1, len(positional) - len(self._call.args) + 1)

    def _known_in(self, name: str) -> ast.expr | None:
        """Return the `**options` that the sources show to hold this argument."""
        return next(
            (options for options in spreads(self._call) if self._holds(options, name)), None
        )

    def _holds(self, options: ast.expr, name: str) -> bool | None:
        try:
            return bool(self._definitions.member(At(self._source, options), name))
        except Outside:
            return None

    def _options_with(self, name: str) -> ast.expr | None:
        if name not in self._given:
            return None
        unknown = [options for options in spreads(self._call) if self._holds(options, name) is None]
        return self._known_in(name) or (unknown[0] if len(unknown) == 1 else None)

    def _argument(self, name: str) -> ast.expr | None:
        positional = (value for value, names in self._positions.items() if name in names)
        return next(positional, None) or argument(self._call, name, None)

    def get(self, name: str) -> str | None:
        """Return an argument's code, to which a method or an index can be appended.

        None if the call has none.
        """
        if name in self._changed:
            return self._changed[name]
        given = self._argument(name)
        if isinstance(given, ast.Starred):
            return f"{self._named(given.value, 'arguments')}[{self._positions[given].index(name)}]"
        if given:
            return self._closed(given)
        if options := self._options_with(name):
            return f'{self._named(options, "options")}["{name}"]'
        return None

    def _closed(self, node: ast.expr) -> str:
        if node in self._names:
            return self._names[node]
        code = self._source.current(node)
        return code if isinstance(node, _CLOSED) else f"({code})"

    def parts(self, name: str, count: int) -> list[str] | None:
        """Return the items of an argument that is a tuple."""
        given = self._argument(name)
        if isinstance(given, ast.Tuple | ast.List) and len(given.elts) == count:
            if not any(isinstance(item, ast.Starred) for item in given.elts):
                return list(map(self._closed, given.elts))
        elif isinstance(given, ast.Call):
            self._named(given, name)
        whole = self.get(name)
        return [f"{whole}[{index}]" for index in range(count)] if whole else None

    def set(self, **arguments: str | None) -> None:
        """None removes an argument."""
        for name, code in arguments.items():
            if code and is_literal(code):
                self._source.set_argument(
                    self._call, name, _PARAMETERS.index(name), code, self._given.get(name)
                )
                continue
            self._source.forget_setting(self._call, name)
            if self.get(name) or code:
                self._changed[name] = code

    def write(self) -> list[str]:
        """Edit the call, and return remarks on that."""
        source, call = self._source, self._call
        assert isinstance(call.func, ast.Attribute)
        remarks = []
        size = self._argument("batch_size")
        if (
            self._changed.get("batch_size", "") is None
            and size
            and not isinstance(size, ast.Constant)
        ):
            remarks.append(
                f"fit no longer reads `{ast.unparse(size)}`: the new lines before it make the"
                " batches."
            )
        if self.model:
            source.replace(call.func.value, self.model)
        self._write_positional()
        for name, code in self._changed.items():
            if any(name in names for names in self._positions.values()):
                continue
            if given := argument(call, name, None):
                self._write_one(given, code)
            elif options := self._options_with(name):
                source.merge_key(options, name, str(code))
            elif code:
                source.add_argument(call, name, code)
        return remarks

    def _write_one(self, given: ast.expr, code: str | None) -> None:
        if code is None:
            self._source.rewrite_argument(self._call, given, [])
        else:
            self._source.replace(given, code)

    def _write_positional(self) -> None:
        """The arguments after one that goes need their keywords."""
        has_gap = False
        for value, names in self._positions.items():
            if not has_gap and not self._changed.keys() & set(names):
                continue
            if not has_gap and not isinstance(value, ast.Starred) and self._changed[names[0]]:
                self._write_one(value, self._changed[names[0]])
                continue
            codes = []
            for name in names:
                code = self.get(name)
                has_gap |= code is None
                if code:
                    codes.append(f"{name}={code}" if has_gap else code)
            self._source.rewrite_argument(self._call, value, codes)
