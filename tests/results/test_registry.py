import json

import pytest

import workbench as wb
from tests.helpers import ROOT
from workbench.questions.compress.record import ONE_AT_A_TIME, UNTRAINED
from workbench.results import registry

pytestmark = pytest.mark.quick
SAMPLE = ROOT / "tests" / "results" / "version-1-answers.json"


def changed_sample(folder, kind, change):
    content = json.loads(SAMPLE.read_text())
    change(next(result for result in content["results"] if result["kind"] == kind))
    (path := folder / "runs.json").write_text(json.dumps(content))
    return next(result for result in wb.load(path).results if result.kind == kind)


def test_every_question_has_its_parts_and_registers_once():
    folders = [path.parent for path in (ROOT / "workbench" / "questions").glob("*/__init__.py")]
    folders.remove(ROOT / "workbench" / "questions" / "remedies")  # debug and diagnose share it
    assert len(folders) == len(registry.records)
    for folder in folders:
        missing = {"record", "run", "view"} - {path.stem for path in folder.iterdir()}
        assert missing == ({"record"} if folder.name == "debug" else set()), folder
    assert registry.records["debug"] is wb.Diagnosis


@pytest.mark.parametrize(
    ("kind", "part", "name"),
    [("diagnosis", "split", "step"), ("capacity", "footprint", "batch_size")],
)
def test_a_number_that_a_view_divides_by_must_be_positive(tmp_path, kind, part, name):
    with pytest.raises(ValueError, match=f"impossible {name}"):
        changed_sample(tmp_path, kind, lambda result: result[part].update({name: 0}))


def test_facts_that_version_1_holds_as_sentences_come_back_as_fields(tmp_path):
    def change(result):
        result["warnings"] = [f"{UNTRAINED}: its optimizer has taken no step."]
        result["variants"][-1]["notes"] = [ONE_AT_A_TIME]

    plain, marked = (
        changed_sample(tmp_path, "compression", each)
        for each in (lambda r: r.update(warnings=[]), change)
    )
    assert (plain.looks_untrained, marked.looks_untrained, f"{UNTRAINED}." in str(marked)) == (
        False,
        True,
        True,
    )
    assert ["batches of 1" in each.variants[-1].code("m.tflite") for each in (plain, marked)] == [
        False,
        True,
    ]
