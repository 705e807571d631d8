"""Compile statements of a loop into functions. They keep their file and their lines."""

import ast
import copy
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import TypeVar

from workbench.capture.loops import syntax
from workbench.capture.loops.running_loop import ENDLESS, Namespace, RunningLoop
from workbench.capture.loops.step import Groups

Node = TypeVar("Node", bound=ast.AST)


def body_function(
    loop: RunningLoop,
    body: list[ast.stmt],
    calls: list[ast.Call],
    given: Mapping[ast.expr, str] | None = None,
) -> FunctionType:
    """Return the body as a `step.Body`.

    `calls` are those of its cores, and `given` names the expressions whose values the batch holds.
    """
    new = {call.func: f"_cores[{index}]" for index, call in enumerate(calls)} | dict(given or {})
    if isinstance(loop.batch, ast.Call):  # of `next`
        return _for_one_batch(loop, replaced(body, new | {loop.batch: "_batch"}))
    unpacking = statement_at(loop.batch, f"{ast.unparse(loop.batch)} = _batch")
    return _for_one_batch(loop, [unpacking, *replaced(body, new)])


def in_two_parts(loop: RunningLoop, body: list[ast.stmt], call: ast.Call) -> Groups:
    """Return the call of the one core, and the rest of the body, as two functions."""
    step = body_function(loop, [ast.copy_location(ast.Return(call), call)], [call])
    rest = _for_one_batch(loop, replaced(body, {call: "_batch"}))
    return Groups(step, rest)


def _for_one_batch(loop: RunningLoop, body: list[ast.stmt]) -> FunctionType:
    if loop.number:
        index = f"(_index % {len(loop.numbers) or ENDLESS})"  # a held batch goes past the end
        number = f"{loop.numbers.start} + {loop.numbers.step} * {index}"
        body = [statement_at(loop.number, f"{ast.unparse(loop.number)} = {number}"), *body]
    # The body stays within a loop, of one round, since it may use `continue`.
    once = statement_at(loop.node, "for _index in (_index,): pass")
    assert isinstance(once, ast.For)
    once.body = body
    return as_function(loop, ["_cores", "_batch", "_index"], [once])


def as_function(
    loop: RunningLoop, parameters: list[str], body: list[ast.stmt], lasting: list[str] | None = None
) -> FunctionType:
    """Return a function whose variables last from call to call, as those of the loop do.

    If `lasting` is given, only those do.
    """
    if lasting is None:
        lasting = [name for name in syntax.stored(body) if name not in parameters]
    declaration = f"global {', '.join(lasting)}" if lasting else "pass"
    function = statement_at(loop.node, f"def loop({', '.join(parameters)}): {declaration}")
    assert isinstance(function, ast.FunctionDef)
    function.body += body
    module = ast.fix_missing_locations(ast.Module([function], []))
    # At the top level, the user's functions must see what the body sets.
    space = loop.space if loop.locals else loop.globals
    return function_in(compile(module, loop.file, "exec", dont_inherit=True), space)


def function_in(module: CodeType, space: Namespace) -> FunctionType:
    """Return the function that a compiled module defines, with `space` as its globals."""
    code = next(constant for constant in module.co_consts if isinstance(constant, CodeType))
    return FunctionType(code, space)


def replaced(block: list[ast.stmt], new: Mapping[ast.expr, str]) -> list[ast.stmt]:
    """Return a copy of the block, with other code in the place of some expressions."""
    # `deepcopy` takes these for the copies that it has made already.
    copies = {id(old): _placed(ast.parse(code, mode="eval").body, old) for old, code in new.items()}
    return copy.deepcopy(block, copies)


def statement_at(node: ast.AST, code: str) -> ast.stmt:
    """Return a new statement with the line and column of `node`."""
    return _placed(ast.parse(code).body[0], node)


def _placed(new: Node, old: ast.AST) -> Node:
    for part in ast.walk(new):
        ast.copy_location(part, old)
    return new
