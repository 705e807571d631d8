"""A Jupyter-first workbench for making TensorFlow/Keras training faster. Importing it does not import TensorFlow."""

from workbench.bench import Workbench
from workbench.config import Config
from workbench.errors import WorkloadError
from workbench.examples import example
from workbench.records.capacity import Capacity
from workbench.records.check import Check
from workbench.records.comparison import Comparison, Trial
from workbench.records.compression import Compression, Variant
from workbench.records.diagnosis import Diagnosis, Finding
from workbench.records.machines import SideBySide, side_by_side
from workbench.records.placement import Placement
from workbench.records.profile import Profile
from workbench.records.results import Results, load
from workbench.records.scaling import Scaling
from workbench.records.training import Training
from workbench.records.tuning import Tuning
from workbench.teaching import replay

__all__ = [
    "Capacity",
    "Check",
    "Comparison",
    "Compression",
    "Config",
    "Diagnosis",
    "Finding",
    "Placement",
    "Profile",
    "Results",
    "Scaling",
    "SideBySide",
    "Training",
    "Trial",
    "Tuning",
    "Variant",
    "Workbench",
    "WorkloadError",
    "example",
    "load",
    "replay",
    "side_by_side",
]
