"""Find the data sets and the notebooks: beside the package in a checkout, or else inside it."""

from pathlib import Path


def bundled(folder: str) -> Path:
    package = Path(__file__).parent
    installed = package / "bundled" / folder
    return installed if installed.is_dir() else package.parent / folder
