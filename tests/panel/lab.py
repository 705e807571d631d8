"""A real JupyterLab, started by `workbench lab`, with its own settings."""

import contextlib
import json
import os
import socket
import subprocess
import sys

from tests import helpers


@contextlib.contextmanager
def jupyterlab(folder, theme="JupyterLab Light"):
    """Yields the server's description, as Jupyter writes it."""
    settings = folder / "settings"
    for plugin, values in {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "apputils-extension/themes": {"theme": theme},
    }.items():
        path = settings / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR")
    environment = {**os.environ, "JUPYTERLAB_SETTINGS_DIR": str(settings), **{n: str(folder / n) for n in names}}
    command = [sys.executable, "-m", "workbench", "lab", "--folder", folder / "lessons", "--no-browser", "--port=0"]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen([*command, "--LabApp.extension_manager=readonly"], env=environment, stderr=log)
    try:
        assert helpers.eventually(lambda: "is running at" in (folder / "log").read_text(), 90)
        about = json.loads(next((folder / "JUPYTER_RUNTIME_DIR").glob("jpserver-*.json")).read_text())
        assert helpers.eventually(lambda: _listens(about["port"]))  # it says so a moment before it does
        yield about
    finally:
        server.terminate()
        server.wait(60)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def open_first_notebook(page, server):
    page.goto(f"{server['url']}?token={server['token']}")
    page.get_by_text("| Idle").wait_for()


def run_cell(page, containing):
    page.locator(".jp-CodeCell .cm-content", has_text=containing).click()
    page.keyboard.press("Control+Enter")
