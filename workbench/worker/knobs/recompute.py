"""The `recompute` knob: redo activations in the backward pass instead of keeping them."""

import ast
import inspect
import re
from typing import Any

from workbench.worker import recomputing
from workbench.worker.editing.expressions import path_to
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import KnobHandler, Phase
from workbench.worker.recompute_choice import Blocks, apply_recompute
from workbench.worker.restored import Restored


class Recompute(KnobHandler):
    names, phase = ("recompute",), Phase.LAYERS

    def apply(self, target: Restored) -> None:
        self._blocks = Blocks()
        if target.config.recompute:
            self._blocks = apply_recompute(target.model, target.quick_batches(), target.readback)

    def read_back(self, target: Restored) -> dict[str, Any]:
        return {"recompute": bool(self._blocks)}

    def write(self, edits: Edits, target: Restored) -> None:
        program, blocks = edits.program, self._blocks
        functions: list[Any] = [recomputing.recompute, recomputing.recompute_between]
        for function in functions if blocks.chains else functions[:1]:
            tree = _WithoutAnnotations().visit(ast.parse(inspect.getsource(function)))
            text = re.sub(r"\btf\.", f"{program.module('tensorflow')}.", ast.unparse(tree))
            if "keras." in text:
                text = text.replace("keras.", f"{program.module('keras')}.")
            program.before_fit(*text.splitlines(), "")
        if not target.was_built:
            program.remarks.append("The model must be built before these lines: call it once on a batch.")
        for layer in blocks.layers:
            program.before_fit(f"recompute({program.model}{path_to(target.model, layer)})")
        for part, cuts, again in blocks.chains:
            program.before_fit(f"recompute_between({program.model}{path_to(target.model, part)}, {cuts}, {again})")
        edits.step_is_stale = True


class _WithoutAnnotations(ast.NodeTransformer):
    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        assert node.value
        return ast.copy_location(ast.Assign([node.target], node.value), node)
