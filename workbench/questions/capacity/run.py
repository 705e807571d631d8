"""What fits? Break the memory down, close in on the largest batch, and find ways to keep one that is too large."""

import math
from typing import Any

from workbench.config import Config, changed
from workbench.errors import BadValueError
from workbench.measure import workers
from workbench.measure.arguments import TIMEOUT, Size, read_options, without_cluster
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext, require
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.protocol.messages import Failure
from workbench.questions.capacity.calls import AddUpSizes
from workbench.questions.capacity.record import Capacity, Footprint, memory_line, predicted_peak
from workbench.results.trial import Trial, batch_cap
from workbench.runner import memory

_MOST_BURSTS, _TURNS, _OPTION_ROUNDS = 6, 3, 4
_AIM, _NEAR_ENOUGH = 0.97, 0.94  # shares of the limit; a peak repeats within a few percent
# Of its free memory; CUDA itself takes some in each process, which the peak does not count.
_GPU_SHARE = 0.9


def capacity_task(
    workload: WorkloadInfo, max_memory: Size, config: Config | None = None, timeout: float = TIMEOUT
) -> Task[Capacity]:
    if max_memory is None and workload.machine.gpus:
        if (card := workload.gpu.read()) is None:
            raise BadValueError(
                'Name the memory that the GPU may use, as in capacity(max_memory="16GB").'
            )
        max_memory = max(1_000_000, int(_GPU_SHARE * (card.total - card.used)))
    limit = max(1_000_000, int(0.8 * memory.spare())) if max_memory is None else max_memory
    return Task(without_cluster(read_options(workload, config, timeout, limit)), capacity)


def capacity(options: RunOptions, on_progress: OnProgress) -> Capacity:
    limit = options.limits.max_memory
    assert limit
    # Adding up sizes needs no limit, and must work where training does not fit.
    context = RunContext(options.with_limits(max_memory=None), on_progress)
    search = _Search(context, options, limit)
    with context.running():
        workers.warm.release()
        context.report_progress("adding up sizes", 0.05)
        footprint, largest, notes = context.ask(AddUpSizes())
        context.notes += notes
        search.run(footprint, largest)
    return Capacity(**context.answer() | search.fields(), examined=options.config, max_memory=limit)


class _Search:
    def __init__(self, context: RunContext, options: RunOptions, limit: int) -> None:
        self.context, self.limits, self.examined, self.limit = (
            context,
            options.limits,
            options.config,
            limit,
        )
        self.footprint: Footprint | None = None
        self.bursts: list[Trial] = []
        self.fits, self.too_large = 0, math.inf
        self.bounded = False
        self.reference: Trial | None = None
        self.options: list[Trial] = []

    def run(self, footprint: Footprint, largest: int | None) -> None:
        self.footprint, own = footprint, footprint.batch_size
        size: int | None = own
        while size and len(self.bursts) < _MOST_BURSTS and self._burst(size, own):
            size = self._next_size(footprint)
            if size and largest and self.fits >= largest:
                self.bounded, size = True, None
                self.context.notes.append(
                    f"No larger batch was tried: {self.fits:,} examples hold all of the data."
                )
            size = size and min(size, largest or size)
        if not self.fits:
            problem = (
                f"Not even a batch of {self.too_large:.0f} fits in {self.limit / 1e6:,.0f} MB."
            )
            remedy = "Without a GPU, TensorFlow itself takes about 400 MB. Raise max_memory."
            raise RunFailed(Failure("out_of_memory", f"{problem} {remedy}"))
        if self.fits < own:
            self._keep_batch(own)

    def _burst(self, size: int, own: int) -> bool:
        """Run one batch size under the limit, and return whether other sizes are worth trying."""
        self.context.report_progress(
            f"trying a batch of {size:,}", 0.1 + 0.6 * len(self.bursts) / _MOST_BURSTS
        )
        config = self.examined if size == own else changed(self.examined, batch_size=size)
        candidate = self.context.candidate(config, self.limits)
        candidate.run_alone(_TURNS)
        self.bursts.append(trial := self.context.trial(candidate))
        # A batch can be too large without running out of memory: with drop_remainder, the data may
        # not fill one.
        if candidate.failure and (
            candidate.failure.status == "out_of_memory" or (self.fits and size > self.fits)
        ):
            self.too_large = size
            if candidate.failure.status != "out_of_memory":
                self.context.notes.append(
                    f"A batch of {size:,} failed for another reason than memory. {trial.message}"
                )
            return True
        require(candidate)
        self.fits = max(self.fits, trial.effective.batch_size or 0)
        cap = batch_cap(trial)
        if reason := f"the data caps it at {cap:,}" if cap else trial.ignored.get("batch_size"):
            self.bounded = True
            self.context.notes.append(f"No larger batch could be tried: {reason}.")
        return not reason

    def _next_size(self, footprint: Footprint) -> int | None:
        if not (line := memory_line(self.bursts, footprint, self.fits)):
            if self.too_large == 1:
                return None
            fixed = (
                footprint.weights
                + footprint.gradients
                + footprint.optimizer
                + footprint.data
                + 450_000_000
            )
            # Well below the guess, since the allocator can keep several times what is in use.
            guess = 0.3 * (self.limit - fixed) / footprint.per_example
            last_chance = len(self.bursts) >= 4
            return (
                1
                if last_chance
                else max(1, int(min(self.too_large / 2 ** len(self.bursts), guess)))
            )
        size, peak, slope = line
        if peak > _NEAR_ENOUGH * self.limit or self.too_large - self.fits <= max(
            1, 0.04 * self.fits
        ):
            return None
        step = (_AIM * self.limit - peak) / slope
        # Only a guess so far, and a burst that fails tells no peak.
        if slope == footprint.per_example:
            step *= 0.6
        step = min(step, (self.too_large - size) * (0.5 if size + step >= self.too_large else 1))
        return min(2**31 - 1, size + max(1, int(step)))

    def _keep_batch(self, own: int) -> None:
        context, workload = self.context, self.context.workload
        accumulated = self.examined.accumulate or workload.written.accumulate or 1
        # Stay below the largest batch that fits: a peak varies, and accumulating keeps another copy
        # of the gradients.
        parts = next(
            k
            for k in range(2, own + 1)
            if own % k == 0 and (own // k <= 0.85 * self.fits or k == own)
        )
        configs = [
            changed(self.examined, batch_size=own // parts, accumulate=parts * accumulated),
            changed(self.examined, recompute=True),
            changed(
                self.examined,
                precision="mixed_float16" if workload.machine.gpus else "mixed_bfloat16",
            ),
        ]
        configs = [config for config in configs if workload.capabilities.offers(*config.to_dict())]
        needed = predicted_peak(self.bursts, self.footprint, own) or math.inf
        unlimited = (
            not workload.machine.gpus and needed + len(configs) * self.limit < memory.spare()
        )
        reference = context.candidate(
            self.examined if unlimited else changed(self.examined, batch_size=self.fits)
        )
        candidates = [context.candidate(config, self.limits) for config in configs]
        context.report_progress("trying ways to keep your batch", 0.75)
        if unlimited or (
            not workload.machine.gpus and (len(candidates) + 1) * self.limit < memory.spare()
        ):
            context.scheduler.start([reference, *candidates])
            for _ in range(_OPTION_ROUNDS):
                context.scheduler.round(reference, candidates)
            for candidate in (reference, *candidates):
                candidate.stop()
        else:
            context.notes.append(
                "The options ran one after the other, so their speeds carry the machine's drift."
            )
            for candidate in (reference, *candidates):
                candidate.run_alone(_OPTION_ROUNDS)
        self.reference = context.trial(reference, is_baseline=True)
        self.options = [context.trial(candidate) for candidate in candidates]
        if unlimited:
            context.notes.append(
                "To show what each option costs, your own batch also ran without the limit."
            )

    def fields(self) -> dict[str, Any]:
        config: Config | None = (
            self.examined if self.bursts and self.bursts[0].status == "ok" else None
        )
        if working := [
            trial for trial in self.options if trial.status == "ok" and not trial.ignored
        ]:
            config = max(working, key=lambda trial: trial.speedup or trial.throughput or 0).config
        return {
            "config": config,
            "max_batch_size": self.fits or None,
            "bounded_by_data": self.bounded,
            "footprint": self.footprint,
            "bursts": self.bursts,
            "reference": self.reference,
            "options": self.options,
        }
