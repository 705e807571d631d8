"""How long will the job take?"""

from workbench.questions.estimate.record import Estimate
from workbench.results.registry import register

register("estimate", Estimate, f"{__name__}.view:VIEW")
