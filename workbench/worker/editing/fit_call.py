"""The user's call of `fit`, for the knobs that give it other data or another model."""

import ast
import inspect

from workbench.capture.reading import argument, end_of
from workbench.compat.keras_private import FIT_OWNER
from workbench.worker.editing.source import Source

_PARAMETERS = list(inspect.signature(FIT_OWNER.fit).parameters)[1:]
_LINE = 110


class FitCall:
    """It starts from the call as the earlier knobs have edited it."""

    def __init__(self, source: Source, call: ast.Call) -> None:
        self._source, self._original = source, call
        self._draft = Source(source.file, f"({source.current(call)})")
        self._call = self._draft.calls()[0]
        self._changed: dict[str, str | None] = {}
        self.model: str | None = None  # what to call `fit` on, if not the user's model

    def _given(self, name: str) -> ast.expr | None:
        return argument(self._call, name, _PARAMETERS.index(name))

    def get(self, name: str) -> str | None:
        """An argument's text, to which a method or an index can be appended. None if it is not spelt out."""
        if name in self._changed:
            return self._changed[name]
        if (given := self._given(name)) is None:
            return None
        is_closed = isinstance(given, ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.Constant)
        is_closed |= isinstance(given, ast.Tuple | ast.List | ast.Dict)
        return self._draft.text(given) if is_closed else f"({self._draft.text(given)})"

    def parts(self, name: str, count: int) -> list[str] | None:
        """The items of an argument that is a tuple."""
        if isinstance(given := self._given(name), ast.Tuple | ast.List) and len(given.elts) == count:
            return list(map(self._draft.text, given.elts))
        return [f"{whole}[{index}]" for index in range(count)] if (whole := self.get(name)) else None

    def set(self, **arguments: str | None) -> None:
        """None removes an argument."""
        self._changed |= {name: text for name, text in arguments.items() if text or self.get(name)}

    def write(self) -> None:
        method = self._call.func
        assert isinstance(method, ast.Attribute)
        anew = self._anew(self.model or self._draft.text(method.value))
        if self.model:
            self._draft.replace(method.value, self.model)
        for name, text in self._changed.items():
            self._draft.set_argument(self._call, name, _PARAMETERS.index(name), str(text))
        edited = self._draft.edited()[1:-1]
        is_long = "\n" not in edited and len(edited) + self._original.col_offset > _LINE
        self._source.replace_whole(self._original, anew if is_long or None in self._changed.values() else edited)

    def _anew(self, model: str) -> str:
        """With keywords, since the later positions move when an argument goes."""
        named = {name: text for name in _PARAMETERS if (text := self.get(name))}
        arguments = [text if name == "x" else f"{name}={text}" for name, text in named.items()]
        arguments += [ast.unparse(keyword) for keyword in self._call.keywords if keyword.arg not in _PARAMETERS]
        if len(line := f"{model}.fit({', '.join(arguments)})") + self._original.col_offset <= _LINE:
            return line
        margin = self._source.indentation(self._source.statements_around(end_of(self._original))[-1])
        return "".join([f"{model}.fit(", *(f"\n{margin}    {text}," for text in arguments), f"\n{margin})"])
