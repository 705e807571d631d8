"""How long does each layer and stage take?"""

from workbench.questions.profile.record import Profile
from workbench.results.registry import register

register("profile", Profile, f"{__name__}.view:VIEW")
