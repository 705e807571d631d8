"""Make, extend and replace expressions, with the brackets that they need."""

import libcst as cst

_HOLE = "__edited__"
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
_NEED_BRACKETS = (cst.Tuple, cst.GeneratorExp, cst.NamedExpr, cst.Yield)
_PLAIN = cst.Module([])


def parsed(code: str) -> cst.BaseExpression:
    return cst.parse_expression(code)


def without_brackets(node: cst.BaseExpression) -> cst.BaseExpression:
    if isinstance(node, _NEED_BRACKETS):
        return node
    return node.with_changes(lpar=(), rpar=())


def bracketed(node: cst.BaseExpression) -> cst.BaseExpression:
    if node.lpar:
        return node
    return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def code_of(node: cst.BaseExpression) -> str:
    """Return code that is valid on its own, though the node may have been spread over lines within a call."""
    if isinstance(node, _NEED_BRACKETS):
        return _PLAIN.code_for_node(bracketed(node))
    bare = _PLAIN.code_for_node(without_brackets(node))
    try:
        parsed(bare)
    except cst.ParserSyntaxError:
        return _PLAIN.code_for_node(bracketed(node))
    return bare


def replaced(old: cst.BaseExpression, new: cst.BaseExpression) -> cst.BaseExpression:
    """Brackets that only group stay, and with them their comments."""
    if isinstance(old, _NEED_BRACKETS) or new.lpar:
        return new
    return new.with_changes(lpar=old.lpar, rpar=old.rpar)


def surrounded(node: cst.BaseExpression, before: str, after: str) -> cst.BaseExpression:
    """Return `before`, the node and `after` as one expression, such as `f(node)` or `node.cache()`."""
    template = parsed(f"{before}{_HOLE}{after}")
    if isinstance(node, _TAKE_A_METHOD):
        return replaced(node, _filled(template, without_brackets(node)))
    needs_brackets = not before or isinstance(node, _NEED_BRACKETS)
    return _filled(template, bracketed(node) if needs_brackets else node)


def _filled(template: cst.BaseExpression, value: cst.BaseExpression) -> cst.BaseExpression:
    class Filling(cst.CSTTransformer):
        def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.BaseExpression:
            return value if original_node.value == _HOLE else updated_node

    filled = template.visit(Filling())
    assert isinstance(filled, cst.BaseExpression)
    return filled
