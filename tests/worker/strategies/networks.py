"""Hosts for a test: network namespaces on one bridge, which nothing else can reach."""

import contextlib
import os
import shutil
import subprocess
import uuid

import pytest


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@contextlib.contextmanager
def hosts(count):
    """For each host, the words that run a command on it, and its address."""
    names = [f"wb-{uuid.uuid4().hex[:8]}" for _ in range(count + 1)]
    switch = names.pop()
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", switch], check=False).returncode
    ):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "This needs iproute2, and the right to add namespaces."
        )
    with contextlib.ExitStack() as stack:
        stack.callback(_ip, "netns", "delete", switch)
        _ip("-n", switch, "link", "add", "name", "switch", "up", "type", "bridge")
        for number, name in enumerate(names, start=1):
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
            pair = ["type", "veth", "peer", "name", "eth0", "netns", name]
            _ip("-n", switch, "link", "add", f"port{number}", *pair)
            _ip("-n", switch, "link", "set", f"port{number}", "master", "switch", "up")
            _ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "eth0")
            _ip("-n", name, "link", "set", "eth0", "up")
            _ip("-n", name, "link", "set", "lo", "up")
        yield [
            (["ip", "netns", "exec", name], f"10.77.0.{number}")
            for number, name in enumerate(names, start=1)
        ]
