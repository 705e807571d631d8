"""Train for real, under a setting."""

from workbench.questions.fit.record import Training
from workbench.results.registry import register

register("training", Training, f"{__name__}.view:VIEW")
