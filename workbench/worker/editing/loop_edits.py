"""`LoopProgram`: the user's sources around a loop of their own, and the edits that make graphs of its step."""

import ast
from collections.abc import Collection, Mapping

from workbench.capture.loops import syntax
from workbench.capture.loops.step import LoopStep, takes_parts
from workbench.capture.origins import Origins, cell_label, definition
from workbench.capture.reading import argument, callee, subjects_of
from workbench.compat.tensorflow_private import Function, is_compiled_by_xla
from workbench.results.plurals import counted
from workbench.worker.editing.program import STAND_IN, Program
from workbench.worker.editing.source import Source


class LoopProgram(Program):
    """Its `fit` is a made-up call on the loop's data, so that the edits of a pipeline need to know nothing of loops."""

    replaced = "your loop"

    def __init__(self, origins: Origins, step: LoopStep, epochs: int | None) -> None:
        super().__init__(origins, False, epochs)
        self._step, lines, site = step, origins.loop, origins.fit
        self._graphs: list[str] = []  # under which the loop calls each core, once they are graphs
        if lines and site and (source := self.source(site.file)):
            loop = source.statements_around(site.end)[-1]
            data = (
                lines.data
                and lines.data.file == site.file
                and syntax.ending_at(source.tree, lines.data.end)
            )
            self._calls = [call for each in lines.calls if (call := source.call_at(each))]
            self._unread = ""
        else:
            source = Source(STAND_IN, self._stand_in(epochs))
            loop = source.statements_around((len(source.edited().splitlines()), 9))[-2]
            assert isinstance(loop, ast.For)
            data, self._calls = (
                loop.iter,
                [call for call in ast.walk(loop.body[0]) if isinstance(call, ast.Call)],
            )
        assert isinstance(loop, ast.For | ast.While)
        self._loop = loop
        call = ast.Call(ast.Attribute(ast.Name("model"), "fit"), [data] if data else [], [])
        self.fit = (
            source,
            ast.copy_location(call, loop.iter if isinstance(loop, ast.For) else loop.test),
        )

    def _stand_in(self, epochs: int | None) -> str:
        found = self.call(self.origins.fit)
        step, data = (found and subjects_of(found[1])) or (None, None)
        self._unread = (
            ""
            if step and data
            else "Your call was not found in any source. Put your own name for `data`."
        )
        is_named = isinstance(step, ast.Name | ast.Attribute)
        name = (
            ast.unparse(step) if step and is_named else "step" if step else self._step.cores[0].name
        )
        return (
            (f"step = {ast.unparse(step)}\n" if step and not is_named else "")
            + f"for epoch in range({epochs or 'epochs'}):\n    for batch in"
            f" {ast.unparse(data) if data else 'data'}:\n"
            + f"        result = {name}({'*' * takes_parts(self._step)}batch)\n"
        )

    @property
    def start_of_fit(self) -> ast.stmt:
        return syntax.loops_among(syntax.places_around(self.fit[0].tree, self._loop.lineno))[0]

    def set_steps_per_epoch(self, steps: int, was: int) -> None:
        self.by_hand(f"let the loop take {counted(steps, 'step')} in the place of {was}")

    def make_graphs(
        self, numbers: Collection[tuple[int, int | str]], xla: bool | None, shapes_vary: bool
    ) -> None:
        """`numbers` are the arguments to pass as tensors, each by its core's place and its position or name."""
        source, lines = self.fit[0], self.origins.loop
        options = {"jit_compile": xla or None, "reduce_retracing": shapes_vary or None}
        given = {name: value for name, value in options.items() if value}
        if lines and lines.span and source.file != STAND_IN:
            self._extract({key for _, key in numbers}, given)
            return
        for place, key in numbers:
            node = argument(self._calls[place], str(key), key if isinstance(key, int) else None)
            assert node
            source.surround(node, f"{self.module('tensorflow')}.constant(", ")")
        for core, call in zip(self._step.cores, self._calls, strict=True):
            is_graph = isinstance(core.function, Function)
            is_done = is_graph and xla in (None, is_compiled_by_xla(core.function))
            name = source.text(call.func)
            if not (
                is_done
                or self._decorate(core.function, {"jit_compile": xla} if is_graph else given)
            ):
                own, name = (
                    name + ".python_function" * (is_graph and not xla),
                    self.unused_name(f"{core.name}_as_graph"),
                )
                self.before_fit(f"{name} = {self._function(source, given, own)}")
                source.replace(call.func, name)
            self._graphs.append(name)

    def _function(self, source: Source, options: Mapping[str, object], wrapped: str = "") -> str:
        arguments = ", ".join(
            filter(None, [wrapped, *(f"{name}={value}" for name, value in options.items())])
        )
        return (
            f"{self.module('tensorflow', source)}.function{f'({arguments})' if arguments else ''}"
        )

    def _decorate(self, function: object, options: Mapping[str, object]) -> bool:
        """Returns whether the function's `def` could take it."""
        file, line = definition(function) or ("", 0)
        label = cell_label(file)
        source = next(
            (
                each
                for each in self.sources
                if each.file == file or (label and cell_label(each.file) == label)
            ),
            None,
        )
        if not (source and (node := syntax.def_at(source.tree, line))) or node.name != getattr(
            function, "__name__", ""
        ):
            return False
        if not isinstance(function, Function):
            if node.decorator_list or not self.imports.is_safe_before(source, node):
                return False
            source.decorate(node, self._function(source, options))
            return True
        for decorator in node.decorator_list:
            if isinstance(decorator, ast.Call) and callee(decorator) == "function":
                source.set_argument(decorator, "jit_compile", None, str(options["jit_compile"]))
                return True
            if ast.unparse(decorator).rpartition(".")[2] == "function":
                source.append(decorator, f"(jit_compile={options['jit_compile']})")
                return True
        return False

    def _span(self) -> list[ast.stmt]:
        assert self.origins.loop and self.origins.loop.span
        first, last = self.origins.loop.span
        return [
            statement
            for statement in self._loop.body
            if first <= syntax.start_of(statement) <= last
        ]

    def _place_for_step(self) -> ast.stmt:
        """Return the statement before which the step is defined: far out, so that it is traced only once."""
        source = self.fit[0]
        places = source.scopes.places(self._loop)
        in_class = [
            place
            for place in places
            if isinstance(source.scopes.parents[place.statement], ast.ClassDef)
        ]
        around = [place.statement for place in places if place not in in_class]
        return next(
            (each for each in around if self.imports.is_safe_before(source, each)),
            self.start_of_fit,
        )

    def _extract(self, numbers: Collection[int | str], options: Mapping[str, object]) -> None:
        source, lines, span, name = (
            self.fit[0],
            self.origins.loop,
            self._span(),
            self.unused_name("train_step"),
        )
        assert lines
        ending = f"return {', '.join(lines.results)}" if lines.results else "pass"
        function = [
            f"@{self._function(source, options)}",
            f"def {name}({', '.join(lines.parameters)}):",
        ]
        constant = f"{self.module('tensorflow')}.constant({{}})"
        given = [
            constant.format(each) if at in numbers else each
            for at, each in enumerate(lines.parameters)
        ]
        call = syntax.call_text(name, given, lines.results)
        source.move_into_function(
            span, ["", *function, f"    {ending}", "", ""], self._place_for_step(), call
        )
        self._graphs.append(name)

    def make_groups(self, size: int, in_groups: str) -> None:
        """After `make_graphs`.

        The loop then goes through the steps' results, and no longer through the batches.
        """
        source, lines, loop = self.fit[0], self.origins.loop, self._loop
        assert isinstance(loop, ast.For)
        header = syntax.header_of(loop)
        assert header
        one, grouped, result = map(self.unused_name, ("one_step", "train_in_groups", "returned"))
        if self._calls:
            arguments = [
                *map(ast.unparse, self._calls[0].args),
                *map(ast.unparse, self._calls[0].keywords),
            ]
            source.replace(self._calls[0], result)
            if isinstance(loop.body[0], ast.Expr) and loop.body[0].value is self._calls[0]:
                source.replace_block(loop.body[0], loop.body[0], "pass")
        else:
            assert lines
            arguments, span = list(lines.parameters), self._span()
            unpacking = f"{', '.join(lines.results)} = {result}" if lines.results else "pass"
            source.replace_block(span[0], span[-1], unpacking)
        batch = ast.unparse(header.batch)
        is_name = isinstance(header.batch, ast.Name)
        whole = self.unused_name("batch")
        self.before_fit(
            f"def {one}({batch if is_name else whole}):",
            *(
                []
                if is_name
                else [f"    {batch[1:-1] if batch.startswith('(') else batch} = {whole}"]
            ),
            f"    return {self._graphs[0]}({', '.join(arguments)})",
            "",
            f"{grouped} = {in_groups}({one}, {size})",
        )
        source.replace(header.batch, result)
        source.surround(header.data, f"{grouped}(", ")")
