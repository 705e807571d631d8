"""The examples of docs/contributing.md, added to a copy of the package as that page says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests import helpers

BLOCKS = re.findall(
    r"^```python (\S+)\n(.*?)^```",
    (helpers.ROOT / "docs" / "contributing.md").read_text(),
    re.DOTALL | re.MULTILINE,
)
# For the two files that exist: the line that the block goes before.
PLACES = {
    "workbench/config/knobs.py": "    def __new__(",
    "workbench/bench.py": "    def allow_open_cluster(",
}
IMPORTS = (
    "from workbench.questions.zeros.record import Zeros\nfrom workbench.questions.zeros.run import"
    " zeros_task\n"
)

USE = """
import sys
import workbench as wb
from workbench.config import parse_config
from workbench.config.knobs import knobs_with
from workbench.config.traits import Trait
assert wb.__file__.startswith(sys.argv[1]), wb.__file__

config = parse_config("clip-norm=0.5")
cast = wb.Config(cast_inputs=True)
with wb.Workbench.from_script("train.py") as bench:
    comparison = bench.compare(wb.Config(clip_norm=0.5, cast_inputs=True), effort=0.1)
    assert comparison.baseline.effective.clip_norm is None
    assert comparison.trials[0].effective.clip_norm == 0.5
    assert "clip norm 0.5" in str(comparison)
    assert "+model.optimizer.global_clipnorm = 0.5" in bench.code(config)
    assert bench.panel()._controls.inputs["clip_norm"].description == "Clip norm"
    assert "clip_norm: The largest norm" in wb.Config.__doc__

    assert comparison.trials[0].effective.cast_inputs
    assert ".fit(train.map(to_float32))" in bench.code(cast)
    assert "cast_inputs" in knobs_with(Trait.REPLACES_DATA)

    zeros = bench.zeros()
    assert sorted(zeros.shares.values()) == [0, 0, 1, 1], zeros  # the kernels, and the biases
    assert wb.load(bench.save("runs.json")).results == [comparison, zeros]
    assert "2 weights are all zero." in bench.report("report.html").read_text()
    assert "2 weights are all zero." in str(wb.replay("runs.json", hidden=False)._fallback._bundles)
with wb.Workbench.from_script("by_value.py") as bench:
    assert bench.panel()._controls.inputs["clip_norm"].disabled
    assert bench.code(config) == "# clip_norm is left out: the optimizer clips by value.\\n"
    assert bench.code(cast) == "# cast_inputs is left out: the data is no pipeline.\\n"

with wb.Workbench.from_script("linear.py") as bench:
    (finding,) = bench.debug(budget=200).findings
    assert (finding.kind, finding.is_checked) == ("linear_model", True), finding
    assert 'activation="relu"' in finding.change
    assert "with the patch, accuracy" in finding.message
    (found,) = wb.load(bench.save("found.json")).results
    assert "Found a linear model at" in str(found)
assert "tensorflow" not in sys.modules
"""
FLOAT64 = """
    train = tf.data.Dataset.from_tensor_slices((x.astype("float64"), y)).batch(16)
    model = small()
    model.fit(train)
"""
LINEAR = """
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(1280, 4)).astype("float32")
    small(optimizer=keras.optimizers.Adam(0.03)).fit(x, (x[:, 0] * x[:, 1] > 0) * 1.0, epochs=3)
"""


def test_each_example_works_with_only_the_files_that_the_page_shows(tmp_path):
    others = [name for name, _ in BLOCKS if not name.startswith("workbench/questions/zeros/")]
    assert others == [
        "workbench/config/knobs.py",
        "workbench/worker/knobs/clip_norm.py",
        "workbench/config/knobs.py",
        "workbench/worker/knobs/cast_inputs.py",
        "workbench/rules/learning/linear_model.py",
        "workbench/bench.py",
    ]
    shutil.copytree(helpers.ROOT / "workbench", tmp_path / "workbench")
    shutil.copy(helpers.ROOT / "pyproject.toml", tmp_path)
    for name, code in BLOCKS:
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        if name in PLACES:
            code = path.read_text().replace(PLACES[name], f"{code}\n{PLACES[name]}")
            code = code.replace("if TYPE_CHECKING:", f"{IMPORTS}\nif TYPE_CHECKING:")
        path.write_text(code)
    helpers.script(tmp_path, FLOAT64)
    helpers.script(
        tmp_path, "small(optimizer=keras.optimizers.SGD(clipvalue=1.0)).fit(x, y)", "by_value.py"
    )
    helpers.script(tmp_path, LINEAR, "linear.py")

    def run(*command):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr

    run(sys.executable, "-c", USE, tmp_path)
    run(Path(sys.executable).with_name("lint-imports"))
