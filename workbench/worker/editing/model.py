"""Find and edit the lines that make and compile the user's model."""

import ast
import contextlib
import inspect
from typing import Any

from workbench.compat import keras_2
from workbench.compat.interfaces import LayerLike, Method
from workbench.compat.libraries import outermost_layers, overrides
from workbench.config import Config
from workbench.worker.editing.definitions import Outside
from workbench.worker.editing.program import Program
from workbench.worker.editing.source import At, Call, Source


def first_statement(program: Program) -> tuple[Source, ast.stmt] | None:
    """Return the statement that makes the model's first layer.

    It is in the innermost function that makes all the layers and also compiles the model.
    """
    origins = program.origins
    first = next(iter(origins.layers.values()), ())
    if not first:
        return None
    # Go down the stack of calls that made the first layer, until another stack differs.
    stacks = [*origins.layers.values(), origins.compile or first]
    depth = -1
    for index, site in enumerate(first):
        if any(stack[index : index + 1] != (site,) for stack in stacks):
            depth = index
            break
    source = program.source(first[depth].file)
    if not source:
        return None
    within_function: list[ast.stmt] = []
    for statement in source.statements_around(first[depth].end):
        within_function.append(statement)
        if isinstance(statement, ast.FunctionDef):
            within_function.clear()
    # A block that also holds the compile, such as `if __name__ == "__main__":`, is entered.
    entered = []
    for site in origins.compile[depth:][:1]:
        if site.file == source.file:
            entered = source.statements_around(site.end)
    candidates = (statement for statement in within_function if statement not in entered)
    return source, next(candidates, within_function[-1])


class Edits:
    """The user's program, with the edits to a model that several knobs need."""

    def __init__(self, program: Program, model: Any, config: Config) -> None:
        self.program = program
        self.model = model
        # Only the knobs that took effect, and that differ from the user's own values.
        self.config = config
        # Set by an edit after `compile`, which a step that was traced already would miss.
        self.step_is_stale = False
        # The user's call of `compile`, if it is known to take Keras's arguments.
        self.compile: Call | None = None
        if program.origins.compile and not overrides(model, "compile"):
            found = program.call(program.origins.compile[-1])
            if found and found.name == "compile":
                self.compile = found
        # Our functions that are written out, each with its name there.
        self._defined: dict[str, str] = {}

    def set_compile_argument(self, name: str, value: object) -> None:
        """Set it in the user's call of `compile`, or else as the model's attribute of that name."""
        if self.compile:
            self.compile.set_argument(name, None, repr(value))
        else:
            self.program.before_fit(f"{self.program.model}.{name} = {value!r}")
            self.step_is_stale = True

    def run_functions_eagerly(self, wanted: bool) -> None:
        setters = ["run_functions_eagerly", "experimental_run_functions_eagerly"]
        program = self.program
        # If it is to be turned off, one of those calls has turned it on.
        if not program.set_in_calls(setters, "run_eagerly", 0, str(wanted), has_run=not wanted):
            tf = program.module("tensorflow")
            program.before_fit(f"{tf}.config.run_functions_eagerly({wanted})")

    def set_on_data(self, data: object, **settings: object) -> None:
        """Set attributes of a PyDataset. Keras 2 takes most of them as arguments of `fit`."""
        for name, value in settings.items():
            if isinstance(data, keras_2.SequenceData) and name in keras_2.SEQUENCE_ARGUMENTS:
                self.program.fit.set_argument(name, None, str(value))
            elif not self._set_where_data_is_made(type(data), name, str(value)):
                self.program.before_fit(f"{self.program.data}.{name} = {value}")

    def _set_where_data_is_made(self, cls: type, name: str, value: str) -> bool:
        """Edit the call that makes the training data, and return whether that was possible."""
        fit = self.program.fit
        definitions = self.program.definitions
        data = fit.argument("x", 0)
        made = definitions.trail(At(fit.source, data)).end if data else None
        if not (made and isinstance(made.node, ast.Call)):
            return False
        if made.scope not in (made.source.tree, At(*fit).scope):
            return False  # a helper may make the validation data too
        call = Call(made.source, made.node)
        parameters = list(inspect.signature(cls).parameters)
        position = None
        if call.name == cls.__name__ and name in parameters:
            position = parameters.index(name)
        passed = call.argument(name, position)
        if not passed:
            return False
        # The class must store the argument as it is, if the sources show what it does.
        with contextlib.suppress(Outside):
            stored = definitions.member(made, name)
            if stored and not any(passed in definitions.trail(at).links for at in stored):
                return False
        call.set_argument(name, position, value)
        return True

    @property
    def parts(self) -> list[Any]:
        """The model, or the outermost layers of a loop."""
        return outermost_layers(self.model)

    def expression_for(self, layer: LayerLike) -> str | None:
        return self.program.layer_code(self.model, layer)

    def set_on_layer(self, layer: LayerLike, assignment: str) -> None:
        """Add a line such as `model.layers[2].trainable = False`."""
        if expression := self.expression_for(layer):
            self.program.before_fit(f"{expression}.{assignment}")
        else:
            self.program.by_hand(f"on the layer `{layer.name}`, set {assignment}")

    def constructor_call(self, layer: LayerLike) -> Call | None:
        """Return the call that makes this layer and no other, if it takes Keras's `**kwargs`."""
        stacks = self.program.origins.layers
        site = stacks[layer.name][-1] if layer.name in stacks else None
        call = self.program.call(site)
        makes_one_layer = sum(stack[-1] == site for stack in stacks.values()) == 1
        takes_kwargs = inspect.getfullargspec(type(layer).__init__).varkw
        if call and call.name == type(layer).__name__ and makes_one_layer and takes_kwargs:
            return call
        return None

    def define(self, function: Method) -> str:
        """Write a function of ours before the call of `fit`, and return its name there.

        It must be in plain TensorFlow and Keras.
        """
        name = function.__name__
        if name not in self._defined:
            self._defined[name] = self.program.unused_name(name)
            tree = _WithoutAnnotations().visit(ast.parse(inspect.getsource(function)))
            self.program.before_fit(*self.program.localised(ast.unparse(tree), self._defined), "")
        return self._defined[name]

    def finish(self) -> None:
        if self.step_is_stale:
            self.program.retrace_step()


class _WithoutAnnotations(ast.NodeTransformer):
    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        assert node.value
        return ast.copy_location(ast.Assign([node.target], node.value), node)
