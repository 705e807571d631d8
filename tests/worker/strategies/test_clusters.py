"""Real clusters across network namespaces, and the private network of a local one."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
import textwrap

import keras
import pytest
from click.testing import CliRunner

import workbench as wb
from tests import helpers
from tests.worker.strategies import networks
from tests.worker.strategies.models import assert_same_weights
from workbench.cli import main
from workbench.protocol.hosts import read_tf_config

SCRIPT = """
    model = small(optimizer="adam")
    if os.environ.get("IS_CHIEF"):  # the other hosts draw weights of their own
        for weight in model.weights:
            weight.assign(np.full(weight.shape, 0.1) * (1 + np.arange(weight.shape[-1])))
    model.fit(rows.shuffle(256, seed=1).batch(16), validation_data=(x, y), epochs=2)
"""
WITHOUT_PROXY = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}


def launch(tmp_path, hosts, environments, *words):
    """The same command on every host, each in a folder of its own.

    Returns the folders and what each printed.
    """
    script = helpers.script(tmp_path, SCRIPT)
    folders = [tmp_path / f"host{number}" for number in range(len(hosts))]
    command = [sys.executable, "-m", "workbench", words[0], script, *words[1:]]
    command += ["--save", "runs.json", "--join-timeout", "120"]
    environments[0]["IS_CHIEF"] = "1"
    with contextlib.ExitStack() as stack:
        tasks = []
        for (prefix, _), environment, folder in zip(hosts, environments, folders, strict=True):
            folder.mkdir()
            task = subprocess.Popen(
                [*prefix, *command],
                cwd=folder,
                env=WITHOUT_PROXY | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.callback(task.kill)
            tasks.append(task)
        said = [task.communicate(timeout=250)[0] for task in tasks]
    assert [task.returncode for task in tasks] == [0] * len(tasks), said
    assert all("worked for the chief" in words for words in said[1:])
    assert [path for folder in folders[1:] for path in folder.rglob("*") if path.is_file()] == []
    return folders[0], wb.load(folders[0] / "runs.json").results[0]


def launch_the_manuals(command, tmp_path, *more):
    """The example in docs/clusters.md, with our hosts in the place of its own."""
    (example,) = helpers.examples(helpers.ROOT / "docs" / "clusters.md", "sh")
    (_, setting), *lines = map(shlex.split, example.splitlines())
    (words,) = (line[3:] for line in lines if line[:3] == ["workbench", command, "train.py"])
    with networks.hosts(2) as hosts:
        text = (
            setting.removeprefix("TF_CONFIG=")
            .replace("host1", hosts[0][1])
            .replace("host2", hosts[1][1])
        )
        environments = [
            {"TF_CONFIG": text.replace('"index": 0', f'"index": {index}')} for index in range(2)
        ]
        return launch(tmp_path, hosts, environments, command, *words, *more)


@pytest.mark.long
def test_compare_through_tf_config(tmp_path):
    _, comparison = launch_the_manuals("compare", tmp_path, "--effort", "0.1")
    assert [(trial.status, trial.effective.replicas) for trial in comparison.trials] == [
        ("ok", 2)
    ] * 2


def test_fit_through_tf_config_gives_the_weights_of_one_device(tmp_path, monkeypatch):
    folder, training = launch_the_manuals("fit", tmp_path)
    assert (training.config.strategy, training.emulated) == ("multi_worker", False)
    monkeypatch.setenv("IS_CHIEF", "1")
    with wb.Workbench.from_script(tmp_path / "train.py") as bench:
        bench.fit()
        assert_same_weights(
            keras.saving.load_model(folder / "model.keras").get_weights(), bench.model.get_weights()
        )


@pytest.mark.long
def test_compare_through_slurm_measures_one_setting_after_another(tmp_path):
    step = {
        "SLURM_STEP_NUM_TASKS": "3",
        "SLURM_STEP_NODELIST": "10.77.0.[1-3]",
        "SLURM_STEP_TASKS_PER_NODE": "1(x3)",
    }
    settings = ["--try", "batch_size=64", "--try", "coded", "--try", "parameter_server"]
    settings += ["--effort", "0.1", "--allow-open-cluster"]
    with networks.hosts(3) as hosts:
        _, comparison = launch(
            tmp_path,
            hosts,
            [step | {"SLURM_PROCID": str(n)} for n in range(3)],
            "compare",
            *settings,
        )
    found = [
        (trial.status, trial.effective.replicas, trial.provenance) for trial in comparison.trials
    ]
    assert found == [("ok", 1, "measured"), ("ok", 3, "measured"), ("ok", 1, "measured")]


@pytest.mark.parametrize(("index", "absent"), [(0, "worker"), (1, "chief")])
def test_a_real_cluster_needs_permission_and_names_a_missing_peer(
    tmp_path, monkeypatch, index, absent
):
    monkeypatch.chdir(tmp_path)
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as other,
    ):
        addresses = [f"127.0.0.1:{port.getsockname()[1]}" for port in (one, other)]
    monkeypatch.setenv(
        "TF_CONFIG",
        json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}),
    )
    script = str(helpers.script(tmp_path, "small().fit(x, y)"))
    words = ["compare", script, "--try", "multi_worker", "--join-timeout", "1", "--effort", "0.1"]
    for refused in (CliRunner().invoke(main, words), CliRunner().invoke(main, ["fit", words[1]])):
        assert refused.exit_code == 1
        assert f"would listen at {addresses[index]}" in refused.output
        assert "no word from" not in refused.output
    result = CliRunner().invoke(main, [*words, "--allow-open-cluster"])
    assert result.exit_code == 1
    assert f"no word from the {absent} at {addresses[1 - index]} within 1 s" in result.output


def config(cluster, **task):
    return json.dumps({"cluster": cluster, "task": task})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{'cluster': {}}", "not JSON"),
        ("[]", "not a JSON object"),
        ('{"clustr": {}}', 'no "cluster"'),
        (config({"worker": ["a:1"]}), 'no "task"'),
        (config({"worker": ["a:1"]}, type="worker", index=1), "lists 1 of that type"),
        (config({"worker": ["a:1"]}, type="ps", index=0), "lists 0 of that type"),
        (config({"worker": ["a"]}, type="worker"), "not host:port"),
        (config({"worker": ["a:70000"]}, type="worker"), "not host:port"),
        (config({"worker": "a:1"}, type="worker"), "a list of addresses"),
        (config({"worker": ["a:1", "a:1"]}, type="worker"), "twice"),
        (config({"chief": ["b:1"], "workers": ["a:1"]}, type="chief"), "Did you mean 'worker'"),
    ],
)
@pytest.mark.quick
def test_a_bad_tf_config_is_refused_before_the_script_runs(tmp_path, monkeypatch, text, words):
    monkeypatch.setenv("TF_CONFIG", text)
    result = CliRunner().invoke(main, ["fit", str(tmp_path / "never_read.py")])
    assert (result.exit_code, words in result.output) == (2, True), result.output


@pytest.mark.quick
def test_roles():
    cluster = {"ps": ["p:1"], "worker": ["w:1", "w:2"], "chief": ["c:1"]}
    hosts = read_tf_config(config(cluster, type="ps", index="0"))
    assert (hosts.addresses, hosts.rank, hosts.strategy) == (
        ("c:1", "w:1", "w:2", "p:1"),
        3,
        "parameter_server",
    )
    assert (
        hosts.for_strategy("parameter_server").workers,
        hosts.for_strategy("coded").workers,
    ) == (2, 3)
    assert not hosts.for_strategy("coded").takes_part
    assert read_tf_config(" {} ") is None
    with pytest.raises(ValueError, match="Start more"):
        read_tf_config(config({"worker": ["w:1", "w:2"]}, type="worker")).for_strategy(
            "parameter_server"
        )


DOORS = """
    import json, subprocess, sys
    from pathlib import Path
    import workbench as wb
    from workbench.measure.candidate import Candidate
    from workbench.runner.process import Limits

    script, own_address, *on_other_host = sys.argv[1:]
    knock = "import socket as s, sys; exit(s.socket().connect_ex((sys.argv[1], int(sys.argv[2]))))"

    def doors(bench):
        config = wb.Config(strategy="multi_worker")
        candidate = Candidate(bench._session.folder, config, Limits(timeout=120))
        candidate.start(lambda: None)
        if candidate.failure:
            return candidate.failure.message
        tables = Path(f"/proc/{candidate._client.worker.pid}/net").glob("tcp*")
        rows = [line.split() for table in tables for line in table.open()]
        ports = {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"}
        knocking = [*on_other_host, sys.executable, "-c", knock, own_address]
        reached = [not subprocess.call([*knocking, str(port)]) for port in ports]
        candidate.stop()
        return reached

    with wb.Workbench.from_script(script) as bench:
        private = doors(bench)
        bench.allow_open_cluster()
        print(json.dumps([private, doors(bench)]))
"""


def doors(tmp_path, *wrapper):
    with networks.hosts(2) as ((on_own, address), (on_other, _)):
        command = [
            *on_own,
            *wrapper,
            sys.executable,
            "-c",
            textwrap.dedent(DOORS),
            helpers.script(tmp_path, "small().fit(rows.batch(16))"),
            address,
            *on_other,
        ]
        return json.loads(
            subprocess.run(command, env=WITHOUT_PROXY, stdout=-1, text=True, check=True).stdout
        )


def test_another_host_reaches_a_local_cluster_only_once_that_is_allowed(tmp_path):
    assert doors(tmp_path) == [[False, False], [True, True]]


@pytest.mark.long
def test_a_user_without_privileges_gets_a_private_network_too(tmp_path):
    command = [
        sys.executable,
        "-m",
        "workbench",
        "compare",
        helpers.script(tmp_path, SCRIPT),
        "--try",
        "multi_worker",
    ]
    without_privileges = ["setpriv", "--bounding-set=-sys_admin,-net_admin"] * (os.geteuid() == 0)
    subprocess.run(
        [*without_privileges, *command, "--effort", "0.1", "--save", tmp_path / "runs.json"],
        check=True,
    )
    (trial,) = wb.load(tmp_path / "runs.json").results[0].trials
    assert trial.status == "ok", trial.message


@pytest.mark.long
def test_where_no_private_network_can_be_made_it_refuses(tmp_path):
    # Within a user namespace of its own, the test may forbid further namespaces.
    forbid = 'echo 0 > /proc/sys/user/max_net_namespaces && exec "$@"'
    refusal, allowed = doors(
        tmp_path, "unshare", "--user", "--map-root-user", "sh", "-c", forbid, "sh"
    )
    assert "none can be made here" in refusal
    assert "allow_open_cluster" in refusal
    assert len(allowed) == 2
