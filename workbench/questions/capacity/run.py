"""Find the largest batch that fits, and ways to keep one that is too large."""

import math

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
from workbench.runner.process import Limits

_MOST_BURSTS = 6
_TURNS = 3
_OPTION_ROUNDS = 4
# These two are shares of the limit. A peak repeats within a few percent.
_AIM = 0.97
_NEAR_ENOUGH = 0.94
# The default limits are these shares of the free memory. CUDA itself takes some of the GPU's in
# each process, which the peak does not count.
_HOST_SHARE = 0.8
_GPU_SHARE = 0.9
_RUNTIME_BYTES = 450_000_000  # about what TensorFlow takes by itself


def capacity_task(
    workload: WorkloadInfo, max_memory: Size, config: Config | None = None, timeout: float = TIMEOUT
) -> Task[Capacity]:
    if max_memory is None:
        max_memory = max(1_000_000, int(_default_limit(workload)))
    return Task(without_cluster(read_options(workload, config, timeout, max_memory)), capacity)


def _default_limit(workload: WorkloadInfo) -> float:
    if not workload.machine.gpus:
        return _HOST_SHARE * memory.spare()
    card = workload.gpu.read()
    if card is None:
        raise BadValueError(
            'Name the memory that the GPU may use, as in capacity(max_memory="16GB").'
        )
    return _GPU_SHARE * (card.total - card.used)


def capacity(options: RunOptions, on_progress: OnProgress) -> Capacity:
    # Adding up sizes needs no limit, and must work where training does not fit.
    context = RunContext(options.with_limits(max_memory=None), on_progress)
    search = _Search(context, options.limits)
    footprint = None
    with context.running():
        workers.warm.release()
        context.report_progress("adding up sizes", 0.05)
        footprint, largest, notes = context.ask(AddUpSizes())
        context.notes += notes
        search.find_largest_batch(footprint, largest or math.inf)
        if search.fits < footprint.batch_size:
            search.try_ways_to_keep_batch(footprint)
    answer = context.answer()
    answer["config"] = search.best_config()
    return Capacity(
        **answer,
        examined=options.config,
        max_memory=search.limit,
        max_batch_size=search.fits or None,
        bounded_by_data=search.is_bounded_by_data,
        footprint=footprint,
        bursts=search.bursts,
        reference=search.reference,
        options=search.options,
    )


class _Search:
    def __init__(self, context: RunContext, limits: Limits) -> None:
        assert limits.max_memory
        self.context = context
        self.examined = context.options.config
        self.limits = limits
        self.limit = limits.max_memory
        self.bursts: list[Trial] = []
        self.fits = 0  # the largest batch that ran
        self.too_large = math.inf  # the smallest that did not
        self.is_bounded_by_data = False
        self.reference: Trial | None = None
        self.options: list[Trial] = []

    def find_largest_batch(self, footprint: Footprint, all_examples: float) -> None:
        size = footprint.batch_size
        for _ in range(_MOST_BURSTS):
            self._try_size(size, is_own=size == footprint.batch_size)
            next_size = None if self.is_bounded_by_data else self._next_size(footprint)
            if next_size is None:
                break
            if self.fits >= all_examples:
                self._stop_at_data(f"was tried: {self.fits:,} examples hold all of the data")
                break
            size = int(min(next_size, all_examples))
        if not self.fits:
            message = (
                f"Not even a batch of {self.too_large:.0f} fits in {self.limit / 1e6:,.0f} MB."
                " Without a GPU, TensorFlow itself takes about 400 MB. Raise max_memory."
            )
            raise RunFailed(Failure("out_of_memory", message))

    def _try_size(self, size: int, is_own: bool) -> None:
        done = 0.1 + 0.6 * len(self.bursts) / _MOST_BURSTS
        self.context.report_progress(f"trying a batch of {size:,}", done)
        config = self.examined if is_own else changed(self.examined, batch_size=size)
        candidate = self.context.candidate(config, self.limits)
        candidate.run_alone(_TURNS)
        trial = self.context.trial(candidate)
        self.bursts.append(trial)
        if trial.status == "out_of_memory":
            self.too_large = size
        elif candidate.failure and 0 < self.fits < size:
            # With drop_remainder, for example, the data may not fill a batch.
            self.too_large = size
            self.context.notes.append(
                f"A batch of {size:,} failed for another reason than memory. {trial.message}"
            )
        else:
            require(candidate)
            self.fits = max(self.fits, trial.effective.batch_size or 0)
            if cap := batch_cap(trial):
                self._stop_at_data(f"could be tried: the data caps it at {cap:,}")
            elif "batch_size" in trial.ignored:
                self._stop_at_data(f"could be tried: {trial.ignored['batch_size']}")

    def _stop_at_data(self, why: str) -> None:
        self.is_bounded_by_data = True
        self.context.notes.append(f"No larger batch {why}.")

    def _next_size(self, footprint: Footprint) -> int | None:
        """Return the batch size to try next, or None if the search is over."""
        line = memory_line(self.bursts, footprint, self.fits)
        if line is None:
            return None if self.too_large == 1 else self._smaller_size(footprint)
        is_near_limit = line.peak > _NEAR_ENOUGH * self.limit
        is_narrowed_down = self.too_large - self.fits <= max(1, 0.04 * self.fits)
        if is_near_limit or is_narrowed_down:
            return None
        step = (_AIM * self.limit - line.peak) / line.slope
        # Go only part of the way on a slope that is a guess: a burst that fails tells no peak.
        if line.slope == footprint.per_example:
            step *= 0.6
        room = self.too_large - line.size
        if step >= room:
            step = room / 2
        return min(2**31 - 1, line.size + max(1, int(step)))

    def _smaller_size(self, footprint: Footprint) -> int:
        """Guess a batch size that fits, while none has."""
        if len(self.bursts) >= 4:  # few tries are left
            return 1
        fixed = footprint.weights + footprint.gradients + footprint.optimizer + footprint.data
        # Stay well below the guess, since the allocator can keep several times what is in use.
        guess = 0.3 * (self.limit - fixed - _RUNTIME_BYTES) / footprint.per_example
        return max(1, int(min(self.too_large / 2 ** len(self.bursts), guess)))

    def _ways_to_keep_batch(self, own: int) -> list[Config]:
        workload = self.context.workload
        accumulated = self.examined.accumulate or workload.written.accumulate or 1
        # Stay below the largest batch that fits: a peak varies, and accumulating keeps another copy
        # of the gradients.
        sizes = range(int(0.85 * self.fits), 0, -1)
        part = next((size for size in sizes if own % size == 0), 1)
        precision = "mixed_float16" if workload.machine.gpus else "mixed_bfloat16"
        configs = [
            changed(self.examined, batch_size=part, accumulate=own // part * accumulated),
            changed(self.examined, recompute=True),
            changed(self.examined, precision=precision),
        ]
        return [config for config in configs if workload.capabilities.offers(*config.to_dict())]

    def try_ways_to_keep_batch(self, footprint: Footprint) -> None:
        context = self.context
        own = footprint.batch_size
        candidates = [context.candidate(way, self.limits) for way in self._ways_to_keep_batch(own)]
        # Each of them may take the whole limit. On a GPU, that leaves no room for another worker.
        room = 0 if context.workload.machine.gpus else memory.spare() - len(candidates) * self.limit
        has_room_for_own = (predicted_peak(self.bursts, footprint, own) or math.inf) < room
        if has_room_for_own:
            reference = context.candidate(self.examined)
        else:
            reference = context.candidate(changed(self.examined, batch_size=self.fits))
            context.options.crowding.one_at_a_time |= room <= self.limit
        context.report_progress("trying ways to keep your batch", 0.75)
        context.scheduler.start([reference, *candidates])
        for _ in range(_OPTION_ROUNDS):
            context.scheduler.round(reference, candidates)
        context.options.crowding.make_room()  # these workers are too large to be kept warm
        self.reference = context.trial(reference, is_baseline=True)
        self.options = list(map(context.trial, candidates))
        if has_room_for_own:
            context.notes.append(
                "To show what each option costs, your own batch also ran without the limit."
            )

    def best_config(self) -> Config | None:
        """Return the fastest setting that fits and keeps the effective batch size."""
        working = [trial for trial in self.options if trial.status == "ok" and not trial.ignored]
        if working:
            return max(working, key=lambda trial: trial.speedup or trial.throughput or 0).config
        return self.examined if self.bursts and self.bursts[0].status == "ok" else None
