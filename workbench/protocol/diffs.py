"""Present the edits to a script and its modules as a diff that `patch` applies."""

import difflib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from workbench.capture.origins import Origins, encoding_of
from workbench.protocol.patch import Change, Patch


def diff(
    origins: Origins, old: Mapping[str, str], edited: Mapping[str, str], remarks: list[str]
) -> Patch:
    """Return the diff for the new texts in `edited`, and add any remark on it to `remarks`."""
    text = ""
    content = b""
    for file, new in edited.items():
        encoding = _encoding(origins, file)
        name = os.path.relpath(file, Path(origins.script or "").parent)
        path = _quoted(os.path.normpath(Path(origins.folder_as_named, name)))
        header = f"--- {path}\n+++ {path}\n"
        # `patch` takes a byte-order mark for a part of the first line.
        mark = "\ufeff" if encoding == "utf-8-sig" else ""
        hunks = _hunks(mark + old[file], mark + new)
        text += header + hunks
        content += os.fsencode(header) + _encoded(hunks, encoding.removesuffix("-sig"))
        if not (encoding.startswith("utf-8") or (header + hunks).isascii()):
            remarks.append(
                f"{name} is in {encoding}, and `patch` needs this diff in that encoding too."
            )
    return Patch(text, content)


def change_of(origins: Origins, file: str, old: str, new: str) -> Change:
    """Return both texts of a file in its own encoding."""
    encoding = _encoding(origins, file)
    return Change(_encoded(old, encoding), _encoded(new, encoding))


def _encoding(origins: Origins, file: str) -> str:
    if file in origins.encodings:
        return origins.encodings[file]
    # The snapshot knows no module that is imported after the training.
    return encoding_of(file) if Path(file).is_file() else "utf-8"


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
