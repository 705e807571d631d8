"""`Program`: all the user's sources, their call of `fit`, and the edits to them as a `Patch`."""

import ast
import contextlib
import functools
import io
import re
import tokenize
from collections.abc import Iterator, Mapping
from typing import Any

from workbench.capture.loops.syntax import INLINE_SCOPES, nodes_in
from workbench.capture.origins import EXTRACT, Origins, Site, cell_label
from workbench.capture.reading import find_all
from workbench.compat.interfaces import LayerLike
from workbench.protocol.patch import Patch
from workbench.protocol.patching import patch_between
from workbench.worker.editing.changes import Rank
from workbench.worker.editing.definitions import Definitions
from workbench.worker.editing.expressions import path_to
from workbench.worker.editing.fit_call import FitCall, as_operand
from workbench.worker.editing.imports import USUAL_NAMES, Imports, imports_tensorflow
from workbench.worker.editing.settings import Settings
from workbench.worker.editing.source import At, Call, Setting, Source, calls_of
from workbench.worker.editing.startup import Startup, find_startup

# The file name of the stand-in: a made-up call of fit, for sources that have none to edit.
STAND_IN = "fit"


class Program:
    """Collects the edits of all knobs. `text` then gives them as one patch."""

    _stands_in_for = "your call of fit"

    def __init__(
        self,
        origins: Origins,
        has_labels: bool,
        epochs: int | None = None,
        given: Mapping[str, object] | None = None,
    ) -> None:
        """`given` has the arguments that `fit` got, to tell what `*args` and `**options` held."""
        self.origins = origins
        self.remarks: list[str] = []  # they become comments at the top of the patch
        self._given = given or {}
        self._sources: dict[str, Source] = {}
        for file, text in origins.sources.items():
            if file.endswith(EXTRACT):  # a copy of lines that another source has
                continue
            with contextlib.suppress(SyntaxError, ValueError):  # such a cell never ran
                self._sources[file] = Source(file, text)
        self._lines_before_fit: list[str] = []
        self._startup_lines: list[str] = []
        # New variables for the parts of the call of fit that must be evaluated only once.
        self._variables: dict[ast.expr, str] = {}
        self._remark_on_stand_in = ""
        self._needs_a_hand = False
        self._fit_call: FitCall | None = None
        self.fit = self._find_fit(has_labels, epochs)

    def _find_fit(self, has_labels: bool, epochs: int | None) -> Call:
        """Return the user's call of `fit`, or else a stand-in for it."""
        found = self.call(self.origins.fit)
        if found and found.name == "fit" and found.receiver:
            return found
        model = found.argument("model", 0) if found else None
        if found and model:  # a call of `Workbench`, whose other arguments are those of `fit`
            keywords = [keyword for keyword in found.node.keywords if keyword.arg != "model"]
            code = ast.unparse(ast.Call(ast.Attribute(model, "fit"), found.node.args[1:], keywords))
        else:
            data = "x, y" if has_labels else "train"
            code = f"model.fit({data}, epochs={epochs})" if epochs else f"model.fit({data})"
            cause = f" ({self.origins.unread})" if self.origins.unread else ""
            self._remark_on_stand_in = (
                f"Your call was not found in any source{cause}. Put your own names for `model` and"
                f" `{data}`, and keep your other arguments of fit."
            )
        return calls_of([Source(STAND_IN, f"{code}\n")])[0]

    # Find things in the sources.

    @property
    def sources(self) -> list[Source]:
        return list(self._sources.values())

    def source(self, file: str) -> Source | None:
        return self._sources.get(file)

    def call(self, site: Site | None) -> Call | None:
        if not site or site.file not in self._sources:
            return None
        source = self._sources[site.file]
        node = source.call_at(site)
        return Call(source, node) if node else None

    def calls_of(self, *names: str) -> Iterator[Call]:
        """Yield the calls of these functions or methods, but not in cells that may be outdated."""
        for call in calls_of(self.sources):
            if call.name in names and call.source.file not in self.origins.background:
                yield call

    @property
    def start_of_fit(self) -> ast.stmt:
        """The statement before which `before_fit` puts its lines."""
        return self.fit.source.scopes.statement_of(self.fit.node)

    @property
    def edits_fit(self) -> bool:
        """Whether an edit so far changes the call of `fit`, or needs it to stay a call of `fit`."""
        source, call = self.fit
        is_set = any(node is call for node, _ in source.settings)
        is_prepared = self._fit_call or self._variables or self._lines_before_fit
        return bool(is_set or is_prepared) or source.current(call) != source.text(call)

    @property
    def top(self) -> Source:
        """The source in which `first_of_all` puts its lines."""
        return self._startup.source

    @functools.cached_property
    def definitions(self) -> Definitions:
        return Definitions(self._all_sources, self._cells, self._modules, self.origins.command_line)

    @functools.cached_property
    def imports(self) -> Imports:
        return Imports(self._cells)

    @property
    def _has_stand_in(self) -> bool:
        return self.fit.source.file == STAND_IN

    @property
    def _script(self) -> Source | None:
        return self.source(self.origins.script or "")

    @property
    def _all_sources(self) -> list[Source]:
        return [*self.sources, self.fit.source] if self._has_stand_in else self.sources

    @functools.cached_property
    def _cells(self) -> list[Source]:
        """The sources that share their global names, in the order in which they run.

        The stand-in counts as a last cell, and shares the names of the file that it stands in.
        """
        cells = [source for source in self.sources if cell_label(source.file)]
        cells.sort(key=_cell_number)
        if not self._has_stand_in:
            return cells
        replaced = self.call(self.origins.fit)
        if replaced and not cells:
            cells.append(replaced.source)
        return [*cells, self.fit.source]

    @functools.cached_property
    def _modules(self) -> dict[str, Source]:
        files = self.origins.modules
        return {name: self._sources[file] for name, file in files.items() if file in self._sources}

    @functools.cached_property
    def _startup(self) -> Startup:
        if self._script:
            return find_startup([self._script], self._modules)
        if len(self._cells) > 1 or cell_label(self.fit.source.file):
            return find_startup(self._cells, self._modules)
        importing = (source for source in self.sources if imports_tensorflow(source.tree))
        return find_startup([next(importing, self.fit.source)], self._modules)

    # Name things in new code.

    @property
    def model(self) -> str:
        """Code for the model, for lines that go before `fit`."""
        assert self.fit.receiver
        return self._reusable(self.fit.receiver, "model")

    @property
    def data(self) -> str:
        """Code for the training data, likewise."""
        given = self.fit.argument("x", 0)
        if given:
            return self._reusable(given, "train")
        return self.fit_call().get("x") or "train"

    def layer_code(self, model: Any, layer: LayerLike) -> str | None:
        """Return code for one of the model's layers, or None if no attribute leads to it."""
        path = path_to(model, layer)
        return None if path is None else self.model + path

    def _reusable(self, part: ast.expr, name: str) -> str:
        """Return code for a part of the call of fit, which may be evaluated any number of times.

        A part that calls something gets a variable like `name`.
        """
        if not any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(part)):
            return as_operand(part, self.fit.source.text(part))
        if self.unused_name(name) != name:
            name = self.unused_name(f"this_{name}")
        return self._variables.setdefault(part, name)

    def unused_name(self, name: str) -> str:
        """Return `name`, or one like it, that no source of the user's has."""
        while any(name in source.names for source in self._all_sources):
            name += "_"
        return name

    def module(self, name: str, source: Source | None = None) -> str:
        """Return the name under which `source` knows a module. A missing import is added."""
        if name == "keras":
            name = self.origins.keras
        if name == "tf.keras":
            return f"{self.module('tensorflow', source)}.keras"
        return self.imports.name_of(name, source or self.fit.source)

    def localised(
        self, text: str, names: Mapping[str, str] | None = None, source: Source | None = None
    ) -> list[str]:
        """Return the lines of our code, with the user's names for modules and `names` replaced."""
        lines = text.splitlines()
        tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))
        # From the end, so that the columns of the remaining tokens hold. The last one is empty.
        for index in reversed(range(len(tokens) - 1)):
            token = tokens[index]
            following = tokens[index + 1]
            is_attribute = tokens[index - 1].string == "."
            is_keyword = following.string == "=" and following.start == token.end
            if token.type != tokenize.NAME or is_attribute or is_keyword:
                continue
            new = (names or {}).get(token.string)
            if token.string in USUAL_NAMES and following.string == ".":
                new = self.module(USUAL_NAMES[token.string], source)
            if new:
                row, start = token.start
                line = lines[row - 1]
                lines[row - 1] = line[:start] + new + line[token.end[1] :]
        return lines

    # Edit.

    def before_fit(self, *lines: str) -> None:
        self._lines_before_fit += lines

    def first_of_all(self, *lines: str) -> None:
        """Add lines that must run before TensorFlow's first operation. They go into `top`."""
        self._startup_lines += lines

    def by_hand(self, action: str) -> None:
        """Leave a part of the change to the user."""
        self.remarks.append(f"Do this by hand: {action}.")
        self._needs_a_hand = True

    def fit_call(self) -> FitCall:
        """Return the call of `fit`, which from here on must be edited only through this."""
        if self._fit_call is None:
            self._write_settings()  # it reads the arguments with their edits
            self._fit_call = FitCall(
                self.fit, self.definitions, self._given, self._reusable, self._variables
            )
        return self._fit_call

    def set_steps_per_epoch(self, steps: int, was: int) -> None:
        self.fit.set_argument("steps_per_epoch", None, str(steps), was)

    def retrace_step(self) -> None:
        """Have the step traced again, since a graph that exists already would miss an edit."""
        if self.origins.trained:
            self.before_fit(f"{self.model}.make_train_function(force=True)")

    def set_in_calls(
        self, functions: list[str], name: str, position: int, value: str, has_run: bool = True
    ) -> bool:
        """Set an argument in the user's calls of these functions, and return whether there are any.

        Unless one is known to have run, only the calls that surely run count.
        """
        calls = [call for call in self.calls_of(*functions) if has_run or self._surely_runs(call)]
        for call in calls:
            call.set_argument(name, position, value)
        return bool(calls)

    def _surely_runs(self, call: Call) -> bool:
        """Return whether a call is in no branch, and in a scope that is known to have run."""
        first_layer = next(iter(self.origins.layers.values()), ())
        sites = [self.origins.fit, *self.origins.compile, *first_layer]
        scopes = [At(*ran).scope for ran in map(self.call, sites) if ran]
        at = At(*call)
        return at.always_runs and at.scope in (call.source.tree, *scopes)

    # Finish.

    def text(self) -> Patch:
        """Finish the edits, and return them. Call this once."""
        self._write_settings()
        self._write_around_fit()
        self._write_startup_lines()
        self.imports.write()
        old = {source.file: source.original for source in self.sources}
        new = {source.file: source.edited() for source in self.sources}
        stand_in = self._stand_in_to_paste()
        if stand_in and self._remark_on_stand_in:
            self.remarks.append(self._remark_on_stand_in)
        patch = patch_between(self.origins, old, new, self.remarks, stand_in)
        patch.needs_a_hand = self._needs_a_hand
        return patch

    def _stand_in_to_paste(self) -> str | None:
        """Return the edited stand-in under its heading: "" if it has no edit, None without one."""
        if not self._has_stand_in:
            return None
        edited = self.fit.source.edited()
        if edited == self.fit.source.original:
            return ""
        return f"# In the place of {self._stands_in_for}:\n{edited}\n"

    @property
    def _is_diff(self) -> bool:
        return self._script is not None and not self._has_stand_in

    def _write_settings(self) -> None:
        waiting: list[Setting] = []
        for source in self._all_sources:
            waiting += source.settings.values()
            source.settings = {}
        settings = Settings(self.definitions, self.imports, self._outside_the_training())
        settings.write(waiting)
        self.remarks += settings.remarks
        for action in settings.by_hand:
            self.by_hand(action)

    def _outside_the_training(self) -> set[ast.AST]:
        """Return the nodes in calls of `Workbench`, and in cells that were run again later."""
        calls = [call.node for call in calls_of(self.sources) if call.name == "Workbench"]
        latest = {cell.original.strip(): cell for cell in self._cells}
        repeated = [cell.tree for cell in self._cells if cell not in latest.values()]
        return nodes_in(*calls, *repeated)

    def _write_around_fit(self) -> None:
        source = self.fit.source
        lines = [f"{name} = {source.current(part)}" for part, name in self._variables.items()]
        lines += self._lines_before_fit
        if variable := self._inline_variable_in(lines):
            self.by_hand(
                f"give the fit at {At(*self.fit).place} a statement of its own, where new lines"
                f" can use `{variable}`"
            )
            return
        for part, name in self._variables.items():
            source.replace(part, name)
        if self._fit_call:
            self.remarks += self._fit_call.write()
        if lines:
            source.insert_before(self.start_of_fit, lines)

    def _inline_variable_in(self, lines: list[str]) -> str | None:
        """Return a name in the lines that exists only in a comprehension or lambda around `fit`."""
        scopes = self.fit.source.scopes
        words = re.findall(r"(?<![\w.])\w+", "\n".join(lines))
        for name in find_all(ast.Name, self.fit.node):
            for outer in scopes.ancestors(self.fit.node):
                is_inline = isinstance(outer, INLINE_SCOPES) and scopes.bound_in(outer, name.id)
                if is_inline and name.id in words:
                    return name.id
        return None

    def _write_startup_lines(self) -> None:
        if not self._startup_lines:
            return
        source, statement, is_after = self._startup
        insert = source.insert_after if is_after else source.insert_before
        insert(statement, self._startup_lines, Rank.STARTUP)
        if not self._is_diff:
            self.remarks.append(
                "Restart Python first: the lines after the imports must precede any operation."
            )


def _cell_number(source: Source) -> int:
    number = (cell_label(source.file) or "").removeprefix("cell ")
    return int(number) if number.isdecimal() else 0
