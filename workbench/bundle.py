"""Where the data sets and the notebooks are: beside the package in a checkout, inside it once installed."""

from pathlib import Path


def bundled(folder: str) -> Path:
    package = Path(__file__).parent
    installed = package / "bundled" / folder
    return installed if installed.is_dir() else package.parent / folder
