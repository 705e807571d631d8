import re

import pytest

from tests.helpers import PAGES, ROOT
from workbench.config.knobs import KNOBS

pytestmark = pytest.mark.quick


def test_the_table_of_knobs_is_the_declaration():
    def learning(knob):
        return "yes" if knob.changes_learning else "".join(f'"{v}" only' for v in knob.learning_values) or "no"

    declared = [f"| `{knob.name}` | {knob.accepts} | {knob.help} | {learning(knob)} |" for knob in KNOBS.values()]
    table = (ROOT / "docs/knobs.md").read_text().partition("\n## ")[0]
    assert [line for line in table.splitlines() if line.startswith("| `")] == declared


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
