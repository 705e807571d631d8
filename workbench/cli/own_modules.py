"""Find the modules beside a script that it imports, without running it."""

import ast
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path


def own_modules(texts: Iterable[str | bytes], folder: Path) -> list[Path]:
    """Return the files in and below `folder` that the texts import, and those that these do."""
    found: list[Path] = []
    waiting = [file for text in texts for file in _imported(text, folder, folder)]
    while waiting:
        file = waiting.pop()
        if file not in found:
            found.append(file)
            waiting += _imported(file.read_bytes(), folder, file.parent)
    return found


def _imported(text: str | bytes, root: Path, package: Path) -> Iterator[Path]:
    nodes: Iterable[ast.AST] = ()
    with contextlib.suppress(SyntaxError, ValueError):  # running it will say so, if it does run
        nodes = ast.walk(ast.parse(text))
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name, root)
        elif isinstance(node, ast.ImportFrom):
            starts = [root, package, *package.parents]  # by the number of leading dots
            start = starts[min(node.level, len(starts) - 1)]
            for alias in node.names:
                yield from _files_of(f"{node.module or ''}.{alias.name}", start)


def _files_of(dotted_name: str, folder: Path) -> Iterator[Path]:
    for name in filter(None, dotted_name.split(".")):
        yield from filter(Path.is_file, (folder / f"{name}.py", folder / name / "__init__.py"))
        folder /= name
