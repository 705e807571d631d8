import pytest

from tests import helpers
from tests.gpu import stand_in
from workbench.measure import scheduler, workers
from workbench.runner.launcher import Launcher


@pytest.fixture(autouse=True)
def short_bursts(monkeypatch):
    monkeypatch.setattr(scheduler, "_BURST_TURNS", 4)


@pytest.fixture(scope="module")
def server_with_stand_in():
    environment = {**workers.launcher._environment, "PYTHONPATH": str(helpers.ROOT)}
    launcher = Launcher((workers.MAIN, "tests.gpu.in_workers"), environment)
    yield launcher, environment
    launcher.stop()


@pytest.fixture
def gpu(real_files, server_with_stand_in, tmp_path_factory, monkeypatch):
    launcher, environment = server_with_stand_in
    folder = environment.setdefault("STAND_IN_GPU", str(tmp_path_factory.mktemp("gpu")))
    monkeypatch.setenv("STAND_IN_GPU", folder)
    for name in ("CUDA_VISIBLE_DEVICES", "TF_FORCE_GPU_ALLOW_GROWTH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(workers, "launcher", launcher)
    stand_in.configure()
    stand_in.patch_nvml(monkeypatch.setattr)
    return stand_in
