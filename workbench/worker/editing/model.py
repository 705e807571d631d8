"""The edits for the knobs that act on the model, its optimizer and its step."""

import ast
import inspect
import re
from typing import Any

import keras

from workbench.capture.describe import optimizers_of
from workbench.capture.reading import callee
from workbench.compat import keras_private
from workbench.config import Config
from workbench.worker.editing.expressions import constructor, path_to
from workbench.worker.editing.program import Call, Program
from workbench.worker.editing.source import Source
from workbench.worker.knobs import recomputing
from workbench.worker.knobs.optimizer import KERNELS, made
from workbench.worker.setup import Setup


def first_statement(program: Program) -> tuple[Source, ast.stmt] | None:
    """The statement that makes the model's first layer, in the innermost function that also compiles it."""
    first = next(iter(program.origins.layers.values()), ())
    others = [*program.origins.layers.values(), program.origins.compile or first]
    depth = next((at for at, site in enumerate(first) if any(other[at : at + 1] != (site,) for other in others)), -1)
    if not first or not (source := program.source(first[depth].file)):
        return None
    around = source.statements_around(first[depth].end)
    functions = [at for at, node in enumerate(around) if isinstance(node, ast.FunctionDef)]
    block = around[functions[-1] + 1 :] if functions else around
    # A block that also holds the compile, such as `if __name__ == "__main__":`, is entered.
    ends = [site.end for site in program.origins.compile[depth:][:1] if site.file == source.file]
    shared = source.statements_around(ends[0]) if ends else []
    return source, next((node for node in block if node not in shared), block[-1])


class ModelEdits:
    def __init__(self, program: Program, setup: Setup, old_optimizers: dict[str, Any]) -> None:
        self.program, self.setup, self.model, self.old_optimizers = program, setup, setup.model, old_optimizers
        self.compile: Call | None = None
        found = program.call(program.origins.compile[-1] if program.origins.compile else None)
        spelt_out = found and all(keyword.arg for keyword in found[1].keywords)  # `**options` may hold any argument
        if found and spelt_out and callee(found[1]) == "compile" and type(self.model).compile is keras.Model.compile:
            self.compile = found

    def edit(self, config: Config) -> None:
        """`config` holds only the knobs that differ from the user's and that took effect."""
        stale = False
        for knob, name in (("xla", "jit_compile"), ("steps_per_execution", "steps_per_execution")):
            if (value := getattr(config, knob)) is not None and self.compile:
                self.compile[0].set_argument(self.compile[1], name, None, repr(value))
            elif value is not None:
                self.program.before_fit(f"{self.program.model}.{name} = {value!r}")
                stale = True
        if config.optimizer or config.learning_rate or config.accumulate:
            stale |= self._optimizers(config)
        if config.precision:
            self._precision(config.precision)
        if config.initializer:
            self._initializer(config.initializer)
        if config.recompute:
            self._recompute()
        if (stale or config.recompute) and self.program.origins.trained:
            self.program.before_fit(f"{self.program.model}.make_train_function(force=True)")

    def _optimizers(self, config: Config) -> bool:
        """Whether it changes the optimizer after `compile`."""
        program = self.program
        for attribute, optimizer in optimizers_of(self.model).items():
            is_new = optimizer is not self.old_optimizers[attribute]
            scaled = isinstance(vars(self.model)[attribute], keras.optimizers.LossScaleOptimizer)
            if self.compile and attribute == "optimizer" and (is_new or config.accumulate):
                source, call = self.compile
                source.set_argument(call, "optimizer", 0, constructor(optimizer, program.module("keras", source)))
                return False
            if is_new or config.accumulate:
                new = constructor(optimizer, name := program.module("keras"))
                new = f"{name}.optimizers.LossScaleOptimizer({new})" if scaled else new
                program.before_fit(f"{program.model}.{attribute} = {new}")
            else:
                rate = keras_private.learning_rate_of(optimizer)
                new = constructor(rate, program.module("keras") if callable(rate) else "")
                program.before_fit(f"{program.model}.{attribute}.learning_rate = {new}")
        return True

    def _precision(self, policy: str) -> None:
        program = self.program
        own = [*program.calls_of("set_global_policy"), *program.calls_of("set_dtype_policy")]
        for source, call in own:
            source.set_argument(call, "policy", 0, f'"{policy}"')
        if not own and (first := first_statement(program)):
            line = f'{program.module("keras", first[0])}.mixed_precision.set_global_policy("{policy}")'
            first[0].insert_before(first[1], [line])
        elif not own:
            program.remarks.append(f'Before you make the model: keras.mixed_precision.set_global_policy("{policy}")')
        kept = self.setup.kept_in_float32
        for layer in keras_private.all_layers(self.model):
            if layer in kept.exact and (found := self._constructor_call(layer)):
                found[0].set_argument(found[1], "dtype", None, '"float32"')
            elif layer in kept.exact:
                self._set(layer, 'dtype_policy = "float32"')
            if layer in kept.uncast - kept.exact:
                self._set(layer, "autocast = False")

    def _constructor_call(self, layer: Any) -> Call | None:
        """The call that makes this layer and no other, if it takes Keras's usual arguments."""
        layers = self.program.origins.layers
        site = layers.get(layer.name, (None,))[-1]
        found = self.program.call(site)
        alone = sum(stack[-1] == site for stack in layers.values()) == 1
        takes_more = inspect.getfullargspec(type(layer).__init__).varkw
        return found if found and alone and takes_more and callee(found[1]) == type(layer).__name__ else None

    def _set(self, layer: Any, assignment: str) -> None:
        if (path := path_to(self.model, layer)) is None:
            self.program.remarks.append(f"On the layer `{layer.name}`, set {assignment}.")
        else:
            self.program.before_fit(f"{self.program.model}{path}.{assignment}")

    def _initializer(self, value: Any) -> None:
        program = self.program
        new = constructor(made(value, keras.initializers), program.module("keras"))
        if names := [name for name in KERNELS if any(w.name == name for w in self.model.trainable_weights)]:
            chosen = f'== "{names[0]}"' if len(names) == 1 else f"in {tuple(names)!r}"
            program.before_fit(
                f"for weight in {program.model}.trainable_weights:",
                f"    if weight.name {chosen}:",
                f"        weight.assign({new}(weight.shape))",
            )
        for layer in keras_private.all_layers(self.model):
            if not layer.built and hasattr(layer, "kernel_initializer"):
                self._set(layer, f"kernel_initializer = {new}")

    def _recompute(self) -> None:
        program, blocks = self.program, self.setup.recomputed
        functions: list[Any] = [recomputing.recompute, recomputing.recompute_between]
        for function in functions if blocks.chains else functions[:1]:
            tree = _WithoutAnnotations().visit(ast.parse(inspect.getsource(function)))
            text = re.sub(r"\btf\.", f"{program.module('tensorflow')}.", ast.unparse(tree))
            if "keras." in text:
                text = text.replace("keras.", f"{program.module('keras')}.")
            program.before_fit(*text.splitlines(), "")
        if not self.setup.was_built:
            program.remarks.append("The model must be built before these lines: call it once on a batch.")
        for layer in blocks.layers:
            program.before_fit(f"recompute({program.model}{path_to(self.model, layer)})")
        for part, cuts, again in blocks.chains:
            program.before_fit(f"recompute_between({program.model}{path_to(self.model, part)}, {cuts}, {again})")


class _WithoutAnnotations(ast.NodeTransformer):
    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        assert node.value
        return ast.copy_location(ast.Assign([node.target], node.value), node)
