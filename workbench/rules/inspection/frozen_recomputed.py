"""Frozen layers that compute the same outputs again in every epoch."""

from collections.abc import Iterator

from workbench.capture.describe import parameters_of
from workbench.capture.origins import layer_location
from workbench.compat.keras_private import all_layers
from workbench.protocol.remedies import TimedKnobs
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.diagnose.worker.inspection import ModelSettings
from workbench.results.finding_kinds import FindingKind
from workbench.worker.knobs.precompute import plan_for

FROZEN_RECOMPUTED = FindingKind("frozen_recomputed", "frozen layers computed anew")
_MUCH_FROZEN = 0.5  # of the parameters


@ModelSettings.rule(order=30)
def frozen_recomputed(settings: ModelSettings) -> Iterator[Hypothesis]:
    setup = settings.setup
    description = setup.workload.description
    if (
        setup.config.precompute
        or "precompute" in description.unavailable
        or description.epochs == 1
    ):
        return
    found = plan_for(setup)
    if not found:
        return
    cut = found[0].cut
    last = next((each for each in all_layers(setup.model) if each.name == cut.last), setup.model)
    where = layer_location(last, setup.workload.origins)
    share = cut.parameters / max(cut.parameters, parameters_of(setup.model) or 0)
    yield hypothesis(
        FROZEN_RECOMPUTED,
        cut.last,
        where,
        f"The frozen layers up to `{cut.last}`{in_brackets(where)} hold {share:.0%} of the weights,"
        " and compute the same outputs again in every epoch.",
        TimedKnobs([{"precompute": True}], of_job=True),
        severity="warning" if share >= _MUCH_FROZEN else "info",
        outweighs_step=True,
    )
