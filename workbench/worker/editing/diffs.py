"""Present the edits to a script and its modules as a diff that `patch` applies."""

import difflib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from workbench.capture.origins import Origins
from workbench.protocol.patch import Change, Patch
from workbench.worker.editing.source import Source


def diff(origins: Origins, edited: Mapping[Source, str], remarks: list[str]) -> Patch:
    """Return the diff for the new texts in `edited`, and add any remark on it to `remarks`."""
    text = ""
    content = b""
    changes = {}
    for source, new in edited.items():
        encoding = origins.encodings.get(source.file, "utf-8")
        name = os.path.relpath(source.file, Path(origins.script or "").parent)
        path = _quoted(os.path.normpath(Path(origins.folder_as_named, name)))
        header = f"--- {path}\n+++ {path}\n"
        # `patch` takes a byte-order mark for a part of the first line.
        mark = "\ufeff" if encoding == "utf-8-sig" else ""
        hunks = _hunks(mark + source.original, mark + new)
        text += header + hunks
        content += os.fsencode(header) + _encoded(hunks, encoding.removesuffix("-sig"))
        changes[source.file] = Change(_encoded(source.original, encoding), _encoded(new, encoding))
        if not (encoding.startswith("utf-8") or (header + hunks).isascii()):
            remarks.append(
                f"{name} is in {encoding}, and `patch` needs this diff in that encoding too."
            )
    return Patch(text, content, changes)


def _hunks(old: str, new: str) -> str:
    _, _, *lines = difflib.unified_diff(lines_of(old), lines_of(new), n=1)  # without its header
    no_newline = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + no_newline for line in lines)


def _encoded(text: str, encoding: str) -> bytes:
    return text.encode(encoding, "backslashreplace")


def _quoted(name: str) -> str:
    """Return a file's name for `patch`, which ends it at a space unless quotes or a tab mark it."""
    if re.search(r'^[ "]| $|[\t\n]', name):
        return json.dumps(name, ensure_ascii=False)
    return f"{name}\t" if " " in name else name


def lines_of(text: str) -> list[str]:
    """Split a text as Python's parser does, for which a form feed ends no line."""
    return [line.decode() for line in text.encode().splitlines(keepends=True)]
