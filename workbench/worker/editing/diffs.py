"""The changes to a file, as a diff that `patch` applies."""

import difflib
import json
import os
import re

from workbench.protocol.patch import Change, Patch


def diff(file: str, old: str, new: str, name: str, encoding: str) -> Patch:
    """`name` is what the diff calls the file."""
    mark = "\ufeff" if encoding == "utf-8-sig" else ""
    lines = list(difflib.unified_diff(lines_of(mark + old), lines_of(mark + new), n=1))[2:]
    body = "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )
    header = f"--- {_as_patch_reads(name)}\n+++ {_as_patch_reads(name)}\n"
    content = body.encode(encoding.removesuffix("-sig"), "backslashreplace")
    change = Change(
        old.encode(encoding, "backslashreplace"), new.encode(encoding, "backslashreplace")
    )
    return Patch(header + body, os.fsencode(header) + content, {file: change})


def _as_patch_reads(name: str) -> str:
    """`patch` ends a name at the first space, unless a tab follows it or it is quoted."""
    if re.search(r'^[ "]| $|[\t\n]', name):
        return json.dumps(name, ensure_ascii=False)
    return f"{name}\t" if " " in name else name


def lines_of(text: str) -> list[str]:
    """Split as Python does: a form feed ends no line."""
    return [line.decode() for line in text.encode().splitlines(keepends=True)]
