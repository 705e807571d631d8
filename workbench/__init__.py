"""A Jupyter-first workbench for making TensorFlow/Keras training faster. Importing it does not import TensorFlow."""

from workbench.bench import Workbench
from workbench.config import Config
from workbench.errors import WorkloadError
from workbench.examples import example
from workbench.questions.capacity.record import Capacity
from workbench.questions.check.record import Check
from workbench.questions.compress.record import Compression, Variant
from workbench.questions.diagnose.record import Diagnosis, Finding
from workbench.questions.fit.record import Training
from workbench.questions.placement.record import Placement
from workbench.questions.profile.record import Profile
from workbench.questions.scale.record import Scaling
from workbench.questions.tune.record import Tuning
from workbench.results.results_file import Results, load
from workbench.results.trial import Comparison, Trial
from workbench.teaching import replay
from workbench.teaching.machines import SideBySide, side_by_side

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
