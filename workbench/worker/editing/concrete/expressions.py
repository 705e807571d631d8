"""Make, extend and replace expressions, with the brackets that they need."""

import contextlib
from typing import cast

import libcst as cst
from libcst import BaseExpression

_PLACEHOLDER = "__edited__"
_TAKE_A_METHOD = (
    cst.Name,
    cst.Attribute,
    cst.Call,
    cst.Subscript,
    cst.List,
    cst.Dict,
    cst.ListComp,
    cst.DictComp,
)
# Their brackets do more than group.
_NEED_BRACKETS = (cst.Tuple, cst.GeneratorExp, cst.NamedExpr, cst.Yield)
_code_for = cst.Module([]).code_for_node


def _without_brackets(node: BaseExpression) -> BaseExpression:
    if isinstance(node, _NEED_BRACKETS):
        return node
    return node.with_changes(lpar=(), rpar=())


def bracketed(node: BaseExpression) -> BaseExpression:
    if node.lpar:
        return node
    return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def code_of(node: BaseExpression) -> str:
    """Return code that is valid on its own. An expression over several lines may need brackets."""
    bare = _code_for(_without_brackets(node))
    if not isinstance(node, _NEED_BRACKETS):
        with contextlib.suppress(cst.ParserSyntaxError):
            cst.parse_expression(bare)
            return bare
    return _code_for(bracketed(node))


def replaced(old: BaseExpression, new: BaseExpression) -> BaseExpression:
    """Return `new` within the brackets that only grouped `old`, which may hold comments."""
    if isinstance(old, _NEED_BRACKETS) or new.lpar:
        return new
    return new.with_changes(lpar=old.lpar, rpar=old.rpar)


def surrounded(node: BaseExpression, before: str, after: str) -> BaseExpression:
    """Return one expression of the three, such as `f(node)` or `node.cache()`."""
    template = cst.parse_expression(f"{before}{_PLACEHOLDER}{after}")
    if isinstance(node, _TAKE_A_METHOD):
        return replaced(node, _filled(template, _without_brackets(node)))
    if not before or isinstance(node, _NEED_BRACKETS):
        node = bracketed(node)
    return _filled(template, node)


def _filled(template: BaseExpression, value: BaseExpression) -> BaseExpression:
    """Return the template with the value in the place of its placeholder."""

    class Filling(cst.CSTTransformer):
        def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> BaseExpression:
            return value if original_node.value == _PLACEHOLDER else updated_node

    return cast(BaseExpression, template.visit(Filling()))
