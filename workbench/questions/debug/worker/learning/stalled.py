"""`not_learning`: no better than a constant, for none of the other reasons."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras

from workbench.capture.building import then
from workbench.capture.describe import optimizers_of
from workbench.capture.origins import line_of, place
from workbench.capture.stages import Stage, data_branches, without
from workbench.compat.interfaces import ModelLike
from workbench.config import Config, changed
from workbench.questions.debug.worker.edits import Edit
from workbench.questions.debug.worker.findings import Where, in_brackets
from workbench.questions.debug.worker.learning import link, sample
from workbench.questions.debug.worker.learning.sample import Sample
from workbench.questions.debug.worker.learning.signals import own_rate, set_rate
from workbench.questions.debug.worker.learning.suspicion import Suspicion
from workbench.questions.debug.worker.learning.trials import Remedy, Run, Trials
from workbench.worker.editing.model import Edits
from workbench.worker.editing.pipeline import PipelineEdits
from workbench.worker.editing.program import Program
from workbench.worker.knobs.optimizer import replace_optimizer
from workbench.worker.setup import Setup

_MEMORISING_STEPS = 300


def learns(run: Run, head: int) -> bool:
    """Weights for classes or a loss for quantiles spoil the skill, and leave the correlation."""
    first, *later = (scores[head] for _, scores in run.curve)
    sure = 3.5 / math.sqrt(first.rows)
    has_skill = any(each.skill > 0.02 and each.correlation > sure for each in (first, *later))
    return has_skill or later[-1].correlation > max(sure, min(0.7, first.correlation + 0.1))


def is_still_falling(run: Run, times_as_long: float) -> bool:
    """Whether the pace of the second half would lead somewhere, in a training that is so many times as long."""
    middle, last = run.curve[len(run.curve) // 2][1], run.curve[-1][1]
    return any(
        b.skill + 2 * (b.skill - a.skill) * (times_as_long - 1) > 0.1
        for a, b in zip(middle, last, strict=True)
    )


def _with_adam(model: ModelLike, _: object) -> None:
    replace_optimizer(model, "optimizer", keras.optimizers.Adam())


def _other_optimizers(setup: Setup) -> Iterator[tuple[Remedy, Config]]:
    rate, config = own_rate(setup.model), setup.config
    is_sgd = isinstance(own := optimizers_of(setup.model)["optimizer"], keras.optimizers.SGD)
    for other in (0.01, 0.1) if is_sgd else (0.001, 0.01):
        if rate is not None and not other / 3 < rate < other * 3:
            yield (
                Remedy(f"a learning rate of {other:g}", _setting(other)),
                changed(config, learning_rate=other),
            )
    if type(own) is not keras.optimizers.Adam or rate is None:
        yield (
            Remedy("Adam at 0.001", _with_adam),
            changed(config, optimizer="adam", learning_rate=0.001),
        )


def _setting(rate: float) -> Callable[[Any, contextlib.ExitStack], None]:
    return lambda model, _: set_rate(model, rate)


def shuffled_apart(pipeline: Stage | None) -> Stage | None:
    """A shuffle in one branch of a `zip` that the other branches do not share."""
    for joined in (each for each in pipeline.walk() if each.kind == "zip") if pipeline else ():
        shuffles = [
            [each for each in branch.walk() if each.kind == "shuffle"]
            for branch in data_branches(joined)
        ]
        seeds = {
            str([each.arguments["seed"] or id(each) for each in branch]) for branch in shuffles
        }
        if len(seeds) > 1:
            return next(each for branch in shuffles for each in branch)
    return None


def _shuffled_together(pipeline: Stage) -> Stage:
    """Return the pipeline with one shuffle after each `zip`, in the place of those in its branches."""

    def change(stage: Stage) -> Stage:
        if stage.kind != "zip":
            return stage
        sizes = [each.arguments["buffer_size"] for each in stage.walk() if each.kind == "shuffle"]
        return (
            then(without(stage, "shuffle"), "shuffle", buffer_size=max(sizes)) if sizes else stage
        )

    return pipeline.rewritten(change)


class Stalled:
    def __init__(
        self, setup: Setup, trials: Trials, old: Run, has_time: Callable[[], bool]
    ) -> None:
        self._setup, self._trials, self._old, self._has_time = setup, trials, old, has_time
        self.remedied: Run | None = None  # the run with the remedy that helped

    def suspicion(self, is_whole_job: bool) -> Suspicion | None:
        """Return what the runs showed.

        None if nothing helps and only a part of the job ran: the task may be hard.
        """
        setup, before = self._setup, self._old.last(0)
        origins = setup.workload.origins
        where, name = line_of(*origins.compile[-1:], origins.fit), setup.model.name
        both = (
            f"{before.metric} {before.shown(before.value)}, against {before.shown(before.constant)}"
        )
        seen = (
            f"After {self._trials.steps:,} steps, `{name}`{in_brackets(where)} is no better than a"
            f" constant: {both}."
        )
        if setup.pipeline and (shuffle := shuffled_apart(setup.pipeline)):
            edit, remedy = self._together(setup.pipeline)
            if self._helps(remedy):
                where = line_of(shuffle.site) or where
                seen += f" Inputs and labels are shuffled apart{in_brackets(where)}."
                advice = "Zip them first, and shuffle the pairs."
                return Suspicion("not_learning", "shuffle", where, seen, advice, edit, remedy)
        tried, untried = [], []
        for remedy, config in _other_optimizers(setup):
            if not self._has_time():
                untried.append(remedy.words)
            elif self._helps(remedy):
                seen = " ".join(
                    filter(
                        None, [seen, self._memorising(), "Inputs and labels do belong together."]
                    )
                )
                return Suspicion(
                    "not_learning",
                    name,
                    where,
                    seen,
                    f"Use {remedy.words}.",
                    remedy=remedy,
                    fix=config,
                )
            else:
                tried.append(remedy.words)
        if not is_whole_job:
            return None
        said = [seen, self._memorising()]
        said += [f"It learns no more with {' or '.join(tried)}."] if tried else []
        said += [f"There was no time to try {' or '.join(untried)}."] if untried else []
        return Suspicion(
            "not_learning", name, where, " ".join(filter(None, said)), self._on_the_labels()
        )

    def _helps(self, remedy: Remedy) -> bool:
        if (run := self._trials.run(remedy)).last(0).is_clearly_better_than(self._old.last(0)):
            self.remedied = run
        return self.remedied is not None

    def _together(self, pipeline: Stage) -> tuple[Edit, Remedy]:
        own = self._setup.own_arguments["x"]

        def change(_: Sample) -> Sample:
            part = sample.read(
                {**self._setup.arguments, "x": _shuffled_together(pipeline)}, 2, 8192
            )
            return sample.sample_of(part, None)

        def edit(edits: Edits) -> None:
            PipelineEdits(edits.program, own, _shuffled_together(own)).edit()

        return edit, Remedy("both in one order", of_data=change)

    def _memorising(self) -> str:
        if not self._has_time():
            return ""

        def one_batch(old: Sample) -> Sample:
            return replace(old, training=old.training[:1], held_out=old.training[:1])

        def quick_adam(model: ModelLike, _: object) -> None:
            replace_optimizer(model, "optimizer", keras.optimizers.Adam(0.01))

        can = (
            self._trials.run(Remedy("", quick_adam, one_batch), _MEMORISING_STEPS).last(0).skill
            > 0.5
        )
        cannot = f"It did not memorise one batch in {_MEMORISING_STEPS} steps."
        return "It can memorise one batch." if can else cannot

    def _on_the_labels(self) -> str:
        """No short run can show that labels are unrelated to the inputs, though it can show that they are related."""
        more = "more epochs or a larger model"
        if link.is_shown(self._trials.sample, self._trials.heads[0]):
            return (
                "A simple learner predicts the labels from the inputs, so the two belong together."
                f" Try {more}."
            )
        program = Program(self._setup.workload.origins, has_labels=False)
        calls = [
            (source.file, call.lineno)
            for name in ("shuffle", "permutation", "sample")
            for source, call in program.calls_of(name)
        ]
        places: list[Where] = [*sorted(set(calls))]
        seen = (
            f", as they may be at {' and '.join(place(*each) for each in places[:2] if each)}"
            if places
            else ""
        )
        return (
            "These runs do not show why. Check that inputs and labels were not shuffled or sorted"
            f" apart{seen}. If they belong together, try {more}."
        )
