"""A Jupyter-first workbench for making TensorFlow/Keras training faster. Importing it does not import TensorFlow."""

from workbench.bench import Workbench
from workbench.config import Config
from workbench.errors import WorkloadError
from workbench.examples import example
from workbench.records.comparison import Comparison, Trial
from workbench.records.results import Results, load

__all__ = ["Comparison", "Config", "Results", "Trial", "Workbench", "WorkloadError", "example", "load"]
