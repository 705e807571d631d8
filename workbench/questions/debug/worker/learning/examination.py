"""Raise the suspicions in the order of cause before symptom, and keep the first that its remedy bears out."""

import contextlib
import functools
import itertools
import math
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workbench.capture.generators import GeneratorCall
from workbench.capture.loops.batches import rows_in
from workbench.capture.stages import Stage
from workbench.config import changed
from workbench.protocol.job import Job
from workbench.protocol.patch import Patch
from workbench.questions.debug.calls import (
    CopyTrial,
    ExamineLearning,
    LearningReport,
    Proposal,
    Retried,
    Retry,
)
from workbench.questions.debug.evidence import Expectation
from workbench.questions.debug.record import Learning
from workbench.questions.debug.worker import edited_functions
from workbench.questions.debug.worker.edits import NoEdit, patch_of
from workbench.questions.debug.worker.inputs import data_location
from workbench.questions.debug.worker.learning import (
    broadcasts,
    outputs,
    sample,
    scales,
    signals,
    splits,
    stalled,
    weights,
)
from workbench.questions.debug.worker.learning.look import Look
from workbench.questions.debug.worker.learning.suspicion import Suspicion
from workbench.questions.debug.worker.learning.trials import Remedy, Run, Trials
from workbench.results.finding import FindingKind
from workbench.worker.feed import examples_in, is_arrays
from workbench.worker.pipeline import samples
from workbench.worker.rewrites import proof
from workbench.worker.setup import Setup

OUTPUTS, BROADCASTS, WEIGHTS = "activations and losses", "broadcasting", "which weights train"
SPLIT, SCALES = "the validation split", "the scale of the inputs"
SIGNALS, PROGRESS = "dead units and vanishing gradients", "whether it beats a constant"
_ALL = (OUTPUTS, BROADCASTS, WEIGHTS, SPLIT, SCALES, SIGNALS, PROGRESS)
_PARTS: dict[FindingKind, str] = {
    "output_mismatch": OUTPUTS,
    "broadcast": BROADCASTS,
    "untrained_weights": WEIGHTS,
    "split_skew": SPLIT,
    "split_leak": SPLIT,
    "unscaled_input": SCALES,
    "dead_units": SIGNALS,
    "vanishing_gradient": SIGNALS,
}
_LEARNS_WELL = 0.5  # a skill that is no stall
_LEAST_STEPS, _LEAST_TO_JUDGE, _LEAST_WANTED = 30, 150, 300
_KEPT_ROWS, _QUICK_SECONDS = 8192, 0.15
_RUNS = 8  # that the time is divided among


@ExamineLearning.handler
def examine_learning(job: Job[LearningReport], call: ExamineLearning) -> LearningReport:
    setup = _setup(job, call.seconds)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        examination = _Examination(setup, call)
        proposals = examination.proposals()
    said = (
        " ".join(str(each.message).split()).strip('"')
        for each in caught or ()
        if "keras" in each.filename
    )
    notes = [f"Keras warned: {text}" for text in {each[:40]: each for each in said}.values()]
    return LearningReport(proposals, examination.record(), notes, examination.unfinished)


@Retry.handler
def retry(job: Job[Retried], call: Retry) -> Retried:
    return _Examination(_setup(job, call.seconds), ExamineLearning(call.seconds)).retried(call)


def _setup(job: Job[Any], seconds: float) -> Setup:
    config = changed(job.config, strategy="single", replicas=None, steps_per_execution=1, xla=False)
    is_loop = not job.workload.capabilities.has_fit
    setup = Setup(
        job.workload, changed(config, eager=False) if is_loop and seconds else config
    ).apply()
    setup.config = job.config
    return setup


class _Examination:
    def __init__(self, setup: Setup, call: ExamineLearning) -> None:
        self.setup, self.call, self.origins = setup, call, setup.workload.origins
        self.deadline, self.reading = (
            time.monotonic() + call.seconds,
            call.seconds / _RUNS or _QUICK_SECONDS,
        )
        self.not_examined: dict[str, str] = {}
        self.unfinished: list[str] = []  # those of them that more time would allow
        self._can_train = False
        self.old: Run | None = None
        # As written and with the remedy that was borne out.
        self.curves: dict[str, list[tuple[int, float]]] = {}
        self.head = 0  # the one whose curves are shown

    def _skip(self, why: str, *parts: str, for_time: bool = False) -> None:
        new = [part for part in parts if part not in self.not_examined]
        self.not_examined |= dict.fromkeys(new, why)
        if for_time:
            self.unfinished += new

    def _has_time(self) -> bool:
        return time.monotonic() + self.trials.run_seconds < self.deadline

    def _read(self) -> None:
        arguments, validation = self.setup.arguments, self.setup.own_validation
        pipelines = [
            x for each in (arguments, validation or {}) if isinstance(x := each.get("x"), Stage)
        ]
        if not self.call.seconds and any(
            samples.may_fill_slowly(stage) for each in pipelines for stage in each.walk()
        ):
            arguments, validation = (
                arguments | ({"x": self.setup.quick_pipeline()} if self.setup.pipeline else {}),
                None,
            )
        self.training = sample.read(
            arguments, self.reading, _KEPT_ROWS if self.call.seconds else 512
        )
        self.validation = (
            sample.read(validation, self.reading, 2048 if self.call.seconds else 512)
            if validation
            else None
        )
        self.sample = sample.sample_of(self.training, self.validation)

    def _look(self) -> None:
        self._read()
        with proof.failing_as("its step cannot be traced"):
            self.look = Look(self.setup.model, self.training.batches[0], self.training.labels)
        self.heads = [head for head in self.look.heads if head.task]

    def proposals(self) -> list[Proposal]:
        try:
            self._look()
        except proof.Unproven as reason:
            self._skip(str(reason), *_ALL)
            return []
        wanted = max(_LEAST_WANTED, self._job_steps or 2000)
        self.trials = Trials(self.setup, self.sample, self.heads, wanted, self.reading)
        self._note_limits()
        of_split = self._first(self._of_the_split())
        cause = self._first(self._of_the_model())
        if not cause and not (of_split and of_split.finding.kind == "split_skew"):
            cause = self._first(self._of_the_training()) or self._stalled()
        self._note_ended_search(cause, of_split)
        if cause and of_split:
            of_split = replace(of_split, finding=replace(of_split.finding, severity="warning"))
        return [each for each in (cause, of_split) if each]

    def retried(self, call: Retry) -> Retried:
        try:
            self._look()
        except proof.Unproven as reason:
            return Retried(str(reason))
        suspicions = (
            self._of_the_split() if _PARTS.get(call.kind) == SPLIT else self._of_the_model()
        )
        if any(
            (each.kind, each.name) == (call.kind, call.name) and each.is_plain
            for each in suspicions
        ):
            return Retried("the fault is still there")
        if not (expected := call.expectation):
            return Retried()
        if expected.head >= len(self.heads):
            return Retried("the output cannot be scored")
        run = Trials(self.setup, self.sample, self.heads, expected.steps, math.inf).run(Remedy())
        return Retried(outcome=run.outcome(expected.head))

    def _first(self, suspicions: Iterator[Suspicion]) -> Proposal | None:
        return next(filter(None, map(self._tested, suspicions)), None)

    def _note_ended_search(self, cause: Proposal | None, of_split: Proposal | None) -> None:
        """Causes come before symptoms, and the parts after the first cause were never reached."""
        order = [WEIGHTS, OUTPUTS, BROADCASTS, SCALES, SIGNALS, PROGRESS]
        if cause:
            later = order[order.index(_PARTS.get(cause.finding.kind, PROGRESS)) + 1 :]
            self._skip("the search ends at the first cause", *later)
        elif of_split and of_split.finding.kind == "split_skew":
            self._skip("the validation data cannot judge them", SCALES, SIGNALS, PROGRESS)
        elif self.call.has_diverged:
            self._skip("the training fails first", SIGNALS, PROGRESS)
        if (
            not of_split
            and self.validation
            and not (self.training.is_whole and self.validation.is_whole)
        ):
            self._skip(
                "only a part of the data could be read in the time",
                SPLIT,
                for_time=not self._may_be_endless,
            )

    @property
    def _may_be_endless(self) -> bool:
        sources = [self.setup.own_arguments["x"], (self.setup.own_validation or {}).get("x")]
        return "steps_per_epoch" in self.setup.own_arguments or any(
            isinstance(x, GeneratorCall) for x in sources
        )

    @functools.cached_property
    def _job_steps(self) -> int | None:
        size, epochs = (
            rows_in(self.training.batches[0]),
            self.setup.workload.description.epochs or 1,
        )
        if steps := self.setup.own_arguments.get("steps_per_epoch"):
            return int(steps * epochs)
        examples = (
            len(self.training.digests)
            if self.training.is_whole
            else examples_in(self.setup.arguments, size, 0.1)
        )
        return math.ceil(examples / size) * epochs if examples else None

    def _note_limits(self) -> None:
        trained = (SCALES, SIGNALS, PROGRESS)
        if not self.look.heads:
            self._skip("no output could be matched with labels", OUTPUTS, *trained)
        if not self.look.is_keras_step:
            self._skip("your step chooses them", WEIGHTS)
        if not self.validation:
            self._skip("there is no validation data", SPLIT)
        if not self.heads or not self.sample.held_out:
            self._skip(
                (
                    "the labels are no classes or quantities"
                    if self.sample.held_out
                    else "there are too few batches"
                ),
                *trained,
            )
        if reason := self.setup.readback.ignored.get("eager"):
            self._skip(reason, *trained)
        if self.reading < _LEAST_STEPS * self.call.step_seconds or not self.call.seconds:
            self._skip("the steps are too slow for the budget", *trained, for_time=True)
        self._can_train = SCALES not in self.not_examined

    def _of_the_split(self) -> Iterator[Suspicion]:
        if self.validation and self.validation.batches:
            yield from splits.other_classes(self.setup, self.training, self.validation, self.heads)
            yield from splits.other_preparation(
                self.setup, self.training, self.validation, self.look.predictor
            )
            yield from splits.leak(self.setup, self.training, self.validation, self.reading / 3)

    def _of_the_model(self) -> Iterator[Suspicion]:
        yield from weights.suspicions(self.look, self.origins, self.training.batches[0])
        for head in self.look.heads:
            yield from outputs.suspicions(head, self.origins)
        yield from itertools.islice(broadcasts.suspicions(self.look, self.origins), 2)

    def _of_the_training(self) -> Iterator[Suspicion]:
        if not self._can_train:
            return
        model, batches = self.setup.model, self.sample.training
        yield from scales.suspicions(
            self.look.predictor,
            batches,
            data_location(self.setup),
            is_arrays(self.setup.arguments["x"]),
        )
        if self.call.has_diverged:
            return
        if min(self._as_written().last(at).skill for at in range(len(self.heads))) < _LEARNS_WELL:
            config = (
                self.setup.config
                if self.setup.workload.capabilities.offers("initializer")
                else None
            )
            yield from signals.dead_units(
                model, self._as_written().model, batches, self.origins, config
            )
            yield from signals.vanishing(model, dict(self.call.gradients), batches[0], self.origins)

    def _as_written(self, remedy: Remedy | None = None) -> Run:
        self.old = self.old if self.old and not remedy else self.trials.run(remedy or Remedy())
        return self.old

    def _tested(self, suspicion: Suspicion) -> Proposal | None:
        remedy = suspicion.remedy
        if not (remedy and self._can_train):
            return self._untested(suspicion, "no remedy could be tried")
        if not self._has_time():
            return self._untested(suspicion, "the budget ran out", for_time=True)
        try:
            with proof.failing_as("a remedy could not be tried on a copy"):
                old, new = self._as_written(suspicion.as_written), self.trials.run(remedy)
        except proof.Unproven as reason:
            return self._untested(suspicion, str(reason))
        places = [at for at, head in enumerate(self.heads) if suspicion.head in (None, head.place)]
        for at in places:
            if self._expectation(suspicion, old, at).is_met_by(new.outcome(at)):
                return self._borne_out(suspicion, old, new, at)
        if not self.trials.are_cut or all(_is_cleared(old, new, at) for at in places):
            return None
        if self.trials.lengthen((self.deadline - time.monotonic()) / 3):
            self.old = None
            return self._tested(suspicion)
        too_few = f"the {self.trials.steps:,} steps that fit the budget were too few to tell"
        return self._untested(suspicion, too_few, for_time=True)

    def _untested(self, suspicion: Suspicion, why: str, for_time: bool = False) -> Proposal | None:
        if suspicion.is_plain:
            return self._proposal(suspicion, None)
        is_for_time = for_time or (not self._can_train and SCALES in self.unfinished)
        self._skip(why, _PARTS[suspicion.kind], for_time=is_for_time)
        return None

    def _expectation(self, suspicion: Suspicion, old: Run, head: int) -> Expectation:
        return Expectation(
            suspicion.kind, suspicion.shown_by, head, self.trials.steps, old.outcome(head)
        )

    def _borne_out(self, suspicion: Suspicion, old: Run, new: Run, head: int) -> Proposal:
        remedy = suspicion.remedy
        assert remedy
        trial = CopyTrial(remedy.words, self._expectation(suspicion, old, head), new.outcome(head))
        self.head = head
        self.curves = {
            "as written": old.outcome(head).curve,
            f"with {remedy.words}": trial.outcome.curve,
        }
        return self._proposal(suspicion, trial)

    def _proposal(self, suspicion: Suspicion, trial: CopyTrial | None) -> Proposal:
        proposal = Proposal(suspicion.finding(), trial)
        if not (suspicion.edit and self.call.seconds):
            return proposal
        try:
            patch = patch_of(self.setup, suspicion.edit)
            if not self.setup.workload.script:
                trial = self._trial_of_live_objects(suspicion, trial, patch)
        except (NoEdit, proof.Unproven) as reason:
            return replace(proposal, obstacle=str(reason))
        return replace(proposal, trial=trial, patch=patch)

    def _trial_of_live_objects(
        self, suspicion: Suspicion, trial: CopyTrial | None, patch: Patch
    ) -> CopyTrial:
        """Return a trial of the very edit. A script needs none, since it is run again."""
        untried = NoEdit(
            "the edit could not be tried on live objects; `workbench debug` on the script can"
            " try it"
        )
        if not (trial and suspicion.remedy):
            raise untried
        if suspicion.remedy.is_the_edit:
            return trial

        def with_edited_functions(_: Any, stack: contextlib.ExitStack) -> None:
            if not edited_functions.put_in_place(patch, self.origins, stack):
                raise proof.Unproven(str(untried))

        with proof.failing_as("the edited code failed on a copy"):
            outcome = self.trials.run(Remedy(of_model=with_edited_functions)).outcome(
                trial.expectation.head
            )
        if not trial.expectation.is_met_by(outcome):  # as where it acts when a layer is built
            raise untried
        return replace(trial, outcome=outcome)

    def _stalled(self) -> Proposal | None:
        if not self._can_train or self.call.has_diverged:
            return None
        old, about, job = self._as_written(), self.setup.workload.description, self._job_steps
        if any(stalled.learns(old, at) for at in range(len(self.heads))):
            return None
        longer = job / self.trials.steps if job and about.epochs else math.inf if not job else 1
        has_schedule = signals.own_rate(self.setup.model) is None
        unknowable = {
            "a loop or a step of your own may change its training where a copy does not": not self.look.is_keras_step,
            "your callbacks may change the learning rate": about.own_callbacks,
            "all labels that it was judged on are alike": old.curve[0][1][0].skill == -math.inf,
            "too few rows are held out": old.last(0).rows < 100,
            "it learns its training rows, and you have no validation data": (
                not self.validation and old.judge(self.sample.training)[0].skill > 0.2
            ),
        }
        for_more_time = {
            "its learning rate follows a schedule, of which only the start ran": (
                has_schedule and longer > 1
            ),
            "too few steps fit the budget": self.trials.steps < _LEAST_TO_JUDGE,
            "it is still improving": longer > 1 and stalled.is_still_falling(old, min(longer, 1e3)),
        }
        search = stalled.Stalled(self.setup, self.trials, old, self._has_time)
        reason = next((why for why, holds in (unknowable | for_more_time).items() if holds), "")
        found = (
            None
            if reason
            else search.suspicion(is_whole_job=longer <= 1 and self.training.is_whole)
        )
        if not found:
            why = (
                f"it did not within {self.trials.steps:,} steps, but"
                f" {reason or 'the task may need more'}"
            )
            self._skip(why, PROGRESS, for_time=reason not in unknowable)
            return None
        return (
            self._borne_out(found, old, search.remedied, 0)
            if search.remedied
            else self._proposal(found, None)
        )

    def record(self) -> Learning:
        examined = [part for part in _ALL if part not in self.not_examined]
        if not self.old:
            return Learning(examined=examined, not_examined=self.not_examined)
        curves = self.curves or {"as written": self.old.outcome(self.head).curve}
        last = self.old.last(self.head)
        return Learning(
            examined=examined,
            not_examined=self.not_examined,
            metric=last.metric,
            constant=last.constant,
            curves=curves,
        )


def _is_cleared(old: Run, new: Run, head: int) -> bool:
    """Tell whether runs that were cut still refute a suspicion: the model learns, and no better with the remedy."""
    before, after = old.last(head).skill, new.last(head).skill
    return before >= _LEARNS_WELL or (stalled.learns(old, head) and after < before + 0.02)
