"""A folder of checkpoints.

Each is one file that appears whole or not at all. docs/training.md gives the format.
"""

import fcntl
import json
import os
import re
import time
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import WorkloadError

FORMAT = "tf-workbench-checkpoint"
VERSION = 1
_KEPT = 3
_NAME = re.compile(r"checkpoint-(\d+)\.npz")
_LOCK_SECONDS = 3  # a killed run takes a moment to release its lock
# NumPy's format knows no bfloat16, and keeps text only by pickling it.
_STORED_AS = {"V": "float32", "O": "S"}
_SIGNS_OF_DAMAGE = (
    OSError,
    ValueError,
    KeyError,
    TypeError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    RuntimeError,
)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor = os.open(folder, os.O_RDONLY)
        self.damaged: set[Path] = set()  # the files that `latest` had to pass over
        deadline = time.monotonic() + _LOCK_SECONDS
        while not _lock(self._descriptor):
            if time.monotonic() > deadline:
                raise WorkloadError(
                    f"Another fit is writing checkpoints into {folder}. Wait, or name another"
                    " folder."
                )
            time.sleep(0.05)
        for draft in folder.glob("checkpoint-*.npz.part"):
            draft.unlink()

    def latest(self, warn: Callable[[str], None]) -> Any:
        """Return the content of the newest undamaged checkpoint, or None in an empty folder."""
        files = self._files()
        for path in reversed(files):
            try:
                content = _read(path)
            except _SIGNS_OF_DAMAGE:
                self.damaged.add(path)
                continue
            if self.damaged:
                names = ", ".join(sorted(each.name for each in self.damaged))
                warn(
                    f"The checkpoint {names} is damaged, so the training resumes from {path.name}."
                )
            return content
        if files:
            raise WorkloadError(
                f"Every checkpoint in {self._folder} is damaged. Get a whole copy, or start anew in"
                " another folder."
            )
        return None

    def save(self, content: Any) -> int:
        """Write JSON values and NumPy arrays as the next checkpoint, and return the file's size."""
        files = self._files()
        number = max(map(_number, files), default=0) + 1
        path = self._folder / f"checkpoint-{number:06}.npz"
        draft = path.with_suffix(".npz.part")
        arrays: dict[str, Any] = {}

        def by_name(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            name = f"array_{len(arrays)}"
            arrays[name] = value.astype(_STORED_AS.get(value.dtype.kind, value.dtype), copy=False)
            return {"$array": name}

        index = json.dumps(
            {"format": FORMAT, "version": VERSION, "content": content}, default=by_name
        )
        try:
            with draft.open("wb") as file:
                np.savez(file, index=np.frombuffer(index.encode(), np.uint8), **arrays)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            os.fsync(self._descriptor)
        finally:
            draft.unlink(missing_ok=True)
        whole = [each for each in (*files, path) if each not in self.damaged]
        for old in whole[:-_KEPT]:
            old.unlink()
        return path.stat().st_size

    def _files(self) -> list[Path]:
        files = [path for path in self._folder.iterdir() if _NAME.fullmatch(path.name)]
        return sorted(files, key=_number)


def _number(path: Path) -> int:
    return int(path.stem.partition("-")[2])


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # some network disks have no locks
        pass
    return True


def _read(path: Path) -> Any:
    """Return a checkpoint's content. Reading a member of the archive checks its checksum."""
    with np.load(path, allow_pickle=False) as arrays:
        text = arrays["index"].tobytes()
        index = json.loads(text)
        if index["format"] != FORMAT:
            raise ValueError("foreign")
        if index["version"] > VERSION:
            raise WorkloadError(
                f"{path} has format version {index['version']}; this release reads {VERSION}."
                " Upgrade."
            )
        index = json.loads(
            text, object_hook=lambda part: arrays[part["$array"]] if "$array" in part else part
        )
        return index["content"]
