"""The choice of devices. No GPU is at hand, so this is the logic alone."""

import pytest

from workbench import Config
from workbench.protocol.hosts import Hosts
from workbench.worker.devices import replica_devices, task_device

pytestmark = pytest.mark.quick

SINGLE, MIRRORED = Config(strategy="single", replicas=1), Config(strategy="mirrored", replicas=3)


@pytest.mark.parametrize(
    ("config", "written", "gpus", "devices"),
    [
        (Config(), SINGLE, 0, ["CPU:0"]),
        (Config(), SINGLE, 2, ["GPU:0"]),
        (Config(), Config(device="GPU:1"), 2, ["GPU:1"]),
        (Config(device="CPU:0"), SINGLE, 2, ["CPU:0"]),
        (Config(strategy="mirrored"), SINGLE, 3, ["GPU:0", "GPU:1", "GPU:2"]),
        (Config(strategy="mirrored"), SINGLE, 1, ["CPU:0", "CPU:1"]),
        (Config(strategy="mirrored", device="CPU:0"), SINGLE, 4, ["CPU:0", "CPU:1"]),
        (Config(strategy="mirrored"), Config(device="CPU:0"), 4, ["CPU:0", "CPU:1"]),
        (Config(replicas=2), SINGLE, 4, ["GPU:0", "GPU:1"]),
        (Config(), MIRRORED, 4, ["GPU:0", "GPU:1", "GPU:2"]),
        (Config(strategy="single", replicas=2), MIRRORED, 4, ["GPU:0"]),
    ],
)
def test_replica_devices(config, written, gpus, devices):
    assert replica_devices(config, written, gpus) == devices


@pytest.mark.parametrize(("gpus", "numbers"), [(2, [0, 1, 0, 1]), (1, [0, 0, 0, 0])])
def test_tasks_on_one_node_take_a_gpu_each(gpus, numbers):
    addresses = ("a:8888", "a:8889", "b:8888", "b:8889")
    taken = [
        task_device(Config(), SINGLE, Hosts(addresses, 0, rank), False, gpus) for rank in range(4)
    ]
    assert taken == [f"GPU:{number}" for number in numbers]
