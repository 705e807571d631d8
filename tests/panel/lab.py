"""A real JupyterLab, started by `workbench lab`, with its own settings."""

import contextlib
import importlib.metadata
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil
import pytest
from packaging.version import Version
from playwright.sync_api import sync_playwright

from tests import helpers


@contextlib.contextmanager
def chromium():
    path = (
        os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    )
    if not path:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("Install Chromium, or name it in CHROMIUM.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-gpu", "--disable-quic"]
        )


def _write_settings(folder, plugin, values):
    path = folder / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values))


def set_theme(folder, theme):
    """Set the theme of the pages that are loaded from now on."""
    theme = theme or os.environ.get("THEME", "JupyterLab Light")
    _write_settings(folder, "apputils-extension/themes", {"theme": theme})


@contextlib.contextmanager
def jupyterlab(folder, theme=None, workbench=(sys.executable, "-m", "workbench")):
    """Yield the server's description, as Jupyter writes it."""
    set_theme(folder, theme)
    no_news = {"fetchNews": "false", "checkForUpdates": False}
    _write_settings(folder, "apputils-extension/notification", no_news)
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR")
    environment = {
        **os.environ,
        "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
        **{n: str(folder / n) for n in names},
    }
    command = [*workbench, "lab", "--folder", folder / "lessons", "--no-browser", "--port=0"]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            [*command, "--LabApp.extension_manager=readonly"],
            cwd=folder,
            env=environment,
            stderr=log,
        )
    try:
        assert helpers.eventually(
            lambda: "To access the server" in (folder / "log").read_text(), 90
        )
        about = json.loads(
            next((folder / "JUPYTER_RUNTIME_DIR").glob("jpserver-*.json")).read_text()
        )
        # It says so a moment before it does.
        assert helpers.eventually(lambda: _listens(about["port"]))
        yield about
    finally:
        server.terminate()
        try:
            server.wait(20)
        except subprocess.TimeoutExpired:
            # Jupyter fails to stop while a kernel is still restarting.
            for process in (*psutil.Process(server.pid).children(), server):
                process.kill()
            server.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def open_first_notebook(page, server):
    page.goto(f"{server['url']}?token={server['token']}")
    page.get_by_text("| Idle").wait_for()


def run_cell(page, containing):
    page.locator(".jp-CodeCell .cm-content", has_text=containing).click()
    page.keyboard.press("Control+Enter")


def write_notebook(path, cells):
    path.parent.mkdir(exist_ok=True)
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = list(map(nbformat.v4.new_code_cell, cells))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), path)
    return path


def save(page, notebook, words):
    """Save the notebook, and wait until its file has these words."""
    page.keyboard.press("Control+s")
    assert helpers.eventually(lambda: words in notebook.read_text())


def press(panel, label):
    panel.get_by_role("button", name=label, exact=True).click()


def choose(panel, knob, label):
    panel.locator(f".wb-knob-{knob} select").select_option(label=label)


def wait_for_text(part, words):
    """Wait as `expect` does, but look twice as often."""
    part.filter(has_text=words).wait_for(state="attached")


def wait_until_idle(panel):
    panel.locator("button:disabled", has_text="Stop").wait_for()


def expect_first_number(panel):
    wait_for_text(panel.locator(".wb-says"), "As written, the model trains")


def cut_off(panel):
    """Return the text of each part that is wider than its place."""
    return panel.locator(
        ".lm-TabBar-tabLabel, .p-TabBar-tabLabel, button, label, .wb, .wb-scrolls"
    ).evaluate_all(
        "all => all.filter(part => part.scrollWidth > part.clientWidth).map(part => part.innerText)"
    )


def screenshot(part, name):
    if folder := os.environ.get("SCREENSHOTS"):
        part.screenshot(path=Path(folder) / f"{name}.png")


def export_from_menu(page, notebook, path, sanitize):
    # Its menu has no dialog to ask this in.
    if Version(importlib.metadata.version("jupyterlab")) < Version("4.7"):
        address = f"/nbconvert/html/{notebook.name}?sanitize_html={str(sanitize).lower()}"
        path.write_text(
            page.evaluate("address => fetch(address).then(response => response.text())", address)
        )
        return path
    page.get_by_role("menuitem", name="File").click()
    page.locator(".lm-Menu-item", has_text="Export Notebook").click()
    page.get_by_role("menuitem", name="HTML", exact=True).click()
    page.locator(".jp-Dialog input[type=checkbox]:visible").set_checked(sanitize)
    with page.context.expect_event("download", timeout=120_000) as started:
        page.locator(".jp-Dialog .jp-mod-accept").click()
    started.value.save_as(path)
    return path


def export_with_nbconvert(notebook):
    from nbconvert import HTMLExporter  # slow to import

    html, _ = HTMLExporter().from_filename(str(notebook))
    exported = notebook.with_suffix(".html")
    exported.write_text(html, encoding="utf-8")
    return exported


def open_offline(page, path):
    page.route(re.compile("^https?:"), lambda route: route.abort())
    page.goto(path.as_uri())


def open_tab(panel, title):
    panel.locator(".lm-TabBar-tab, .p-TabBar-tab", has_text=title).click()
    return panel.locator(f".wb-tab-{title.lower()}")


def plots_in(part):
    """Return whether each visible image has loaded."""
    return part.locator("img:visible").evaluate_all(
        "all => all.map(image => image.naturalWidth > 500)"
    )


def without_styles(notebook):
    """Write the saved outputs for a viewer that removes scripts, styles and images in HTML."""
    shown = []
    for cell in nbformat.read(notebook, 4).cells:
        for data in (output.get("data", {}) for output in cell.get("outputs", [])):
            if "image/png" in data:
                shown.append(f'<img src="data:image/png;base64,{data["image/png"]}">')
            html = re.sub(
                r"<(style|script)\b.*?</\1>|<img[^>]*>",
                "",
                data.get("text/html", ""),
                flags=re.DOTALL,
            )
            shown.append(re.sub(r' (style|class|hidden)(="[^"]*")?(?=[ >])', "", html))
    (page := notebook.with_name("viewer.html")).write_text("<meta charset=utf-8>" + "".join(shown))
    return page
