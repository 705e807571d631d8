"""What causes a NaN, an error or a leak? The result is a `Diagnosis`, as that of `diagnose` is."""

from workbench.questions.diagnose.record import Diagnosis
from workbench.results.registry import register

register("debug", Diagnosis, f"{__name__}.view:VIEW")
