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
    code: str
    rank: Rank = Rank.ORDINARY
    # `code` is a function, whose body begins with the block that starts there.
    body_from: ast.stmt | None = None


@dataclass
class ExpressionChange:
    """Its parts take effect in this order."""

    first_arguments: list[str] = field(default_factory=list)
    # By the argument's value.
    rewritten_arguments: dict[ast.expr, list[str]] = field(default_factory=dict)
    added_arguments: dict[str, str] = field(default_factory=dict)
    is_method_removed: bool = False
    replacement: str | None = None
    merged_keys: dict[str, str] = field(default_factory=dict)  # into a dictionary that follows `**`
    # The code before and after it, innermost first.
    surroundings: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Span:
    """The statements of one block, from the one that holds this record to `last`."""

    last: ast.stmt
    code: str


@dataclass
class StatementChange:
    before: list[Insertion] = field(default_factory=list)
    after: list[Insertion] = field(default_factory=list)
    decorators: list[str] = field(default_factory=list)
    replacement: Span | None = None
    is_moved: bool = False  # the replaced statements become the body of an inserted function
    header: Span | None = None  # of the block that the statements go into


@dataclass
class Changes:
    expressions: defaultdict[ast.expr, ExpressionChange] = field(
        default_factory=lambda: defaultdict(ExpressionChange)
    )
    statements: defaultdict[ast.stmt, StatementChange] = field(
        default_factory=lambda: defaultdict(StatementChange)
    )

    def __bool__(self) -> bool:
        return bool(self.expressions or self.statements)
