"""What a report says in any format: the conclusion, the code, each result, and the method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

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
        """Return a copy without the warnings in `said`, which the page has already."""
        known = set(map(gist, said))
        return replace(self, warnings=[each for each in self.warnings if gist(each) not in known])


class Conclusion(NamedTuple):
    title: str
    subject: str
    words: str


@dataclass(frozen=True)
class Report:
    title: str
    parts: list[Rendered]
    facts: list[tuple[str, str]]  # machines, versions and snapshots

    @property
    def measured(self) -> list[Rendered]:
        return [part for part in self.parts if not part.section.is_only_code]

    @property
    def conclusions(self) -> list[Conclusion]:
        """The latest result of each kind, with its first finding.

        Subjects are named only if they differ.
        """
        latest: dict[tuple[str, str], Section] = {}
        finished = set()
        for part in self.measured:
            key = part.section.title, part.subject
            # A stopped question replaces no finished one. A stopped training does, since its
            # weights are the model's.
            was_stopped = getattr(part.result, "status", "ok") == "cancelled"
            if not was_stopped or getattr(part.result, "_has_trained", False):
                finished.add(key)
            elif key in finished:
                continue
            latest[key] = part.section
        subjects_differ = len({subject for _, subject in latest}) > 1
        conclusions = []
        for (title, subject), section in latest.items():
            words = section.sentence
            if section.findings:
                words += f" {section.findings[0].message}"
            conclusions.append(Conclusion(title, subject if subjects_differ else "", words))
        return conclusions

    @property
    def code(self) -> list[Section]:
        by_code = {part.section.code: part.section for part in self.parts if part.section.code}
        return list(by_code.values())

    @property
    def methods(self) -> list[tuple[str, str]]:
        sections = [part.section for part in self.parts]
        own = dict.fromkeys((each.title, each.method) for each in sections if each.method)
        return [("Bursts", _BURST_METHOD), *own]
