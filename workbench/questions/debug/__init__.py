"""What causes a NaN, an error or a leak?"""

from workbench.questions.debug.record import Diagnosis
from workbench.results.registry import register

register("debug", Diagnosis, f"{__name__}.view:VIEW")
