"""Does a setting still learn?"""

from workbench.questions.check.record import Check
from workbench.results.registry import register

register("check", Check, f"{__name__}.view:VIEW")
