"""One file or cell, and edits to it that leave every other byte alone."""

import ast
import difflib
import functools
import itertools
import json
import os
import re
from dataclasses import dataclass

from workbench.capture.origins import Site
from workbench.capture.reading import argument, end_of
from workbench.protocol.patch import Change, Patch


@dataclass(frozen=True)
class Hunk:
    first: int  # the lines that it replaces, from 1; `last` is `first - 1` for an insertion
    last: int
    lines: list[str]


class Source:
    """Offsets count bytes of UTF-8, as Python's syntax tree does."""

    def __init__(self, file: str, text: str) -> None:
        self.file, self.tree = file, ast.parse(text)
        self._old = text.encode()
        self._starts = [0, *itertools.accumulate(map(len, self._old.splitlines(keepends=True)))]
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._edits: dict[tuple[int, int, str], None] = {}  # a helper's line can make several stages

    def start(self, node: ast.expr | ast.stmt) -> int:
        return self._starts[node.lineno - 1] + node.col_offset

    def end(self, node: ast.expr | ast.stmt) -> int:
        return self._starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)

    def text(self, node: ast.expr) -> str:
        return self._old[self.start(node) : self.end(node)].decode()

    @functools.cached_property
    def names(self) -> set[str]:
        """Every name that it uses or defines."""
        nodes = list(ast.walk(self.tree))
        return {name for node in nodes for key in ("id", "name", "asname") if (name := getattr(node, key, None))}

    def calls(self) -> list[ast.Call]:
        return [node for node in ast.walk(self.tree) if isinstance(node, ast.Call)]

    def call_at(self, site: Site) -> ast.Call | None:
        return next((call for call in self.calls() if (call.end_lineno, call.end_col_offset) == site.end), None)

    def statements_around(self, position: tuple[int, int]) -> list[ast.stmt]:
        """The statements that contain a line and column, outermost first."""
        statements = (node for node in ast.walk(self.tree) if isinstance(node, ast.stmt))
        around = [node for node in statements if (node.lineno, node.col_offset) < position <= end_of(node)]
        return sorted(around, key=self.start)

    def _edit(self, start: int, end: int, text: str) -> None:
        self._edits[start, end, text.replace("\n", self._newline)] = None

    def replace(self, node: ast.expr, text: str) -> None:
        self._edit(self.start(node), self.end(node), text)

    def replace_whole(self, node: ast.expr, text: str) -> None:
        """Replace the node and the edits within it, which `current` shows."""
        self._overwrite(self.start(node), self.end(node), text)

    def block(self, first: ast.stmt, last: ast.stmt) -> str:
        """These statements and those between them, with the first one's indentation."""
        margin = self.indentation(first).ljust(first.col_offset)
        return margin + self._old[self.start(first) : self.end(last)].decode().replace(self._newline, "\n")

    def replace_block(self, first: ast.stmt, last: ast.stmt, text: str) -> None:
        self._overwrite(self.start(first), self.end(last), text)

    def _overwrite(self, start: int, end: int, text: str) -> None:
        for edit in self._within(start, end):
            del self._edits[edit]
        self._edit(start, end, text.replace(self._newline, "\n"))

    def _within(self, start: int, end: int) -> list[tuple[int, int, str]]:
        """An insertion at either end belongs to what is around it."""
        return [edit for edit in self._edits if start <= edit[0] < end and start < edit[1] <= end]

    def current(self, node: ast.expr) -> str:
        """The node's text with the edits so far."""
        return self._applied(self._within(self.start(node), self.end(node)), self.start(node), self.end(node))

    def append(self, node: ast.expr, text: str) -> None:
        if not isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript):
            self._edit(self.start(node), self.start(node), "(")
            text = f"){text}"
        self._edit(self.end(node), self.end(node), text)

    def surround(self, node: ast.expr, before: str, after: str) -> None:
        self._edit(self.start(node), self.start(node), before)
        self._edit(self.end(node), self.end(node), after)

    def remove_method(self, call: ast.Call) -> None:
        dot = self._old.rindex(b".", 0, self.end(call.func))
        line_start, end = self._old.rfind(b"\n", 0, dot) + 1, self.end(call)
        rest = re.match(rb"\r?\n", self._old[end:])
        continued = self._old[:line_start].rstrip(b"\r\n").endswith(b"\\")
        if rest and not self._old[line_start:dot].strip() and not continued:  # it has a line to itself
            dot, end = line_start, end + rest.end()
        self._overwrite(dot, end, "")

    def set_argument(self, call: ast.Call, name: str, position: int | None, value: str) -> None:
        if (given := argument(call, name, position)) is not None:
            self.replace(given, value)
            return
        closing = self.end(call) - 1
        last = max((self.end(part) for part in [*call.args, *(k.value for k in call.keywords)]), default=None)
        # After the last argument and any brackets around it, but before a trailing comma or comment.
        at = closing if last is None else last + len(re.split(rb"\s*(?:[,#]|\Z)", self._old[last:closing])[0])
        first = last is None and not any(start == at for start, _, text in self._edits if f"{name}=" not in text)
        self._edit(at, at, f"{'' if first else ', '}{name}={value}")

    def indentation(self, statement: ast.stmt) -> str:
        line = self._old[self._starts[statement.lineno - 1] : self.start(statement)].decode()
        return line[: len(line) - len(line.lstrip())]

    def insert_before(self, statement: ast.stmt, lines: list[str]) -> None:
        indentation = self.indentation(statement)
        if statement.col_offset > len(indentation):  # after a `;` or a `:`
            self._edit(self.start(statement), self.start(statement), "".join(f"{line}; " for line in lines))
            return
        first = min([statement.lineno, *(part.lineno for part in getattr(statement, "decorator_list", []))])
        self.insert_at_line(first, [indentation + line if line else "" for line in lines])

    def insert_at_line(self, number: int, lines: list[str]) -> None:
        at = self._starts[min(number, len(self._starts)) - 1]
        missing_newline = "\n" if at == len(self._old) and not self._old.endswith(b"\n") else ""
        self._edit(at, at, missing_newline + "".join(f"{line}\n" for line in lines))

    def wrap(self, first: ast.stmt, last: ast.stmt, header: str) -> None:
        """Put these statements of one block, and those between them, under `header`."""
        self.insert_before(first, [header])
        step = "\t" if "\t" in self.indentation(first) else "    "
        for number in range(first.lineno, (last.end_lineno or 0) + 1):
            if self._old[self._starts[number - 1] : self._starts[number]].strip():
                self._edits[self._starts[number - 1], self._starts[number - 1], step] = None

    def edited(self) -> str:
        return self._applied(list(self._edits), 0, len(self._old))

    def _applied(self, edits: list[tuple[int, int, str]], done: int, last: int) -> str:
        parts = []
        # At one place, whole lines come before indentation, and otherwise the order of the edits holds.
        for start, end, text in sorted(edits, key=lambda edit: (edit[0], edit[1], edit[2].isspace())):
            parts += [self._old[done : max(done, start)].decode(), text]
            done = max(done, end)
        return "".join(parts) + self._old[done:last].decode()

    def diff(self, name: str, encoding: str) -> Patch:
        mark = "\ufeff" if encoding == "utf-8-sig" else ""
        old, new = (_lines(mark + text) for text in (self._old.decode(), self.edited()))
        lines = list(difflib.unified_diff(old, new, n=1))[2:]
        body = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
        header = f"--- {_as_patch_reads(name)}\n+++ {_as_patch_reads(name)}\n" if body else ""
        content = body.encode(encoding.removesuffix("-sig"), "backslashreplace")
        versions = tuple(text.encode(encoding, "backslashreplace") for text in (self._old.decode(), self.edited()))
        return Patch(header + body, os.fsencode(header) + content, {self.file: Change(*versions)} if body else {})

    def hunks(self) -> list[Hunk]:
        """The changes as whole statements, so that each can be pasted."""
        old, new = ([line.rstrip("\r\n") for line in _lines(text)] for text in (self._old.decode(), self.edited()))
        simple = [node for node in ast.walk(self.tree) if isinstance(node, ast.stmt) and not hasattr(node, "body")]
        spans: list[list[int]] = []
        for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
            if tag == "equal":
                continue
            before = max([start - n.lineno + 1 for n in simple if n.lineno <= start < (n.end_lineno or 0)], default=0)
            after = max([(n.end_lineno or 0) - end for n in simple if n.lineno <= end < (n.end_lineno or 0)], default=0)
            if spans and start - before < spans[-1][1]:
                spans[-1][1], spans[-1][3] = end + after, new_end + after
            else:
                spans.append([start - before, end + after, new_start - before, new_end + after])
        return [Hunk(start + 1, end, new[new_start:new_end]) for start, end, new_start, new_end in spans]


def _as_patch_reads(name: str) -> str:
    """`patch` ends a name at the first space, unless a tab follows it or it is quoted."""
    if re.search(r'^[ "]| $|[\t\n]', name):
        return json.dumps(name, ensure_ascii=False)
    return f"{name}\t" if " " in name else name


def _lines(text: str) -> list[str]:
    """Split as Python does: a form feed ends no line."""
    return [line.decode() for line in text.encode().splitlines(keepends=True)]
