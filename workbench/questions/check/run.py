"""Does it still learn? Train the code as written and the candidate from the same weights, over several seeds."""

import functools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from workbench.config import Config, changed
from workbench.config.values import count, duration, optional, positive, read_argument
from workbench.errors import BadValueError
from workbench.measure.arguments import TIMEOUT, checked, read_options
from workbench.measure.candidate import Candidate
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext, require
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.measure.statistics import throughput
from workbench.questions.check import record
from workbench.questions.check.calls import CountEpoch, Evaluation, TrainAndEvaluate, TrainingPlan
from workbench.questions.check.record import Check, Curve, final_loss, time_to_reach
from workbench.questions.check.verdict import Extent, judge

CHECK_BUDGET, SEEDS = 60.0, 3
_STOPS = 8
_EPOCHS = 3  # where the user names none
_EVALUATION_COST = 1.6  # a run's time with evaluations over its time without
_LEAST_EVALUATED, _MOST_EVALUATED = 512, 8192
_OF_TRAINING = "The model has no test_step, so this compares the loss that train_step reports."
_OF_A_LOOP = "This compares the loss that your step returns, which must be a mean over the batch."


def check_task(
    workload: WorkloadInfo,
    config: Config,
    seeds: int = SEEDS,
    budget: object = CHECK_BUDGET,
    epochs: float | None = None,
    timeout: float = TIMEOUT,
) -> Task[Check]:
    if (seeds := read_argument("seeds", count, seeds)) < 2:
        raise BadValueError(
            "seeds must be 2 or more, since their spread sets the tolerance, but got 1."
        )
    epochs = optional("epochs", positive, epochs)
    work = functools.partial(
        check, seeds=seeds, budget=read_argument("budget", duration, budget), epochs=epochs
    )
    return Task(read_options(workload, checked(workload, config), timeout), work)


def check(
    options: RunOptions, on_progress: OnProgress, seeds: int, budget: float, epochs: float | None
) -> Check:
    context = RunContext(options, on_progress)
    candidates = [context.candidate(Config()), context.candidate(options.config)]
    curves: tuple[list[Curve], list[Curve]] = ([], [])
    fields: dict[str, Any] = {}
    baseline_run: list[Evaluation] = []
    extent = Extent()
    with context.running():
        context.scheduler.start(candidates)
        for _ in range(2):
            context.scheduler.round(candidates[0], candidates[1:])
        if failure := candidates[0].failure:
            raise RunFailed(failure.with_message(f"The code as written failed. {failure.message}"))
        require(candidates[1])
        readback = candidates[1].readback
        context.warnings += readback.cautions
        context.notes += readback.without_effect()
        fields["scalings"] = _scalings(
            options.config, candidates[0].readback.effective, readback.effective
        )
        plan, share = _plan(context, candidates, seeds, budget, epochs)
        extent = Extent(
            share,
            any(isinstance(side.readback.effective.learning_rate, dict) for side in candidates),
        )
        fields["examples"] = plan.stops[-1]
        context.end_workers()
        for seed in range(seeds):
            runs = context.with_room(
                functools.partial(_train_in_groups, context, candidates, plan, seed, seeds)
            )
            for side, run in zip(curves, runs, strict=True):
                side.append([evaluation.point for evaluation in run])
            baseline_run = runs[0]
    if baseline_run:
        fields |= _judged(context, *curves, baseline_run[-1], extent)
    return Check(**context.answer(), **fields)


def _update_examples(effective: Config) -> int:
    return (effective.batch_size or 1) * (effective.accumulate or 1)


def _plan(
    context: RunContext,
    candidates: list[Candidate],
    seeds: int,
    budget: float,
    epochs: float | None,
) -> tuple[TrainingPlan, float]:
    """Plan the user's own epochs, or as much of them as the budget allows.

    Also return that share of their training.
    """
    batch = candidates[0].readback.effective.batch_size or 1
    epoch, ends = context.ask(CountEpoch(batch), Config())
    wanted = (epochs or context.workload.epochs or _EPOCHS) * epoch if epoch else math.inf
    starting = context.starting_seconds(candidates, 1.5)
    # A cache is empty at the start of a real run.
    rates = [
        candidate.readback.first_epoch_throughput or throughput(candidate.turns).value
        for candidate in candidates
    ]
    seconds = max(0.5, (budget - context.seconds) / seeds - starting) / _EVALUATION_COST
    examples = (
        wanted if epochs and epoch else min(wanted, seconds / sum(1 / rate for rate in rates))
    )
    # The length is a multiple of a unit at which both sides can stop: an epoch, or else whole calls
    # and updates.
    units = [
        math.lcm(side.call_examples, _update_examples(side.readback.effective))
        for side in candidates
    ]
    unit = math.lcm(*units) if math.lcm(*units) <= examples / 2 else max(units)
    unit = (
        epoch
        if epoch and ends and (examples >= 2 * epoch or unit > epoch or examples == wanted == epoch)
        else unit
    )
    examples = max(1, math.floor(examples / unit)) * unit
    if examples < wanted * 0.9:
        planned = (
            f"of the {wanted:,.0f} that your epochs have"
            if epoch
            else "of data without a known end"
        )
        context.notes.append(
            f"Each run saw {examples:,} examples {planned}. A larger budget trains for longer."
        )
    stops = [math.ceil(examples * (stop + 1) / _STOPS) for stop in range(_STOPS)]
    evaluated = min(_MOST_EVALUATED, max(_LEAST_EVALUATED, examples // 4))
    share = (
        examples / ((context.workload.job_epochs or epochs or _EPOCHS) * epoch) if epoch else 0.0
    )
    return TrainingPlan(stops, evaluated, examples // epoch if ends and unit == epoch else 0), share


def _train_in_groups(
    context: RunContext, candidates: list[Candidate], plan: TrainingPlan, seed: int, seeds: int
) -> list[list[Evaluation]]:
    return [
        run
        for group in context.groups(candidates)
        for run in _train(context, group, plan, seed, seeds)
    ]


def _train(
    context: RunContext, candidates: Sequence[Candidate], plan: TrainingPlan, seed: int, seeds: int
) -> list[list[Evaluation]]:
    """Train these sides under one seed.

    They alternate from stop to stop, so that their seconds compare.
    """
    clients = []
    for candidate in candidates:
        call = candidate.call_examples
        seconds = call / throughput(candidate.turns).value
        clients.append(context.start(TrainAndEvaluate(plan, seed, call, seconds), candidate.config))
    runs: list[list[Evaluation]] = [[client.receive()] for client in clients]
    for stop in range(len(plan.stops)):
        context.report_progress(
            f"training, seed {seed + 1} of {seeds}",
            0.1 + 0.9 * (seed + stop / len(plan.stops)) / seeds,
        )
        for client, run in zip(clients, runs, strict=True):
            context.stop_if_cancelled()
            # A loss that is not finite stays so.
            if run[-1].point.loss is not None or len(run) == 1:
                client.resume()
                run.append(client.receive())
    context.end_workers()
    return runs


def _judged(
    context: RunContext,
    baseline: list[Curve],
    candidate: list[Curve],
    last: Evaluation,
    extent: Extent,
) -> dict[str, Any]:
    if last.basis == record.HELD_OUT_DATA:
        context.notes.append(
            "There is no validation data, so a tenth of the training data was held out for both."
        )
    if last.lost_validation:
        context.warnings.append(f"Your validation data could not be used. {last.lost_validation}")
    if last.basis == record.TRAINING_LOSS:
        context.notes.append(
            _OF_TRAINING if context.workload.capabilities.can_evaluate else _OF_A_LOOP
        )
    else:
        context.notes.append(
            f"Each point is the loss on {last.examples:,} examples of {last.basis}."
        )
    if last.trained_before and context.options.config.initializer:
        context.warnings.append(
            "The model was trained already, and only the candidate starts from fresh weights."
        )
    if not last.has_loss:
        if final_loss(candidate) is None and final_loss(baseline) is not None:
            return {
                "basis": last.basis,
                "verdict": "diverges",
                "reason": "a loss is no longer finite",
            }
        reason = "the step reports no `loss` to compare, or several; return one under that name"
        return {"basis": last.basis, "verdict": "inconclusive", "reason": reason}
    verdict, tolerance, reason = judge(baseline, candidate, last.examples, extent)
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
        "time_to_target": (
            None
            if target is None or verdict == "inconclusive"
            else time_to_reach(target, candidate)
        ),
    }


def _scalings(config: Config, written: Config, effective: Config) -> dict[str, Config]:
    old, new = _update_examples(written), _update_examples(effective)
    if old == new or config.learning_rate or not isinstance(effective.learning_rate, float):
        return {}
    factors = {"linear": new / old, record.SQUARE_ROOT: math.sqrt(new / old)}
    rate = effective.learning_rate
    return {
        name: changed(config, learning_rate=float(f"{rate * factor:.3g}"))
        for name, factor in factors.items()
    }
