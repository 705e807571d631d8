"""How do the schemes of distribution scale?"""

from workbench.questions.scale.record import Scaling
from workbench.results.registry import register

register("scaling", Scaling, f"{__name__}.view:VIEW")
