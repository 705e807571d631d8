"""Nothing that we run changes, deletes or leaves a user's file, with a private view or not."""

import os
import socket
import subprocess
import sys
import textwrap
import time

import nbformat
import pytest
from click.testing import CliRunner

import workbench as wb
from tests import helpers
from workbench.cli import main
from workbench.measure import workers

FIT = "small().fit(x, y, verbose=0)\n"
CLEARS_ITS_RUN_FOLDER = """
import shutil
shutil.rmtree("run", ignore_errors=True)
os.mkdir("run")
log = open("train.log", "w")
model = small()
history = model.fit(x, y, epochs=2, verbose=0)
model.save("run/model.keras")
print(history.history, file=log)
log.close()
"""
# Each changes the file `kept`, or the folder that holds it.
CHANGES = {
    "open": 'open("run/kept", "a").write("more")',
    "rename": 'os.rename("run", "earlier")',
    "replace": 'open("new", "w").close(); os.replace("new", "run/kept")',
    "h5py": 'import h5py; h5py.File("run/kept", "w").close()',
    "gfile": 'tf.io.gfile.GFile("run/kept", "w").write("other")',
    "gfile.rmtree": 'tf.io.gfile.rmtree("run")',
    "records": 'tf.io.TFRecordWriter("run/kept").close()',
    "operation": (
        'list(rows.take(1).map(lambda a, b: (tf.io.write_file("run/kept", "other"), a)[1]))'
    ),
    "checkpoint": 'tf.train.Checkpoint(v=tf.Variable(1)).write("run/kept")',
    "sqlite": 'import sqlite3; sqlite3.connect("run/kept.db").execute("create table t (a)")',
    "shell": 'os.system("rm run/kept")',
}
RECORDS = """
os.makedirs("data", exist_ok=True)
with tf.io.TFRecordWriter("data/train.tfrecord") as writer:
    for row in x:
        writer.write(tf.io.serialize_tensor(row).numpy())
records = tf.data.TFRecordDataset("data/train.tfrecord")
parsed = records.map(lambda record: tf.io.parse_tensor(record, tf.float32))
train = parsed.map(lambda row: (tf.ensure_shape(row, [4]), 1.0)).cache("data/cache").batch(32)
log = keras.callbacks.CSVLogger("data/log.csv")
model = small()
model.fit(train, epochs=2, verbose=0, callbacks=[log])
model.save("data/model.keras")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with the files of an earlier run."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    for name in ("run/model.keras", "run/kept", "run/kept.index", "train.log"):
        (tmp_path / name).write_text("from last week")
    (tmp_path / "run" / "kept.db").touch()
    return tmp_path


@pytest.fixture(params=["private", "guarded"])
def files(request, monkeypatch):
    monkeypatch.setenv("WORKBENCH_FILES", request.param)
    return request.param


def but_scripts(folder):
    return {
        name: content
        for name, content in helpers.files_in(folder).items()
        if not name.endswith((".py", ".ipynb"))
    }


def test_a_script_that_clears_its_run_folder_leaves_the_last_run_alone(folder):
    script, before = helpers.script(folder, CLEARS_ITS_RUN_FOLDER), but_scripts(folder)
    result = CliRunner().invoke(main, ["code", str(script), "--try", "steps_per_execution=4"])
    assert (result.exit_code, "both versions run to their end" in result.output) == (0, True), (
        result.output
    )
    assert but_scripts(folder) == before


def test_every_way_to_write_stays_in_the_private_view(folder, take, tmp_path_factory):
    elsewhere, before = tmp_path_factory.mktemp("elsewhere"), but_scripts(folder)
    (elsewhere / "kept").write_text("far away")
    again = 'os.makedirs("run", exist_ok=True); open("run/kept", "a").close()'
    lines = [f"{again}\n{change}" for change in CHANGES.values()]
    bench = take(
        "\n".join(
            [*lines, f'os.remove("{elsewhere}/kept")', 'assert not os.path.exists("run/kept")', FIT]
        )
    )
    helpers.good_burst(bench)
    assert (but_scripts(folder), helpers.files_in(elsewhere)) == (before, {"kept": b"far away"})


@pytest.mark.parametrize("way", CHANGES)
def test_without_a_private_view_it_stops_before_the_change(folder, take, monkeypatch, way):
    monkeypatch.setenv("WORKBENCH_FILES", "guarded")
    before = but_scripts(folder)
    with pytest.raises(wb.WorkloadError, match=r"train\.py:15 would .*run/kept.* --allow-writes"):
        take(f"try: {CHANGES[way]}\nexcept BaseException: pass\n{FIT}")
    assert but_scripts(folder) == before


def test_the_processes_of_a_pool_are_guarded_too(folder, take, monkeypatch):
    monkeypatch.setenv("WORKBENCH_FILES", "guarded")
    before = but_scripts(folder)
    with pytest.raises(wb.WorkloadError, match=r"a process of a pool would delete \S*run/kept"):
        take(
            "import loky\nloky.get_reusable_executor(1).submit(os.remove, 'run/kept').result()\n"
            + FIT
        )
    assert but_scripts(folder) == before


def test_where_the_system_refuses_a_namespace_the_guard_takes_over(folder):
    """In a user namespace that may hold no further one of any kind, as in a container."""
    script, before = helpers.script(folder, CLEARS_ITS_RUN_FOLDER), but_scripts(folder)
    refuse = (
        'for kind in user mnt; do echo 0 > /proc/sys/user/max_${kind}_namespaces; done; exec "$@"'
    )
    command = [
        "unshare",
        "-Ur",
        "sh",
        "-c",
        refuse,
        "sh",
        sys.executable,
        "-m",
        "workbench",
        "estimate",
        script,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "train.py:17 would delete" in done.stderr and "the system refused unshare" in done.stderr
    assert but_scripts(folder) == before


@pytest.mark.long
def test_a_user_without_privileges_gets_a_private_view(folder):
    script, before = helpers.script(folder, CLEARS_ITS_RUN_FOLDER + RECORDS), but_scripts(folder)
    as_user = ["unshare", "--map-user=1000", "--map-group=1000", sys.executable, "-m", "workbench"]
    done = subprocess.run(
        [*as_user, "estimate", script, "--fit-index=1"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert but_scripts(folder) == before


def test_allowed_writes_are_real_but_a_shortened_model_is_never_saved(folder):
    body = (
        'open("train.log", "w").write("new")\nmodel = small()\nmodel.fit(x,'
        ' y)\nmodel.save("run/model.keras")'
    )
    script = helpers.script(folder, body)
    result = CliRunner().invoke(
        main, ["code", str(script), "--try", "batch_size=64", "--allow-writes"]
    )
    assert result.exit_code == 0, result.output
    assert [(folder / name).read_text() for name in ("train.log", "run/model.keras")] == [
        "new",
        "from last week",
    ]


def test_a_notebooks_shell_command(folder, files):
    cells = [
        helpers.PRELUDE,
        "!ls run\n!rm run/kept",
        'assert not os.path.exists("run/kept")\n' + FIT,
    ]
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), "train.ipynb"
    )
    if files == "private":
        wb.Workbench.from_script("train.ipynb").close()
    else:
        with pytest.raises(wb.WorkloadError, match=r"cell 2, line 2, .* would run `rm run/kept`"):
            wb.Workbench.from_script("train.ipynb")
    assert (folder / "run" / "kept").exists()


def test_what_a_map_and_a_callback_write_in_a_burst_is_not_left(folder, take, files):
    before = but_scripts(folder)
    bench = take("""
        def noted(a):
            with open("seen.txt", "a") as file:
                file.write(".")
            return a
        def load(a, b):
            return tf.ensure_shape(tf.numpy_function(noted, [a], tf.float32), [4]), b
        def save(epoch, logs):
            np.save(f"epoch-{epoch}", x)
        train = rows.map(load)
        saving = keras.callbacks.LambdaCallback(on_epoch_end=save)
        small().fit(train.batch(32), epochs=2, callbacks=[saving])
    """)
    estimate = bench.estimate(callbacks=True)
    assert (estimate.status, estimate.job.by_callback[0].name) == ("ok", "LambdaCallback")
    workers.warm.release()
    assert but_scripts(folder) == before


def test_bursts_and_fit_train_on_the_records_that_the_script_wrote(folder, take, files):
    before = but_scripts(folder)
    with take(RECORDS) as bench:
        assert helpers.good_burst(bench).throughput > 0
        assert "both versions run to their end, and agree" in bench.code(wb.Config(prefetch=2))
        assert len(bench.fit(checkpoint="checkpoints").history["loss"]) == 2
    now = but_scripts(folder)
    assert len(now.pop("data/log.csv").splitlines()) == 3  # the callback's own file
    assert {name.partition("/")[0] for name in now if "/" in name} == {"run", "checkpoints"}
    assert now.items() >= before.items()


def test_a_file_that_the_user_has_since_written_is_not_removed_with_the_snapshot(
    folder, take, monkeypatch
):
    monkeypatch.setenv("WORKBENCH_FILES", "guarded")
    writer = 'with tf.summary.create_file_writer("run").as_default(): tf.summary.scalar("a", 1, 0)'
    with take(f'np.save("ours", x); np.save("theirs", x); os.mkdir("new")\n{writer}\n{FIT}'):
        assert list(folder.glob("run/events*"))
        time.sleep(0.05)
        (folder / "theirs.npy").write_text("from a real run")
        (folder / "train.log").rename(folder / "new" / "train.log")
        (folder / "run" / "events.out.tfevents.1.host.1.0.v2").touch()
    assert [path.name for path in folder.glob("*.npy")] == ["theirs.npy"]
    assert [path.name for path in folder.glob("run/events*")] == [
        "events.out.tfevents.1.host.1.0.v2"
    ]
    assert (folder / "new" / "train.log").read_text() == "from last week"


def test_downloads_are_kept_also_in_a_cache_that_is_new(
    folder, take, files, monkeypatch, tmp_path_factory
):
    monkeypatch.setenv("KERAS_HOME", str(home := tmp_path_factory.mktemp("keras")))
    (folder / "source.txt").write_text("rows")
    body = (
        f'keras.utils.get_file("rows.txt", "{(folder / "source.txt").as_uri()}",'
        f' cache_dir="{home}")\n{FIT}'
    )
    take(body).close()
    (folder / "source.txt").unlink()
    take(body).close()
    assert (home / "datasets" / "rows.txt").read_text() == "rows"


def test_a_local_server_is_reached_through_its_socket(take, tmp_path_factory):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := os.fspath(tmp_path_factory.mktemp("db") / "s"))
        server.listen()
        take(f'import socket; socket.socket(socket.AF_UNIX).connect("{path}")\n{FIT}')
        server.settimeout(5)
        assert server.accept()[0].recv(1) == b""


def test_a_cell_that_skips_a_training_replaces_no_file(folder, start_kernel):
    before = but_scripts(folder)
    cell = """\
        %%workbench bench --fit-index 1 --skip-earlier
        model = small()
        model.fit(x, y, epochs=1000, verbose=0)
        model.save("run/model.keras")
        tf.train.Checkpoint(model=model).write("run/kept")
        model.save_weights("new.weights.h5")
        {}
        model.fit(x, y)
    """
    with start_kernel(folder) as kernel:
        kernel.run(f"%load_ext workbench\n{helpers.PRELUDE}")
        kernel.run(textwrap.dedent(cell).format(""))
        with pytest.raises(AssertionError, match=r"line 7, .* would change \S*train\.log"):
            kernel.run(textwrap.dedent(cell).format('open("train.log", "w")'))
        assert but_scripts(folder) == before
        kernel.run('open("train.log", "w").close()')  # the guard is off again
    assert (folder / "train.log").read_text() == ""


def test_a_mistyped_mode_is_named(take, monkeypatch):
    monkeypatch.setenv("WORKBENCH_FILES", "yes")
    with pytest.raises(ValueError, match="private, guarded, real"):
        take(FIT)
