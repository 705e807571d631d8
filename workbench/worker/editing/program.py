"""The user's sources together: where `fit` is called, what things are named, and the changes as text."""

import ast
import contextlib
import functools
import io
import os
import re
import tokenize
from collections.abc import Iterator, Mapping
from pathlib import Path

from workbench.capture.origins import EXTRACT, Origins, Site, cell_label, place
from workbench.capture.reading import argument, callee
from workbench.protocol.patch import Patch
from workbench.worker.editing.changes import Rank
from workbench.worker.editing.definitions import Definitions
from workbench.worker.editing.diffs import diff
from workbench.worker.editing.fit_call import FitCall
from workbench.worker.editing.imports import USUAL_NAMES, Imports, imports_tensorflow
from workbench.worker.editing.scopes import INLINE_SCOPES
from workbench.worker.editing.settings import Settings, is_literal
from workbench.worker.editing.snippets import Snippets
from workbench.worker.editing.source import At, Source
from workbench.worker.editing.startup import Startup, find_startup

Call = tuple[Source, ast.Call]
# The file name of a made-up call of fit, for when the user's source has none to edit.
STAND_IN = "fit"


class Program:
    replaced = "your call of fit"  # what the stand-in is for

    def __init__(
        self,
        origins: Origins,
        has_labels: bool,
        epochs: int | None = None,
        given: Mapping[str, object] | None = None,
    ) -> None:
        """`given` has the arguments that `fit` got, which tell what its `*args` and `**options` held."""
        self.origins = origins
        self.remarks: list[str] = []
        self._given = given or {}
        self._sources: dict[str, Source] = {}
        for file, text in origins.sources.items():
            if file.endswith(EXTRACT):  # a copy of lines that another source has
                continue
            with contextlib.suppress(SyntaxError, ValueError):  # such a cell never ran
                self._sources[file] = Source(file, text)
        self._before_fit: list[str] = []
        self._first: list[str] = []
        # For the parts of the call of fit that must be evaluated only once.
        self._names: dict[ast.expr, str] = {}
        self._unread = ""
        self._needs_a_hand = False
        self._fit_call: FitCall | None = None
        found = self.call(origins.fit)
        if found and callee(found[1]) == "fit" and isinstance(found[1].func, ast.Attribute):
            self.fit = found
            return
        data = "x, y" if has_labels else "train"
        if not (like := _fit_like(found)):
            self._unread = (
                "Your call was not found in any"
                f" source{f' ({origins.unread})' if origins.unread else ''}. Put your own names for"
                f" `model` and `{data}`, and keep your other arguments of fit."
            )
        stand_in = Source(
            STAND_IN, like or f"model.fit({data}{f', epochs={epochs}' if epochs else ''})\n"
        )
        self.fit = stand_in, stand_in.calls()[0]

    def call(self, site: Site | None) -> Call | None:
        source = site and self._sources.get(site.file)
        return (source, call) if site and source and (call := source.call_at(site)) else None

    def calls_of(self, name: str) -> Iterator[Call]:
        for source in self._sources.values():
            if source.file not in self.origins.background:
                yield from ((source, call) for call in source.calls() if callee(call) == name)

    def set_in_calls(
        self, functions: list[str], name: str, position: int, value: str, has_run: bool = True
    ) -> bool:
        """Set an argument in the user's calls of these functions, and return whether there is such a call.

        Unless one is known to have run, a call in a branch or in a function does not count.
        """
        calls = [found for function in functions for found in self.calls_of(function)]
        calls = [
            (source, call) for source, call in calls if has_run or self._always_runs(source, call)
        ]
        for source, call in calls:
            source.set_argument(call, name, position, value)
        return bool(calls)

    def _always_runs(self, source: Source, node: ast.AST) -> bool:
        """Whether a node is in no branch, at the top level or in a function that makes or compiles the model."""
        scope = source.scopes.scope_of(node)
        sites = [
            self.origins.fit,
            *self.origins.compile,
            *next(iter(self.origins.layers.values()), ()),
        ]
        running = [
            other.scopes.scope_of(call) for other, call in filter(None, map(self.call, sites))
        ]
        return source.scopes.always_runs(node) and scope in (source.tree, *running)

    @property
    def sources(self) -> list[Source]:
        return list(self._sources.values())

    def source(self, file: str) -> Source | None:
        return self._sources.get(file)

    @functools.cached_property
    def _all_sources(self) -> list[Source]:
        return list(dict.fromkeys([*self._sources.values(), self.fit[0]]))

    @functools.cached_property
    def _shared(self) -> list[Source]:
        """The sources with common names, in the order in which they ran: cells, and the stand-in."""
        shared = sorted(
            (source for source in self.sources if cell_label(source.file)), key=_cell_number
        )
        if self.fit[0].file != STAND_IN:
            return shared
        if not shared and (found := self.call(self.origins.fit)):
            shared.append(found[0])
        return [*shared, self.fit[0]]

    @functools.cached_property
    def _modules(self) -> dict[str, Source]:
        return {
            name: self._sources[file]
            for name, file in self.origins.modules.items()
            if file in self._sources
        }

    @functools.cached_property
    def definitions(self) -> Definitions:
        return Definitions(
            self._all_sources, self._shared, self._modules, self.origins.command_line
        )

    @functools.cached_property
    def imports(self) -> Imports:
        return Imports(self._shared)

    @property
    def model(self) -> str:
        """A name for the model, for lines that go before `fit`."""
        assert isinstance(self.fit[1].func, ast.Attribute)
        return self._named(self.fit[1].func.value, "model")

    @property
    def data(self) -> str:
        given = argument(self.fit[1], "x", 0)
        if given is not None:
            return self._named(given, "train")
        return self.fit_call().get("x") or "train"

    def _named(self, value: ast.expr, name: str) -> str:
        """Return code for a part of the call of fit.

        A part that calls something gets a variable.
        """
        source = self.fit[0]
        if not any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(value)):
            is_closed = isinstance(
                value, ast.Name | ast.Attribute | ast.Subscript | ast.Tuple | ast.List | ast.Dict
            )
            return source.text(value) if is_closed else f"({source.text(value)})"
        if value not in self._names:
            is_taken = any(name in other.names for other in self._all_sources)
            self._names[value] = self.unused_name(f"this_{name}" if is_taken else name)
        return self._names[value]

    def fit_call(self) -> FitCall:
        """From here on, the call of `fit` is edited only through this."""
        if self._fit_call is None:
            self._write_settings()  # it reads the arguments with their edits
            self._fit_call = FitCall(
                *self.fit, self.definitions, self._given, self._named, self._names
            )
        return self._fit_call

    def by_hand(self, action: str) -> None:
        self.remarks.append(f"Do this by hand: {action}.")
        self._needs_a_hand = True

    def unused_name(self, name: str) -> str:
        """Return `name`, or one like it, that no source of the user's has."""
        while any(name in source.names for source in self._all_sources):
            name += "_"
        return name

    def localised(
        self, text: str, names: Mapping[str, str] | None = None, source: Source | None = None
    ) -> list[str]:
        """Return the lines of code of ours, with the user's names for modules, and with `names` replaced."""
        lines, tokens = (
            text.splitlines(),
            list(tokenize.generate_tokens(io.StringIO(text).readline)),
        )
        for before, token, after in reversed(
            list(zip([None, *tokens], tokens, tokens[1:], strict=False))
        ):
            if token.type != tokenize.NAME or (before and before.string == "."):
                continue
            is_module = token.string in USUAL_NAMES and after.string == "."
            new = (
                self.module(USUAL_NAMES[token.string], source)
                if is_module
                else (names or {}).get(token.string)
            )
            # Which would be a keyword.
            if new and not (after.string == "=" and after.start == token.end):
                row, start = token.start
                lines[row - 1] = lines[row - 1][:start] + new + lines[row - 1][token.end[1] :]
        return lines

    @property
    def start_of_fit(self) -> ast.stmt:
        return self.fit[0].scopes.statement_of(self.fit[1])

    def set_steps_per_epoch(self, steps: int, was: int) -> None:
        self.fit[0].set_argument(self.fit[1], "steps_per_epoch", None, str(steps), was)

    def before_fit(self, *lines: str) -> None:
        self._before_fit += lines

    def first_of_all(self, *lines: str) -> None:
        """Add lines that must run before TensorFlow's first operation. They go into `top`."""
        self._first += lines

    def module(self, name: str, source: Source | None = None) -> str:
        """Return the name under which `source` knows a module.

        It is imported where new code needs it.
        """
        if name == "keras" and self.origins.keras == "tf.keras":
            return f"{self.module('tensorflow', source)}.keras"
        return self.imports.name_of(
            self.origins.keras if name == "keras" else name, source or self.fit[0]
        )

    @property
    def top(self) -> Source:
        return self._startup.source

    @functools.cached_property
    def _startup(self) -> Startup:
        if script := self._sources.get(self.origins.script or ""):
            return find_startup([script], self._modules)
        if self._shared[:-1] or cell_label(self.fit[0].file):
            return find_startup(self._shared, self._modules)
        importing = (
            source for source in self.sources if any(map(imports_tensorflow, source.tree.body))
        )
        return find_startup([next(importing, self.fit[0])], self._modules)

    def text(self) -> Patch:
        """Finish the edits, and return them. Call this once."""
        self._write_settings()
        self._write_around_fit()
        self._write_first_lines()
        self.imports.write()
        edited = {
            source: text
            for source in self._all_sources
            if (text := source.edited()) != source.original
        }
        if self._is_script:
            changes = Patch.joined(*(self._diff(source, text) for source, text in edited.items()))
        else:
            snippets = "".join(self._snippets(source, text) for source, text in edited.items())
            changes = Patch(re.sub(r"\n+\Z", "\n", snippets))
        if self._unread and self.fit[0] in edited:
            self.remarks.append(self._unread)
        heading = "".join(
            f"# {' '.join(remark.split())}\n" for remark in dict.fromkeys(self.remarks)
        )
        if not heading and not changes:
            heading = "# Nothing to change.\n"
        sources = {source.file: text for source, text in edited.items() if source.file != STAND_IN}
        return Patch.joined(
            Patch(heading, sources=sources, needs_a_hand=self._needs_a_hand), changes
        )

    def _write_settings(self) -> None:
        waiting = [setting for source in self._all_sources for setting in source.settings]
        for source in self._all_sources:
            source.settings = []
        settings = Settings(self.definitions, self._can_hold, self._superseded())
        settings.write(waiting)
        self.remarks += settings.outcome.remarks
        for action in settings.outcome.by_hand:
            self.by_hand(action)

    def _can_hold(self, definition: At, value: str, used_in: Source) -> bool:
        """A value such as `tf.data.AUTOTUNE` has its name in one source, and needs an import."""
        if is_literal(value):
            return True
        return definition.source is used_in and self.imports.is_safe_before(
            used_in, definition.node
        )

    def _superseded(self) -> set[ast.AST]:
        """Return the nodes that are no part of the training: calls of `Workbench`, and cells that were run again."""
        calls = [
            call
            for source in self.sources
            for call in source.calls()
            if callee(call) == "Workbench"
        ]
        latest = {source.original.strip(): source for source in self._shared}
        again = [
            source.tree for source in self._shared if latest[source.original.strip()] is not source
        ]
        return {node for tree in (*calls, *again) for node in ast.walk(tree)}

    def _write_around_fit(self) -> None:
        source = self.fit[0]
        lines = [
            f"{name} = {source.current(value)}" for value, name in self._names.items()
        ] + self._before_fit
        if variable := self._inline_variable_in(lines):
            where = place(source.file, self.fit[1].lineno)
            self.by_hand(
                f"give the fit at {where} a statement of its own, where new lines can use"
                f" `{variable}`"
            )
            return
        for value, name in self._names.items():
            source.replace(value, name)
        if self._fit_call:
            self.remarks += self._fit_call.write()
        if lines:
            source.insert_before(self.start_of_fit, lines)

    def _inline_variable_in(self, lines: list[str]) -> str | None:
        """Return a name in these lines that exists only within a comprehension or a lambda around `fit`."""
        scopes = self.fit[0].scopes
        inline = [
            outer for outer in scopes.ancestors(self.fit[1]) if isinstance(outer, INLINE_SCOPES)
        ]
        names = [node.id for node in ast.walk(self.fit[1]) if isinstance(node, ast.Name)]
        words = set(re.findall(r"(?<![\w.])\w+", "\n".join(lines)))
        return next(
            (
                name
                for name in names
                if name in words and any(scopes.bound_in(s, name) for s in inline)
            ),
            None,
        )

    def _write_first_lines(self) -> None:
        if not self._first:
            return
        source, statement, is_after = self._startup
        insert = source.insert_after if is_after else source.insert_before
        insert(statement, self._first, Rank.STARTUP)
        if not self._is_script:
            self.remarks.append(
                "Restart Python first: the lines after the imports must precede any operation."
            )

    @property
    def _is_script(self) -> bool:
        return self.fit[0].file != STAND_IN and (self.origins.script or "") in self._sources

    def _snippets(self, source: Source, edited: str) -> str:
        if source.file == STAND_IN:
            return f"# In the place of {self.replaced}:\n{edited}\n"
        label = cell_label(source.file) or Path(source.file).name
        if self.origins.typed_cell and self.origins.fit and source.file == self.origins.fit.file:
            _magic, *lines = Snippets(
                source, edited, f"%%workbench\n{self.origins.typed_cell}"
            ).whole()
            whole = "\n".join(lines).strip("\n")
            return f"# In the place of {label}:\n{whole}\n\n"
        return Snippets(source, edited, self.origins.typed.get(source.file)).each_change(label)

    def _diff(self, source: Source, edited: str) -> Patch:
        name = os.path.relpath(source.file, Path(self.origins.script or "").parent)
        encoding = self.origins.encodings.get(source.file, "utf-8")
        as_named = os.path.normpath(Path(self.origins.folder_as_named, name))
        patch = diff(source.file, source.original, edited, as_named, encoding)
        if not (encoding.startswith("utf-8") or patch.isascii()):
            self.remarks.append(
                f"{name} is in {encoding}, and `patch` needs this diff in that encoding too."
            )
        return patch


def _cell_number(source: Source) -> int:
    number = (cell_label(source.file) or "").removeprefix("cell ")
    return int(number) if number.isdecimal() else 0


def _fit_like(found: Call | None) -> str | None:
    """Return the call of `fit` that a call of `Workbench` stands for."""
    if not found or (model := argument(found[1], "model", 0)) is None:
        return None
    keywords = [keyword for keyword in found[1].keywords if keyword.arg != "model"]
    return ast.unparse(ast.Call(ast.Attribute(model, "fit"), found[1].args[1:], keywords)) + "\n"
