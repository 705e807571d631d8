"""Which setting is fastest?"""

from workbench.questions.tune.record import Tuning
from workbench.results.registry import register

register("tuning", Tuning, f"{__name__}.view:VIEW")
