"""The kinds of finding, which are read from the rules' files without importing them."""

import importlib
import json
import re
import subprocess
import sys

import pytest

import workbench as wb
from tests import helpers
from workbench.results.finding_kinds import FindingKind, finding_kinds
from workbench.views.findings import right_answers

pytestmark = pytest.mark.quick

# Results files of versions 1 to 3 may hold any of these.
RELEASED = """
input_bound compute_bound overhead_bound balanced validation_bound callback_bound eager
frozen_recomputed padding slow_setting python_map python_source unvectorized_map cache_after_random
shuffle_memory recompiling retracing nan_input nan_forward nan_gradient diverging label_range
dtype_mismatch shape_mismatch graph_error memory_leak predict_in_loop output_mismatch broadcast
untrained_weights unscaled_input split_skew split_leak dead_units vanishing_gradient not_learning
"""


def finding(kind, name="x", fix=None):
    return wb.Finding(kind=kind, severity="error", name=name, message="Bad.", fix=fix)


def saved(path, kinds):
    common = {"snapshot": helpers.SNAPSHOT, "machine": helpers.MACHINE, "seconds": 1}
    found = wb.Diagnosis(
        kind="debug", config=wb.Config(), findings=list(map(finding, kinds)), started="", **common
    )
    return wb.Results([found]).save(path)


def test_what_is_read_is_what_the_rules_declare():
    declared = {}
    for file in (helpers.ROOT / "workbench" / "rules").glob("*/[!_]*.py"):
        module = importlib.import_module(f"workbench.rules.{file.parent.name}.{file.stem}")
        kinds = [each for each in vars(module).values() if isinstance(each, FindingKind)]
        assert kinds, file
        declared |= {kind.name: kind for kind in kinds}
    assert declared == finding_kinds()


def test_every_kind_is_in_the_manual():
    manual = "".join(page.read_text() for page in helpers.PAGES)
    assert finding_kinds().keys() - set(re.findall(r"`(\w+)`", manual)) == set()


def test_every_released_kind_opens_and_has_a_title_without_tensorflow(tmp_path):
    show = """
import sys, workbench as wb
print(wb.load(sys.argv[1]).results[0])
assert not {"tensorflow", "keras"} & sys.modules.keys()
"""
    path = saved(tmp_path / "all.json", RELEASED.split())
    text = subprocess.check_output([sys.executable, "-c", show, path], text=True, cwd=helpers.ROOT)
    text = " ".join(text.split())
    assert [kind for kind in RELEASED.split() if finding_kinds()[kind].title not in text] == []


def test_a_file_with_a_kind_that_no_rule_declares_is_refused(tmp_path):
    path = saved(tmp_path / "odd.json", ["eager"])
    content = json.loads(path.read_text())
    content["results"][0]["findings"][0]["kind"] = "gremlins"
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match=r"damaged.*findings\.0\.kind"):
        wb.load(path)


@pytest.mark.parametrize(
    ("found", "right"),
    [
        (finding("nan_input"), ["the data"]),
        (finding("diverging"), ["the learning rate"]),
        (finding("not_learning", fix=wb.Config(learning_rate=0.1)), ["the learning rate"]),
        (finding("not_learning", "shuffle"), ["the data"]),
        (finding("not_learning"), []),
        (finding("input_bound"), []),
    ],
)
def test_the_answer_of_a_quiz(found, right):
    assert right_answers([found], ["the data", "the learning rate"]) == right
