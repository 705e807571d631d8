"""A shuffle whose buffer holds much memory."""

from collections.abc import Iterator

from workbench.capture.stages import Stage
from workbench.protocol.rules import Hypothesis, hypothesis
from workbench.questions.diagnose.worker.inspection import DataSettings, phrase_for
from workbench.results.finding_kinds import FindingKind
from workbench.worker.pipeline import samples

SHUFFLE_MEMORY = FindingKind("shuffle_memory", "a large shuffle buffer", "warning")
_LARGE_BUFFER = 200_000_000  # bytes


@DataSettings.rule(order=30)
def shuffle_memory(settings: DataSettings) -> Iterator[Hypothesis]:
    pipeline = settings.setup.pipeline
    if not pipeline:
        return
    for stage in pipeline.walk():
        # The buffer of a shuffle right after a cache only points into that cache.
        if stage.kind != "shuffle" or stage.input is None or stage.input.kind == "cache":
            continue
        upstream = samples.without_waits(stage.input)
        buffer_size = stage.arguments["buffer_size"]  # negative for all of the data
        element_bytes = samples.element_bytes(upstream)
        if 0 < buffer_size * element_bytes < _LARGE_BUFFER:
            continue
        limits = (buffer_size, samples.length(upstream) or 0)
        elements = min((limit for limit in limits if limit > 0), default=0)
        held = elements * element_bytes
        if held < _LARGE_BUFFER:
            continue
        enlarging = _enlarging_map(upstream, element_bytes)
        if enlarging:
            advice = f"Shuffle before the {phrase_for(enlarging)}, where elements are small."
            change = f".shuffle({elements}).map({enlarging.label})"
        else:
            fitting = float(f"{_LARGE_BUFFER / 2 / element_bytes:.1g}")
            advice = "Use a smaller buffer."
            change = f".shuffle({max(2, int(fitting))})"
        message = (
            f"The {phrase_for(stage)} holds {elements:,} elements of {element_bytes / 1e3:,.0f} kB:"
            f" {held / 1e6:,.0f} MB. {advice}"
        )
        yield hypothesis(SHUFFLE_MEMORY, "shuffle", stage.location, message, change=change)


def _enlarging_map(pipeline: Stage, element_bytes: float) -> Stage | None:
    """Return the first map whose input takes less than a quarter of so many bytes."""
    for stage in pipeline.chain():
        if (
            stage.kind == "map"
            and stage.input
            and samples.element_bytes(stage.input) < element_bytes / 4
        ):
            return stage
    return None
