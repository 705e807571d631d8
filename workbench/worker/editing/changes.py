"""The edits to one source, as plain records. `concrete/` carries them out."""

import ast
import enum
from collections import defaultdict
from dataclasses import dataclass, field


class Rank(enum.IntEnum):
    """The order of the statements that are inserted at one place."""

    IMPORT = 0
    STARTUP = 1
    ORDINARY = 2  # only these go into a `with` block that begins there


@dataclass(frozen=True)
class Insertion:
    """New statements."""

    code: str
    rank: Rank = Rank.ORDINARY
    # If `code` is a function: the first of the user's statements that move into its body.
    body_from: ast.stmt | None = None


@dataclass
class ExpressionChange:
    """The edits to one expression. They take effect in the order of these fields."""

    first_arguments: list[str] = field(default_factory=list)
    # The arguments that take the place of each old one, which is known by its value.
    rewritten_arguments: dict[ast.expr, list[str]] = field(default_factory=dict)
    added_arguments: dict[str, str] = field(default_factory=dict)
    is_method_removed: bool = False
    replacement: str | None = None
    merged_keys: dict[str, str] = field(default_factory=dict)  # into a dictionary that follows `**`
    # The code before and after it, innermost first.
    surroundings: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Span:
    """New code for the statements of one block, from the one with this record to `last`."""

    last: ast.stmt
    code: str


@dataclass
class StatementChange:
    """The edits to one statement, or to the span that begins with it."""

    before: list[Insertion] = field(default_factory=list)
    after: list[Insertion] = field(default_factory=list)
    decorators: list[str] = field(default_factory=list)
    replacement: Span | None = None
    is_moved: bool = False  # the replaced statements become the body of an inserted function
    header: Span | None = None  # such as `with scope:`, under which the statements go


class Changes:
    """The edits to a source, by the nodes of Python's tree."""

    def __init__(self) -> None:
        self.expressions = defaultdict[ast.expr, ExpressionChange](ExpressionChange)
        self.statements = defaultdict[ast.stmt, StatementChange](StatementChange)

    def __bool__(self) -> bool:
        return bool(self.expressions or self.statements)
