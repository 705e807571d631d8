"""Writing a file so that a failure leaves the old one whole."""

import os
import shutil
import uuid
from pathlib import Path


def check_writable(path: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded, or an OSError that says why no file can be written there."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Name a file in it.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist. Create it, or choose another path.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"You may not write in {target.parent}. Choose another path.")
    return target


def write_atomically(path: str | os.PathLike[str], text: str) -> Path:
    target = check_writable(path)
    if target.exists() and not target.is_file():  # such as /dev/stdout, which must not be replaced
        target.write_text(text, encoding="utf-8")
        return target
    real = target.resolve()
    draft = real.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if real.exists():
            shutil.copymode(real, draft)
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)
    return target
