"""The last check: no patch is handed over until its text has been dry-run, and compared with the original's."""

import ast
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from workbench.capture.origins import place
from workbench.capture.workload import Workload
from workbench.compat.notebook import compile_cell
from workbench.config import Config, changes_learning
from workbench.config.fusing import largest_that_fits
from workbench.config.replication import in_one_process
from workbench.dry_run import comparison
from workbench.dry_run.record import DryRunPlan, DryRunRecord, Ending
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext
from workbench.protocol.calls import DryRunScript, DryRunSnapshot
from workbench.protocol.patch import Patch

_MOST_VARIATIONS = 4  # further runs of the original, to learn what it varies by
_SLACK = 3  # the patched run may take so many times as long as the original is allowed

DryRunCall = DryRunScript | DryRunSnapshot


class CheckResult(NamedTuple):
    passed: bool
    text: str  # a sentence on what was compared, or a clause on what is wrong


@dataclasses.dataclass
class Originals:
    """The dry runs of the code as written. Several checks can share them."""

    call: DryRunCall
    runs: list[DryRunRecord]


class LastCheck:
    def __init__(
        self, context: RunContext, known: list[Originals], is_remedy: bool = False
    ) -> None:
        """`known` holds the runs of earlier checks, and gets those of this one.

        A remedy is meant to differ.
        """
        self._context, self._known, self._is_remedy = context, known, is_remedy
        self._workload = Workload.open(context.workload.folder)
        self._config = context.options.config
        self._compares = not (is_remedy or changes_learning(self._config.to_dict()))
        fused = largest_that_fits(
            self._config.steps_per_execution or 1, self._workload.description.whole_steps
        )
        self._plan = DryRunPlan(is_thorough=self._compares, steps_per_call=fused)

    def of(self, patch: Patch) -> CheckResult:
        for file, text in patch.sources.items():
            try:
                compile_cell(ast.parse(text.removeprefix("\ufeff"), file), file)
            except SyntaxError as error:
                return CheckResult(
                    False, f"it does not compile ({place(file, error.lineno or 0)}: {error.msg})"
                )
        if self._workload.script and patch.sources and not patch.needs_a_hand:
            return self._of_script(patch)
        if self._workload.script:
            return self._on_snapshot("a part of the change is left to you")
        return self._on_snapshot("live objects have no text to run again")

    def _of_script(self, patch: Patch) -> CheckResult:
        sources = self._workload.origins.sources
        if not self._compares:  # if it reaches its end, the original need not run at all
            patched = self._run(DryRunScript(self._plan, sources | patch.sources))
            if patched.ending.kind == "end":
                return CheckResult(
                    True,
                    "Checked in a short run: the patched script runs to its"
                    f" end.{self._caveat(patch)}",
                )
        originals = self._originals(DryRunScript(self._plan, sources))
        if originals.runs[0].examined is None:  # it may need a folder that does not exist yet
            originals = self._originals(
                DryRunScript(dataclasses.replace(self._plan, from_scratch=True), sources)
            )
        original = originals.runs[0]
        if original.examined is None:
            return self._on_snapshot(
                f"a second run of the script does not get to train ({original.ending.reason})"
            )
        patched = self._run(DryRunScript(self._replaying(originals), sources | patch.sources))
        texts = {file: (sources.get(file, ""), text) for file, text in patch.sources.items()}
        if reason := comparison.fell_short(original, patched, texts):
            return CheckResult(False, reason)
        if not original.has_trained and original.ending.kind == "failed":  # the patch is its remedy
            return CheckResult(
                True,
                "Checked in short runs: the patched script trains. As written,"
                f" {original.ending.reason}.",
            )
        if self._compares and not original.has_trained:
            return self._on_snapshot(f"both versions were run only until {original.ending.reason}")
        if original.ending.kind == "end":
            extent = "both versions run to their end"
        else:
            extent = (
                f"both versions get to where {original.ending.reason} (what follows was not seen)"
            )
        return self._compared(
            originals, patched, f"Checked in short runs: {extent}", self._caveat(patch)
        )

    def _on_snapshot(self, why: str) -> CheckResult:
        opening = f"Checked on the snapshot, since {why}: the code compiles"
        if self._is_remedy:  # `debug` has shown that
            return CheckResult(
                True, f"{opening}, and a copy of the model trains with the same change."
            )
        if not self._compares:  # a trial, or the step that was tried, has shown that
            return CheckResult(True, f"{opening}, and the setting trains.{self._caveat()}")
        originals = self._originals(DryRunSnapshot(self._plan))
        if originals.runs[0].ending.kind != "end" and self._workload.description.own_callbacks:
            opening += f" (your callbacks were left out, as {originals.runs[0].ending.reason})"
            originals = self._originals(DryRunSnapshot(self._plan, with_callbacks=False))
        call = dataclasses.replace(originals.call, plan=self._replaying(originals))
        patched = self._run(call, in_one_process(self._config))
        if reason := comparison.fell_short(originals.runs[0], patched, {}):
            return CheckResult(False, reason)
        if not patched.has_trained:
            return CheckResult(False, f"it could not be compared: {patched.ending.reason}")
        if not originals.runs[0].has_trained:
            return CheckResult(
                True,
                f"{opening}, and the setting trains. As written,"
                f" {originals.runs[0].ending.reason}.",
            )
        return self._compared(originals, patched, f"{opening}, and both settings train briefly", "")

    def _compared(
        self, originals: Originals, patched: DryRunRecord, opening: str, caveat: str
    ) -> CheckResult:
        original = originals.runs[0]
        if not self._compares:
            return CheckResult(True, f"{opening}.{caveat}")
        if difference := next(comparison.differences(original, patched), None):
            return CheckResult(False, difference)
        while outlier := next(comparison.outliers(originals.runs, patched), None):
            if len(originals.runs) > _MOST_VARIATIONS:
                return CheckResult(False, outlier)
            self._vary(originals)
        *first, last = comparison.what_was_compared(original, patched) or [
            "nothing that could be compared"
        ]
        listed = f"{', '.join(first)} and {last}" if first else last
        return CheckResult(True, f"{opening}, and agree in {listed}.{caveat}")

    def _caveat(self, patch: Patch | None = None) -> str:
        caveat = (
            ""
            if self._compares or self._is_remedy
            else " It changes what is learnt, which `check` tests."
        )
        if patch and any(".Workbench(" in text for text in patch.sources.values()):
            caveat += " Keras's own fit stood in for the workbench's."
        return caveat

    def _originals(self, call: DryRunCall) -> Originals:
        for originals in self._known:
            longer = math.lcm(originals.call.plan.steps_per_call, call.plan.steps_per_call)
            if originals.call == dataclasses.replace(
                call, plan=dataclasses.replace(call.plan, steps_per_call=longer)
            ):
                return originals
        self._known.append(Originals(call, [self._run(call)]))
        return self._known[-1]

    def _replaying(self, originals: Originals) -> DryRunPlan:
        """Return the plan of a run that is cut where the original's first was."""
        plan, first = originals.call.plan, originals.runs[0]
        if not self._compares:
            return plan
        seconds = plan.seconds_afterwards * (1 if first.ending.kind == "late" else _SLACK)
        return dataclasses.replace(
            plan, cuts=first.cuts, inputs=first.inputs, seconds_afterwards=seconds
        )

    def _vary(self, originals: Originals) -> None:
        """Run the original again, twice at once where the two cannot get in each other's way."""
        is_free = originals.runs[0].is_private and not self._context.workload.machine.gpus
        numbers = range(len(originals.runs), _MOST_VARIATIONS + 1)[: 2 if is_free else 1]
        plans = [
            dataclasses.replace(self._replaying(originals), variation=number) for number in numbers
        ]
        originals.runs += self._run_all(
            [dataclasses.replace(originals.call, plan=plan) for plan in plans], Config()
        )

    def _run(self, call: DryRunCall, config: Config | None = None) -> DryRunRecord:
        return self._run_all([call], config or Config())[0]

    def _run_all(self, calls: Sequence[DryRunCall], config: Config) -> list[DryRunRecord]:
        def attempt() -> list[DryRunRecord]:
            records = []
            for group in self._context.groups(calls):
                clients = [self._context.start(call, config) for call in group]
                for client in clients:
                    try:
                        records.append(client.receive())
                    except RunFailed as failed:
                        if not (failed.lost and failed.lost.cause in {"crashed", "timeout"}):
                            raise
                        reason = (
                            f"its process was lost ({failed.failure.message.partition('. ')[0]})"
                        )
                        records.append(DryRunRecord(ending=Ending("failed", reason=reason)))
                    client.close()
            return records

        self._context.report_progress("running the patch and the original")
        return self._context.with_room(attempt)
