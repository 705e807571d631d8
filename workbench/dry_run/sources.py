"""Compile the user's text so that a dry run can cut its loops.

The processes of their pools import this too.
"""

import ast
import contextlib
import importlib.machinery
import linecache
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from workbench.capture.origins import is_users, register_source, source_text
from workbench.compat.hooks import Hooks

_HOOK = "__dry_run_loop__"


class PlainLoop(contextlib.nullcontext[None]):
    """What a loop asks before each round. This one never cuts."""

    is_exhausted = False  # it has gone through all its items

    def __enter__(self) -> Any:
        return self

    def over(self, items: Iterable[Any]) -> Iterable[Any]:
        return items

    def goes_on(self) -> bool:
        return True


loop_makers: list[Callable[[], PlainLoop]] = [PlainLoop]  # the last one counts


def new_loop() -> PlainLoop:
    return loop_makers[-1]()


@dataclass
class Sources:
    texts: Mapping[str, str]  # they take the place of the files and cells of those names
    cuts_loops: bool = True
    ran: dict[str, str] = field(default_factory=dict)  # every text so far, by its file

    def parse(self, text: str, file: str, space: dict[str, Any]) -> ast.Module:
        """Parse the text that stands for `file`, to run with the globals `space`."""
        text = self.texts.get(file, text).removeprefix("\ufeff")
        register_source(file, text)
        self.ran[file] = text
        if not self.cuts_loops:
            return ast.parse(text, file)
        space[_HOOK] = new_loop
        tree: ast.Module = _Cuttable().visit(ast.parse(text, file))
        return ast.fix_missing_locations(tree)

    def install(self, hooks: Hooks) -> None:
        """Have imports take these texts too, and AutoGraph, which reads a function's file again."""

        def read_again(real: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
            if filename in self.texts:
                return self.texts[filename].removeprefix("\ufeff").splitlines(keepends=True)
            return real(filename, *args, **kwargs)

        def execute(real: Any, loader: Any, module: types.ModuleType) -> None:
            if loader.path in self.texts or (self.cuts_loops and is_users(loader.path)):
                text = self.texts.get(loader.path) or source_text(loader.path)
                tree = self.parse(text, loader.path, vars(module))
                exec(compile(tree, loader.path, "exec", dont_inherit=True), vars(module))
            else:
                real(loader, module)

        hooks.around(importlib.machinery.SourceFileLoader, "exec_module", execute)
        hooks.around(linecache, "updatecache", read_again)


class _Cuttable(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_generator = any(map(_yields, node.body))
        # A generator's loops outlast their caller's, and a decorator such as Numba's may read the
        # bytecode.
        decorators = " ".join(map(ast.unparse, node.decorator_list))
        is_compiled = "jit" in decorators or "vectorize" in decorators
        return node if is_generator or is_compiled else self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        node.iter = _asking(node, "over", node.iter)
        return self._within_hook(node)

    def visit_While(self, node: ast.While) -> ast.AST:
        both = ast.BoolOp(ast.And(), [_asking(node, "goes_on"), node.test])
        node.test = ast.copy_location(both, node.test)
        return self._within_hook(node)

    def _within_hook(self, node: ast.For | ast.While) -> ast.AST:
        call = ast.Call(ast.Name(_HOOK, ast.Load()), [], [])
        hook = ast.withitem(call, ast.Name(_name_for(node), ast.Store()))
        self.generic_visit(node)
        return ast.copy_location(ast.With([hook], [node]), node)


def _yields(node: ast.AST) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        return False
    children = ast.iter_child_nodes(node)
    return isinstance(node, ast.Yield | ast.YieldFrom) or any(map(_yields, children))


def _name_for(loop: ast.stmt) -> str:
    return f"__loop_{loop.lineno}__"


def _asking(loop: ast.stmt, method: str, *arguments: ast.expr) -> ast.expr:
    """Return a call of this method of the loop's `PlainLoop`."""
    function = ast.Attribute(ast.Name(_name_for(loop), ast.Load()), method, ast.Load())
    return ast.Call(function, list(arguments), [])
