"""Where in the user's source the model, its layers and the pipeline's stages were made."""

import ast
import functools
import inspect
import io
import linecache
import re
import sys
import sysconfig
import threading
import tokenize
import traceback
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from workbench.compat.interfaces import LayerLike
from workbench.compat.notebook import cell_history, cell_number, timed_at
from workbench.errors import place_text

_PACKAGE = Path(__file__).parents[1]
# This follows a file's name in the code of a function that was made of a loop's lines.
EXTRACT = " [loop]"

# File -> "cell 4", for the cells of the kernel that took the snapshot.
cell_labels: dict[str, str] = {}
cell_sources: dict[str, str] = {}  # by file, likewise
_LONGEST_QUOTE = 60

Line = tuple[str, int]  # a file or a cell, and a line's number in it


@dataclass(frozen=True)
class Site:
    """The place of a call in the source.

    `end` identifies it, since no two calls end at the same place.
    """

    file: str
    line: int
    end: tuple[int, int]  # line, and column in bytes


Stack = tuple[Site, ...]  # the user's calls that were running, outermost first


@dataclass(frozen=True)
class LoopLines:
    """The parts of a loop in the user's source. `Origins.fit` is its header."""

    data: Site | None  # the expression that gives the dataset
    # The calls of the functions that update variables; none if the body does that itself.
    calls: tuple[Site, ...] = ()
    # Without such calls, where the first and the last of the updating statements start.
    span: tuple[tuple[int, int], tuple[int, int]] | None = None
    parameters: tuple[str, ...] = ()  # of the function that those statements would make
    results: tuple[str, ...] = ()
    # The start and end of each expression in them that picks a batch -> the parameter that gets it.
    selections: dict[tuple[tuple[int, int], tuple[int, int]], str] = field(default_factory=dict)
    prints: tuple[tuple[int, int], ...] = ()  # the starts of those in them that are to follow it


class FoundLoop(NamedTuple):
    """The training loop at which the user's code was stopped."""

    header: Site
    lines: LoopLines
    node: ast.stmt


@dataclass
class Origins:
    sources: dict[str, str] = field(default_factory=dict)
    # Cells among them that may be out of date: only their names are read.
    background: frozenset[str] = frozenset()
    # The files of the user's modules among them, by name.
    modules: dict[str, str] = field(default_factory=dict)
    # The cells among them as they were typed, with their magics.
    typed: dict[str, str] = field(default_factory=dict)
    command_line: tuple[str, ...] = ()  # the script's arguments
    # File -> "cell 4", which only the kernel can tell.
    cells: dict[str, str] = field(default_factory=dict)
    encodings: dict[str, str] = field(default_factory=dict)  # of those sources that are files
    unread: str = ""  # the error that ended the reading of the sources, if one did
    script: str | None = None  # the file that `from_script` ran
    folder_as_named: str = ""  # the script's, as diffs are to name it
    fit: Site | None = None  # the call of fit, or of Workbench
    compile: Stack = ()
    # The calls that made each layer and the model, by its name; oldest first.
    layers: dict[str, Stack] = field(default_factory=dict)
    trained: bool = False  # the model had a training function already
    keras: str = "keras"  # or "tf_keras" or "tf.keras", for Keras 2
    loop: LoopLines | None = None
    typed_cell: str = ""  # the cell of `fit` as it was typed, if `%%workbench` ran it


@functools.cache
def is_users(file: str) -> bool:
    if file.startswith(str(_PACKAGE / "examples")):
        return True
    libraries = (sysconfig.get_path("stdlib"), f"{_PACKAGE}/", "<frozen", "<string")
    is_installed = re.search(r"(site|dist)-packages|__autograph_generated", file)
    return not (file.startswith(libraries) or is_installed)


def users_calls(frame: types.FrameType | None) -> list[types.FrameType]:
    """Return the user's frames among this one and its callers, outermost first."""
    frames = traceback.walk_stack(frame)
    return [each for each, _ in frames if is_users(each.f_code.co_filename)][::-1]


def running_lines() -> tuple[Line, ...]:
    """Return the user's lines that are running in the main thread, outermost first."""
    innermost = sys._current_frames()[threading.main_thread().ident or 0]  # noqa: SLF001
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in users_calls(innermost))


def cell_label(file: str) -> str | None:
    """Return "cell 4" or "a cell" if the file is a notebook's cell."""
    file = file.removesuffix(EXTRACT)
    # `script.py` and `reading.py` name cells in this way.
    if match := re.fullmatch(r"<.* (cell \d+)>", file):
        return match[1]
    number = cell_number(file)
    if number is not None:
        return f"cell {number}"
    if file in cell_labels:
        return cell_labels[file]
    if file in linecache.cache and not Path(file).exists():
        return "a cell"
    return None


def line_of(*sites: Site | None) -> Line | None:
    """Return the file and line of the first site that is known."""
    return next(((site.file, site.line) for site in sites if site), None)


def position(where: Line | None) -> dict[str, Any]:
    """Return the fields of a record that has a place, such as a Finding."""
    if not where:
        return {}
    file, line = where
    if label := cell_label(file):
        return {"file": label, "line": line, "quote": _quote(file, line)}
    return {"file": file.removesuffix(EXTRACT), "line": line}


def place(file: str, line: int) -> str:
    """Return `train.py:19`, or `cell 4, line 2` with the line's text, which finds the cell."""
    return place_text(**position((file, line)))


def quoted_place(file: str, line: int) -> str:
    """Return the place with the line's text, also in a file."""
    return place_text(cell_label(file) or file.removesuffix(EXTRACT), line, _quote(file, line))


def _quote(file: str, line: int) -> str:
    file = file.removesuffix(EXTRACT)
    lines = linecache.getlines(file) or cell_sources.get(file, "").split("\n")
    # A backtick would mark code in a message.
    text = "".join(lines[line - 1 : line]).strip().replace("`", "'")
    return text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE - 1]}…"


def encoding_of(file: str) -> str:
    with tokenize.open(file) as opened:
        return opened.encoding


def register_source(file: str, text: str) -> None:
    """Make `text` what tracebacks and AutoGraph read for `file`, which need not exist."""
    lines = io.StringIO(text, newline="").readlines()  # `splitlines` also splits at a form feed
    linecache.cache[file] = (len(text), None, lines, file)  # without a time, it is never reloaded


def in_its_cell(code: types.CodeType) -> types.CodeType:
    """Return the code with the file and lines of its cell, if `%time` or `%%time` compiled it."""
    at = timed_at(code)
    if not at:
        return code
    file = f"<notebook cell {at.cell}>"
    register_source(file, cell_history()[at.cell])
    return _moved(code, file, at.lines)


def _moved(code: types.CodeType, file: str, lines: int) -> types.CodeType:
    constants = tuple(
        _moved(each, file, lines) if isinstance(each, types.CodeType) else each
        for each in code.co_consts
    )
    first = code.co_firstlineno + lines
    return code.replace(co_filename=file, co_firstlineno=first, co_consts=constants)


def source_text(file: str) -> str:
    """Return the text of a file or cell, with its own line endings so that a diff applies."""
    if not cell_label(file) and Path(file).is_file():
        text = Path(file).read_bytes().decode(encoding_of(file))
        if file not in linecache.cache or text.splitlines() == _cached(file).splitlines():
            return text
    return _cached(file)


def _cached(file: str) -> str:
    return "".join(linecache.getlines(file))


def imported_modules(sources: Iterable[str]) -> dict[str, str]:
    """Return the files of the user's loaded modules that these texts name, such as `config.py`."""
    words = set(re.findall(r"\w+", "\n".join(sources)))
    files = {}
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[2] in words and name != "__main__":
            # `getattr` would load a lazy module.
            file = str(inspect.getattr_static(module, "__file__", ""))
            if file.endswith(".py") and is_users(file) and Path(file).is_file():
                files[name] = file
    return files


def definition(function: Any) -> Line | None:
    """Return where a function, or what a callable object runs, is defined, if by the user."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "python_function", function)
    candidates = (function, getattr(function, "call", None), type(function).__call__)
    for candidate in filter(callable, candidates):
        code = getattr(inspect.unwrap(candidate), "__code__", None)
        if code and is_users(code.co_filename):
            return code.co_filename, code.co_firstlineno
    return None


def layer_location(layer: LayerLike, origins: Origins) -> Line | None:
    """Return where the layer was made, or else where its class defines `call`."""
    stack = origins.layers.get(name_of(layer), ())
    return line_of(*reversed(stack)) or definition(getattr(type(layer), "call", None))


def name_of(layer: LayerLike) -> str:
    """Return the name of a layer, even of one whose __init__ has failed."""
    return str(vars(layer).get("name") or vars(layer).get("_name", ""))
