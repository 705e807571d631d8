"""Reach the state of the second epoch without waiting for the first.

A cache is filled with a part of the data. Where a shuffle buffer fills slowly, a miniature epoch
stands in for the real one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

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
_MUCH_FILLING = 0.04  # the share of an epoch from which a shuffle buffer's filling counts


class Plan(NamedTuple):
    pipeline: Stage
    correction: Correction | None = None  # set if whole epochs of `pipeline` are to be timed


@dataclass
class Planner:
    loop: Loop
    arguments: dict[str, Any]
    readback: Readback
    show: Callable[[Turn], None]  # it gets a rough first number
    planning: Planning = "usual"

    def briefly_filled(self, pipeline: Stage, agree: Callable[[Any], Any]) -> Stage:
        """Return the pipeline on a cache that holds a few elements, and time no first epoch.

        The sizes depend on timing, so `agree` gives all tasks of a cluster the same ones.
        """
        chain = _from_last_cache(pipeline)
        if not chain:
            return pipeline
        upstream = _before(chain[0])
        kept = max(samples.pace(upstream, 0.1, most=4096).elements, _batched(chain))
        size = samples.element_bytes(upstream)
        length = samples.length(upstream, _COUNTING_SECONDS[self.planning])
        kept, length, size = agree((max(1, min(kept, int(_FILL_BYTES / size))), length, size))
        held = chain[0].after(then(upstream, "take", count=kept))
        return self._on_cache(chain, held, kept, length, size)

    def plan(self, pipeline: Stage) -> Plan:
        if cached := _from_last_cache(pipeline):
            pipeline = self._filled(cached)
        elif samples.has_stage(pipeline, "cache"):
            self.readback.notes.append(
                "A cache within a branch is not filled ahead: this may be first-epoch speed."
            )
            self.readback.steady = False
        chain = pipeline.chain()
        for index, stage in enumerate(chain):
            if samples.may_fill_slowly(stage) and (plan := self._around_shuffle(chain[index:])):
                return plan
        return Plan(pipeline)

    def time_first_epoch(self, pipeline: Stage) -> None:
        """Measure the epoch that fills the pipeline's cache, if it has one."""
        if cached := _from_last_cache(pipeline):
            self._first_epoch(cached)

    def _pilot(self, pipeline: Stage) -> Pilot:
        """Time the pipeline's first steps, and show that number."""
        quick = samples.without_waits(pipeline)
        fused = self.loop.model.steps_per_execution
        if fused > 1:  # whole calls on slow data would take many seconds
            step_seconds = samples.pace(quick, 0.05, most=fused).seconds_for(1)
            steps = math.ceil(_MINIATURE_SECONDS / 2 / step_seconds)
            if steps < 2 * fused:
                quick = then(quick, "take", count=max(2, steps))
        first = self.loop.run(for_fit(self.arguments, quick), pilot(self.loop))
        self.show(first.turn)
        return first

    def _miniature(
        self, upstream: Stage, chain: list[Stage], elements: int | None, first: Pilot
    ) -> tuple[Stage, Correction, int]:
        """Return a short epoch of `chain`, the correction that scales its time up, and its length.

        `upstream` feeds the chain, and has so many `elements` in a real epoch.
        """
        fused = self.loop.model.steps_per_execution
        if fused * first.step_seconds >= _MINIATURE_SECONDS / 2:
            fused = 1  # the launch of so long a call hardly counts, so calls need not be whole
        steps = fused * max(3, math.ceil(_MINIATURE_SECONDS / first.step_seconds / fused))
        per_step = _elements_per_step(upstream, chain, elements)
        kept = min(math.ceil(steps * per_step), elements or 2**62)
        share = kept / elements if elements else 0.0

        def corrected(turn: Turn) -> Turn:
            # An epoch's fixed cost is spread over the whole epoch, not over the miniature.
            fixed = min(first.start_seconds, turn.seconds / 2)
            return Turn(turn.examples, turn.seconds - fixed * (1 - share))

        return samples.miniature(upstream, chain, kept, share or 1e-9), corrected, kept

    def _first_epoch(self, chain: list[Stage]) -> tuple[Stage, int, int | None]:
        """Time a short first epoch of a chain that starts with a cache.

        Returns its cache, the elements in that, and those in the whole epoch.
        """
        upstream = _before(chain[0])
        first = self._pilot(chain[-1])
        elements = samples.length(upstream, _COUNTING_SECONDS[self.planning])
        short, corrected, kept = self._miniature(upstream, chain, elements, first)
        traces = self.loop.traces
        epoch = self.loop.run(for_fit(self.arguments, short), whole_epochs(self.loop))
        # If a short last batch was traced in it, the pilot's timing is more reliable.
        reliable = corrected(epoch) if traces == self.loop.traces else first.turn
        self.readback.first_epoch_throughput = reliable.rate
        return next(stage for stage in short.chain() if stage.kind == "cache"), kept, elements

    def _filled(self, chain: list[Stage]) -> Stage:
        """Measure the first epoch, then return the pipeline on a cache that is full."""
        upstream = _before(chain[0])
        held, kept, elements = self._first_epoch(chain)
        size = samples.element_bytes(upstream)
        if elements and kept != elements:
            is_quick = samples.pace(upstream, 0.1).seconds_for(elements) < _FILL_SECONDS
            if is_quick and elements * size < _FILL_BYTES:
                held = chain[0].after(upstream)
                kept = elements
        return self._on_cache(chain, held, kept, elements, size)

    def _on_cache(
        self, chain: list[Stage], held: Stage, kept: int, elements: int | None, size: float
    ) -> Stage:
        """Replace the cache that starts `chain` by `held`, which has up to `kept` of `elements`."""
        cache, *rest = chain
        count = samples.count_all(held)  # this fills it, unless the short epoch has
        full = source(build(held), "cached")
        if count == elements or count < kept:
            return linked([full, *rest])

        if elements and not cache.arguments.get("filename"):
            self.readback.extra_buffer_memory += round((elements - count) * size)
        whole = f"{elements:,}" if elements else "an unknown number of"
        memory = "its memory is scaled up" if elements else "the memory of the rest is not counted"
        self.readback.label(
            "extrapolated", f"The cache was filled with {count:,} of {whole} elements; {memory}."
        )
        # Without a length, a finite epoch keeps a huge shuffle buffer from filling for ever.
        epoch = then(then(full, "repeat"), "take", count=elements or max(20 * count, 10_000))
        return linked([epoch, *rest])

    def _around_shuffle(self, chain: list[Stage]) -> Plan | None:
        """Return a stand-in for a chain that starts with a shuffle, if its buffer fills slowly.

        A window of steps within an epoch would hide that stall.
        """
        shuffle, *rest = chain
        assert shuffle.input
        upstream = _before(shuffle)
        size = shuffle.arguments["buffer_size"]
        pace = samples.pace(upstream, 0.05, most=size)
        if (pace.ended or pace.elements == size) and pace.seconds < 0.05:
            return None
        elements = samples.length(upstream)
        buffered = min(size if size > 0 else math.inf, elements or math.inf)
        fill = pace.seconds_for(buffered)
        first = self._pilot(chain[-1])
        short, corrected, kept = self._miniature(shuffle.input, chain, elements, first)
        if elements:
            steps = elements / _elements_per_step(shuffle.input, chain, elements)
            epoch = steps * first.step_seconds
            if epoch < 2 * _MINIATURE_SECONDS or kept == elements:
                return Plan(linked([shuffle.input, *samples.one_pass(chain)]), lambda turn: turn)
            if fill < min(_MUCH_FILLING * epoch, _FILL_SECONDS):
                return None
        # A cache holds the elements anyway, and a buffer only refers to them.
        if math.isfinite(buffered) and not samples.has_stage(upstream, "cached"):
            unread = max(0, buffered - kept)
            self.readback.extra_buffer_memory += round(unread * samples.element_bytes(upstream))
        if self.readback.startup is not None and math.isfinite(fill):
            self.readback.startup += fill
        slow = f"The shuffle buffer takes about {fill:.2g} s to fill"
        if elements and fill >= _MUCH_FILLING * epoch:
            self.readback.label(
                "extrapolated", f"{slow}, so epochs of {kept:,} elements stand for {elements:,}."
            )
            return Plan(short, corrected)
        self.readback.label(
            "extrapolated", f"{slow}, so a small one stands in for it; its memory is scaled up."
        )
        return Plan(linked([shuffle.changed(buffer_size=min(kept, 64)), *rest]))


def _before(stage: Stage) -> Stage:
    """Return the stage's input, in a form whose first element comes at once."""
    return samples.without_waits(stage.input or stage)


def _batched(chain: list[Stage]) -> int:
    """Return how many of the elements that enter the chain are in one of its batches."""
    return math.prod(stage.arguments["batch_size"] for stage in chain if stage.kind == "batch")


def _elements_per_step(upstream: Stage, chain: list[Stage], elements: int | None) -> float:
    steps = samples.cardinality(linked([upstream, *samples.one_pass(chain)]))
    if elements and steps > 0 and math.ceil(elements / _batched(chain)) != steps:
        return elements / steps
    return _batched(chain)


def _from_last_cache(pipeline: Stage) -> list[Stage]:
    """Return the main chain from its last cache on, with the earlier caches gone; or []."""
    chain = pipeline.chain()
    caches = [index for index, stage in enumerate(chain) if stage.kind == "cache"]
    if not caches:
        return []
    earlier = [stage for stage in chain[: caches[-1]] if stage.kind != "cache"]
    return linked([*earlier, *chain[caches[-1] :]]).chain()[len(earlier) :]
