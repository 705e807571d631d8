"""What limits a step: its input, its launch from Python, or the model's own work."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workbench.config.fusing import nearest_that_fits
from workbench.config.traits import Cost
from workbench.protocol.remedies import TimedKnobs
from workbench.protocol.rules import Hypothesis, hypothesis
from workbench.questions.diagnose.evidence import SEVERE, StepTimings, faster_input, phrase_for
from workbench.questions.diagnose.limits import ceiling, limiting_part
from workbench.questions.profile.record import Profile
from workbench.results.finding_kinds import FindingKind
from workbench.results.step_times import LayerTime

INPUT_BOUND = FindingKind("input_bound", "waiting for input", "info", quiz_answer="input")
OVERHEAD_BOUND = FindingKind("overhead_bound", "launch overhead", "info", quiz_answer="overhead")
COMPUTE_BOUND = FindingKind("compute_bound", "the model's own work", "info", quiz_answer="compute")
BALANCED = FindingKind("balanced", "a balanced step", "info", quiz_answer="balanced")

_FUSED_STEPS = 32


@StepTimings.rule(order=0)
def bottleneck(step: StepTimings) -> Iterator[Hypothesis]:
    part = None if step.split.doubt else limiting_part(step.split)
    if part == "input":
        yield _input_bound(step)
        return
    if part == "overhead":
        found = _overhead_bound(step)
    elif part == "compute":
        found = _compute_bound(step)
    else:
        found = _balanced(step)
    yield replace(found, remedy=None) if step.is_outweighed else found


def _input_bound(step: StepTimings) -> Hypothesis:
    share = _share(step, "input")
    waits = f"Input-bound: {share:.0%} of each step waits for the input"
    if not step.costs:
        message = f"{waits}.{_can_win(step, 'A faster one', 'input')}"
        remedy = TimedKnobs([{"prefetch": "auto"}, _more_fused_steps(step)])
        return hypothesis(INPUT_BOUND, step.model.name, step.model, message, remedy)
    cost = max(step.costs, key=lambda cost: cost.seconds)
    stage = cost.stage
    message = f"{waits}, most of all for {phrase_for(stage)}."
    message += _can_win(step, "A faster input", "input")
    remedy = faster_input(cost, step.workload.machine.cores, may_prefetch=True)
    severity = "warning" if share >= SEVERE else "info"
    return hypothesis(INPUT_BOUND, stage.name, stage, message, remedy, severity=severity)


def _overhead_bound(step: StepTimings) -> Hypothesis:
    share = _share(step, "overhead")
    remedy = None  # the rules about recompiling and eager steps have their own
    if _share(step, "recompiling") > share:
        share = _share(step, "recompiling")
        cause = "compiling it again."
    elif step.effective.eager:
        cause = "Python, and not to the model's work."
    else:
        cause = (
            f"launching it from Python.{_can_win(step, 'Fusing steps', 'overhead')} A larger batch"
            " can win more, but changes what is learnt."
        )
        fused = _more_fused_steps(step)
        remedy = TimedKnobs([fused, fused | {"xla": True}])
    message = f"Overhead-bound: {share:.0%} of each step goes to {cause}"
    return hypothesis(OVERHEAD_BOUND, step.model.name, step.model, message, remedy)


def _compute_bound(step: StepTimings) -> Hypothesis:
    message = f"Compute-bound: {_share(step, 'compute'):.0%} of each step is the model's own work"
    if step.effective.eager and step.split.overhead is None:
        message += ", with the Python around it"
    culprit = step.model
    if step.profile and (part := _costliest(step.profile, step.model)):
        culprit = part
        phrase = phrase_for(part) if part.type else f"the {part.name}"
        message += f", and {phrase} takes {part.seconds / step.profile.model_seconds:.0%} of that"
    message += f".{_can_win(step, 'A faster input', 'input')}"
    alternatives = _faster_kernels(step)
    if step.workload.machine.gpus:  # half precision is many times slower on most CPUs
        alternatives.append({"precision": "mixed_float16"})
    return hypothesis(COMPUTE_BOUND, culprit.name, culprit, message, TimedKnobs(alternatives))


def _balanced(step: StepTimings) -> Hypothesis:
    alternatives = [_more_fused_steps(step) | {"prefetch": "auto"}]
    if step.split.doubt:
        message = (
            f"It could not tell what limits a step: {step.split.doubt}. Run it again, with nothing"
            " else running."
        )
    else:
        shares = [f"{_share(step, part):.0%} {part}" for part in ("compute", "input", "overhead")]
        message = f"Balanced: a step is {', '.join(shares)}, so no one fix wins much."
        alternatives += _faster_kernels(step)
    return hypothesis(BALANCED, step.model.name, step.model, message, TimedKnobs(alternatives))


def _share(step: StepTimings, part: str) -> float:
    return (getattr(step.split, part) or 0) / step.split.step


def _can_win(step: StepTimings, remedy: str, part: Cost) -> str:
    most = ceiling(step.split, part, step.trials)
    return f" {remedy} can win at most about {most}." if most else ""


def _more_fused_steps(step: StepTimings) -> dict[str, Any]:
    present = step.effective.steps_per_execution or 1
    wanted = _FUSED_STEPS if present < _FUSED_STEPS else 4 * present
    return {"steps_per_execution": nearest_that_fits(wanted, step.workload.whole_steps)}


def _faster_kernels(step: StepTimings) -> list[dict[str, Any]]:
    if step.workload.machine.gpus:  # the allocator is the CPU's
        return [{"xla": True}]
    return [{"allocator": "pooled"}, {"xla": True}]


def _costliest(profile: Profile, model: LayerTime) -> LayerTime | None:
    """Return the optimizer or the loss if it takes most of the time, or else the slowest layer."""
    for name, seconds in (("optimizer", profile.optimizer), ("loss", profile.loss)):
        if seconds and seconds > profile.model_seconds / 2:
            return replace(model, name=name, type="", forward=seconds)
    timed = [layer for layer in profile.layers if layer.seconds]
    return max(timed, key=lambda layer: layer.seconds, default=None)
