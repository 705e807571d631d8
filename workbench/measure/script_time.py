"""Time a whole script in a dry run, and turn the record into a `ScriptTime`."""

import contextlib
import functools
import math
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from workbench.capture.origins import Line, cell_sources, place, position
from workbench.capture.workload import Workload
from workbench.config import Config
from workbench.dry_run.record import Ending
from workbench.dry_run.timing.record import Amounts, Place, TimedRecord, TimingPlan
from workbench.measure import workers
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext
from workbench.measure.statistics import DRIFT_SPREAD
from workbench.protocol.calls import TimeScript
from workbench.results.script_time import Part, ScriptTime

_SHORT = 0.005  # lines of Python below this share of the total are summed up
_SCALING_ERROR = 0.15  # of the seconds that are computed and not run
_NOISE = 2.0  # the most by which one line differs between two runs, as a factor
_OFTEN = 9  # calls
_FEW_STEPS = 8
_MAY_NOT_RUN = 0.05  # of the total; with more, the total is called an upper bound
_TRAININGS = {"fit", "loop"}


@dataclass(frozen=True)
class TimedScript:
    name: str
    plan: TimingPlan
    record: TimedRecord
    importing: float  # seconds, which no worker shows: it starts with TensorFlow imported

    @property
    def amounts(self) -> dict[Place, Amounts]:
        return self.record.amounts

    @property
    def own_seconds(self) -> float:
        """The script's time without its imports, on which nothing can be saved."""
        return sum(each.seconds for at, each in self.amounts.items() if at.kind != "imports")

    @property
    def preparing(self) -> float:
        """The seconds of the run that did not count against its plan."""
        ran = sum(each.seconds - each.scaled for each in self.amounts.values())
        return max(0.0, ran - self.record.spent)

    def text_of(self, line: Line) -> str:
        file, number = line
        return "".join(self.record.sources.get(file, "").split("\n")[number - 1 : number]).strip()

    def is_on_one_batch(self, at: Place) -> bool:
        amounts = self.amounts[at]
        return 0 < amounts.steps <= amounts.calls + 0.5

    def has_small_calls(self, at: Place) -> bool:
        """Tell whether the line makes many calls that could each be one batch."""
        amounts = self.amounts[at]
        most_steps = 1 if at.kind == "fit" else _FEW_STEPS
        is_small = 0 < amounts.steps <= most_steps * amounts.calls + 0.5
        return is_small and amounts.calls - amounts.traces >= _OFTEN  # a trace costs far more

    def trainings(self) -> dict[Place, float]:
        """Return the seconds of each line whose steps a burst could time, the largest first."""
        seconds = {
            at: amounts.seconds
            for at, amounts in self.amounts.items()
            if at.kind in _TRAININGS and not self.has_small_calls(at)
        }
        return dict(sorted(seconds.items(), key=lambda item: -item[1]))

    def failure_unlike(self, original: "TimedScript") -> str:
        """Return how this patched script failed, unless the original fails in the same way."""
        old = original.record.ending
        new = self.record.ending
        assert old
        assert new
        is_alike = old.kind == new.kind and old.cause == new.cause
        return new.reason if new.kind == "failed" and not is_alike else ""

    def with_amounts(self, amounts: Mapping[Place, Amounts]) -> "TimedScript":
        return replace(self, record=replace(self.record, amounts=self.amounts | dict(amounts)))

    @property
    def _epochs(self) -> dict[Place, float]:
        return {at: each.epochs for at, each in self.amounts.items() if each.epochs}

    def stopping_after(self, epochs: Sequence[float]) -> "TimedScript":
        """Return the times if each line that can stop early takes at most so many epochs."""
        own = self._epochs
        if not own or len(own) != len(epochs):
            return self
        kept = dict(zip(own, map(min, own.values(), epochs), strict=True))
        overall = sum(kept.values()) / sum(own.values())  # for the lines of callbacks
        shares = {at: kept[at] / own[at] for at in own}
        return self.with_amounts(
            {
                at: _shortened(each, shares.get(at, overall))
                for at, each in self.amounts.items()
                if each.in_epochs
            }
        )

    @functools.cached_property
    def time(self) -> ScriptTime:
        every = self.amounts.values()
        total = self.importing + sum(each.seconds for each in every)
        scaled = sum(each.scaled for each in every)
        factor = math.exp(math.hypot(DRIFT_SPREAD, _SCALING_ERROR * scaled / total))
        less = sum(each.less for each in every)
        more = sum(each.more for each in every)
        unseen = sum(min(each.less, each.scaled) for each in every if not each.more)
        return ScriptTime(
            name=self.name,
            parts=self._parts(total),
            interval=(max(self.importing, total - less) / factor, (total + more) * factor),
            left_out=self.record.left_out | _not_reached(self.record.ending),
            may_stop_early=bool(less or more),
            is_upper_bound=unseen > _MAY_NOT_RUN * total,
            epochs=list(self._epochs.values()),
        )

    def _parts(self, total: float) -> list[Part]:
        parts = [Part(kind="imports", seconds=self.importing, text="Python, TensorFlow and Keras")]
        short = Amounts()
        for at, amounts in self.amounts.items():
            if at.kind in {"python", "imports"} and amounts.seconds < _SHORT * total:
                short.seconds += amounts.seconds
                short.scaled += amounts.scaled
                continue
            part = Part(
                kind=at.kind,
                seconds=amounts.seconds,
                calls=round(amounts.calls),
                scaled=amounts.scaled,
                method=at.method,
                text=self.text_of(at.line),
                **position(at.line if at.line[0] else None),
            )
            parts.append(part)
        rest = Part(kind="python", seconds=short.seconds, scaled=short.scaled, text="other lines")
        return [*parts, rest] if rest.seconds else parts


def _shortened(amounts: Amounts, share: float) -> Amounts:
    """Keep this share of the epochs."""
    if share == 1 or not amounts.seconds:
        return amounts
    gone = min(amounts.seconds, amounts.in_epochs * (1 - share))
    staying = 1 - gone / amounts.seconds
    return replace(
        amounts,
        seconds=amounts.seconds - gone,
        scaled=max(0.0, amounts.scaled - gone),
        less=max(0.0, amounts.less - gone),
        more=amounts.more + gone,
        epochs=amounts.epochs * share,
        in_epochs=amounts.in_epochs * share,
        calls=amounts.calls * (1 if amounts.epochs else staying),  # a fit is called as often
        steps=amounts.steps * staying,
    )


def _not_reached(ending: Ending | None) -> dict[str, str]:
    if ending is None:
        return {"the rest of the script": "the run was stopped"}
    if ending.kind == "end":
        return {}
    where = place(*ending.stack[-1]) if ending.stack else "that"
    return {f"what follows {where}": ending.reason}


class ScriptTimer:
    """Times the script of a context's workload. `latest` also holds a run that was stopped."""

    def __init__(self, context: RunContext, plan: TimingPlan) -> None:
        self.latest: TimedScript | None = None
        self._context = context
        self._plan = plan

    def run(self, sources: Mapping[str, str] | None = None, until: float = 1.0) -> TimedScript:
        """`sources` take the place of those files and cells. Progress moves up to `until`."""
        context = self._context
        workload = Workload.open(context.workload.folder)
        assert workload.script
        name = workload.script.path.name
        start = context.done
        context.report_progress("timing the imports")
        importing = seconds_to_import()
        call = TimeScript(self._plan, workload.origins.sources | dict(sources or {}))
        activity = "timing the patched script" if sources else f"timing {name}"

        def attempt() -> TimedScript:
            client = context.start(call, Config(), context.limits_for_script)
            with contextlib.closing(client):
                while True:
                    record = client.receive()
                    if not sources:  # so that a cell's line can be quoted
                        cell_sources.update(record.sources)
                    self.latest = TimedScript(name, self._plan, record, importing)
                    if record.ending:
                        return self.latest
                    share = min(1.0, record.spent / self._plan.aim)
                    context.report_progress(activity, start + (until - start) * share)

        self.latest = None
        try:
            return context.with_room(attempt)
        except RunFailed as failed:
            if self.latest is None or failed.failure.is_internal_error:
                raise
            ending = Ending.lost(failed.failure.message)
            self.latest = replace(self.latest, record=replace(self.latest.record, ending=ending))
            return self.latest


@functools.cache
def seconds_to_import() -> float:
    """Time a new Python that imports Keras, and ends. Ending it takes a second or two as well."""
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-P", "-c", "import tensorflow, keras"],
        env=os.environ | workers.ENVIRONMENT,
        capture_output=True,
        check=True,
    )
    return time.perf_counter() - began


def side_by_side(
    before: TimedScript, after: TimedScript, learns_alike: bool = True
) -> tuple[TimedScript, TimedScript]:
    """Return the two versions' times, less the differences that are not due to the patch.

    Often only the faster one gets as far as its early stop. That is then the other's stop too.
    """
    if learns_alike or before.time.is_upper_bound or after.time.is_upper_bound:
        before = before.stopping_after(after.time.epochs)
        after = after.stopping_after(before.time.epochs)
    return before, _with_same_lines_alike(after, before)


def _with_same_lines_alike(after: TimedScript, before: TimedScript) -> TimedScript:
    """Give each line of Python that a patch left alone its earlier time, so that noise cancels."""

    def identity(timed: TimedScript, at: Place) -> object:
        file, _ = at.line
        return at.kind, file, timed.text_of(at.line)

    earlier: dict[object, list[Amounts]] = {}
    for at, amounts in before.amounts.items():
        earlier.setdefault(identity(before, at), []).append(amounts)
    alike = {}
    for at, amounts in after.amounts.items():
        same = earlier.get(identity(after, at), [])
        if at.kind not in {"python", "imports"} or len(same) != 1:
            continue
        # A line that differs by more than noise does other work now, as in a shorter loop.
        if _NOISE * same[0].seconds > amounts.seconds > same[0].seconds / _NOISE:
            alike[at] = same[0]
    return after.with_amounts(alike)
