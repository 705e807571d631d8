"""A newer TensorFlow or Keras gets one warning, and a dropped name costs only what needs it."""

import subprocess
import sys

import pytest

from tests import helpers
from workbench.compat import versions

# Keras and TensorFlow as a later release may be. They drop the names after they have bound them
# themselves.
FUTURE = """
import keras
from keras.src.backend.common import masking
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from tensorflow.python.eager.polymorphic_function import polymorphic_function
keras.__version__ = "3.99.0"
del masking.get_keras_mask, polymorphic_function._FrequentTracingDetectorManager
del TFOptimizer._all_reduce_sum_gradients, TFOptimizer._backend_update_step
"""
PROGRAM = """
import workbench as wb
from workbench.measure import workers
workers.launcher._modules = ("future", *workers.launcher._modules)
wb.Workbench.from_script("train.py")
bench = wb.Workbench.from_script("train.py")
comparison = bench.compare(wb.Config(strategy="mirrored"), effort=0.1)
print(comparison.baseline.status, *comparison.baseline.notes)
print(comparison.trials[0].is_internal_error, comparison.trials[0].message)
"""


@pytest.mark.quick
@pytest.mark.parametrize(
    ("tensorflow", "keras", "named"),
    [
        ("2.18.0", "3.16.9", []),
        ("2.23.0-dev20270101", "3.8.0", ["TensorFlow 2.23"]),
        ("2.22.1", "4.0", ["Keras 4.0"]),
    ],
)
def test_which_versions_are_called_untested(tensorflow, keras, named):
    said = versions.untested({"tensorflow": tensorflow, "keras": keras})
    assert (bool(said), [name for name in named if name in said]) == (bool(named), named)


def test_a_later_release_warns_once_and_loses_only_what_needs_a_missing_name(tmp_path):
    (tmp_path / "future.py").write_text(FUTURE)
    helpers.script(tmp_path, "small().fit(x, y)")
    command = [
        "env",
        f"PYTHONPATH={tmp_path}",
        sys.executable,
        "-W",
        "always::UserWarning",
        "-c",
        PROGRAM,
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr.count("has not been tested with Keras 3.99.0") == 1, done.stderr
    baseline, mirrored = done.stdout.splitlines()
    assert baseline.startswith("ok Retracing is not watched for.")
    assert mirrored.startswith("False This needs the private name `SGD._all_reduce_sum_gradients`")
    assert "pip install" in mirrored
