"""`save` and `autosave`, across restarts."""

import dataclasses
import itertools
import json
import types
from pathlib import Path

import pytest

import workbench as wb
from tests import helpers
from tests.helpers import made_up_comparison, made_up_trial
from workbench import live_weights

ONE, OTHER = (
    made_up_comparison(made_up_trial(2.0, "faster", {"batch_size": size})) for size in (64, 128)
)
SCRIPT = """
keras.utils.set_random_seed({seed})
SCALE = {scale}
class Scaled(layers.Layer):
    def call(self, x):
        return x * SCALE
model = small(keras.Input((4,)), Scaled(), layers.Dense({units}))
model.fit(rows.shuffle(256).map(lambda a, b: (a, b)).batch(16))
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


def record_a_comparison(bench, batch_size):
    session = bench._session
    known = {"snapshot": session.snapshot, "effective": wb.Config(batch_size=batch_size)}
    trial = made_up_trial(2.0, "faster", {"batch_size": batch_size}, **known)
    comparison = made_up_comparison(trial, **known | {"effective": wb.Config(batch_size=16)})
    session.record(dataclasses.replace(comparison, machine=session.machine))


def test_results_return_after_a_restart_marked_where_the_snapshot_differs(take, tmp_path):
    """tests/cli takes up the results of another process."""
    path = tmp_path / "runs.json"
    with wb.Workbench.from_script(helpers.script(tmp_path, script(), "first.py")) as yesterday:
        yesterday.autosave(path)
        record_a_comparison(yesterday, 64)
        yesterday.code(wb.Config(batch_size=64))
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
    record_a_comparison(changed, 32)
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
def test_one_digest_of_the_weights_serves_a_block_and_no_longer(monkeypatch):
    digests = itertools.count()
    monkeypatch.setattr(live_weights, "weights_digest", lambda _: next(digests))
    weights = live_weights.LiveWeights(types.SimpleNamespace(is_in_kernel=True, model=None))
    with weights.digested_once():
        assert (weights.now(), weights.now()) == (0, 0)
    assert (weights.now(), weights.now()) == (1, 2)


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
    assert "were not saved" in plain.panel()._header.notices.value
