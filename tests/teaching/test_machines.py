"""Results from several machines, side by side."""

import dataclasses

import pytest
from click.testing import CliRunner

import workbench as wb
from tests.helpers import MACHINE, ROOT, SNAPSHOT, made_up_comparison, made_up_trial
from workbench.cli import main

pytestmark = pytest.mark.quick


def on(processor, *trials, **baseline):
    machine = dataclasses.replace(MACHINE, processor=processor)
    return wb.Results(
        [dataclasses.replace(made_up_comparison(*trials, **baseline), machine=machine)]
    )


LAPTOP = on(
    "small",
    made_up_trial(2.0, "faster", {"batch_size": 64}),
    made_up_trial(0.5, "slower", {"xla": True}),
)
SERVER = on(
    "large",
    made_up_trial(3.0, "faster", {"xla": True}),
    made_up_trial(4.0, "faster", {"batch_size": 64}, throughput=9e5),
    made_up_trial(0.7, "slower", {"strategy": "mirrored"}, provenance="emulated"),
    effective=wb.Config(batch_size=32, xla=False, precision="mixed_float16"),
)


def test_each_setting_is_a_speedup_over_its_own_baseline():
    machines = wb.side_by_side({"laptop": LAPTOP, "server": SERVER})
    table = machines.to_frame().pivot(index="setting", columns="machine", values="speedup")
    assert table.loc[["batch 64", "XLA"]].to_dict("list") == {
        "laptop": [2.0, 0.5],
        "server": [4.0, 3.0],
    }
    said = " ".join(str(machines).split())
    assert (
        "Faster on all 2 machines: batch 64. It depends on the machine: XLA (faster on server,"
        " slower on laptop)" in said
    )
    assert "mirrored not measured 0.70× (0.65 to 0.75) slower, emulated" in said
    assert "server was recorded on large, 2 CPU cores" in said
    assert sorted(bar.get_width() for bar in machines.plot().axes[0].patches) == [0.5, 0.7, 2, 3, 4]


def test_other_workloads_stay_apart_and_other_baselines_are_named():
    other = dataclasses.replace(SNAPSHOT, name="other")
    elsewhere = on("x", made_up_trial(9.0, "faster", {"xla": True}, snapshot=other), snapshot=other)
    assert "No setting was measured on more than one" in str(wb.side_by_side(LAPTOP, elsewhere))
    with_xla = on(
        "gpu",
        made_up_trial(2.0, "faster", {"batch_size": 64}),
        effective=wb.Config(batch_size=32, xla=True),
    )
    assert "differ: no XLA on machine 1, XLA on machine 2." in str(
        wb.side_by_side(LAPTOP, with_xla)
    )


def test_the_latest_finished_measurement_counts_and_schedules_stay_apart():
    later = on("small", made_up_trial(2.5, "faster", {"batch_size": 64}))
    stopped = on("small", made_up_trial(9.0, None, {"batch_size": 64}, status="cancelled"))
    rates = [f"lr=CosineDecay(initial_learning_rate=0.1, decay_steps={steps})" for steps in (9, 99)]
    schedules = on(
        "small",
        *(made_up_trial(1.0, "same", wb.config.parse_config(rate).to_dict()) for rate in rates),
    )
    every = wb.Results(
        [result for each in (LAPTOP, later, stopped, schedules) for result in each.results]
    )
    assert list(wb.side_by_side(every).to_frame()["speedup"]) == [2.5, 0.5, 1.0, 1.0]


def test_fixes_and_winners_count_too():
    saved = wb.load(ROOT / "tests" / "results" / "version-1-answers.json")
    tuning, diagnosis = (
        next(r for r in saved.results if r.kind == kind) for kind in ("tuning", "diagnosis")
    )
    for result, trials in ((tuning, [tuning.best]), (diagnosis, diagnosis.trials)):
        assert list(wb.side_by_side(wb.Results([result])).to_frame()["speedup"]) == [
            trial.speedup for trial in trials
        ]


def test_names_come_from_files_or_folders_and_one_file_can_hold_two_machines(tmp_path):
    for folder in ("north", "south"):
        (tmp_path / folder).mkdir()
    files = [LAPTOP.save(tmp_path / name) for name in ("north/runs.json", "south/runs.json")]
    files.append(wb.Results(LAPTOP.results + SERVER.results).save(tmp_path / "both.json"))
    assert list(wb.side_by_side(*files).to_frame()["machine"].unique()) == [
        "north",
        "south",
        "both",
        "both (2)",
    ]


@pytest.mark.parametrize(
    ("sources", "error", "words"),
    [
        ((), ValueError, "at least one"),
        (({},), ValueError, "at least one"),
        (([LAPTOP, SERVER],), TypeError, "an argument of its own"),
        ((LAPTOP, on("idle")), ValueError, "machine 2 holds no speed-up"),
        ((wb.Results([]),), ValueError, "holds no results"),
        (("nowhere.json",), FileNotFoundError, "no results file"),
    ],
)
def test_bad_sources(sources, error, words):
    with pytest.raises(error, match=words):
        wb.side_by_side(*sources)


def test_the_command_takes_several_files_and_overwrites_none_of_them(tmp_path):
    files = [
        str(results.save(tmp_path / name))
        for results, name in ((LAPTOP, "laptop.json"), (SERVER, "server.txt"))
    ]
    assert CliRunner().invoke(main, ["report", *files]).exit_code == 0
    assert "faster on server, slower on laptop" in (tmp_path / "side-by-side.html").read_text()
    assert CliRunner().invoke(main, ["report", *files, "-o", files[1]]).exit_code == 2
    assert wb.load(files[1]) == SERVER
