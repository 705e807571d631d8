"""Comments, and the gaps between the parts of an expression."""

from collections.abc import Iterator

import libcst as cst

Gap = cst.BaseParenthesizableWhitespace
LineBreak = cst.ParenthesizedWhitespace  # a gap over several lines, which may hold comments
NO_GAP = cst.SimpleWhitespace("")
SPACE = cst.SimpleWhitespace(" ")


def comments_in(node: cst.CSTNode, with_blocks: bool = False) -> Iterator[str]:
    """Yield the comments of a node. Those in the blocks of a statement count only if asked for."""
    if isinstance(node, cst.Comment):
        yield node.value
    for child in node.children:
        if with_blocks or not isinstance(child, cst.BaseSuite):
            yield from comments_in(child, with_blocks)


def comment_line(text: str) -> cst.EmptyLine:
    return cst.EmptyLine(comment=cst.Comment(text))


def without_comments(gap: LineBreak) -> LineBreak:
    return gap.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())


def joined_gaps(first: Gap, second: Gap) -> Gap:
    """Return the gap that is left when the code between two goes. It has the comments of both."""
    if not isinstance(first, LineBreak):
        return second
    if not isinstance(second, LineBreak):
        return first if any(comments_in(first)) else second
    lines = list(first.empty_lines)
    if second.first_line.comment:
        lines.append(cst.EmptyLine(first.indent, first.last_line, second.first_line.comment))
    return second.with_changes(
        first_line=first.first_line, empty_lines=[*lines, *second.empty_lines]
    )
