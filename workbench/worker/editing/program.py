"""The user's sources together: where `fit` is called, what things are named, and the changes as text."""

import ast
import contextlib
import io
import os
import re
import textwrap
import tokenize
from collections.abc import Iterator, Mapping
from pathlib import Path

from workbench.capture.origins import Origins, Site, cell_label
from workbench.capture.reading import argument, callee, end_of
from workbench.protocol.patch import Patch
from workbench.worker.editing.fit_call import FitCall
from workbench.worker.editing.source import Source

Call = tuple[Source, ast.Call]
_MODULES = {"tf": "tensorflow", "np": "numpy"} | {m: m for m in ("keras", "os", "functools", "loky", "workbench")}
_LIBRARIES = ("tensorflow", "keras", "tf_keras")
STAND_IN = "fit"  # the file name of a made-up call of fit, for when the user's source has none to edit


class Program:
    replaced = "your call of fit"  # what the stand-in is for

    def __init__(self, origins: Origins, has_labels: bool, epochs: int | None = None) -> None:
        self.origins = origins
        self.remarks: list[str] = []
        self._sources: dict[str, Source] = {}
        for file, text in origins.sources.items():
            with contextlib.suppress(SyntaxError, ValueError):
                self._sources[file] = Source(file, text)
        self._before_fit: list[str] = []
        self._first: list[str] = []
        self._imports: dict[Source | None, list[str]] = {}
        self._unread = ""
        self._needs_a_hand = False
        self._fit_call: FitCall | None = None
        found = self.call(origins.fit)
        if found and callee(found[1]) == "fit" and isinstance(found[1].func, ast.Attribute):
            self.fit, self._real_fit = found, True
        else:
            data = "x, y" if has_labels else "train"
            if not (like := _fit_like(found)):
                self._unread = (
                    f"Your call was not found in any source{f' ({origins.unread})' if origins.unread else ''}. Put "
                    f"your own names for `model` and `{data}`, and keep your other arguments of fit."
                )
            stand_in = Source(STAND_IN, like or f"model.fit({data}{f', epochs={epochs}' if epochs else ''})\n")
            self.fit, self._real_fit = (stand_in, stand_in.calls()[0]), False

    def call(self, site: Site | None) -> Call | None:
        source = site and self._sources.get(site.file)
        return (source, call) if site and source and (call := source.call_at(site)) else None

    def calls_of(self, name: str) -> Iterator[Call]:
        for source in self._sources.values():
            yield from ((source, call) for call in source.calls() if callee(call) == name)

    def set_in_calls(self, functions: list[str], name: str, position: int, value: str) -> bool:
        """Set an argument in the user's calls of these functions. Returns whether there is such a call."""
        calls = [found for function in functions for found in self.calls_of(function)]
        for source, call in calls:
            source.set_argument(call, name, position, value)
        return bool(calls)

    @property
    def sources(self) -> list[Source]:
        return list(self._sources.values())

    def source(self, file: str) -> Source | None:
        return self._sources.get(file)

    @property
    def model(self) -> str:
        """A name for the model, for lines that go before `fit`."""
        assert isinstance(self.fit[1].func, ast.Attribute)
        return self._named(self.fit[1].func.value, "model")

    def fit_call(self) -> FitCall:
        """From here on, the call of `fit` is edited only through this."""
        if self._fit_call is None:
            _ = self.model  # naming it edits the call
            self._fit_call = FitCall(*self.fit)
        return self._fit_call

    def by_hand(self, action: str) -> None:
        self.remarks.append(f"No line of yours was found for this: {action}.")
        self._needs_a_hand = True

    def unused_name(self, name: str) -> str:
        """`name`, or one like it, that no source of the user's has."""
        while any(name in source.names for source in (self.fit[0], *self._sources.values())):
            name += "_"
        return name

    def localised(self, text: str, names: Mapping[str, str] | None = None, source: Source | None = None) -> list[str]:
        """The lines of code of ours, with the user's names for modules, and with `names` replaced."""
        lines, tokens = text.splitlines(), list(tokenize.generate_tokens(io.StringIO(text).readline))
        for before, token, after in reversed(list(zip([None, *tokens], tokens, tokens[1:], strict=False))):
            if token.type != tokenize.NAME or (before and before.string == "."):
                continue
            is_module = token.string in _MODULES and after.string == "."
            new = self.module(_MODULES[token.string], source) if is_module else (names or {}).get(token.string)
            if new and not (after.string == "=" and after.start == token.end):  # which would be a keyword
                row, start = token.start
                lines[row - 1] = lines[row - 1][:start] + new + lines[row - 1][token.end[1] :]
        return lines

    @property
    def data(self) -> str:
        given = argument(self.fit[1], "x", 0)
        return "train" if given is None else self._named(given, "train")

    def _named(self, value: ast.expr, name: str) -> str:
        source = self.fit[0]
        if not any(isinstance(part, ast.Call) for part in ast.walk(value)):
            return source.text(value)
        name = f"this_{name}" if name in source.names else name
        if (line := f"{name} = {ast.unparse(value)}") not in self._before_fit:
            self._before_fit.insert(0, line)
            source.replace(value, name)
        return name

    @property
    def start_of_fit(self) -> ast.stmt:
        return self.fit[0].statements_around(end_of(self.fit[1]))[-1]

    def set_steps_per_epoch(self, steps: int) -> None:
        self.fit[0].set_argument(self.fit[1], "steps_per_epoch", None, str(steps))

    def before_fit(self, *lines: str) -> None:
        self._before_fit += lines

    def first_of_all(self, *lines: str) -> None:
        """Lines that must run before TensorFlow's first operation."""
        self._first += lines

    def module(self, name: str, source: Source | None = None) -> str:
        """The name under which `source` knows a module; it is imported if need be."""
        source = source or self.fit[0]
        if name == "keras" and self.origins.keras == "tf.keras":
            return f"{self.module('tensorflow', source)}.keras"
        name = self.origins.keras if name == "keras" else name
        shared = source.file == STAND_IN or cell_label(source.file)  # cells share their names
        for other in self._sources.values() if shared else [source]:
            if alias := _alias(other, name):
                return alias
        alias = next((alias for alias, module in _MODULES.items() if module == name), name)
        line = f"import {name}" if alias == name else f"import {name} as {alias}"
        if line not in (lines := self._imports.setdefault(source, [])):
            lines.append(line)
        return alias

    @property
    def top(self) -> Source:
        """The file or cell that runs first."""
        script = self._sources.get(self.origins.script or "")
        cells = sorted(self._sources.values(), key=lambda source: (len(source.file), source.file))
        importing = (source for source in cells if any(_alias(source, name) for name in _LIBRARIES))
        return script or next(importing, self.fit[0])

    def text(self) -> Patch:
        fit_source = self.fit[0]
        if self._fit_call:
            self._fit_call.write()
        if self._first and not self._is_script:
            self.remarks.append("Restart Python first: the lines after the imports must precede any operation.")
        for source in dict.fromkeys([self.top, *filter(None, self._imports)]):
            if lines := [*self._imports.get(source, []), *(self._first if source is self.top else [])]:
                source.insert_at_line(_after_imports(source), lines)
        if self._before_fit:
            fit_source.insert_before(self.start_of_fit, self._before_fit)
        sources = [*self._sources.values(), *([] if self._real_fit else [fit_source])]
        if self._is_script:
            changes = Patch.joined(*map(self._diff, sources))
        else:
            changes = Patch(re.sub(r"\n+\Z", "\n", "".join(map(self._snippets, sources))))
        if self._unread and fit_source.hunks():
            self.remarks.append(self._unread)
        remarks = "".join(f"# {' '.join(remark.split())}\n" for remark in dict.fromkeys(self.remarks))
        edited = {file: source.edited() for file, source in self._sources.items() if source.hunks()}
        heading = remarks if remarks or changes else "# Nothing to change.\n"
        return Patch.joined(Patch(heading, sources=edited, needs_a_hand=self._needs_a_hand), changes)

    @property
    def _is_script(self) -> bool:
        return self._real_fit and (self.origins.script or "") in self._sources

    def _snippets(self, source: Source) -> str:
        if not source.hunks():
            return ""
        if source.file == STAND_IN:
            return f"# In the place of {self.replaced}:\n{source.edited()}\n"
        if self.origins.typed_cell and self.origins.fit and source.file == self.origins.fit.file:
            return f"# In the place of {cell_label(source.file)}:\n{_as_typed(source, self.origins.typed_cell)}\n"
        return _hunks(source)

    def _diff(self, source: Source) -> Patch:
        name = os.path.relpath(source.file, Path(self.origins.script or "").parent)
        encoding = self.origins.encodings.get(source.file, "utf-8")
        diff = source.diff(os.path.normpath(Path(self.origins.folder_as_named, name)), encoding)
        if not (encoding.startswith("utf-8") or diff.isascii()):
            self.remarks.append(f"{name} is in {encoding}, and `patch` needs this diff in that encoding too.")
        return diff


def _fit_like(found: Call | None) -> str | None:
    """The call of `fit` that a call of `Workbench` stands for."""
    if not found or (model := argument(found[1], "model", 0)) is None:
        return None
    keywords = [keyword for keyword in found[1].keywords if keyword.arg != "model"]
    return ast.unparse(ast.Call(ast.Attribute(model, "fit"), found[1].args[1:], keywords)) + "\n"


def _alias(source: Source, module: str) -> str | None:
    for node in source.tree.body:
        for name in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            origin = getattr(node, "module", None)
            if name.name == module and (origin is None or (origin, module) == ("tensorflow", "keras")):
                return name.asname or name.name
    return None


def _after_imports(source: Source) -> int:
    """The line after the leading imports, and after those of TensorFlow and Keras wherever they stand."""
    line, leading = 1, True
    for index, node in enumerate(source.tree.body):
        imports = isinstance(node, ast.Import | ast.ImportFrom)
        leading &= imports or (index == 0 and ast.get_docstring(source.tree) is not None)
        needed = isinstance(node, ast.Import) and any(name.name in {*_LIBRARIES, "os"} for name in node.names)
        needed = needed or (isinstance(node, ast.ImportFrom) and node.module == "tensorflow")
        if leading or needed:
            line = (node.end_lineno or 0) + 1
    return line


def _as_typed(source: Source, typed: str) -> str:
    """The whole cell without `%%workbench`, and with its other magics as they were before IPython translated them."""
    magics = [line for line in typed.splitlines() if re.match(r"\s*([\w, ]+= *)?[%!][^= ]", line)]
    lines = [line for line in source.edited().splitlines() if not line.startswith("# %%workbench")]
    translated = [
        at for at, line in enumerate(lines) if re.search(r"get_ipython\(\)\.(run_line_magic|system|getoutput)\(", line)
    ]
    for at, line in zip(translated, magics, strict=True) if len(translated) == len(magics) else ():
        lines[at] = lines[at][: len(lines[at]) - len(lines[at].lstrip())] + line.lstrip()
    return "\n".join(lines).strip("\n") + "\n"


def _hunks(source: Source) -> str:
    parts = []
    for hunk in source.hunks():
        lines = f"line {hunk.first}" if hunk.last <= hunk.first else f"lines {hunk.first} to {hunk.last}"
        action = "Before" if hunk.last < hunk.first else "In the place of" if hunk.lines else "Remove"
        heading = f"# {action} {lines} of {cell_label(source.file) or Path(source.file).name}:"
        parts.append(f"{heading}\n{textwrap.dedent(chr(10).join(hunk.lines))}\n\n")
    return "".join(parts)
