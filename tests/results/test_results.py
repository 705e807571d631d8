import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import workbench as wb
from tests.helpers import made_up_comparison, made_up_trial

pytestmark = pytest.mark.quick

NESTED = b'"optimizer": {"class_name": "Adam", "config": ' + b'{"a": ' * 800 + b"1" + b"}" * 801
RESULTS = wb.Results(
    [
        made_up_comparison(
            made_up_trial(
                2.0, "faster", {"batch_size": 64, "prefetch": "auto"}, ignored={"xla": "ö"}
            )
        ),
        made_up_comparison(made_up_trial(status="failed", throughput=None, message="cause")),
    ]
)


@pytest.fixture
def saved(tmp_path):
    return RESULTS.save(tmp_path / "runs.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_round_trip_also_through_windows(saved, encoding):
    saved.write_text(saved.read_text(), encoding=encoding, newline="\r\n")
    assert wb.load(saved) == RESULTS


def test_version_1_opens_whole_and_without_tensorflow(tmp_path):
    sample = Path(__file__).with_name("version-1.json")
    code = (
        "import sys, workbench as wb; loaded = wb.load(sys.argv[1]); loaded.report(sys.argv[2]);"
        " loaded.to_frame();assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, sample, tmp_path / "report.html"], check=True)
    (comparison,) = wb.load(sample).results
    assert [trial.status for trial in comparison.trials] == ["ok", "failed", "ok"]
    assert (comparison.trials[0].config, comparison.trials[0].verdict) == (
        wb.Config(batch_size=256),
        "faster",
    )
    assert comparison.trials[2].provenance == "emulated"
    assert comparison.machine.versions["tensorflow"] == "2.22.0"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:200], "damaged.*breaks off"),
        (lambda data: b"", "damaged"),
        (lambda data: pickle.dumps({}), "damaged"),
        (lambda data: b"[" * 100_000, "damaged"),
        (lambda data: b'{"cells": []}', "not a workbench results file"),
        (lambda data: data.replace(b'"version": 3', b'"version": 99'), "Upgrade"),
        (
            lambda data: data.replace(b'"faster"', b'"quick"'),
            "results.0.comparison.trials.0.verdict",
        ),
        (lambda data: data.replace(b'"batch_size": 64', b'"batch_size": 0'), "batch_size must be"),
        (lambda data: data.replace(b'"batch_size": 64', b'"batch": 64'), "damaged"),
        (lambda data: data.replace(b"2000.0", b"NaN"), "finite"),
        (lambda data: data.replace(b"2000.0", b"-1"), "impossible throughput"),
        (lambda data: data.replace(b'"optimizer": null', NESTED, 1), "nested over"),
        (lambda data: data + b" " * 50_000_000, "too large"),
    ],
)
def test_a_damaged_file_is_refused(saved, damage, words):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=words):
        wb.load(saved)


def test_a_failed_write_leaves_the_old_file(saved, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        wb.Results([*RESULTS.results, made_up_comparison()]).save(saved)
    assert wb.load(saved) == RESULTS
    assert list(saved.parent.iterdir()) == [saved]


def test_bad_paths_and_nothing_to_report(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        RESULTS.save(tmp_path / "nowhere" / "runs.json")
    with pytest.raises(FileNotFoundError, match="no results file"):
        wb.load(tmp_path)
    with pytest.raises(ValueError, match="nothing to report"):
        wb.Results([]).report(tmp_path / "report.html")
