"""What differs between IPython 7, which Colab has, and later ones; and what magics hide."""

import __future__

import ast
import asyncio
import contextlib
import linecache
import re
import sys
import types
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

# These magics only watch the code below them.
_WRAPPED_CELL = re.compile(r"\A\s*(%%(?:(?:time|workbench)\b.*|capture(?: +--\S+)* *))\n")
_TIMED_LINE = re.compile(r"^([ \t]*(?:[\w, ]+= *)?)%time +(?=\w)", re.MULTILINE)
_TRANSLATED = re.compile(r"get_ipython\(\)\.(run_line_magic|system|getoutput)\(")


class TimedAt(NamedTuple):
    """Where the code that `%time` or `%%time` ran stands.

    IPython compiles it apart, and keeps no source for it.
    """

    cell: int
    lines: int  # before it
    columns: int


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def unwrapped(cell: str) -> str:
    """Return the cell without the magics that only watch its code or hide its output.

    Each line keeps its number.
    """
    return _TIMED_LINE.sub(r"\1", _WRAPPED_CELL.sub(r"# \1\n", cell))


def as_python(cell: str) -> str:
    """Return the Python that runs for a typed cell."""
    from IPython.core.inputtransformer2 import TransformerManager

    return str(TransformerManager().transform_cell(unwrapped(cell)))


def timed_prefix(typed: str) -> tuple[str, str] | None:
    """Return what precedes the code on a line under `%time`: without the magic, and as typed."""
    match = _TIMED_LINE.match(typed)
    return (match[1].lstrip(), match[0].lstrip()) if match else None


def is_translated(line: str) -> bool:
    """Return whether this line of Python is what IPython makes of a `%` or `!` line."""
    return bool(_TRANSLATED.search(line))


def cell_name(notebook: Path, number: int) -> str:
    """Return the file name that a cell runs under. Its number counts the text cells too."""
    return f"<{notebook.name} cell {number}>"


def code_cells(notebook: Path) -> dict[str, str]:
    """Return the code cells by their names."""
    import nbformat

    cells = nbformat.reads(notebook.read_text(encoding="utf-8-sig"), as_version=4).cells
    numbered = enumerate(cells, 1)
    return {
        cell_name(notebook, number): cell.source
        for number, cell in numbered
        if cell.cell_type == "code"
    }


def compile_cell(tree: ast.Module, file: str, flags: int = 0) -> types.CodeType:
    """Compile as IPython does: `await` at the top level, and `from __future__` anywhere."""
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    rest = []
    for statement in tree.body:
        if isinstance(statement, ast.ImportFrom) and statement.module == "__future__":
            for alias in statement.names:
                flags |= getattr(getattr(__future__, alias.name, None), "compiler_flag", 0)
        else:
            rest.append(statement)
    code: types.CodeType = compile(ast.Module(rest, []), file, "exec", flags, dont_inherit=True)
    return code


def run_cell(shell: Any, tree: ast.Module, file: str) -> None:
    """Run a cell in the shell's namespace.

    Its `from __future__ import annotations` holds for later cells too.
    """
    annotations = __future__.annotations.compiler_flag
    code = compile_cell(tree, file, shell.compile.flags & annotations)
    shell.compile.flags |= code.co_flags & annotations
    awaitable = eval(code, shell.user_ns)
    if not awaitable:
        return
    # A magic cannot await, and a kernel's own loop stands still until it returns. So the cell gets
    # another loop. asyncio has no public way to run one from within another.
    running = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            loop.run_until_complete(awaitable)
    finally:
        asyncio._set_running_loop(running)


def running_cell() -> tuple[str, str]:
    """Return the id of the cell that runs, which JupyterLab sends, and of this run of it.

    Empty where there is none.
    """
    request = getattr(_shell(), "parent_header", None) or {}
    cell = request.get("metadata", {}).get("cellId", "")
    return cell, request.get("header", {}).get("msg_id", "")


def variable_holding(value: object) -> str:
    """Return a name by which a cell can refer to this object, such as `bench` or `_3`, if any."""
    names = [
        name
        for name, held in list(getattr(_shell(), "user_ns", {}).items())
        if held is value and name.strip("_")
    ]
    return min(names, key=lambda name: name.startswith("_"), default="")


def cell_history() -> list[str]:
    """Return the cells that this kernel has run, by their number, as Python."""
    cells = []
    for typed, parsed in _history():
        plain = unwrapped(typed)
        cells.append(parsed if plain == typed else _shell().transform_cell(plain))
    return cells


def typed_history() -> list[str]:
    """Return the cells that this kernel has run, by their number, as they were typed."""
    return [typed for typed, _ in _history()]


def _history() -> Iterable[tuple[str, str]]:
    """Return each cell as it was typed and as IPython parsed it; nothing outside IPython."""
    history = getattr(_shell(), "history_manager", None)
    if not history:
        return ()
    return zip(history.input_hist_raw, history.input_hist_parsed, strict=False)


def cell_number(file: str) -> int | None:
    """Return the number under which this kernel last ran the cell that was compiled as `file`."""
    shell = _shell()
    if not shell:
        return None
    if hasattr(shell.compile, "format_code_name"):
        named = shell.compile.format_code_name(file)
        return int(named[1].strip("In[]")) if named else None
    # IPython 7 does not know, so the cell is found by its text.
    text = "" if Path(file).exists() else "".join(linecache.getlines(file)).strip()
    numbers = (number for number, cell in enumerate(cell_history()) if cell.strip() == text)
    return max(numbers, default=None) if text else None


def timed_at(code: types.CodeType) -> TimedAt | None:
    """Return the latest cell that holds the code, if `%time` or `%%time` compiled it."""
    if not code.co_filename.startswith("<timed "):
        return None
    for number, raw in reversed(list(enumerate(typed_history()))):
        for text, lines, columns in _timed_parts(raw):
            with contextlib.suppress(SyntaxError):  # that cell never ran
                source = _shell().transform_cell(text)
                compiled = compile(source, "<cell>", "exec", dont_inherit=True)
                if any(_is_same(code, other) for other in with_nested(compiled)):
                    return TimedAt(number, lines, columns)
    return None


def _timed_parts(cell: str) -> Iterator[tuple[str, int, int]]:
    """Yield each timed text in the cell, with the lines and the columns before it."""
    cell = re.sub(r"\A\s*\n", "", cell)  # IPython counts from the first line that is not blank
    if wrapped := _WRAPPED_CELL.match(cell):
        body = re.sub(r"\A\s*\n", "", cell[wrapped.end() :])
        yield body, cell.count("\n") - body.count("\n"), 0
    for line in _TIMED_LINE.finditer(cell):
        yield cell[line.end() :].partition("\n")[0], cell.count("\n", 0, line.start()), len(line[1])


def with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield the code, and that of each function and class within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_nested(constant)


def _is_same(ran: types.CodeType, other: types.CodeType) -> bool:
    # IPython compiles a last expression apart from the rest.
    if ran.co_name == other.co_name == "<module>":
        return set(ran.co_names) <= set(other.co_names)
    traits = attrgetter("co_name", "co_firstlineno", "co_names", "co_consts", "co_linetable")
    return traits(ran) == traits(other)
