"""Find and edit the lines that make and compile the user's model."""

import ast
import contextlib
import inspect
from typing import Any

from workbench.capture.reading import argument, callee
from workbench.compat import keras_2
from workbench.compat.libraries import is_a, outermost_layers, overrides
from workbench.config import Config
from workbench.worker.editing.definitions import Outside
from workbench.worker.editing.expressions import path_to
from workbench.worker.editing.program import Call, Program
from workbench.worker.editing.source import At, Source


def first_statement(program: Program) -> tuple[Source, ast.stmt] | None:
    """The statement that makes the model's first layer, in the innermost function that also compiles it."""
    first = next(iter(program.origins.layers.values()), ())
    others = [*program.origins.layers.values(), program.origins.compile or first]
    depth = next(
        (
            at
            for at, site in enumerate(first)
            if any(other[at : at + 1] != (site,) for other in others)
        ),
        -1,
    )
    if not first or not (source := program.source(first[depth].file)):
        return None
    around = source.statements_around(first[depth].end)
    functions = [at for at, node in enumerate(around) if isinstance(node, ast.FunctionDef)]
    block = around[functions[-1] + 1 :] if functions else around
    # A block that also holds the compile, such as `if __name__ == "__main__":`, is entered.
    ends = [site.end for site in program.origins.compile[depth:][:1] if site.file == source.file]
    shared = source.statements_around(ends[0]) if ends else []
    return source, next((node for node in block if node not in shared), block[-1])


class Edits:
    """The user's program, with the edits to a model that several knobs need."""

    def __init__(self, program: Program, model: Any, config: Config) -> None:
        self.program, self.model = program, model
        # Only the knobs that took effect, and that differ from the user's own values.
        self.config = config
        # Set by an edit after `compile`, which a step that was traced already would miss.
        self.step_is_stale = False
        self.compile: Call | None = None
        # Our functions that are written out, each with its name there.
        self._defined: dict[str, str] = {}
        found = program.call(program.origins.compile[-1] if program.origins.compile else None)
        if found and callee(found[1]) == "compile" and not overrides(model, "compile"):
            self.compile = found

    def set_compile_argument(self, name: str, value: object) -> None:
        """In the user's call of `compile`, or else as the model's attribute of the same name."""
        if self.compile:
            self.compile[0].set_argument(self.compile[1], name, None, repr(value))
        else:
            self.program.before_fit(f"{self.program.model}.{name} = {value!r}")
            self.step_is_stale = True

    def run_functions_eagerly(self, wanted: bool) -> None:
        program, setters = (
            self.program,
            ["run_functions_eagerly", "experimental_run_functions_eagerly"],
        )
        if not program.set_in_calls(setters, "run_eagerly", 0, str(wanted), has_run=not wanted):
            program.before_fit(
                f"{program.module('tensorflow')}.config.run_functions_eagerly({wanted})"
            )

    def set_on_data(self, data: Any, **settings: object) -> None:
        """The attributes of a PyDataset, most of which Keras 2 takes as arguments of `fit`."""
        for name, value in settings.items():
            if isinstance(data, keras_2.SequenceData) and name in keras_2.SEQUENCE_ARGUMENTS:
                self.program.fit[0].set_argument(self.program.fit[1], name, None, str(value))
            elif not self._set_where_data_is_made(data, name, str(value)):
                self.program.before_fit(f"{self.program.data}.{name} = {value}")

    def _set_where_data_is_made(self, data: Any, name: str, value: str) -> bool:
        """Return whether the call that makes the training data, and no other data, gives this attribute."""
        (source, fit), definitions = self.program.fit, self.program.definitions
        given = argument(fit, "x", 0)
        made = definitions.trail(At(source, given)).end if given else None
        if not (made and isinstance(made.node, ast.Call)):
            return False
        if made.source.scopes.scope_of(made.node) not in (
            made.source.tree,
            source.scopes.scope_of(fit),
        ):
            return False  # a helper may make the validation data too
        parameters = list(inspect.signature(type(data)).parameters)
        is_constructor = callee(made.node) == type(data).__name__
        position = parameters.index(name) if is_constructor and name in parameters else None
        if not (passed := argument(made.node, name, position)):
            return False
        # The class must store the argument as it is, if the sources show what it does.
        with contextlib.suppress(Outside):
            stored = definitions.member(made, name)
            if stored and not any(passed in definitions.trail(at).links for at in stored):
                return False
        made.source.set_argument(made.node, name, position, value)
        return True

    @property
    def parts(self) -> list[Any]:
        """The model, or the outermost layers of a loop."""
        return outermost_layers(self.model)

    def expression_for(self, layer: Any) -> str | None:
        if is_a(self.model, "Model"):
            return (
                None if (path := path_to(self.model, layer)) is None else self.program.model + path
            )
        paths = ((name, path_to(part, layer)) for name, part in self.model.step.reachable.items())
        return next((name + path for name, path in paths if path is not None), None)

    def define(self, function: Any) -> str:
        """Write a function of ours, in plain TensorFlow and Keras, before the call of `fit`.

        Return its name there.
        """
        own = function.__name__
        if own not in self._defined:
            self._defined[own] = self.program.unused_name(own)
            text = ast.unparse(_WithoutAnnotations().visit(ast.parse(inspect.getsource(function))))
            self.program.before_fit(*self.program.localised(text, self._defined), "")
        return self._defined[own]

    def finish(self) -> None:
        if self.step_is_stale and not is_a(self.model, "Model") and not self.program.origins.script:
            self.program.remarks.append(
                "A tf.function that has run keeps its old graph: run its `def` again."
            )
        elif self.step_is_stale and self.program.origins.trained:
            self.program.before_fit(f"{self.program.model}.make_train_function(force=True)")

    def constructor_call(self, layer: Any) -> Call | None:
        """The call that makes this layer and no other, if it takes Keras's usual arguments."""
        layers = self.program.origins.layers
        site = layers.get(layer.name, (None,))[-1]
        found = self.program.call(site)
        alone = sum(stack[-1] == site for stack in layers.values()) == 1
        takes_more = inspect.getfullargspec(type(layer).__init__).varkw
        return (
            found
            if found and alone and takes_more and callee(found[1]) == type(layer).__name__
            else None
        )

    def set_on_layer(self, layer: Any, assignment: str) -> None:
        if (expression := self.expression_for(layer)) is None:
            self.program.by_hand(f"on the layer `{layer.name}`, set {assignment}")
        else:
            self.program.before_fit(f"{expression}.{assignment}")


class _WithoutAnnotations(ast.NodeTransformer):
    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        assert node.value
        return ast.copy_location(ast.Assign([node.target], node.value), node)
