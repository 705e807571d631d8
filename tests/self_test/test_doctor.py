"""The doctor in environments that lack something. tests/test_stacks.py runs it in a sound one."""

import pynvml
import pytest
from click.testing import CliRunner

import workbench as wb
from tests import helpers
from workbench.cli import main
from workbench.compat import widgets
from workbench.measure import workers
from workbench.runner.launcher import Launcher

WITHOUT = "import sys; sys.modules.update(xprof=None, ai_edge_litert=None, ai_edge_quantizer=None)"


@pytest.mark.filterwarnings("ignore:The model looks untrained")
def test_without_the_profile_plugin_and_litert_all_else_works(tmp_path, monkeypatch, take):
    (tmp_path / "without.py").write_text(WITHOUT)
    launcher = Launcher(
        ("without", workers.MAIN), {**workers.launcher._environment, "PYTHONPATH": str(tmp_path)}
    )
    monkeypatch.setattr(workers, "launcher", launcher)
    checkup = wb.doctor()
    failed = {
        outcome.name: outcome.message for outcome in checkup.outcomes if outcome.status == "FAILED"
    }
    assert (checkup.ok, list(failed)) == (False, ["profile", "compress exports to LiteRT"])
    assert "pip install tensorboard-plugin-profile" in failed["profile"]
    assert "pip install ai-edge-litert" in failed["compress exports to LiteRT"]
    assert "2 of 8 tests failed" in str(checkup)
    assert helpers.problems([take("small().fit(x, y)").compress(variants=["tf_function"])]) == []
    launcher.stop()


@pytest.mark.quick
def test_a_broken_driver_and_a_wrong_backend_each_get_their_remedy(monkeypatch):
    def mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", mismatch)
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    result = CliRunner().invoke(main, ["doctor"], catch_exceptions=False)
    said = " ".join(result.output.split())
    assert result.exit_code == 1
    for words in (
        "version mismatch",
        "restart the machine",
        "Set KERAS_BACKEND=tensorflow",
        "not run all other tests",
    ):
        assert words in said


@pytest.mark.quick
def test_a_jupyterlab_that_cannot_draw_widgets_is_told_in_the_panels_place(plain, monkeypatch):
    monkeypatch.setattr(
        widgets, "installed", lambda *_: {"ipywidgets": "7.7.1", "jupyterlab-widgets": "3.0.17"}
    )
    assert "jupyterlab-widgets&lt;3" in helpers.static_html(plain.panel())
