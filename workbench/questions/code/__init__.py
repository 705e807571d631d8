"""Which lines apply a setting?"""

from workbench.questions.code.record import Code
from workbench.results.registry import register

register("code", Code, f"{__name__}.view:VIEW")
