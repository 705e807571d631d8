"""`LoopProgram`: the sources around a hand-written loop, and the edits that make a graph of it."""

import ast
import textwrap
from collections.abc import Collection, Mapping
from typing import Any

from workbench.capture.loops import syntax
from workbench.capture.loops.step import LoopStep, takes_parts
from workbench.capture.origins import LoopLines, Origins, cell_label, definition
from workbench.capture.reading import argument, end_of, find_all, subjects_of
from workbench.compat.interfaces import LayerLike
from workbench.compat.tensorflow_private import Function, is_compiled_by_xla
from workbench.results.plurals import counted
from workbench.worker.editing.expressions import as_keywords, path_to
from workbench.worker.editing.program import STAND_IN, Program
from workbench.worker.editing.source import At, Call, Source

_Argument = tuple[int, int | str]  # the index of a core, and a position or a keyword in its call
_Around = tuple[str, str]  # the code before and after an argument


class LoopProgram(Program):
    """Its `fit` is a made-up call on the loop's data, so edits of a pipeline work here too.

    Without a loop in the sources, as after `Workbench.from_step`, it edits a stand-in for one.
    """

    _stands_in_for = "your loop"

    def __init__(self, origins: Origins, step: LoopStep, epochs: int | None) -> None:
        self._step = step
        self._lines = origins.loop or LoopLines(data=None)
        self._graphs: list[str] = []  # the name of each core's graph, once it has one
        super().__init__(origins, has_labels=False, epochs=epochs)

    def _find_fit(self, has_labels: bool, epochs: int | None) -> Call:
        """Find the loop and the calls of its cores, and return the made-up call."""
        site = self.origins.fit
        source = self.source(site.file) if site else None
        data = None
        if self.origins.loop and site and source:
            loop = source.statements_around(site.end)[-1]
            self._calls = list(filter(None, map(source.call_at, self._lines.calls)))
            if self._lines.data and self._lines.data.file == site.file:
                data = syntax.ending_at(source.tree, self._lines.data.end)
        else:
            source = Source(STAND_IN, self._stand_in(epochs))
            loop = find_all(ast.For, source.tree)[-1]
            self._calls = syntax.calls_in(*loop.body)
            data = loop.iter
        assert isinstance(loop, syntax.Loop)
        self._loop = loop
        call = ast.Call(ast.Attribute(ast.Name("model"), "fit"), [data] if data else [], [])
        return Call(source, ast.copy_location(call, loop))

    def _stand_in(self, epochs: int | None) -> str:
        """Return a loop over the step and the data that the user has handed over."""
        found = self.call(self.origins.fit)
        subjects = subjects_of(found.node) if found else None
        step, data = subjects or (None, None)
        if not (step and data):
            self._remark_on_stand_in = (
                "Your call was not found in any source. Put your own name for `data`."
            )
        name = ast.unparse(step) if step else self._step.cores[0].name
        naming = ""
        if step and not isinstance(step, ast.Name | ast.Attribute):
            naming = f"step = {name}\n"
            name = "step"
        batches = ast.unparse(data) if data else "data"
        arguments = "*batch" if takes_parts(self._step) else "batch"
        return (
            f"{naming}for epoch in range({epochs or 'epochs'}):\n"
            f"    for batch in {batches}:\n"
            f"        result = {name}({arguments})\n"
        )

    @property
    def start_of_fit(self) -> ast.stmt:
        """The outermost loop in the loop's function."""
        return syntax.loops_among(syntax.places_around(self.fit.source.tree, self._loop.lineno))[0]

    def set_steps_per_epoch(self, steps: int, was: int) -> None:
        self.by_hand(f"let the loop take {counted(steps, 'step')} in the place of {was}")

    def layer_code(self, model: Any, layer: LayerLike) -> str | None:
        for name, outer in model.step.reachable.items():
            path = path_to(outer, layer)
            if path is not None:
                return f"{name}{path}"
        return None

    def retrace_step(self) -> None:
        if not self.origins.script:  # a script defines its functions anew in each run
            self.remarks.append(
                "A tf.function that has run keeps its old graph: run its `def` again."
            )

    def make_graphs(
        self,
        numbers: Collection[_Argument],
        xla: bool | None,
        shapes_vary: bool,
        doubles: Collection[_Argument] = (),
    ) -> None:
        """Make a `tf.function` of each core.

        `numbers` are the arguments to pass as tensors, and `doubles` those to cast to float32.
        """
        source = self.fit.source
        wanted = {"jit_compile": xla, "reduce_retracing": shapes_vary}
        options = {name: value for name, value in wanted.items() if value}
        conversions: dict[_Argument, _Around] = {}
        if numbers or doubles:
            tf = self.module("tensorflow")
            conversions |= dict.fromkeys(numbers, (f"{tf}.constant(", ")"))
            conversions |= dict.fromkeys(doubles, (f"{tf}.cast(", f", {tf}.float32)"))
        if self._lines.span and not self._has_stand_in:
            self._extract_step(conversions, options)
            return
        for (index, key), around in conversions.items():
            position = key if isinstance(key, int) else None
            value = argument(self._calls[index], str(key), position)
            assert value
            source.surround(value, *around)
        for core, call in zip(self._step.cores, self._calls, strict=True):
            name = source.text(call.func)
            if not self._edit_definition(core.function, options, xla):
                if isinstance(core.function, Function) and not xla:  # XLA is to be turned off
                    name += ".python_function"
                wrapping = self._tf_function(source, options, name)
                name = self.unused_name(f"{core.name}_as_graph")
                self.before_fit(f"{name} = {wrapping}")
                source.replace(call.func, name)
            self._graphs.append(name)

    def _tf_function(self, source: Source, options: Mapping[str, object], *wrapped: str) -> str:
        """Return code such as `tf.function` or `tf.function(step, jit_compile=True)`."""
        function = f"{self.module('tensorflow', source)}.function"
        arguments = ", ".join([*wrapped, *as_keywords(options)])
        return f"{function}({arguments})" if arguments else function

    def _edit_definition(
        self, function: object, options: Mapping[str, object], xla: bool | None
    ) -> bool:
        """Add or change a function's decorator, and return whether it is then the wanted graph."""
        is_graph = isinstance(function, Function)
        if is_graph and xla in (None, is_compiled_by_xla(function)):
            return True
        found = self._def_of(function)
        if not found:
            return False
        source, node = found
        if not is_graph:
            if node.decorator_list or not self.imports.is_safe_before(source, node):
                return False
            source.decorate(node, self._tf_function(source, options))
            return True
        for decorator in node.decorator_list:
            if syntax.is_call_of(decorator, "function"):
                source.set_argument(decorator, "jit_compile", None, str(xla))
                return True
            if syntax.last_name(decorator) == "function":
                source.append(decorator, f"(jit_compile={xla})")
                return True
        return False

    def _def_of(self, function: object) -> tuple[Source, ast.FunctionDef] | None:
        file, line = definition(function) or ("", 0)
        for source in self.sources:
            # One cell can go by several file names.
            if (cell_label(source.file) or source.file) == (cell_label(file) or file):
                node = syntax.def_at(source.tree, line)
                if node and node.name == getattr(function, "__name__", ""):
                    return source, node
        return None

    def _span(self) -> list[ast.stmt]:
        """Return the statements of the loop's body that train, where it calls no step."""
        assert self._lines.span
        first, last = self._lines.span
        return [node for node in self._loop.body if first <= syntax.start_of(node) <= last]

    def _extract_step(
        self, conversions: Mapping[_Argument, _Around], options: Mapping[str, object]
    ) -> None:
        """Move the span into a function. What picks its batch stays behind, in the call."""
        source = self.fit.source
        parameters = self._lines.parameters
        results = self._lines.results
        name = self.unused_name("train_step")
        function = [
            "",
            f"@{self._tf_function(source, options)}",
            f"def {name}({', '.join(parameters)}):",
            f"    return {', '.join(results)}" if results else "    pass",
            "",
            "",
        ]
        selected = {}
        for node in find_all(ast.expr, *self._span()):
            if parameter := self._lines.selections.get((syntax.start_of(node), end_of(node))):
                selected[parameter] = source.text(node)
                source.replace(node, parameter)
        arguments = []
        for position, parameter in enumerate(parameters):
            before, after = conversions.get((0, position), ("", ""))
            arguments.append(f"{before}{selected.get(parameter, parameter)}{after}")
        call = syntax.call_text(name, arguments, results) + self._moved_prints()
        source.move_into_function(self._span(), function, self._place_for_step(), call)
        self._graphs.append(name)

    def _moved_prints(self) -> str:
        """Take the calls of `print` out of the span, and return them as lines to follow it."""
        source = self.fit.source
        code = ""
        statements = find_all(ast.stmt, *self._span())
        for statement in sorted(statements, key=syntax.start_of):
            if syntax.start_of(statement) in self._lines.prints:
                source.remove(statement)
                lines = ast.get_source_segment(source.original, statement, padded=True) or ""
                code += "\n" + textwrap.dedent("\n".join(lines.splitlines()))
        return code

    def _place_for_step(self) -> ast.stmt:
        """Return the statement before which to define the step: far out, to trace it only once."""
        source = self.fit.source
        for statement, _ in source.scopes.places(self._loop):
            is_method = isinstance(At(source, statement).parent, ast.ClassDef)
            if not is_method and self.imports.is_safe_before(source, statement):
                return statement
        return self.start_of_fit

    def make_groups(self, size: int, in_groups: str) -> None:
        """Run `size` steps in each call, through the function `in_groups`. Needs `make_graphs`.

        The loop then goes through the steps' results, and no longer through the batches.
        """
        source = self.fit.source
        header = syntax.header_of(self._loop)
        assert header
        result = self.unused_name("returned")
        if self._calls:
            call = self._calls[0]
            arguments = list(map(ast.unparse, [*call.args, *call.keywords]))
            source.replace(call, result)
            first = self._loop.body[0]
            if isinstance(first, ast.Expr) and first.value is call:
                source.replace_block(first, first, "pass")
        else:
            arguments = list(self._lines.parameters)
            targets = ", ".join(self._lines.results)
            span = self._span()
            taking = f"{targets} = {result}" if targets else "pass"
            source.replace_block(span[0], span[-1], taking + self._moved_prints())

        one_step = self.unused_name("one_step")
        batch = ast.unparse(header.batch)
        if isinstance(header.batch, ast.Name):
            self.before_fit(f"def {one_step}({batch}):")
        else:
            whole = self.unused_name("batch")
            parts = batch[1:-1] if isinstance(header.batch, ast.Tuple) else batch
            self.before_fit(f"def {one_step}({whole}):", f"    {parts} = {whole}")
        self.before_fit(f"    return {self._graphs[0]}({', '.join(arguments)})", "")
        grouped = self.unused_name("train_in_groups")
        self.before_fit(f"{grouped} = {in_groups}({one_step}, {size})")
        source.replace(header.batch, result)
        source.surround(header.data, f"{grouped}(", ")")
