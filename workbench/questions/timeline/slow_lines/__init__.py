"""Name the usual cause of a line that the profiler found slow, and say what to write instead.

`growing`, `files` and `rows` each know one family of causes. `collecting` makes the only edit.
"""

from collections.abc import Collection, Iterable

from workbench.questions.timeline.slow_lines import files, growing, rows
from workbench.questions.timeline.slow_lines.cause import Cause
from workbench.questions.timeline.slow_lines.syntax import Code

__all__ = ["Cause", "cause_of"]

# A loop over rows comes last, since any of the others may stand in its body.
_RECOGNISERS = (
    growing.grown_in_a_loop,
    files.decoded_one_by_one,
    rows.row_wise_apply,
    rows.loop_over_iterrows,
    rows.indexed_row_by_row,
)


def cause_of(
    text: str, line: int, called: Collection[str], earlier: Iterable[str] = ()
) -> Cause | None:
    """Return why a line is slow, or None if it has none of the usual causes.

    Args:
        text: A file, or the Python that IPython has made of a cell.
        line: The slow line's number, from 1.
        called: The library functions that the line was seen to call, such as "numpy.append".
        earlier: The cells that ran before this one.
    """
    code = Code(text, earlier)
    causes = (recognise(code, line, called) for recognise in _RECOGNISERS)
    return next(filter(None, causes), None)
