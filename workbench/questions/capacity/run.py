"""What fits? Break the memory down, close in on the largest batch, and find ways to keep one that is too large."""

import dataclasses
import math
from typing import Any

from workbench.config import Config, changed
from workbench.measure import workers
from workbench.measure.context import Failed, Inquiry
from workbench.measure.options import OnProgress, Question
from workbench.protocol.messages import Failure
from workbench.questions.capacity.record import Capacity, Footprint, memory_line, predicted_peak
from workbench.results.trial import Trial
from workbench.runner import memory

_MOST_BURSTS, _TURNS, _OPTION_ROUNDS = 6, 3, 4
_AIM, _NEAR_ENOUGH = 0.97, 0.94  # shares of the limit; a peak repeats within a few percent


def capacity(question: Question, on_progress: OnProgress) -> Capacity:
    limit = question.limits.max_memory
    assert limit
    # Adding up sizes needs no limit, and must work where training does not fit.
    inquiry = Inquiry(
        dataclasses.replace(question, limits=dataclasses.replace(question.limits, max_memory=None)), on_progress
    )
    search = _Search(inquiry, question, limit)
    with inquiry.running():
        workers.warm.release()
        inquiry.tell("adding up sizes", 0.05)
        search.run(inquiry.ask("questions.capacity.worker"))
    return Capacity(**inquiry.answer() | search.fields(), examined=question.baseline, max_memory=limit)


class _Search:
    def __init__(self, inquiry: Inquiry, question: Question, limit: int) -> None:
        self.inquiry, self.limits, self.examined, self.limit = inquiry, question.limits, question.baseline, limit
        self.footprint: Footprint | None = None
        self.bursts: list[Trial] = []
        self.fits, self.too_large = 0, math.inf
        self.bounded = False
        self.reference: Trial | None = None
        self.options: list[Trial] = []

    def run(self, footprint: Footprint) -> None:
        self.footprint, own = footprint, footprint.batch_size
        size: int | None = own
        while size and len(self.bursts) < _MOST_BURSTS and self._burst(size, own):
            size = self._next(footprint)
        if not self.fits:
            smallest = f"a batch of {self.too_large:.0f}"
            raise Failed(
                Failure(
                    "out_of_memory",
                    f"Not even {smallest} fits in {self.limit / 1e6:,.0f} MB. "
                    "Without a GPU, TensorFlow itself takes about 400 MB. Raise max_memory.",
                )
            )
        if self.fits < own:
            self._keep_batch(own)

    def _burst(self, size: int, own: int) -> bool:
        """Whether other sizes are worth trying."""
        self.inquiry.tell(f"trying a batch of {size:,}", 0.1 + 0.6 * len(self.bursts) / _MOST_BURSTS)
        arm = self.inquiry.arm(changed(self.examined, batch_size=size) if size != own else self.examined, self.limits)
        arm.start(lambda: None)
        for _ in range(_TURNS):
            arm.take_turn()
        arm.stop()
        self.bursts.append(trial := self.inquiry.trial(arm))
        # With drop_remainder, a batch larger than the data leaves none.
        if arm.failure and (arm.failure.status == "out_of_memory" or (self.fits and size > self.fits)):
            self.too_large = size
            if arm.failure.status != "out_of_memory":
                self.inquiry.notes.append(f"A batch of {size:,} failed for another reason than memory. {trial.message}")
            return True
        if arm.failure:
            raise Failed(arm.failure)
        self.fits = max(self.fits, trial.effective.batch_size or 0)
        if reason := trial.ignored.get("batch_size"):
            self.bounded = True
            self.inquiry.notes.append(f"No larger batch could be tried: {reason}.")
        return not reason

    def _next(self, footprint: Footprint) -> int | None:
        if not (line := memory_line(self.bursts, footprint, self.fits)):
            if self.too_large == 1:
                return None
            fixed = footprint.weights + footprint.gradients + footprint.optimizer + footprint.data + 450_000_000
            # Well below the guess, since the allocator can keep several times what is in use.
            guess = 0.3 * (self.limit - fixed) / footprint.per_example
            last_chance = len(self.bursts) >= 4
            return 1 if last_chance else max(1, int(min(self.too_large / 2 ** len(self.bursts), guess)))
        size, peak, slope = line
        if peak > _NEAR_ENOUGH * self.limit or self.too_large - self.fits <= max(1, 0.04 * self.fits):
            return None
        step = (_AIM * self.limit - peak) / slope
        if slope == footprint.per_example:  # only a guess so far, and a burst that fails tells no peak
            step *= 0.6
        step = min(step, (self.too_large - size) * (0.5 if size + step >= self.too_large else 1))
        return min(2**31 - 1, size + max(1, int(step)))

    def _keep_batch(self, own: int) -> None:
        inquiry, subject = self.inquiry, self.inquiry.subject
        accumulated = self.examined.accumulate or subject.written.accumulate or 1
        # Below the largest, since a peak varies, and accumulating keeps a further copy of the gradients.
        parts = next(k for k in range(2, own + 1) if own % k == 0 and (own // k <= 0.85 * self.fits or k == own))
        configs = [
            changed(self.examined, batch_size=own // parts, accumulate=parts * accumulated),
            changed(self.examined, recompute=True),
            changed(self.examined, precision="mixed_float16" if subject.machine.gpus else "mixed_bfloat16"),
        ]
        needed = predicted_peak(self.bursts, self.footprint, own) or math.inf
        unlimited = not subject.machine.gpus and needed + len(configs) * self.limit < memory.spare()
        reference = inquiry.arm(self.examined if unlimited else changed(self.examined, batch_size=self.fits))
        arms = [inquiry.arm(config, self.limits) for config in configs]
        inquiry.tell("trying ways to keep your batch", 0.75)
        together = unlimited or (not subject.machine.gpus and (len(arms) + 1) * self.limit < memory.spare())
        if together:
            inquiry.heat.start([reference, *arms])
            for _ in range(_OPTION_ROUNDS):
                inquiry.heat.round(reference, arms)
        else:
            inquiry.notes.append("The options ran one after the other, so their speeds carry the machine's drift.")
        for arm in (reference, *arms):
            if not together:
                arm.start(lambda: None)
                for _ in range(_OPTION_ROUNDS):
                    arm.take_turn()
            arm.stop()
        self.reference, self.options = inquiry.trial(reference, True), [inquiry.trial(arm) for arm in arms]
        if unlimited:
            inquiry.notes.append("To show what each option costs, your own batch also ran without the limit.")

    def fields(self) -> dict[str, Any]:
        config: Config | None = self.examined if self.bursts and self.bursts[0].status == "ok" else None
        working = [trial for trial in self.options if trial.status == "ok" and not trial.ignored]
        if working:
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
