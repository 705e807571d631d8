import gzip
import json
import sys
import types
import urllib.error
import urllib.parse
import urllib.request

import psutil
import pytest

import workbench as wb
from tests import helpers
from workbench.errors import WorkloadError
from workbench.questions.profile.calls import TRACES
from workbench.questions.profile.tensorboard import frame_if_remote
from workbench.questions.profile.worker import trace
from workbench.runner.scratch import scratch_folder

NESTED = """
    def decode(a, b):
        product = tf.linalg.matmul(tf.ones([64, 4]), a[:, None] * tf.ones([1, 64]))
        return tf.reshape(product[0, :4], [4]), b
    shared = layers.Dense(512, name="dense")
    large = layers.Dense(4096, name="dense_1")
    inner = keras.Sequential([large, layers.Dense(4, name="frozen", trainable=False)])
    inputs = keras.Input((4,))
    hidden = inner(shared(inputs) + shared(inputs * 2))
    model = keras.Model(inputs, layers.Dense(1, name="head")(hidden))
    model.compile("adam", "mse")
    model.fit(rows.shuffle(64).map(decode).batch(64))
"""


@pytest.fixture(scope="module")
def nested_script(tmp_path_factory):
    return helpers.script(tmp_path_factory.mktemp("nested"), NESTED)


@pytest.fixture
def bench(nested_script):
    with helpers.from_shared_snapshot(nested_script) as bench:
        yield bench


def test_layers_stages_timeline_and_tensorboard(bench, tmp_path):
    profile = bench.profile(logdir=tmp_path / "my logs")
    layers = {layer.name: layer for layer in profile.layers}
    assert all(
        layers[name].forward and layers[name].backward for name in ("dense", "dense_1", "head")
    )
    # The second call of `dense` is traced under the name dense_1, which has a thousand times its
    # weights.
    assert 'name="dense_1"' in helpers.line_of(max(profile.layers, key=lambda layer: layer.seconds))
    assert profile.optimizer and profile.loss and profile.unassigned < profile.model_seconds / 3
    (decode,) = (stage for stage in profile.stages if stage.kind == "map")
    assert (decode.name, helpers.line_of(decode)[:10], decode.seconds > 0) == (
        "decode",
        "def decode",
        True,
    )
    assert profile.timeline.keys() >= {"step", "input", "forward", "backward", "optimizer"}
    assert (len(profile.timeline["step"]), profile.overhead > -1, profile.step_seconds > 0) == (
        3,
        True,
        True,
    )
    assert 0 not in profile.to_frame()[["forward", "backward", "seconds"]].to_numpy()

    address = bench.tensorboard()
    assert bench.tensorboard() == address
    (board,) = helpers.live_workers()
    links = [link for link in psutil.net_connections() if link.pid == board.pid]
    assert {link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    secret = urllib.parse.urlsplit(address).path.strip("/")
    assert len(secret) > 40
    assert secret not in " ".join(board.cmdline()) + str(board.environ())
    for path in ("/", "/data/environment", "/data/plugin/profile/runs"):
        with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
            direct.open(urllib.parse.urljoin(address, path), timeout=60)
        assert secret not in refusal.value.read().decode() + str(refusal.value.headers)

    def get(route, **query):
        plugin = f"{address.partition('#')[0]}data/plugin/profile"
        url = f"{plugin}/{route}?{urllib.parse.urlencode(query)}"
        content = direct.open(url, timeout=60).read()
        return json.loads(gzip.decompress(content) if content[:1] == b"\x1f" else content)

    (run,) = helpers.eventually(lambda: get("runs"))
    host = get("hosts", run=run, tag="overview_page")[0]["hostname"]
    _, steps, *_ = get("data", run=run, tag="overview_page", host=host)
    assert len(steps["rows"]) >= profile.steps - 2 > 0
    assert float(steps["p"]["steptime_ms_average"]) > 0
    bench.close()
    assert helpers.live_workers() == []


@pytest.mark.quick
def test_the_frame_in_a_remote_notebook_keeps_the_secret(monkeypatch):
    address = "http://127.0.0.1:6123/secret/#profile"
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    assert frame_if_remote(address) is None
    monkeypatch.setenv("JUPYTERHUB_SERVICE_PREFIX", "/user/a/")
    assert frame_if_remote(address).src == "/user/a/proxy/6123/secret/#profile"
    monkeypatch.setenv("TENSORBOARD_PROXY_URL", "/ports/%PORT%?token=1")
    assert frame_if_remote(address).src == "/ports/6123/secret/?token=1#profile"
    monkeypatch.setitem(sys.modules, "google.colab", types.ModuleType("colab"))
    assert "proxyPort(6123" in frame_if_remote(address).data
    assert '"secret/?tensorboardColab' in frame_if_remote(address).data


@pytest.mark.parametrize(
    "knobs",
    helpers.long_except(
        [{"xla": True}, {"steps_per_execution": 4, "cache": True}, {"strategy": "mirrored"}], 1
    ),
)
def test_under_a_config(bench, tmp_path, knobs):
    profile = bench.profile(wb.Config(**knobs), tmp_path)
    assert (profile.status, bool(profile.notes), profile.model_seconds > 0) == ("ok", True, True), (
        profile.message
    )
    if "xla" not in knobs:
        assert max(profile.layers, key=lambda layer: layer.seconds).name == "dense_1"


@pytest.mark.parametrize("content", [b"", b"not a trace" * 100])
def test_an_unreadable_trace_is_named(tmp_path, content):
    (path := tmp_path / "host.xplane.pb").write_bytes(content)
    with pytest.raises(WorkloadError, match=r"host\.xplane\.pb cannot be read.*profile again"):
        trace.operations(path, [])


@pytest.mark.quick
def test_a_trace_that_is_damaged_on_disk_keeps_the_step_time(take, tmp_path):
    bench = take(f"""
        import glob
        TRACES = {str(scratch_folder())!r} + "/snapshot-*/*/plugins/profile/*/*.pb"
        class Damaging(keras.Sequential):
            def reset_metrics(self):
                for path in glob.glob(TRACES):
                    open(path, "wb").write(b"cut")
        model = Damaging([keras.Input((4,)), layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(rows.batch(128))
    """)
    profile = bench.profile(logdir=tmp_path)
    assert (profile.status, profile.layers, profile.optimizer, profile.step_seconds > 0) == (
        "failed",
        [],
        None,
        True,
    )
    assert "cannot be read" in str(profile)


@pytest.mark.quick
def test_bad_folders(plain, plain_script, tmp_path):
    with pytest.raises(ValueError, match="Choose another logdir"):
        plain.profile(logdir=plain_script)
    with pytest.raises(ValueError, match="Run profile first"):
        plain.tensorboard(tmp_path)


def test_a_deep_model_has_all_its_layers_timed(take, tmp_path):
    bench = take("""
        pairs = [(layers.Dense(8, "relu"), layers.LayerNormalization()) for _ in range(12)]
        small(keras.Input((4,)), *sum(pairs, ())).fit(x, y)
    """)
    profile = bench.profile(logdir=tmp_path)
    timed = [layer for layer in profile.layers if layer.forward and layer.backward]
    assert (len(timed), profile.notes) == (26, [])
    # The converter's table alone does not have them all.
    assert len(trace.operations(next(tmp_path.glob(TRACES)), [])) > 1.2 * trace._MOST_LISTED
