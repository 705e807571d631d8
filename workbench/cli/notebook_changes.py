"""Turn a patch, which edits the Python that IPython makes of cells, into a changed notebook."""

import ast
import re
from pathlib import Path

from workbench.capture.origins import cell_label
from workbench.cli.notebook_file import Notebook
from workbench.compat.notebook import as_python, timed_prefix
from workbench.errors import BadValueError
from workbench.protocol.diffs import lines_of
from workbench.protocol.patch import Change, Patch
from workbench.protocol.snippets import Snippets

_WRITES_A_FILE = re.compile(r"\s*%%(?:writefile|file) +(?:(?:-a|--append) +)?(.+)\n")


def changes_for(notebook: Notebook, patch: Patch) -> dict[str, Change]:
    """Return the changes to the notebook and to its modules, by path."""
    changes = dict(patch.changes)
    cells = [name for name in patch.sources if name in notebook.cells]
    typed = {name: _retyped(name, notebook.cells[name], patch.sources[name]) for name in cells}
    # A module that a cell writes would lose its change at the next run.
    for file, change in patch.changes.items():
        for name, cell in notebook.cells.items():
            magic = _WRITES_A_FILE.match(cell)
            if magic and _is_the_file(magic[1], file, notebook):
                typed[name] = magic[0] + _rewritten_body(name, cell[magic.end() :], change)
                if not Path(file).exists() or Path(file).read_bytes() != change.old:
                    changes.pop(file, None)  # it is left from an earlier version, if it is there
    if typed:
        changes[str(notebook.path)] = Change(notebook.content, notebook.with_cells(typed))
    return changes


def _retyped(name: str, typed: str, checked: str) -> str:
    """Return the cell as it must be typed for IPython to run `checked`, with its magics."""
    old = as_python(typed)
    new = Snippets(old, checked, typed).cell()
    try:
        is_the_same = ast.dump(ast.parse(as_python(new))) == ast.dump(ast.parse(checked))
    except SyntaxError:
        is_the_same = False
    if not is_the_same or _timed_in_functions(new) > _timed_in_functions(typed):
        raise _cannot_be_typed(name)
    return new


def _timed_in_functions(typed: str) -> int:
    """Count the lines under `%time` in functions, where it cannot set a local variable."""
    python = as_python(typed)
    timed = [line for line in lines_of(typed) if timed_prefix(line)]
    statements = [as_python(line).strip() for line in timed]
    functions = [node for node in ast.walk(ast.parse(python)) if isinstance(node, ast.FunctionDef)]
    bodies = [ast.get_source_segment(python, function) or "" for function in functions]
    return sum(any(statement in body for body in bodies) for statement in statements)


def _is_the_file(named: str, file: str, notebook: Notebook) -> bool:
    path = Path(named.strip().strip("\"'")).expanduser()
    return (notebook.path.parent / path).resolve() == Path(file).resolve()


def _rewritten_body(name: str, body: str, change: Change) -> str:
    """Return what `%%writefile` must write. IPython ends it with a newline, if it has none."""
    ending = "" if body.endswith("\n") else "\n"
    if (body + ending).encode() != change.old:
        raise _cannot_be_typed(name)
    return change.new.decode().removesuffix(ending)


def _cannot_be_typed(name: str) -> BadValueError:
    return BadValueError(
        f"No file was changed, since {cell_label(name)}, with its magics, would not run the code"
        " that was checked. Make the change above by hand."
    )
