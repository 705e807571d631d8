"""Does it still learn? Train the code as written and the candidate from the same weights, over several seeds."""

import math
from statistics import fmean
from typing import Any

from workbench.config import Config, changed
from workbench.measure.candidate import Arm
from workbench.measure.context import Failed, Inquiry, require
from workbench.measure.options import OnProgress, Question
from workbench.measure.statistics import throughput
from workbench.protocol.messages import Course, Evaluation, Failure
from workbench.questions.check.record import Check, Curve, final_loss, judge, time_to_reach

_STOPS = 8
_EPOCHS = 3  # where the user names none
_EVALUATION_COST = 1.6  # a run's time with evaluations over its time without
_LEAST_EVALUATED, _MOST_EVALUATED = 512, 8192


def check(question: Question, on_progress: OnProgress, seeds: int, budget: float, epochs: float | None) -> Check:
    inquiry = Inquiry(question, on_progress)
    arms = [inquiry.arm(Config()), inquiry.arm(question.baseline)]
    curves: tuple[list[Curve], list[Curve]] = ([], [])
    fields: dict[str, Any] = {}
    seen: list[Evaluation] = []
    with inquiry.running():
        inquiry.heat.start(arms)
        for _ in range(2):
            inquiry.heat.round(arms[0], arms[1:])
        if arms[0].failure:
            raise Failed(Failure(arms[0].failure.status, f"The code as written failed. {arms[0].failure.message}"))
        require(arms[1])
        readback = arms[1].readback
        inquiry.warnings += readback.cautions
        inquiry.notes += readback.without_effect()
        fields["scalings"] = _scalings(question.baseline, arms[0].readback.effective, readback.effective)
        course = _course(inquiry, arms, seeds, budget, epochs)
        fields["examples"] = course.stops[-1]
        inquiry.end_workers()
        for seed in range(seeds):
            runs = _train(inquiry, arms, course, seed, seeds)
            for side, run in zip(curves, runs, strict=True):
                side.append([evaluation.point for evaluation in run])
            seen = runs[0]
    if seen:
        fields |= _judged(inquiry, *curves, seen[-1])
    return Check(**inquiry.answer(), **fields)


def _call_examples(arm: Arm) -> int:
    effective = arm.readback.effective
    return (effective.batch_size or 1) * (effective.steps_per_execution or 1)


def _update_examples(effective: Config) -> int:
    return (effective.batch_size or 1) * (effective.accumulate or 1)


def _course(inquiry: Inquiry, arms: list[Arm], seeds: int, budget: float, epochs: float | None) -> Course:
    """The user's own epochs, or as much of them as the budget allows."""
    batch = arms[0].readback.effective.batch_size or 1
    epoch, ends = inquiry.ask("questions.check.worker.learning:epoch_examples", Config(), batch_size=batch)
    wanted = (epochs or inquiry.subject.epochs or _EPOCHS) * epoch if epoch else math.inf
    starting = 1 + 1.5 * max(arm.readback.startup or 0 for arm in arms)
    # A cache is empty at the start of a real run.
    rates = [arm.readback.first_epoch_throughput or throughput(arm.turns).value for arm in arms]
    seconds = max(0.5, (budget - inquiry.seconds) / seeds - starting) / _EVALUATION_COST
    examples = wanted if epochs and epoch else min(wanted, seconds / sum(1 / rate for rate in rates))
    # Both sides can stop there: at the end of an epoch, or else of a call and of an update.
    units = [math.lcm(_call_examples(arm), _update_examples(arm.readback.effective)) for arm in arms]
    unit = math.lcm(*units) if math.lcm(*units) <= examples / 2 else max(units)
    unit = epoch if epoch and ends and (examples >= 2 * epoch or unit > epoch or examples == wanted == epoch) else unit
    examples = max(1, math.floor(examples / unit)) * unit
    if examples < wanted * 0.9:
        planned = f"of the {wanted:,.0f} that your epochs have" if epoch else "of data without a known end"
        inquiry.notes.append(f"Each run saw {examples:,} examples {planned}. A larger budget trains for longer.")
    stops = [math.ceil(examples * (stop + 1) / _STOPS) for stop in range(_STOPS)]
    return Course(
        stops,
        min(_MOST_EVALUATED, max(_LEAST_EVALUATED, examples // 4)),
        examples // epoch if ends and unit == epoch else 0,
    )


def _train(inquiry: Inquiry, arms: list[Arm], course: Course, seed: int, seeds: int) -> list[list[Evaluation]]:
    """Both sides under one seed. They alternate from stop to stop, so that their seconds compare."""
    probes = []
    for arm in arms:
        call = _call_examples(arm)
        options = {"call_examples": call, "call_seconds": call / throughput(arm.turns).value}
        probes.append(inquiry.probe("questions.check.worker.learning", arm.config, course=course, seed=seed, **options))
    runs: list[list[Evaluation]] = [[probe.receive()] for probe in probes]
    for stop in range(len(course.stops)):
        inquiry.tell(f"training, seed {seed + 1} of {seeds}", 0.1 + 0.9 * (seed + stop / len(course.stops)) / seeds)
        for probe, run in zip(probes, runs, strict=True):
            inquiry.stop_if_cancelled()
            if run[-1].point.loss is not None or len(run) == 1:  # a loss that is not finite stays so
                probe.worker.resume()
                run.append(probe.receive())
    inquiry.end_workers()
    return runs


def _judged(inquiry: Inquiry, baseline: list[Curve], candidate: list[Curve], last: Evaluation) -> dict[str, Any]:
    if last.basis == "held-out training data":
        inquiry.notes.append("There is no validation data, so a tenth of the training data was held out for both.")
    if last.lost_validation:
        inquiry.warnings.append(f"Your validation data could not be used. {last.lost_validation}")
    if last.basis == "the training loss":
        inquiry.notes.append("The model has no test_step, so this compares the loss that train_step reports.")
    else:
        inquiry.notes.append(f"Each point is the loss on {last.examples:,} examples of {last.basis}.")
    if last.trained_before and inquiry.question.baseline.initializer:
        inquiry.warnings.append("The model was trained already, and only the candidate starts from fresh weights.")
    if not last.has_loss:
        finite = final_loss(candidate) is not None or final_loss(baseline) is None
        reason = (
            "train_step reports no `loss` to compare; return one under that name"
            if finite
            else "a loss is no longer finite"
        )
        return {"basis": last.basis, "verdict": "inconclusive" if finite else "diverges", "reason": reason}
    verdict, tolerance, reason = judge(baseline, candidate)
    target = final_loss(baseline)
    return {
        "basis": last.basis,
        "baseline": baseline,
        "candidate": candidate,
        "verdict": verdict,
        "tolerance": tolerance,
        "reason": reason,
        "baseline_loss": target,
        "candidate_loss": final_loss(candidate),
        "baseline_seconds": fmean(curve[-1].seconds for curve in baseline),
        "time_to_target": None if target is None else time_to_reach(target, candidate),
    }


def _scalings(config: Config, written: Config, effective: Config) -> dict[str, Config]:
    old, new = _update_examples(written), _update_examples(effective)
    if old == new or config.learning_rate or not isinstance(effective.learning_rate, float):
        return {}
    factors = {"linear": new / old, "square root": math.sqrt(new / old)}
    rate = effective.learning_rate
    return {name: changed(config, learning_rate=float(f"{rate * factor:.3g}")) for name, factor in factors.items()}
