"""Where does the whole script's time go?"""

from workbench.questions.timeline.record import Timeline
from workbench.results.registry import register

register("timeline", Timeline, f"{__name__}.view:VIEW")
