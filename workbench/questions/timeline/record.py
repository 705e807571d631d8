"""`Timeline`: the time of a whole script, line by line."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.results.answer import Answer
from workbench.results.finding import Finding
from workbench.results.script_time import Part, ScriptTime


@dataclass(frozen=True, kw_only=True)
class Timeline(Answer):
    """What `Workbench.timeline` returns: where a script's time goes, line by line.

    Attributes:
        total: Seconds that a whole run takes, with Python's start and the imports. It is a lower
            bound if anything is `left_out`, and None if nothing was timed.
        interval: The low and high ends of the total, in seconds. Under `EarlyStopping` it reaches
            from the earliest possible stop to none.
        parts: One for each line that takes time, in the order in which they first run. Each has
            its `kind` ("imports", "python", "fit", "loop", "evaluate", "predict" or "save"),
            `file`, `line`, `text`, `calls` and `seconds`, and in `scaled` the seconds that were
            computed from a shorter run.
        findings: A `Finding` for each cause, with its line and its `seconds`, the largest first.
        left_out: What the total lacks, such as the rest of a loop whose length is unknown.
        script: The same figures, and in `left_out` the reason for each omission.
        kind: "timeline", its name in a results file.
        status, message: "ok", or else how the run ended, with the cause and the remedy.
        notes, warnings: What to know before trusting the numbers.
        details: The worker's traceback and log after a failure. It is never saved.

    Example:
        ```python
        timeline = wb.Workbench.from_script("train.py").timeline(budget=20)
        for part in timeline.parts:
            print(part.kind, part.line, part.calls, part.seconds)
        ```
    """

    kind: Literal["timeline"] = field(default="timeline", repr=False)
    script: ScriptTime | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def total(self) -> float | None:
        return self.script.total if self.script else None

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.script.interval if self.script else None

    @property
    def parts(self) -> list[Part]:
        return self.script.parts if self.script else []

    @property
    def left_out(self) -> list[str]:
        return list(self.script.left_out) if self.script else []
