"""Why is it slow? Time the script, split its largest step, run the rules, and try each fix."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.config import Config, changed
from workbench.config.on_calls import on_the_step
from workbench.measure.arguments import TIMEOUT, read_options, with_callbacks, without_cluster
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext, require
from workbench.measure.internal_errors import raise_if_internal
from workbench.measure.largest_training import Survey, survey
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.measure.split import measure_split
from workbench.protocol.job_costs import TimeJob
from workbench.protocol.rules import Hypothesis
from workbench.questions.diagnose.calls import InspectData, Inspection
from workbench.questions.diagnose.evidence import JobTimings, StepTimings, costly_stages
from workbench.questions.diagnose.limits import doubt, limiting_part
from workbench.questions.diagnose.record import Diagnosis
from workbench.questions.profile.record import Profile
from workbench.questions.profile.run import profile
from workbench.questions.remedies.run import RemedyRunner
from workbench.questions.timeline.run import hypotheses_on
from workbench.results.finding import Finding
from workbench.results.step_times import LayerTime, Split
from workbench.results.trial import Trial

_ROUNDS = 6
_MOST_ROUNDS = 24


def diagnose_task(
    workload: WorkloadInfo, config: Config | None, timeout: float = TIMEOUT, callbacks: bool = False
) -> Task[Diagnosis]:
    options = read_options(workload, config, timeout, needs_step=False)
    return Task(without_cluster(with_callbacks(options, callbacks)), diagnose)


def diagnose(options: RunOptions, on_progress: OnProgress) -> Diagnosis:
    context = RunContext(options, on_progress)
    search = _Search(context)
    with context.running():
        search.look_at_script()
        if search.script.has_steps:
            search.measure()
        search.runner.try_all(search.hypotheses())
    failure = context.failure
    if failure and failure.status == "failed" and not failure.is_internal_error:
        context.failure = failure.with_message(f"{failure.message} Run debug to learn more.")
    return search.diagnosis()


class _Search:
    """What one call of `diagnose` has measured so far. That is kept if it is stopped."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.runner = RemedyRunner(context)
        self.script = Survey()
        self._of_script: list[Hypothesis] = []
        self._retracing: Sequence[Finding] = ()
        self._split: Split | None = None
        self._baseline: Trial | None = None
        self._profile: Profile | None = None
        name = context.workload.snapshot.name
        self._inspection = Inspection(
            LayerTime(name=name, type="model", forward=None, backward=None)
        )

    def look_at_script(self) -> None:
        names_a_setting = on_the_step(self._context.options.config) != Config()
        self.script = survey(self._context, 0.2, insists_on_steps=names_a_setting)
        if self.script.timed:
            self._of_script = hypotheses_on(self.script.timed)

    def measure(self) -> None:
        context = self._context
        examined = context.candidate(context.options.config)
        context.scheduler.job = TimeJob(context.workload.job_epochs, context.options.callbacks)
        self._split = measure_split(context, examined, _ROUNDS, most_rounds=_MOST_ROUNDS)
        self.runner.effective = examined.readback.effective
        context.scheduler.time_jobs([examined])
        self._retracing = examined.readback.retracing
        require(examined)
        self._baseline = context.trial(examined, is_baseline=True)
        if examined.job_problem:
            context.notes.append(f"The time of the whole job is unknown. {examined.job_problem}")
        self._inspect(self._split)
        self._split = replace(self._split, doubt=doubt(self._split, self._inspection.costs))
        is_compute_bound = limiting_part(self._split) == "compute" and not self._split.doubt
        if is_compute_bound and not self._step_is_outweighed():
            self._profile_layers()
        examined.stop(keep_warm=True)

    def _inspect(self, split: Split) -> None:
        context = self._context
        context.report_progress("examining the data", 0.3)
        try:
            self._inspection = context.ask(InspectData(split, bool(self.runner.effective.xla)))
        except RunFailed as failed:
            raise_if_internal(failed.failure)
            context.notes.append(f"The data could not be examined stage by stage. {failed}")

    def _profile_layers(self) -> None:
        context = self._context
        # XLA's fused operations belong to no one layer.
        unfused = context.changed(config=changed(context.options.config, xla=False))
        self._profile = profile(unfused, context.within("profiling the layers", 0.5), logdir=None)
        context.stop_if_cancelled()
        raise_if_internal(self._profile)
        if self._profile.status != "ok":
            context.notes.append(f"No layer is named. {self._profile.message}")

    def _beyond_the_step(self) -> list[Hypothesis]:
        if not (self._baseline and self._baseline.job):
            return self._inspection.of_model
        job = JobTimings(self._baseline.job, self.runner.effective, self._inspection.validation)
        return [*job.hypotheses(), *self._inspection.of_model]

    def _step_is_outweighed(self) -> bool:
        beyond = self._beyond_the_step()
        return any(each.outweighs_step and each.finding.severity == "warning" for each in beyond)

    def hypotheses(self) -> list[Hypothesis]:
        """Return what the rules make of all that is measured, the trials of fixes included."""
        timed = self.script.timed
        training = self.script.training
        seconds = timed.amounts[training].seconds if timed and training else 0.0
        larger = [each for each in self._of_script if (each.finding.seconds or 0) > seconds]
        smaller = [each for each in self._of_script if each not in larger]
        return [*larger, *self._of_training(), *smaller]

    def _of_training(self) -> list[Hypothesis]:
        if self._split is None:
            return []
        workload = self._context.workload
        step = StepTimings(
            self._split,
            self._inspection.costs,
            self._inspection.model,
            workload,
            self.runner.effective,
            self._profile,
            self.runner.trials.values(),
            self._step_is_outweighed(),
        )
        found = [*step.hypotheses(), *self._beyond_the_step()]
        for stage in costly_stages(self._split, step.costs, workload.machine.cores):
            found += stage.hypotheses()
        found += self._inspection.of_data
        found += map(Hypothesis, self._retracing)
        return found

    def diagnosis(self) -> Diagnosis:
        baseline = self._baseline
        again = self.runner.baseline
        if baseline and again and again.status == "ok":
            # The findings quote the shares of the job as it was timed first.
            baseline = replace(again, job=baseline.job, notes=baseline.notes)
        return Diagnosis(
            **self._context.answer(),
            findings=self.runner.findings(self.hypotheses()),
            script=self.script.timed.time if self.script.timed else None,
            split=self._split,
            stages=[cost.stage for cost in self._inspection.costs],
            baseline=baseline,
            trials=list(self.runner.trials.values()),
        )
