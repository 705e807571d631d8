"""A Jupyter-first workbench for making TensorFlow/Keras training faster. Importing it does not import TensorFlow."""

from workbench.bench import Workbench
from workbench.config import Config
from workbench.errors import WorkloadError
from workbench.examples import example
from workbench.records.capacity import Capacity
from workbench.records.check import Check
from workbench.records.comparison import Comparison, Trial
from workbench.records.diagnosis import Diagnosis, Finding
from workbench.records.profile import Profile
from workbench.records.results import Results, load
from workbench.records.tuning import Tuning

__all__ = [
    "Capacity",
    "Check",
    "Comparison",
    "Config",
    "Diagnosis",
    "Finding",
    "Profile",
    "Results",
    "Trial",
    "Tuning",
    "Workbench",
    "WorkloadError",
    "example",
    "load",
]
