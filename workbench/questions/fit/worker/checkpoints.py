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

FORMAT, VERSION = "tf-workbench-checkpoint", 1
_KEPT = 3
_NAME = re.compile(r"checkpoint-(\d+)\.npz")
_LOCK_SECONDS = 3  # a killed run takes a moment to release its lock


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor = os.open(folder, os.O_RDONLY)
        self._damaged: set[Path] = set()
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

    @property
    def damaged(self) -> int:
        """The number of checkpoints that `latest` had to pass over."""
        return len(self._damaged)

    def latest(self, warn: Callable[[str], None]) -> Any:
        """The content of the newest undamaged checkpoint; None if there are none."""
        for path in reversed(files := self._files()):
            try:
                content = _read(path)
            except (
                OSError,
                ValueError,
                KeyError,
                TypeError,
                EOFError,
                zipfile.BadZipFile,
                zlib.error,
                RuntimeError,
            ):
                self._damaged.add(path)
                continue
            if self._damaged:
                names = ", ".join(sorted(damaged.name for damaged in self._damaged))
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
        """`content` may hold JSON values and NumPy arrays. Returns the file's size."""
        files = self._files()
        path = self._folder / f"checkpoint-{_number(files[-1]) + 1 if files else 1:06}.npz"
        draft, arrays = path.with_name(f"{path.name}.part"), dict[str, Any]()

        def by_name(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            name = f"array_{len(arrays)}"
            # NumPy's format knows no bfloat16, and keeps text only by pickling it.
            arrays[name] = value.astype(
                {"V": "float32", "O": "S"}.get(value.dtype.kind, value.dtype), copy=False
            )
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
        whole = [old for old in files if old not in self._damaged]
        for old in whole[: max(0, len(whole) + 1 - _KEPT)]:
            old.unlink()
        return path.stat().st_size

    def _files(self) -> list[Path]:
        return sorted(
            (path for path in self._folder.iterdir() if _NAME.fullmatch(path.name)), key=_number
        )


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
    """Reading a member of the archive checks its checksum."""
    with np.load(path, allow_pickle=False) as arrays:
        text = arrays["index"].tobytes()
        if (index := json.loads(text))["format"] != FORMAT:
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
