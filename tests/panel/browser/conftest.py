"""One Chromium, one JupyterLab and one kernel. A test has a page and a notebook of its own."""

import json
import urllib.request

import pytest
from jupyter_client import BlockingKernelClient
from playwright.sync_api import expect

from tests import helpers
from tests.panel import lab

_MILLISECONDS = 120_000
_CLEAR = f"""
import sys
sys.path.append({str(helpers.ROOT)!r})
from tests.panel import short_runs
sys.path.pop()
short_runs.clear_this_kernel()
short = short_runs.in_this_kernel()
"""

expect.set_options(timeout=_MILLISECONDS)


class SharedLab:
    """A JupyterLab whose notebooks share a kernel, since each imports TensorFlow twice."""

    def __init__(self, folder, server):
        self.folder = folder
        self.server = server
        self.notebooks = folder / "lessons"
        self._kernel = self._post("kernels", {"name": "python3"})["id"]

    def _post(self, path, body):
        request = urllib.request.Request(
            f"{self.server['url']}api/{path}",
            json.dumps(body).encode(),
            {"Authorization": f"token {self.server['token']}"},
        )
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def run(self, code):
        """Run code in the shared kernel, unseen. There, `short` is its `ShortRuns`."""
        client = BlockingKernelClient()
        client.load_connection_file(
            self.folder / "JUPYTER_RUNTIME_DIR" / f"kernel-{self._kernel}.json"
        )
        client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        try:
            reply = client.execute(code, silent=True, reply=True, timeout=120)["content"]
        finally:
            client.stop_channels()
        assert reply["status"] == "ok", "\n".join(reply["traceback"])

    def share_kernel_with(self, notebook):
        self.run(_CLEAR)
        session = {"path": notebook.name, "name": notebook.name, "type": "notebook"}
        self._post("sessions", session | {"kernel": {"id": self._kernel}})

    def open(self, page, notebook, theme=None):
        lab.set_theme(self.folder, theme)
        # In a workspace of its own, so that the notebooks of other tests stay closed.
        path = f"lab/workspaces/{notebook.stem}/tree/{notebook.name}"
        page.goto(f"{self.server['url']}{path}?token={self.server['token']}")
        page.get_by_text("| Idle").wait_for()


@pytest.fixture(scope="package")
def browser():
    with lab.chromium() as launched:
        yield launched


@pytest.fixture(scope="package")
def shared_lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with lab.jupyterlab(folder) as server:
        yield SharedLab(folder, server)


@pytest.fixture
def page(browser):
    page = browser.new_page()
    page.set_default_timeout(_MILLISECONDS)
    yield page
    page.close()


@pytest.fixture
def open_notebook(shared_lab, page, request):
    """Return a function that opens a notebook of the given cells in `page`, and gives its path."""

    def open_cells(*cells, size, theme=None):
        notebook = lab.write_notebook(shared_lab.notebooks / f"{request.node.name}.ipynb", cells)
        shared_lab.share_kernel_with(notebook)
        width, height = size
        page.set_viewport_size({"width": width, "height": height})
        shared_lab.open(page, notebook, theme)
        return notebook

    return open_cells
