"""Runs a lesson with short bursts: as it is handed out, and then with its solution."""

import re

import nbformat
from nbclient import NotebookClient

from tests.helpers import ROOT

LESSONS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def tagged(notebook, tag):
    (cell,) = (cell for cell in notebook.cells if tag in cell.metadata.get("tags", ()))
    return cell


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def execute(lesson, folder):
    """The notebook, whose last cell is the exercise's check after the solution."""
    notebook = nbformat.read(lesson, as_version=4)
    (solution,) = re.findall(r"```python\n(.*?)```", tagged(notebook, "solution").source, re.DOTALL)
    shorten = (
        f"import runpy; runpy.run_path({str(ROOT / 'tests' / 'short_bursts.py')!r})['shorten']()"
    )
    first, *last = map(
        nbformat.v4.new_code_cell, (shorten, solution, tagged(notebook, "check").source)
    )
    notebook.cells = [first, *notebook.cells, *last]
    client = NotebookClient(
        notebook, resources={"metadata": {"path": folder}}, store_widget_state=False, timeout=400
    )
    return client.execute()
