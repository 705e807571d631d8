"""A cache behind a random stage, so that every epoch repeats the first one."""

from collections.abc import Iterator

from workbench.capture.stages import Stage
from workbench.protocol.remedies import TimedKnobs
from workbench.protocol.rules import Hypothesis, hypothesis
from workbench.questions.diagnose.worker.inspection import DataSettings, phrase_for
from workbench.results.finding_kinds import FindingKind
from workbench.worker.pipeline.variation import random_stage

CACHE_AFTER_RANDOM = FindingKind("cache_after_random", "a cache after a random stage", "warning")


@DataSettings.rule(order=20)
def cache_after_random(settings: DataSettings) -> Iterator[Hypothesis]:
    pipeline = settings.setup.pipeline
    if not pipeline:
        return
    for cache in pipeline.walk():
        frozen = _frozen_by(cache, pipeline) if cache.kind == "cache" else None
        if not frozen:
            continue
        repeated = "order" if frozen.kind == "shuffle" else "random draws"
        yield hypothesis(
            CACHE_AFTER_RANDOM,
            frozen.label,
            frozen.location,
            f"The {phrase_for(cache)} follows the {phrase_for(frozen)}, so every epoch repeats the"
            f" first one's {repeated}. Move the cache before it.",
            TimedKnobs([{"cache": False}], at_any_speed=True),
            change=f".cache().{frozen.kind}({frozen.label if frozen.function else '...'})",
        )


def _frozen_by(cache: Stage, pipeline: Stage) -> Stage | None:
    """Return a stage before the cache that draws values, or else one that shuffles."""
    random = list(filter(None, map(random_stage, cache.chain()[:-1])))
    for stage in random:
        if stage.kind != "shuffle":
            return stage
    # A shuffle of single examples, cached and shuffled again, loses nothing.
    if any(stage.kind == "shuffle" and cache in stage.chain() for stage in pipeline.walk()):
        return None
    anew = (stage for stage in random if stage.arguments["reshuffle_each_iteration"] is not False)
    return next(anew, None)
