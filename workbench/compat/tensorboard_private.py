"""What older versions of TensorBoard need."""

import importlib.metadata
import importlib.util
import sys
import types
from typing import Any

from packaging.version import Version


def provide_pkg_resources() -> None:
    """Stand in for pkg_resources, which TensorBoard 2.18 imports and setuptools no longer has.

    Call this only in its worker.
    """
    if importlib.util.find_spec("pkg_resources"):
        return

    def iter_entry_points(group: str) -> list[Any]:
        points = importlib.metadata.entry_points(group=group)
        return [types.SimpleNamespace(resolve=point.load) for point in points]

    module = sys.modules["pkg_resources"] = types.ModuleType("pkg_resources")
    vars(module).update(iter_entry_points=iter_entry_points, parse_version=Version)
