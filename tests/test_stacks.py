"""The versions that users have.

`make test-oldest` and `make test-colab` run the whole suite on them.
"""

import os
import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests import stacks
from tests.helpers import ROOT
from workbench.compat.versions import TESTED

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NEEDED = list(map(Requirement, PROJECT["dependencies"]))


def pins(name):
    lines = (ROOT / "stacks" / f"{name}.txt").read_text().splitlines()
    return {
        each.name: each.specifier
        for each in (Requirement(line) for line in lines if not line.startswith("#"))
    }


@pytest.mark.timeout(1200)
def test_the_doctor_passes_on_the_oldest_stack_in_which_nothing_is_replaced(tmp_path):
    prefix = stacks.install("oldest", tmp_path / "environment")
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(
        [prefix / "bin" / "workbench", "doctor"], env=environment, capture_output=True, text=True
    )
    shutil.rmtree(prefix)  # 3 GB, which pytest would keep
    assert done.returncode == 0, done.stdout + done.stderr
    for words in (
        "tensorflow 2.18.0",
        "keras 3.8.0",
        "ok compare",
        "ok profile",
        "ok compress",
        "No test failed",
    ):
        assert words in " ".join(done.stdout.split())


@pytest.mark.quick
def test_each_lower_bound_is_tested_and_there_is_no_upper_one():
    oldest = {
        name: Version(next(iter(specifier)).version) for name, specifier in pins("oldest").items()
    }
    bounds = {
        each.name: [(bound.operator, Version(bound.version)) for bound in each.specifier]
        for each in NEEDED
    }
    assert bounds == {name: [(">=", oldest[name])] for name in bounds}
    for name, (first, (major, minor)) in TESTED.items():
        assert oldest[name].release[:2] == first
        assert pins("newest")[name] == f">={major}.{minor},<{major}.{minor + 1}"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("system", "machine", "left_out"),
    [
        ("linux", "x86_64", []),
        ("darwin", "arm64", []),
        ("linux", "aarch64", ["tensorboard-plugin-profile"]),
        ("darwin", "x86_64", ["ai-edge-litert", "ai-edge-quantizer", "tensorboard-plugin-profile"]),
    ],
)
def test_a_package_without_a_build_does_not_cost_the_install(system, machine, left_out):
    platform = {"sys_platform": system, "platform_machine": machine}
    assert [
        each.name for each in NEEDED if each.marker and not each.marker.evaluate(platform)
    ] == left_out


@pytest.mark.quick
@pytest.mark.parametrize(("status", "extras"), [(0, "dev,gpu"), (9, "dev")])
def test_make_lab_takes_the_newest_versions_and_cuda_where_a_driver_answers(
    status, extras, tmp_path
):
    (driver := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nexit {status}\n")
    driver.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["make", "--dry-run", "--always-make", "lab"]
    planned = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert f"--constraint stacks/newest.txt --editable '.[{extras}]'" in planned
    assert Requirement(*PROJECT["optional-dependencies"]["gpu"]).extras == {"and-cuda"}
