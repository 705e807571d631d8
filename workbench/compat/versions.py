"""The versions that are tested, and what happens on others. It needs no TensorFlow."""

import contextlib
import importlib.metadata
import pkgutil
import platform
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from packaging.version import Version

from workbench.errors import WorkloadError

# The oldest and the newest minor release. The files in stacks/ install them.
TESTED = {"tensorflow": ((2, 18), (2, 22)), "keras": ((3, 8), (3, 16))}
_TITLES = {"tensorflow": "TensorFlow", "keras": "Keras"}
_PIN = " ".join(f'"{name}<{major}.{minor + 1}"' for name, (_, (major, minor)) in TESTED.items())

missing: list[str] = []  # the private names that `private` did not find


def installed(*names: str) -> dict[str, str]:
    """Return Python's version, and those of the packages that are here."""
    found = {"python": platform.python_version()}
    for name in names:
        # An imported package speaks for itself, since TensorFlow is also installed as
        # tensorflow-cpu and tf-nightly.
        own = getattr(sys.modules.get(name), "__version__", None)
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = str(own or importlib.metadata.version(name))
    return found


def untested(versions: Mapping[str, str]) -> str:
    """Return a sentence on those of `versions` that lie outside the tested ranges, if any do."""
    outside = []
    for name, (oldest, newest) in TESTED.items():
        if name in versions and not oldest <= Version(versions[name]).release[:2] <= newest:
            tested = "{}.{} to {}.{}".format(*oldest, *newest)
            outside.append(f"{_TITLES[name]} {versions[name]} (tested: {tested})")
    return f"tf-workbench has not been tested with {' or '.join(outside)}." if outside else ""


def lacking(name: str) -> WorkloadError:
    """Return the error for a private name that this version of a library does not have."""
    found = installed(*TESTED)
    here = ", ".join(f"{title} {found[each]}" for each, title in _TITLES.items() if each in found)
    return WorkloadError(
        f"This needs the private name `{name}`, which your versions lack ({here}). What does not"
        f" need it still works. Update tf-workbench, or install tested versions: pip install {_PIN}"
    )


def as_lacking(error: BaseException) -> WorkloadError | None:
    """Return `lacking` if the error is a private attribute that this folder's code did not find."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = bool(frames) and Path(frames[-1].filename).parent == Path(__file__).parent
    if ours and isinstance(error, AttributeError) and error.name and error.obj is not None:
        return lacking(f"{getattr(error.obj, '__name__', type(error.obj).__name__)}.{error.name}")
    return None


class _Missing(type):
    """Stands for a name that is gone.

    Nothing is an instance of it, and any other use raises `lacking`.
    """

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise lacking(cls.__name__)

    def __getattr__(cls, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else lacking(cls.__name__)


def private(path: str) -> Any:
    """Import "module:name" or a module.

    If it is gone, the import succeeds all the same, and its use fails.
    """
    try:
        return pkgutil.resolve_name(path if ":" in path else f"{path}:")
    except (ImportError, AttributeError):
        name = path.replace(":", ".")
        missing.append(name)
        return _Missing(name, (), {})


def require(*names: Any) -> None:
    """Raise if a class from `private` is gone, which `isinstance` would not notice."""
    for name in names:
        if isinstance(name, _Missing):
            raise lacking(name.__name__)


def patch(owner: Any, name: str, value: Any) -> None:
    """Replace an attribute of a library's class or module.

    Were it gone, setting it would silently do nothing.
    """
    if not hasattr(owner, name):
        raise lacking(f"{owner.__name__}.{name}")
    setattr(owner, name, value)
