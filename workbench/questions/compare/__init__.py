"""Is a setting faster?"""

from workbench.questions.compare.record import Comparison
from workbench.results.registry import register

register("comparison", Comparison, f"{__name__}.view:VIEW")
