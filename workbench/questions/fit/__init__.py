"""Train the user's model under a Config, and keep the weights."""

from workbench.questions.fit.record import Training
from workbench.results.registry import register

register("training", Training, f"{__name__}.view:VIEW")
