"""The download caches, which are written for real so that nothing is fetched twice."""

import os
from collections.abc import Iterable
from pathlib import Path


def download_caches() -> list[Path]:
    """Return the folders as the environment names them now. Some may not exist yet."""
    home = Path.home()
    cache = _named("XDG_CACHE_HOME", home / ".cache")
    # Keras reads its variable only at its import, so both folders count.
    of_keras = (_named("KERAS_HOME", home / ".keras"), home / ".keras")
    hugging_face = _named("HF_HOME", cache / "huggingface")
    folders = [
        *(keras / part for keras in of_keras for part in ("datasets", "models")),
        Path("/tmp/.keras"),  # where Keras cannot write into its own folder
        _named("TFDS_DATA_DIR", home / "tensorflow_datasets"),
        hugging_face,
        _named("HF_HUB_CACHE", hugging_face),
        _named("HF_DATASETS_CACHE", hugging_face),
        _named("PIP_CACHE_DIR", cache / "pip"),
        _named("CUDA_CACHE_PATH", home / ".nv"),  # compiling for a new GPU can take half an hour
    ]
    return apart_from_the_work(folders)


def apart_from_the_work(folders: Iterable[Path]) -> list[Path]:
    """Leave out each folder that holds the working folder, as `TFDS_DATA_DIR=.` does."""
    resolved = dict.fromkeys(folder.resolve() for folder in folders)
    return [folder for folder in resolved if not Path.cwd().is_relative_to(folder)]


def is_within(path: Path, folders: Iterable[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _named(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()
