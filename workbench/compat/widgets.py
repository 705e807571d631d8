"""What differs between ipywidgets 7, which Colab has, and 8."""

import sys
from typing import Any

import ipywidgets
from packaging.version import Version

from workbench.compat.versions import installed


def frontend_problem() -> str:
    """Return why JupyterLab can draw no widget at all in this environment, with the remedy.

    Empty if it can.
    """
    found = installed("ipywidgets", "jupyterlab-widgets")
    kernel = found.get("ipywidgets", "0")
    browser = found.get("jupyterlab-widgets", "0")
    do_match = Version(kernel).major > 7 or Version(browser).major < 3
    if do_match or "google.colab" in sys.modules:  # Colab draws widgets itself
        return ""
    return (
        f"JupyterLab cannot draw the widgets of ipywidgets {kernel} with jupyterlab-widgets"
        f' {browser}. Run pip install "jupyterlab-widgets<3", and start JupyterLab again.'
    )


def tooltip(text: str) -> dict[str, Any]:
    """Return the argument that gives a dropdown or a checkbox its tooltip."""
    return {"tooltip" if hasattr(ipywidgets.Dropdown, "tooltip") else "description_tooltip": text}
