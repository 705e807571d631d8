"""The remedies that a rule can propose. `questions/remedies/` tries and judges them."""

from dataclasses import dataclass, field
from typing import Any

from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.patch import Patch

Curves = dict[str, list[tuple[int, float]]]  # by label: steps, each with a score


class Remedy:
    """The base class of all remedies."""


@dataclass(frozen=True)
class TimedKnobs(Remedy):
    """Alternative settings of knobs. Each is timed, and the fastest becomes the finding's `fix`."""

    alternatives: list[dict[str, Any]]
    at_any_speed: bool = False  # it corrects a fault, so it is offered even if it is no faster
    of_job: bool = False  # it is judged by the whole job, and not by the steps
    explains: tuple[str, ...] = ()  # knobs of which the finding says why they had no effect


@dataclass(frozen=True)
class RetestResult:
    """What a worker saw of a patched script."""

    problem: str = ""  # why the patch is withheld, to follow "since"
    evidence: str = "With the patch, the fault is no longer found."
    curves: Curves = field(default_factory=dict)


@dataclass(frozen=True)
class SourcePatch(Remedy):
    """An edit of the user's source. Without a `patch` it is advice, and is marked as not run."""

    patch: Patch | None = None  # for live objects, only one that a copy has run
    retest: EntryPoint[RetestResult] | None = None  # it runs on a snapshot of the patched script
    on_a_copy: str = ""  # a sentence on how the remedy helped a copy of the model, if it did
    obstacle: str = ""  # why the remedy could not be written as a patch, to follow "since"
