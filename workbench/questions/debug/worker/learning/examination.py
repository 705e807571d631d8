"""Raise the suspicions in the order of cause before symptom, and keep the first that its remedy bears out."""

import functools
import itertools
import math
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from workbench.capture.loops.batches import rows_in
from workbench.capture.stages import Stage
from workbench.config import changed
from workbench.protocol.job import Job
from workbench.questions.debug.calls import ExamineLearning, LearningReport
from workbench.questions.debug.record import Learning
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
from workbench.questions.debug.worker.learning.suspicion import Suspicion, from_to
from workbench.questions.debug.worker.learning.trials import Remedy, Run, Trials
from workbench.results.finding import Finding
from workbench.worker.feed import examples_in
from workbench.worker.pipeline import samples
from workbench.worker.rewrites import proof
from workbench.worker.setup import Setup

OUTPUTS, BROADCASTS, WEIGHTS = "activations and losses", "broadcasting", "which weights train"
SPLIT, SCALES = "the validation split", "the scale of the inputs"
SIGNALS, PROGRESS = "dead units and vanishing gradients", "whether it beats a constant"
_ALL = (OUTPUTS, BROADCASTS, WEIGHTS, SPLIT, SCALES, SIGNALS, PROGRESS)
_LEAST_STEPS, _LEAST_TO_JUDGE, _LEAST_WANTED = 30, 150, 300
_KEPT_ROWS, _QUICK_SECONDS = 8192, 0.15
_RUNS = 8  # that the time is divided among


@ExamineLearning.handler
def examine_learning(job: Job[LearningReport], call: ExamineLearning) -> LearningReport:
    config = changed(job.config, strategy="single", replicas=None, steps_per_execution=1, xla=False)
    is_loop = not job.workload.description.kind.has_fit
    setup = Setup(job.workload, changed(config, eager=False) if is_loop and call.seconds else config).apply()
    setup.config = job.config
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        examination = _Examination(setup, call)
        findings = examination.findings()
    said = (" ".join(str(each.message).split()).strip('"') for each in caught or () if "keras" in each.filename)
    return LearningReport(
        findings,
        examination.record(),
        [f"Keras warned: {text}" for text in {each[:40]: each for each in said}.values()],
    )


class _Examination:
    def __init__(self, setup: Setup, call: ExamineLearning) -> None:
        self.setup, self.call, self.origins = setup, call, setup.workload.origins
        self.deadline, self.reading = time.monotonic() + call.seconds, call.seconds / _RUNS or _QUICK_SECONDS
        self.not_examined: dict[str, str] = {}
        self.old: Run | None = None
        self.remedied: tuple[Remedy, Run] | None = None
        self.head = 0  # the one whose curves are shown

    def _skip(self, why: str, *parts: str) -> None:
        self.not_examined = dict.fromkeys(parts, why) | self.not_examined

    def _has_time(self) -> bool:
        return time.monotonic() + self.trials.run_seconds < self.deadline

    def _read(self) -> None:
        arguments, validation = self.setup.arguments, self.setup.own_validation
        pipelines = [x for each in (arguments, validation or {}) if isinstance(x := each.get("x"), Stage)]
        if not self.call.seconds and any(samples.may_fill_slowly(stage) for each in pipelines for stage in each.walk()):
            arguments, validation = (
                arguments | ({"x": self.setup.quick_pipeline()} if self.setup.pipeline else {}),
                None,
            )
        self.training = sample.read(arguments, self.reading, _KEPT_ROWS if self.call.seconds else 512)
        self.validation = (
            sample.read(validation, self.reading, 2048 if self.call.seconds else 512) if validation else None
        )
        self.sample = sample.sample_of(self.training, self.validation)

    def findings(self) -> list[Finding]:
        self._read()
        try:
            with proof.failing_as("its step cannot be traced"):
                self.look = Look(self.setup.model, self.training.batches[0], self.training.labels)
        except proof.Unproven as reason:
            self._skip(str(reason), *_ALL)
            return []
        self.heads = [head for head in self.look.heads if head.task]
        self.trials = Trials(
            self.setup, self.sample, self.heads, max(_LEAST_WANTED, self._job_steps or 2000), self.reading
        )
        self._note_limits()
        of_split = next(filter(None, map(self._tested, self._of_the_split())), None)
        cause = next(filter(None, map(self._tested, self._of_the_model())), None)
        if not cause and not (of_split and of_split.kind == "split_skew"):
            cause = next(filter(None, map(self._tested, self._of_the_training())), None) or self._stalled()
        return [*filter(None, [cause, of_split and (replace(of_split, severity="warning") if cause else of_split)])]

    @functools.cached_property
    def _job_steps(self) -> int | None:
        size, epochs = rows_in(self.training.batches[0]), self.setup.workload.description.epochs or 1
        if steps := self.setup.own_arguments.get("steps_per_epoch"):
            return int(steps * epochs)
        examples = (
            len(self.training.digests) if self.training.is_whole else examples_in(self.setup.arguments, size, 0.1)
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
                "the labels are no classes or quantities" if self.sample.held_out else "there are too few batches",
                *trained,
            )
        if reason := self.setup.readback.ignored.get("eager"):
            self._skip(reason, *trained)
        if self.reading < _LEAST_STEPS * self.call.step_seconds or not self.call.seconds:
            self._skip("the steps are too slow for the budget", *trained)

    @property
    def _can_train(self) -> bool:
        return SCALES not in self.not_examined

    def _of_the_split(self) -> Iterator[Suspicion]:
        if self.validation and self.validation.batches:
            yield from splits.other_classes(self.setup, self.training, self.validation, self.heads)
            yield from splits.other_preparation(self.setup, self.training, self.validation, self.look.predictor)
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
        yield from scales.suspicions(self.look.predictor, batches, data_location(self.setup))
        if not self.call.has_diverged and min(self._as_written().last(at).skill for at in range(len(self.heads))) < 0.5:
            config = self.setup.config if self.setup.workload.description.kind.has_fit else None
            yield from signals.dead_units(model, self._as_written().model, batches, self.origins, config)
            yield from signals.vanishing(model, dict(self.call.gradients), batches[0], self.origins)

    def _as_written(self, remedy: Remedy | None = None) -> Run:
        self.old = self.old if self.old and not remedy else self.trials.run(remedy or Remedy())
        return self.old

    def _tested(self, suspicion: Suspicion) -> Finding | None:
        remedy = suspicion.remedy
        if not (remedy and self._can_train and self._has_time()):
            if remedy and self._can_train and not suspicion.is_plain:
                self._skip(
                    "the budget ran out",
                    *{"unscaled_input": [SCALES], "split_skew": [SPLIT]}.get(suspicion.kind, [SIGNALS]),
                )
            return suspicion.finding() if suspicion.is_plain else None
        try:
            with proof.failing_as("It could not be tried on a copy"):
                old, new = self._as_written(suspicion.as_written), self.trials.run(remedy)
        except proof.Unproven as reason:
            self._skip(f"for {suspicion.kind}, {str(reason)[0].lower()}{str(reason)[1:]}", "a remedy")
            return suspicion.finding() if suspicion.is_plain else None
        places = [at for at, head in enumerate(self.heads) if suspicion.head in (None, head.place)]
        if (head := next((at for at in places if suspicion.is_borne_out(old, new, at)), None)) is None:
            return None
        self.head, self.remedied = head, (remedy, new)
        figures = _figures(
            old, new, head, is_of_a_metric=suspicion.kind == "broadcast" and suspicion.shown_by == "nothing"
        )
        return suspicion.finding(f"After {self.trials.steps:,} steps each way: with {remedy.words}, {figures}.")

    def _stalled(self) -> Finding | None:
        if not self._can_train or self.call.has_diverged:
            return None
        old, about, job = self._as_written(), self.setup.workload.description, self._job_steps
        if any(stalled.learns(old, at) for at in range(len(self.heads))):
            return None
        longer = job / self.trials.steps if job and about.epochs else math.inf if not job else 1
        reasons = {
            "a loop or a step of your own may change its training where a copy does not": not self.look.is_keras_step,
            "your callbacks may change the learning rate": about.own_callbacks,
            "its learning rate follows a schedule, of which only the start ran": signals.own_rate(self.setup.model)
            is None
            and longer > 1,
            "too few steps or rows fit the budget": self.trials.steps < _LEAST_TO_JUDGE or old.last(0).rows < 100,
            "all labels that it was judged on are alike": old.curve[0][1][0].skill == -math.inf,
            "it learns its training rows, and you have no validation data": not self.validation
            and old.judge(self.sample.training)[0].skill > 0.2,
            "it is still improving": longer > 1 and stalled.is_still_falling(old, min(longer, 1e3)),
        }
        search = stalled.Stalled(self.setup, self.trials, old, self._has_time)
        reason = next((why for why, holds in reasons.items() if holds), "")
        found = None if reason else search.finding(is_whole_job=longer <= 1 and self.training.is_whole)
        if not found:
            self._skip(
                f"it did not within {self.trials.steps:,} steps, but {reason or 'the task may need more'}", PROGRESS
            )
        self.remedied = search.remedied
        return found

    def record(self) -> Learning:
        examined = [part for part in _ALL if part not in self.not_examined]
        if not self.old:
            return Learning(examined=examined, not_examined=self.not_examined)
        runs = {"as written": self.old} | (
            {f"with {self.remedied[0].words}": self.remedied[1]} if self.remedied else {}
        )
        curves = {name: _points(run, self.head) for name, run in runs.items()}
        last = self.old.last(self.head)
        return Learning(
            examined=examined, not_examined=self.not_examined, metric=last.metric, constant=last.constant, curves=curves
        )


def _points(run: Run, head: int) -> list[tuple[int, float]]:
    return [(step, value) for step, scores in run.curve if math.isfinite(value := scores[head].value)]


def _figures(old: Run, new: Run, head: int, is_of_a_metric: bool) -> str:
    def of(name: str, logs: Mapping[str, Any] = old.logs) -> str:
        return f"{name} {logs[name]:.3g} → {new.logs[name]:.3g}"

    if is_of_a_metric and (names := (old.logs.keys() & new.logs.keys()) - {"loss"}):
        return of(max(names, key=lambda name: abs(old.logs[name] - new.logs[name])))
    is_clear = (
        new.last(head).is_clearly_better_than(old.last(head))
        and abs(new.last(head).value - old.last(head).value) > 0.02
    )
    also = "" if is_clear or "loss" not in old.logs.keys() & new.logs.keys() else f", and {of('loss')}"
    return from_to(old.last(head), new.last(head)) + also
