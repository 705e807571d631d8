"""`save` and `autosave`, across restarts."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

import workbench as wb
from tests import helpers
from tests.helpers import made_up_comparison, made_up_trial

ONE, OTHER = (
    made_up_comparison(made_up_trial(2.0, "faster", {"batch_size": size})) for size in (64, 128)
)
SCRIPT = """
keras.utils.set_random_seed({seed})
SCALE = {scale}
class Scaled(layers.Layer):
    def call(self, x):
        return x * SCALE
small(keras.Input((4,)), Scaled(), layers.Dense({units})).fit(rows.shuffle(256).map(lambda a, b: (a, b)).batch(16))
"""


def script(seed=0, scale=2, units=3):
    return SCRIPT.format(seed=seed, scale=scale, units=units)


@pytest.mark.quick
def test_a_file_with_other_results_is_kept(plain, tmp_path):
    path = wb.Results([ONE]).save(tmp_path / "runs.json")
    with pytest.warns(UserWarning, match=r"held 1 result .* kept as .*runs-earlier\.json"):
        plain.save(path)
    assert (wb.load(path).results, wb.load(tmp_path / "runs-earlier.json").results) == ([], [ONE])
    wb.Results([ONE]).save(path)
    wb.Results([OTHER, ONE]).save(path)  # nothing would be lost
    path.write_text(path.read_text().replace('"version": 3', '"version": 99'))
    with pytest.warns(UserWarning, match=r"runs-earlier-2\.json"):
        plain.save(path)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    "fields", [{"throughput": 0.0}, {"startup": float("nan")}, {"verdict": "quick"}]
)
@pytest.mark.quick
def test_what_would_not_open_is_left_out_with_a_warning(tmp_path, fields):
    with pytest.warns(UserWarning, match="The comparison of .* is not saved"):
        path = wb.Results([ONE, made_up_comparison(made_up_trial(**fields))]).save(
            tmp_path / "runs.json"
        )
    assert wb.load(path).results == [ONE]


@pytest.mark.quick
def test_results_too_large_to_open_leave_the_file_alone(tmp_path):
    path = wb.Results([ONE]).save(tmp_path / "runs.json")
    with pytest.raises(ValueError, match="in parts"):
        wb.Results([ONE, dataclasses.replace(OTHER, warnings=["x" * 50_000_000])]).save(path)
    assert wb.load(path).results == [ONE]


@pytest.mark.parametrize("name", ["version-1-answers.json", "version-2.json", "version-3.json"])
@pytest.mark.quick
def test_each_version_is_saved_again_whole(tmp_path, name):
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items() if key != "version")
        return (
            len(new) == len(old) and all(map(holds, new, old))
            if isinstance(old, list)
            else new == old
        )

    sample = Path(__file__).with_name(name)
    (path := tmp_path / "runs.json").write_bytes(sample.read_bytes())
    assert holds(json.loads(wb.load(sample).save(path).read_text()), json.loads(sample.read_text()))
    assert list(tmp_path.iterdir()) == [path]


def test_results_return_after_a_restart_marked_where_the_snapshot_differs(take, tmp_path):
    path, first = tmp_path / "runs.json", helpers.script(tmp_path, script(), "first.py")
    yesterday = (
        "import sys, workbench as wb; bench = wb.Workbench.from_script(sys.argv[1]);"
        " bench.autosave(sys.argv[2]);bench.compare(wb.Config(batch_size=64), effort=0.1);"
        " bench.code(wb.Config(batch_size=64))"
    )
    subprocess.run([sys.executable, "-c", yesterday, first, path], check=True)
    same = take(script())
    same.autosave(path)
    same.autosave(path)
    panel = same.panel()
    assert ([result.kind for result in same.results], "earlier" in helpers.static_html(panel)) == (
        ["comparison"],
        False,
    )
    assert ".batch(64)" in panel._view.actions.answer.value

    changed = take(script(scale=3))
    panel = changed.panel()
    with pytest.warns(UserWarning, match="2 of 2 came from another model or data"):
        changed.autosave(path)
    changed.compare(wb.Config(batch_size=32), effort=helpers.QUICK)
    assert [(row.label, row.mismatch) for row in panel._view.rows] == [
        ("as written", ""),
        ("batch 64", "another model or data"),
        ("batch 32", ""),
    ]
    panel._view.actions.picker.index = 0
    assert "Measured earlier, on another model or data" in panel._view.actions.answer.value
    panel._view.actions.picker.index = 1
    assert "an earlier model or data" in changed.report(tmp_path / "report.md").read_text()
    assert wb.load(path).results == changed.results

    panel._view.actions.remove.click()
    assert [len(result.trials) for result in wb.load(path).results] == [1]
    assert sorted(file.name for file in tmp_path.glob("*.json")) == ["runs.json"]


def test_fingerprints_follow_the_code_the_data_and_the_weights(take):
    bodies = [
        script(),
        script(units=4),
        "x[5, 1] += 1; rows = tf.data.Dataset.from_tensor_slices((x, y))" + script(),
    ]
    own, *others = (take(body)._session.snapshot for body in bodies)
    assert len({snapshot.fingerprint for snapshot in (own, *others)}) == 3
    reseeded = take(script(seed=1))._session.snapshot
    assert (reseeded.fingerprint == own.fingerprint, reseeded.weights == own.weights) == (
        True,
        False,
    )


@pytest.mark.quick
def test_autosave_leaves_a_foreign_file_alone_and_a_failure_reaches_the_user(plain, tmp_path):
    (path := tmp_path / "runs.json").write_text("my notes")
    with pytest.raises(ValueError, match="damaged"):
        plain.autosave(path)
    assert path.read_text() == "my notes"
    (folder := tmp_path / "gone").mkdir()
    plain.autosave(folder / "runs.json")
    folder.rename(tmp_path / "moved")
    with pytest.warns(RuntimeWarning, match="were not saved to"):
        plain.code(wb.Config(batch_size=64))
    assert "were not saved" in plain.panel()._gpu.value
