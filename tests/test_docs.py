import re

import nbformat

from tests.helpers import ROOT
from workbench.config.knobs import KNOBS


def test_the_table_of_knobs_is_the_declaration():
    declared = [
        f"| `{knob.name}` | {knob.accepts} | {knob.help} | {'yes' if knob.changes_learning else 'no'} |"
        for knob in KNOBS.values()
    ]
    assert [line for line in (ROOT / "docs/knobs.md").read_text().splitlines() if line.startswith("| `")] == declared


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "data/README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_notebooks_are_valid():
    notebooks = list((ROOT / "notebooks").glob("*.ipynb"))
    assert notebooks
    for path in notebooks:
        nbformat.validate(nbformat.read(path, as_version=4))
