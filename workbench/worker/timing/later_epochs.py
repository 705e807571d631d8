"""Reach the state of the second epoch without waiting for the first: fill caches, and deal with slow shuffles."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench.capture.building import build, source, then
from workbench.capture.stages import Stage, linked
from workbench.protocol.calls import Planning
from workbench.protocol.messages import Readback, Turn
from workbench.worker.feed import for_fit
from workbench.worker.loop import Loop
from workbench.worker.pipeline import samples
from workbench.worker.timing.turns import Correction, Pilot, pilot, whole_epochs

_MINIATURE_SECONDS = 0.5
_FILL_SECONDS = 1.0
_COUNTING_SECONDS = {"brief": 0.2, "usual": 0.4, "thorough": 3.5}  # to count data of unknown length
_FILL_BYTES = 200_000_000


@dataclass(frozen=True)
class Plan:
    pipeline: Stage
    corrected: Correction | None = None  # set if `pipeline` is a miniature


class Planner:
    def __init__(
        self,
        loop: Loop,
        arguments: dict[str, Any],
        readback: Readback,
        show: Callable[[Turn], None],
        planning: Planning = "usual",
    ) -> None:
        self._loop, self._readback, self._show = loop, readback, show
        self._arguments = arguments
        self._counting_seconds = _COUNTING_SECONDS[planning]

    def briefly_filled(self, pipeline: Stage, agree: Callable[[Any], Any]) -> Stage:
        """The pipeline on a cache that holds a few elements, without a measurement of the first epoch.

        The sizes depend on timing, so `agree` gives all tasks of a cluster the same ones."""
        if not (chain := _from_last_cache(pipeline)):
            return pipeline
        upstream = samples.without_waits(chain[0].input or chain[0])
        sizes = [stage.arguments["batch_size"] for stage in chain if stage.kind == "batch"]
        kept = max(samples.pace(upstream, 0.1, most=4096).elements, math.prod(sizes))
        size = samples.element_bytes(upstream)
        length = samples.length(upstream, self._counting_seconds)
        kept, length, size = agree((max(1, min(kept, int(_FILL_BYTES / size))), length, size))
        held = chain[0].after(then(upstream, "take", count=kept))
        return self._on_cache(chain, held, kept, length, size)

    def plan(self, pipeline: Stage) -> Plan:
        caches = _from_last_cache(pipeline)
        if caches:
            pipeline = self._filled(caches[-1].chain())
        elif any(stage.kind == "cache" for stage in pipeline.walk()):
            self._readback.notes.append(
                "A cache within a branch is not filled ahead: this may be first-epoch speed."
            )
            self._readback.steady = False
        chain = pipeline.chain()
        for index, stage in enumerate(chain):
            if samples.may_fill_slowly(stage) and (plan := self._around_shuffle(chain, index)):
                return plan
        return Plan(pipeline)

    def _pilot(self, pipeline: Stage) -> Pilot:
        quick, fused = samples.without_waits(pipeline), self._loop.model.steps_per_execution
        if fused > 1:  # whole calls on slow data would take many seconds
            steps = math.ceil(
                _MINIATURE_SECONDS / 2 / samples.pace(quick, 0.05, most=fused).seconds_for(1)
            )
            quick = then(quick, "take", count=max(2, steps)) if steps < 2 * fused else quick
        return self._loop.run(for_fit(self._arguments, quick), pilot(self._loop))

    def _elements_per_step(self, chain: list[Stage], index: int, elements: int | None) -> float:
        sizes = [stage.arguments["batch_size"] for stage in chain[index:] if stage.kind == "batch"]
        steps = int(
            build(linked([chain[index - 1], *samples.one_pass(chain[index:])])).cardinality()
        )
        if elements and steps > 0 and math.ceil(elements / math.prod(sizes)) != steps:
            return elements / steps
        return float(math.prod(sizes))

    def _miniature(
        self, chain: list[Stage], index: int, elements: int | None, first: Pilot
    ) -> tuple[Stage, Correction, int]:
        """A short epoch in proportion, the correction that scales its time up, and its length."""
        per_step, fused = (
            self._elements_per_step(chain, index, elements),
            self._loop.model.steps_per_execution,
        )
        # Else launches hardly count.
        fused = fused if fused * first.step_seconds < _MINIATURE_SECONDS / 2 else 1
        steps = fused * max(3, math.ceil(_MINIATURE_SECONDS / first.step_seconds / fused))
        kept = min(math.ceil(steps * per_step), elements or 2**62)
        share = kept / elements if elements else 0.0

        def corrected(turn: Turn) -> Turn:
            # An epoch's fixed cost is spread over the whole epoch, not over the miniature.
            return Turn(
                turn.examples,
                turn.seconds - min(first.start_seconds, turn.seconds / 2) * (1 - share),
            )

        return samples.miniature(chain, index, kept, share or 1e-9), corrected, kept

    def time_first_epoch(self, pipeline: Stage) -> None:
        """Measure the epoch that fills the pipeline's cache, if it has one."""
        if caches := _from_last_cache(pipeline):
            self._first_epoch(caches[-1].chain())

    def _first_epoch(self, chain: list[Stage]) -> tuple[Stage, int, int | None]:
        """Time a short first epoch.

        Return its cache, the elements in that, and those in the whole epoch.
        """
        index = [stage.kind for stage in chain].index("cache")
        upstream = samples.without_waits(chain[index - 1])
        first = self._pilot(chain[-1])
        self._show(first.turn)
        elements = samples.length(upstream, self._counting_seconds)
        quick = linked([upstream, *chain[index:]]).chain()
        short, corrected, kept = self._miniature(quick, len(upstream.chain()), elements, first)
        traces = self._loop.traces
        epoch = self._loop.run(for_fit(self._arguments, short), whole_epochs(self._loop))
        # If a short last batch was traced in it, the pilot's timing is more reliable.
        self._readback.first_epoch_throughput = (
            corrected(epoch) if traces == self._loop.traces else first.turn
        ).rate
        return next(stage for stage in short.chain() if stage.kind == "cache"), kept, elements

    def _filled(self, chain: list[Stage]) -> Stage:
        """Measure the first epoch, then return the pipeline on a cache that is full."""
        index = [stage.kind for stage in chain].index("cache")
        cache, upstream = chain[index], samples.without_waits(chain[index - 1])
        held, kept, elements = self._first_epoch(chain)
        size = samples.element_bytes(upstream)
        pace = samples.pace(upstream, 0.1) if elements and kept != elements else None
        if (
            pace
            and elements
            and pace.seconds_for(elements) < _FILL_SECONDS
            and elements * size < _FILL_BYTES
        ):
            held, kept = cache.after(upstream), elements
        return self._on_cache(chain[index:], held, kept, elements, size)

    def _on_cache(
        self, chain: list[Stage], held: Stage, kept: int, elements: int | None, size: float
    ) -> Stage:
        """Replace the cache that starts `chain` by `held`, which has at most `kept` of its `elements`."""
        cache, *rest = chain
        count = samples.count_all(held)  # fills it, unless the short epoch has
        full = source(build(held), "cached")
        if count == elements or count < kept:
            return linked([full, *rest])

        if elements and not cache.arguments.get("filename"):
            self._readback.extra_buffer_memory += round((elements - count) * size)
        whole = f"{elements:,}" if elements else "an unknown number of"
        memory = "its memory is scaled up" if elements else "the memory of the rest is not counted"
        self._readback.label(
            "extrapolated", f"The cache was filled with {count:,} of {whole} elements; {memory}."
        )
        # Without a length, a finite epoch keeps a huge shuffle buffer from filling for ever.
        epoch_stage = then(then(full, "repeat"), "take", count=elements or max(20 * count, 10_000))
        return linked([epoch_stage, *rest])

    def _around_shuffle(self, chain: list[Stage], index: int) -> Plan | None:
        """A stand-in where the buffer takes much of an epoch to fill: steps within it would hide that stall."""
        shuffle, upstream = chain[index], samples.without_waits(chain[index - 1])
        size = shuffle.arguments["buffer_size"]
        pace = samples.pace(upstream, 0.05, most=size)
        if (pace.ended or pace.elements == size) and pace.seconds < 0.05:
            return None
        elements = samples.length(upstream)
        buffered = min(size if size > 0 else math.inf, elements or math.inf)
        fill = pace.seconds_for(buffered)
        first = self._pilot(chain[-1])
        self._show(first.turn)
        short, corrected, kept = self._miniature(chain, index, elements, first)
        if elements:
            epoch = elements / self._elements_per_step(chain, index, elements) * first.step_seconds
            if epoch < 2 * _MINIATURE_SECONDS or kept == elements:
                return Plan(
                    linked([chain[index - 1], *samples.one_pass(chain[index:])]), lambda turn: turn
                )
            if fill < min(0.04 * epoch, _FILL_SECONDS):
                return None
        # A cache holds the elements anyway, and a buffer only refers to them.
        if math.isfinite(buffered) and not any(stage.kind == "cached" for stage in upstream.walk()):
            self._readback.extra_buffer_memory += round(
                max(0, buffered - kept) * samples.element_bytes(upstream)
            )
        if self._readback.startup is not None and math.isfinite(fill):
            self._readback.startup += fill
        slow = f"The shuffle buffer takes about {fill:.2g} s to fill"
        if elements and fill >= 0.04 * epoch:
            self._readback.label(
                "extrapolated", f"{slow}, so epochs of {kept:,} elements stand for {elements:,}."
            )
            return Plan(short, corrected)
        self._readback.label(
            "extrapolated", f"{slow}, so a small one stands in for it; its memory is scaled up."
        )
        return Plan(
            linked(
                [*chain[:index], shuffle.changed(buffer_size=min(kept, 64)), *chain[index + 1 :]]
            )
        )


def _from_last_cache(pipeline: Stage) -> list[Stage]:
    """The main chain from its last cache on, with the earlier caches gone; empty if it has none."""
    chain = pipeline.chain()
    if not (caches := [index for index, stage in enumerate(chain) if stage.kind == "cache"]):
        return []
    earlier = [stage for stage in chain[: caches[-1]] if stage.kind != "cache"]
    return linked([*earlier, *chain[caches[-1] :]]).chain()[len(earlier) :]
