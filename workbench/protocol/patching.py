"""Make a `Patch` of the old and the new texts of the user's files and cells."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from workbench.capture.origins import Origins, cell_label
from workbench.compat.notebook import code_cells
from workbench.protocol.diffs import change_of, diff
from workbench.protocol.patch import Patch
from workbench.protocol.snippets import Snippets


def patch_between(
    origins: Origins,
    old: Mapping[str, str],
    new: Mapping[str, str],
    remarks: Iterable[str] = (),
    stand_in: str | None = None,
) -> Patch:
    """Return a diff for a script, and else lines to paste.

    Args:
        origins: Those of the workload.
        old: Whole texts by file or cell, as in `Origins.sources`: with their own line endings.
        new: Those that are to take their place.
        remarks: They become comments at the top.
        stand_in: If the user's call of fit was not found, the lines to paste in its place.
    """
    remarks = list(remarks)
    edited = {file: text for file, text in new.items() if text != old[file]}
    if origins.script in origins.sources and stand_in is None:
        patch = diff(origins, old, edited, remarks)
    else:
        snippets = [_snippets(origins, file, old[file], text) for file, text in edited.items()]
        patch = Patch(re.sub(r"\n+\Z", "\n", "".join(snippets) + (stand_in or "")))
    patch.sources = edited
    files = [file for file in edited if not cell_label(file)]
    patch.changes = {file: change_of(origins, file, old[file], edited[file]) for file in files}
    patch.has_stand_in = bool(stand_in)
    if not patch and not remarks:
        remarks.append("Nothing to change.")
    return patch.with_remarks(*dict.fromkeys(remarks))


def _snippets(origins: Origins, file: str, old: str, new: str) -> str:
    label = cell_label(file) or Path(file).name
    if origins.typed_cell and origins.fit and file == origins.fit.file:
        _magic, *lines = Snippets(old, new, f"%%workbench\n{origins.typed_cell}").whole()
        cell = "\n".join(lines).strip("\n")
        return f"# In the place of {label}:\n{cell}\n\n"
    return Snippets(old, new, _as_typed(origins, file)).each_change(label)


def _as_typed(origins: Origins, file: str) -> str | None:
    script = Path(origins.script or "")
    if file not in origins.typed and cell_label(file) and script.suffix.lower() == ".ipynb":
        return code_cells(script).get(file)  # the snapshot has no cell that follows the training
    return origins.typed.get(file)
