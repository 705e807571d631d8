"""What a report says, whatever its format: the conclusion, the code to paste, each result, and how it was measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from workbench.results.base import Result
from workbench.views.section import Section
from workbench.views.wording import gist

_BURST_METHOD = (
    "Each setting trained a copy of the model in a process of its own, taking short turns with the"
    " code as written, so that the machine's drift cancels. Throughput is that of training from the"
    " second epoch on, without validation or callbacks. A setting is faster or slower when its 95%"
    " interval lies beyond ±2%, and the same when it lies within ±5%. Peak memory is the high-water"
    " mark of the whole process, or of the GPU where one trained. Start-up is the time to the first"
    " finished step. Batch size, precision and strategy also change what a model learns, which"
    " bursts do not measure and a check does."
)


@dataclass(frozen=True)
class Rendered:
    section: Section
    subject: str
    image: bytes = b""  # a PNG; empty if there is nothing to draw
    warnings: Sequence[str] = ()
    result: Result | None = None
    caveat: str = ""  # to be read before the result

    def without(self, said: Sequence[str]) -> "Rendered":
        """The same, less the warnings that the page has already."""
        known = set(map(gist, said))
        return replace(
            self, warnings=[warning for warning in self.warnings if gist(warning) not in known]
        )


def _was_stopped(result: Result | None) -> bool:
    return getattr(result, "status", "ok") == "cancelled" and not getattr(
        result, "_has_trained", False
    )


@dataclass(frozen=True)
class Conclusion:
    title: str
    subject: str
    words: str


@dataclass(frozen=True)
class Report:
    title: str
    parts: list[Rendered]
    facts: list[tuple[str, str]]  # machines, versions and snapshots

    @property
    def conclusions(self) -> list[Conclusion]:
        """The latest result of each kind, with its first finding.

        Subjects are named only if they differ.
        """
        measured = [part for part in self.parts if not part.section.is_only_code]
        latest = {(part.section.title, part.subject): part.section for part in measured}
        # A stopped question replaces no finished one. A stopped training does, since its weights
        # are the model's.
        standing = [part for part in measured if not _was_stopped(part.result)]
        latest |= {(part.section.title, part.subject): part.section for part in standing}
        subjects_differ = len({subject for _, subject in latest}) > 1
        conclusions = []
        for (title, subject), section in latest.items():
            words = " ".join(
                [section.sentence, *(finding.message for finding in section.findings[:1])]
            )
            conclusions.append(Conclusion(title, subject if subjects_differ else "", words))
        return conclusions

    @property
    def code(self) -> list[Section]:
        return list(
            {part.section.code: part.section for part in self.parts if part.section.code}.values()
        )

    @property
    def methods(self) -> list[tuple[str, str]]:
        own = (
            (part.section.title, part.section.method) for part in self.parts if part.section.method
        )
        return [("Bursts", _BURST_METHOD), *dict.fromkeys(own)]
