"""Where in the user's source the model, its layers and the pipeline's stages were made."""

import functools
import inspect
import linecache
import re
import sys
import sysconfig
import tokenize
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.compat.interfaces import LayerLike
from workbench.compat.notebook import cell_history, cell_number, timed_at

_PACKAGE = Path(__file__).parents[1]
# After a file's name: lines of a loop in it, made into a function without moving them.
EXTRACT = " [loop]"

# File -> "cell 4", for the cells of the kernel that took the snapshot.
cell_labels: dict[str, str] = {}
cell_sources: dict[str, str] = {}  # by file, likewise
_LONGEST_QUOTE = 60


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
    # Of the functions that update variables; none if the body does that itself.
    calls: tuple[Site, ...] = ()
    # Else where its first and last statement start.
    span: tuple[tuple[int, int], tuple[int, int]] | None = None
    parameters: tuple[str, ...] = ()  # of the function that those statements would make
    results: tuple[str, ...] = ()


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
    # By name, the model's own included; oldest first.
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
    return not (
        file.startswith(libraries) or re.search(r"(site|dist)-packages|__autograph_generated", file)
    )


def cell_label(file: str) -> str | None:
    file = file.removesuffix(EXTRACT)
    # As `script.py` and `reading.py` name cells.
    if match := re.fullmatch(r"<.* (cell \d+)>", file):
        return match[1]
    if (number := cell_number(file)) is not None:
        return f"cell {number}"
    return cell_labels.get(file) or (
        "a cell" if file in linecache.cache and not Path(file).exists() else None
    )


def line_of(*sites: Site | None) -> tuple[str, int] | None:
    """The file and line of the first site that is known."""
    return next(((site.file, site.line) for site in sites if site), None)


def position(where: tuple[str, int] | None) -> dict[str, Any]:
    """Return the fields of a record that has a place, such as a Finding."""
    if not where:
        return {}
    file, line = where
    if label := cell_label(file):
        return {"file": label, "line": line, "quote": _quote(file, line)}
    return {"file": file.removesuffix(EXTRACT), "line": line}


def place(file: str, line: int) -> str:
    """Return `train.py:19`, or `cell 4, line 2` with the line's text, by which the cell can be found."""
    if label := cell_label(file):
        return _with_quote(f"{label}, line {line}", file, line)
    return f"{Path(file.removesuffix(EXTRACT)).name}:{line}"


def quoted_place(file: str, line: int) -> str:
    """Return the place with the line's text, also in a file."""
    return place(file, line) if cell_label(file) else _with_quote(place(file, line), file, line)


def _with_quote(where: str, file: str, line: int) -> str:
    quote = _quote(file, line)
    return f'{where}, "{quote}"' if quote else where


def _quote(file: str, line: int) -> str:
    file = file.removesuffix(EXTRACT)
    lines = linecache.getlines(file) or cell_sources.get(file, "").split("\n")
    # Which would mark code in a message.
    text = "".join(lines[line - 1 : line]).strip().replace("`", "'")
    return text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE - 1]}…"


def encoding_of(file: str) -> str:
    with tokenize.open(file) as opened:
        return opened.encoding


def register_source(file: str, text: str) -> None:
    """Make `text` what tracebacks and AutoGraph read for `file`, which need not exist."""
    # Without a modification time, linecache never reloads it.
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)


def in_its_cell(code: types.CodeType) -> types.CodeType:
    """The code with the file and the lines of its cell, if `%time` or `%%time` compiled it under a name of its own."""
    if not (at := timed_at(code)):
        return code
    file, text = f"<notebook cell {at.cell}>", cell_history()[at.cell]
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)

    def moved(part: Any) -> Any:
        if not isinstance(part, types.CodeType):
            return part
        constants = tuple(map(moved, part.co_consts))
        return part.replace(
            co_filename=file, co_firstlineno=part.co_firstlineno + at.lines, co_consts=constants
        )

    moved_code: types.CodeType = moved(code)
    return moved_code


def source_text(file: str) -> str:
    """The text of a file or cell, with its original line endings so that a diff against it applies."""
    if not cell_label(file) and Path(file).is_file():
        text = Path(file).read_bytes().decode(encoding_of(file))
        if (
            file not in linecache.cache
            or text.splitlines() == "".join(linecache.getlines(file)).splitlines()
        ):
            return text
    return "".join(linecache.getlines(file))


def imported_modules(sources: Iterable[str]) -> dict[str, str]:
    """Return the files of the user's loaded modules that these texts name, such as a `config.py`."""
    words = {word for text in sources for word in re.findall(r"\w+", text)}
    named = [
        name
        for name in list(sys.modules)
        if name.rpartition(".")[2] in words and name != "__main__"
    ]
    # A lazy module would be loaded by `getattr`.
    files = {name: inspect.getattr_static(sys.modules[name], "__file__", None) for name in named}
    python = {
        name: file for name, file in files.items() if isinstance(file, str) and file.endswith(".py")
    }
    return {name: file for name, file in python.items() if is_users(file) and Path(file).is_file()}


def definition(function: Any) -> tuple[str, int] | None:
    """The file and line of a function, or of what a callable object runs, if that is the user's."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "python_function", function)
    for candidate in (
        function,
        getattr(function, "call", None),
        getattr(type(function), "__call__", None),
    ):  # noqa: B004
        code = getattr(inspect.unwrap(candidate), "__code__", None) if callable(candidate) else None
        if code and is_users(code.co_filename):
            return code.co_filename, code.co_firstlineno
    return None


def layer_location(layer: LayerLike, origins: Origins) -> tuple[str, int] | None:
    """Where the layer was made, or else where its class defines `call`."""
    stack = origins.layers.get(name_of(layer))
    return (
        (stack[-1].file, stack[-1].line)
        if stack
        else definition(getattr(type(layer), "call", None))
    )


def name_of(layer: LayerLike) -> str:
    """Also of a layer whose __init__ has failed."""
    return str(vars(layer).get("name") or vars(layer).get("_name", ""))
