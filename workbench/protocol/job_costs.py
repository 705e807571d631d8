"""What a whole `fit` costs besides its training steps: the kernel's request, and the answer."""

from dataclasses import dataclass, field

from workbench.results.context import Located


@dataclass(frozen=True)
class TimeJob:
    """A command that a paused burst gets in the place of a turn.

    Each one adds a round to what the worker has timed.
    """

    epochs: int | None  # as `fit` takes them; None if the job's length is unknown
    own_callbacks: bool = False
    counting_seconds: float = 0.4  # for data of unknown length


@dataclass(frozen=True, kw_only=True)
class CallbackCost(Located):
    name: str
    once: float  # seconds, like the others
    each_epoch: float
    in_batches: bool  # most of `each_epoch` is spent after or before batches


@dataclass(frozen=True, kw_only=True)
class JobCosts:
    epochs: int | None  # that will run
    examples: int | None  # in an epoch; None if they could not be counted
    startup: float  # all that happens once: tracing each shape, compiling, and what knobs prepare
    validation: float = 0.0  # one, when it is traced and its caches are full
    first_validation: float = 0.0
    validations: int = 0
    callbacks: list[CallbackCost] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # name -> why
    may_stop_early: bool = False
    is_loop: bool = False
    problem: str = ""  # why the validation or the callbacks could not be timed
