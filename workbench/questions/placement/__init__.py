"""What runs on which device?"""

from workbench.questions.placement.record import Placement
from workbench.results.registry import register

register("placement", Placement, f"{__name__}.view:VIEW")
