"""`Estimate`: how long a whole `fit` takes."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.results.answer import Answer
from workbench.results.job_time import JobTime
from workbench.results.trial import Trial


@dataclass(frozen=True, kw_only=True)
class Estimate(Answer):
    """What `Workbench.estimate` returns: how long a whole `fit` would take, from short timings.

    Attributes:
        total: Seconds from the call of `fit` to its end. Like the other figures, None unless the
            status is "ok".
        interval: The low and high ends of the total, in seconds.
        parts: A dict from "startup", "training", "validation" and "callbacks" to their seconds.
        left_out: The names of the callbacks, and of anything else, that the total lacks.
        job: Also the `epochs`, the seconds of the `first_epoch` and of a `later_epoch`, those of
            each callback in `by_callback`, and whether EarlyStopping makes the total an upper bound
            (`is_upper_bound`).
        trial: The `Trial` of the training steps.
        kind: "estimate", its name in a results file.
        status, message: "ok", or else how the run ended, with the cause and the remedy.
        notes, warnings: What to know before trusting the numbers.
        details: The worker's traceback and log after a failure. It is never saved.

    Example:
        ```python
        estimate = bench.estimate(epochs=30)
        print(estimate.total, estimate.parts, estimate.left_out)
        ```
    """

    kind: Literal["estimate"] = field(default="estimate", repr=False)
    trial: Trial | None = None

    @property
    def job(self) -> JobTime | None:
        return self.trial.job if self.trial else None

    @property
    def total(self) -> float | None:
        return self.job.total if self.job else None

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.job.interval if self.job else None

    @property
    def parts(self) -> dict[str, float]:
        return self.job.parts if self.job else {}

    @property
    def left_out(self) -> list[str]:
        return list(self.job.left_out) if self.job else []
