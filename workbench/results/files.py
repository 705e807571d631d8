"""Writing a file so that a failure leaves the old one whole."""

import contextlib
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from workbench.errors import BadValueError


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Return the path with `~` expanded, or raise an OSError if no file can be written there."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Name a file in it.")
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"The folder {target.parent} does not exist. Create it, or choose another path."
        )
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"You may not write in {target.parent}. Choose another path.")
    return target


def write_atomically(path: str | os.PathLike[str], text: str) -> Path:
    target = check_writable(path)
    if target.exists() and not target.is_file():  # such as /dev/stdout, which must not be replaced
        target.write_text(text, encoding="utf-8")
        return target
    with (
        replacing(target) as draft,
        draft.open("x", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.write(text)
    return target


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a temporary path with the target's ending.

    That file replaces the target if the block raises nothing.
    """
    real = target.resolve()
    draft = real.with_name(f".{uuid.uuid4().hex}.{real.name[-100:]}")
    try:
        yield draft
        with draft.open("r+b") as file:  # Windows syncs only what is open for writing
            os.fsync(file.fileno())
        if real.exists():
            shutil.copymode(real, draft)
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


def writable_folder(path: str | os.PathLike[str], content: str, argument: str) -> Path:
    """Return the folder, and create it if need be.

    `content` and `argument` name what goes there, and the option, in the error.
    """
    folder = Path(path).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(13, "Permission denied")
    except OSError as error:
        problem = f"{content} cannot be written into {folder} ({error.strerror})"
        raise BadValueError(f"{problem}. Choose another {argument}.") from None
    return folder


def unused_name(stem: str, ending: str = ".*") -> str:
    """Return the first of `stem`, `stem-2`, ... that no file has, alone or with this ending."""
    path = Path(stem)
    number = 1
    while path.exists() or any(path.parent.glob(glob.escape(path.name) + ending)):
        number += 1
        path = Path(f"{stem}-{number}")
    return str(path)


def report_ending(path: str | os.PathLike[str]) -> str:
    """Return the ending that chooses a report's format, and refuse one that cannot be written."""
    ending = Path(path).suffix.lower()
    if ending in {".pdf", ".docx", ".xlsx", ".json", ".png"}:
        raise BadValueError(
            f"A report is .html, .md or .csv, and not {ending}. For a PDF, print the HTML from a"
            " browser."
        )
    return ".md" if ending == ".markdown" else ending
