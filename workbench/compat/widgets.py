"""What differs between ipywidgets 7, which Colab has, and 8."""

import sys
from typing import Any

import ipywidgets
from packaging.version import Version

from workbench.compat.versions import installed


def frontend_problem() -> str:
    """Why JupyterLab can draw no widget at all in this environment, with the remedy.

    Empty if it can.
    """
    found = installed("ipywidgets", "jupyterlab-widgets")
    kernel, browser = (
        Version(found.get(name, "0")).major for name in ("ipywidgets", "jupyterlab-widgets")
    )
    if kernel > 7 or browser < 3 or "google.colab" in sys.modules:  # Colab draws widgets itself
        return ""
    return (
        f"JupyterLab cannot draw the widgets of ipywidgets {found['ipywidgets']} with"
        " jupyterlab-widgets "
        f'{found["jupyterlab-widgets"]}. Run pip install "jupyterlab-widgets<3", and start'
        " JupyterLab again."
    )


def tooltip(text: str) -> dict[str, Any]:
    """The argument that gives a dropdown or a checkbox its tooltip."""
    return {"tooltip" if hasattr(ipywidgets.Dropdown, "tooltip") else "description_tooltip": text}
