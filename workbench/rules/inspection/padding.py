"""Sequences that are mostly padding."""

from collections.abc import Iterator
from statistics import fmean

import keras

from workbench.capture.origins import layer_location
from workbench.compat.keras_private import all_layers
from workbench.protocol.remedies import TimedKnobs
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.diagnose.worker.inspection import ModelSettings
from workbench.results.finding_kinds import FindingKind
from workbench.worker.rewrites import padding
from workbench.worker.rewrites.proof import Unproven

PADDING = FindingKind("padding", "work on padding", "warning")
_MUCH_PADDING = 0.3
_MASKING = keras.layers.Embedding | keras.layers.Masking


@ModelSettings.rule(order=40)
def much_padding(settings: ModelSettings) -> Iterator[Hypothesis]:
    setup = settings.setup
    if "trim_padding" in setup.workload.description.unavailable:
        return
    try:
        found = padding.find(setup.model, padding.sample(setup.quick_batches()))
    except Unproven:  # there is no padding
        return
    if found.share < _MUCH_PADDING or found.removable < _MUCH_PADDING / 2:
        return
    layer = next(
        (each for each in all_layers(setup.model) if isinstance(each, _MASKING)), setup.model
    )
    where = layer_location(layer, setup.workload.origins)
    message = (
        f"{found.share:.0%} of what `{layer.name}`{in_brackets(where)} gets is padding: rows are"
        f" {found.length} long, and hold {fmean(found.row_lengths):.0f} on average."
    )
    knobs = {"trim_padding": True}
    if settings.xla:  # XLA would compile the step again for each length
        knobs["xla"] = False
    remedy = TimedKnobs([knobs], of_job=True)
    yield hypothesis(PADDING, layer.name, where, message, remedy, outweighs_step=True)
