"""Runs a lesson with short bursts: as it is handed out, and then with its solution."""

import re

import nbformat
from nbclient import NotebookClient

from tests.helpers import ROOT

LESSONS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SHORTEN = f"""
import sys
sys.path.append({str(ROOT)!r})
from tests.panel import short_runs
sys.path.pop()
short_runs.for_a_lesson()
"""


def tagged(notebook, tag):
    (cell,) = (cell for cell in notebook.cells if tag in cell.metadata.get("tags", ()))
    return cell


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def execute(lesson, folder):
    """Return the executed notebook, whose last cell is the check after the solution."""
    notebook = nbformat.read(lesson, as_version=4)
    (solution,) = re.findall(r"```python\n(.*?)```", tagged(notebook, "solution").source, re.DOTALL)
    first, *last = map(
        nbformat.v4.new_code_cell, (SHORTEN, solution, tagged(notebook, "check").source)
    )
    notebook.cells = [first, *notebook.cells, *last]
    client = NotebookClient(
        notebook, resources={"metadata": {"path": folder}}, store_widget_state=False, timeout=400
    )
    return client.execute()
