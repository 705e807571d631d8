import contextlib
import os
import shutil

import pytest

import workbench as wb
from tests import helpers
from workbench.measure import workers
from workbench.questions.compare import run as compare


@pytest.fixture
def take(tmp_path):
    """A Workbench on a script made of the shared prelude and this body."""
    with contextlib.ExitStack() as stack:
        yield lambda body, **options: stack.enter_context(
            wb.Workbench.from_script(helpers.script(tmp_path, body), **options)
        )


@pytest.fixture
def plain(take):
    return take("small().fit(rows.map(lambda a, b: (a * 2, b)).batch(16))")


@pytest.fixture(autouse=True)
def short_measurements(monkeypatch):
    """No test asserts a close call, so none waits for one; and none leaves warm workers to the next."""
    monkeypatch.setattr(compare, "_PATIENCE", 0)
    yield
    workers.warm.release()


class Kernel:
    """A real IPython kernel."""

    def __init__(self, folder, **environment):
        from jupyter_client.manager import start_new_kernel

        self.manager, self.client = start_new_kernel(cwd=str(folder), env={**os.environ, **environment})
        self.pid = self.manager.provisioner.pid

    def run(self, code):
        """What the cell printed. An error in it fails the test."""
        printed = []
        reply = self.client.execute_interactive(
            code, timeout=200, output_hook=lambda message: printed.append(message["content"].get("text", ""))
        )
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return "".join(printed)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="session")
def start_kernel():
    return lambda folder, **environment: contextlib.closing(Kernel(folder, **environment))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Install Chromium, or name it in CHROMIUM.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
