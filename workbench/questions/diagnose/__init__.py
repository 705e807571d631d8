"""Why is it slow?"""

from workbench.questions.diagnose.record import Diagnosis
from workbench.results.registry import register

register("diagnosis", Diagnosis, f"{__name__}.view:VIEW")
