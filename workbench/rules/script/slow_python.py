"""A line outside Keras that takes much of the script's time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from workbench.capture.origins import Line, cell_label, quoted_place
from workbench.dry_run.timing.sampler import is_of_tensorflow
from workbench.measure.script_time import TimedScript
from workbench.protocol.rules import Hypothesis, hypothesis
from workbench.questions.timeline.evidence import ScriptEdit, ScriptTimings
from workbench.questions.timeline.slow_lines import Cause, cause_of
from workbench.results.finding_kinds import FindingKind

SLOW_PYTHON = FindingKind("slow_python", "slow Python")
_LEAST_SHARE = 0.01  # of the script, for a line to be looked at
_MOSTLY = 0.5


@dataclass
class _Spot:
    """A line, or the lines that share a cause."""

    line: Line  # the longest of them
    cause: Cause | None
    called: dict[str, float] = field(default_factory=dict)  # by library function, as sampled
    seconds: float = 0.0


@ScriptTimings.rule(order=30)
def slow_python(timings: ScriptTimings) -> Iterator[Hypothesis]:
    timed = timings.timed
    for spot in _spots(timed):
        severity = timings.severity(spot.seconds)
        if not severity:
            continue
        message = f"{quoted_place(*spot.line)} takes {timings.cost(spot.seconds)}"
        cause = spot.cause
        remedy = None
        if cause:
            message = f"{message}. {cause.message}"
            if cause.new_text:
                remedy = ScriptEdit(timed, texts={spot.line[0]: cause.new_text})
        else:
            function = max(spot.called, key=spot.called.__getitem__)
            if is_of_tensorflow(function):  # it builds or calls a model
                continue
            is_one = function and spot.called[function] > _MOSTLY * sum(spot.called.values())
            message += f", mostly in `{function}`." if is_one else "."
        yield hypothesis(
            SLOW_PYTHON,
            cause.name if cause else "python",
            spot.line,
            message,
            remedy,
            severity=severity,
            seconds=spot.seconds,
            change=cause.sketch if cause else "",
        )


def _spots(timed: TimedScript) -> list[_Spot]:
    sources = timed.record.sources
    lines = [at for at in timed.record.called if at.kind == "python" and at.line[0] in sources]
    spots: list[_Spot] = []
    for at in sorted(lines, key=lambda at: -timed.amounts[at].seconds):
        file, number = at.line
        seconds = timed.amounts[at].seconds
        if seconds < _LEAST_SHARE * timed.own_seconds:
            break
        called = timed.record.called[at]
        cause = cause_of(sources[file], number, called, _cells_before(file, sources))
        spot = next((each for each in spots if _shares_cause(each, file, cause)), None)
        if spot is None:
            spot = _Spot(at.line, cause, called)
            spots.append(spot)
        spot.seconds += seconds
    return spots


def _cells_before(file: str, sources: dict[str, str]) -> list[str]:
    if not cell_label(file):
        return []
    earlier = itertools.takewhile(file.__ne__, sources)
    return [sources[each] for each in earlier if cell_label(each)]


def _shares_cause(spot: _Spot, file: str, cause: Cause | None) -> bool:
    if not (cause and spot.cause and spot.line[0] == file):
        return False
    return cause.name == spot.cause.name and cause.lines == spot.cause.lines
