"""From a step's split and its stages' costs to findings, each with the knobs that might fix it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from workbench.questions.diagnose.calls import StageCost
from workbench.questions.diagnose.ceilings import ceiling
from workbench.questions.profile.record import Profile
from workbench.results.context import location_of
from workbench.results.finding import Finding, FindingKind, Severity
from workbench.results.step_times import LayerTime, Split, StageTime
from workbench.results.trial import Trial

_BOUND, _COMPUTE_BOUND, _SEVERE = 1 / 3, 2 / 3, 0.5  # shares of a step
_MATTERS = 0.25  # the share of a step from which a stage is reported
_EXPLAINS = 0.25  # the least share of a wait that the stages must account for
_WAITS = 0.35  # CPU seconds for each second, below which a stage mostly waits
_COMPUTE_FIXES: list[dict[str, Any]] = [
    {"allocator": "pooled"},
    {"xla": True},
    {"precision": "mixed_float16"},
]


@dataclass(frozen=True)
class Cause:
    finding: Finding
    fixes: list[dict[str, Any]] = field(default_factory=list)
    at_any_speed: bool = False  # the fix corrects a fault, so it is offered even if it is no faster
    of_job: bool = False  # the fix is judged by the whole job, and not by the steps


def bottleneck(split: Split) -> FindingKind:
    """Input and overhead, which knobs can reduce, come before compute once either takes a third of the step."""
    launching = (split.overhead or 0) + (split.recompiling or 0)
    if max(split.input, launching) >= _BOUND * split.step:
        return "input_bound" if split.input >= launching else "overhead_bound"
    return "compute_bound" if split.compute >= _COMPUTE_BOUND * split.step else "balanced"


def doubt(split: Split, costs: list[StageCost]) -> str:
    """Why the split gives no verdict, or empty if it gives one."""
    stages = sum(cost.stage.seconds or 0 for cost in costs)
    if split.doubt or not (
        costs and bottleneck(split) == "input_bound" and stages < _EXPLAINS * split.input
    ):
        return split.doubt
    return (
        f"a step seems to wait {split.input * 1000:.2g} ms for input whose stages take"
        f" {stages * 1000:.2g} ms"
    )


def _at(part: StageTime | LayerTime) -> str:
    kind = part.kind if isinstance(part, StageTime) else "layer"
    words = f"the {kind}" if kind == part.name else f"the {kind} `{part.name}`"
    return f"{words} ({part.place})" if part.place else words


def _named(part: StageTime | LayerTime) -> dict[str, Any]:
    return {"name": part.name, **location_of(part)}


def _input_fixes(cost: StageCost, cores: int) -> list[dict[str, Any]]:
    if cost.stage.kind not in {"map", "PyDataset"}:
        return [{"cache": True}, {"prefetch": "auto"}]
    if cost.busy >= _WAITS:
        once = [] if cost.is_random else [{"cache": True}]
        if cost.python and cores > 1:
            return [{"processes": cores}, *once]
        return [{"parallel_map": "auto"}, *once, {"prefetch": "auto"}]
    # Calls that wait overlap well beyond the number of cores, which also shortens the epoch that
    # fills a cache.
    overlapping = {"parallel_map": max(8, 2 * cores)}
    return [overlapping, overlapping | {"cache": True}, {"prefetch": "auto"}]


def main_cause(
    split: Split,
    costs: list[StageCost],
    profile: Profile | None,
    model: LayerTime,
    cores: int,
    is_eager: bool = False,
    trials: Collection[Trial] = (),
) -> Cause:
    kind = bottleneck(split)
    share = {
        part: (getattr(split, part) or 0) / split.step
        for part in ("input", "overhead", "recompiling", "compute")
    }

    def can_win(remedy: str, part: str) -> str:
        most = ceiling(split, part, trials)
        return f" {remedy} can win at most about {most}." if most else ""

    fixes: list[dict[str, Any]] = []
    severity: Severity = "info"
    named = _named(model)
    waits = f"Input-bound: {share['input']:.0%} of each step waits for the input"
    if split.doubt:
        kind, fixes = "balanced", [{"steps_per_execution": 32, "prefetch": "auto"}]
        message = (
            f"It could not tell what limits a step: {split.doubt}. Run it again, with nothing else"
            " running."
        )
    elif kind == "input_bound" and costs:
        cost = max(costs, key=lambda cost: cost.stage.seconds or 0)
        message = f"{waits}, most of all for {_at(cost.stage)}.{can_win('A faster input', 'input')}"
        severity = "warning" if share["input"] >= _SEVERE else "info"
        named, fixes = _named(cost.stage), _input_fixes(cost, cores)
    elif kind == "input_bound":
        message = f"{waits}.{can_win('A faster one', 'input')}"
        fixes = [{"prefetch": "auto"}, {"steps_per_execution": 32}]
    elif kind == "overhead_bound" and share["recompiling"] > share["overhead"]:
        message = (
            f"Overhead-bound: {share['recompiling']:.0%} of each step goes to compiling it again."
        )
    elif kind == "overhead_bound" and is_eager:
        message = (
            f"Overhead-bound: {share['overhead']:.0%} of each step goes to Python, and not to the"
            " model's work."
        )
    elif kind == "overhead_bound":
        message = (
            f"Overhead-bound: {share['overhead']:.0%} of each step goes to launching it from"
            f" Python.{can_win('Fusing steps', 'overhead')} A larger batch can win more, but"
            " changes what is learnt."
        )
        fixes = [{"steps_per_execution": 32}, {"steps_per_execution": 32, "xla": True}]
    elif kind == "compute_bound":
        message, fixes = (
            f"Compute-bound: {share['compute']:.0%} of each step is the model's own work",
            _COMPUTE_FIXES,
        )
        message += ", with the Python around it" if is_eager and split.overhead is None else ""
        if profile and (part := _costliest(profile, model)):
            named = _named(part)
            what = _at(part) if part.type else f"the {part.name}"
            message += f", and {what} takes {part.seconds / profile.model_seconds:.0%} of that"
        message += f".{can_win('A faster input', 'input')}"
    else:
        parts = ", ".join(f"{share[part]:.0%} {part}" for part in ("compute", "input", "overhead"))
        message = f"Balanced: a step is {parts}, so no one fix wins much."
        fixes = [{"steps_per_execution": 32, "prefetch": "auto"}, *_COMPUTE_FIXES[:2]]
    return Cause(Finding(kind=kind, severity=severity, message=message, **named), fixes)


def _costliest(profile: Profile, model: LayerTime) -> LayerTime | None:
    layer = max(profile.layers, key=lambda layer: layer.seconds, default=None)
    for name in ("optimizer", "loss"):
        seconds = getattr(profile, name) or 0
        if seconds > profile.model_seconds / 2:
            return LayerTime(
                name=name, type="", forward=seconds, backward=None, **location_of(model)
            )
    return layer if layer and layer.seconds else None


def stage_causes(split: Split, costs: list[StageCost], cores: int) -> list[Cause]:
    """Findings about costly stages.

    They are warnings only if half of the step waits for the input.
    """
    severity: Severity = (
        "warning" if split.input >= _SEVERE * split.step and not split.doubt else "info"
    )
    causes = []
    for cost in costs:
        stage, seconds = cost.stage, cost.stage.seconds or 0
        if seconds < _MATTERS * split.step:
            continue
        common = {"severity": severity, **_named(stage)}
        takes = (
            f"{_at(stage)[0].upper()}{_at(stage)[1:]} takes {seconds * 1000:.3g} ms for each batch"
        )
        if cost.python and stage.kind in {"generator", "PyDataset"}:
            by_row = cost.calls > 1.5
            message = f"{takes}, in Python" + (
                f", paying for each of {cost.calls:.0f} yields." if by_row else "."
            )
            change = (
                "tf.data.Dataset.from_tensor_slices((x, y))  # or yield whole batches"
                if by_row
                else ""
            )
            change = "# Yield whole batches." if by_row and cost.is_random else change
            finding = Finding(kind="python_source", message=message, change=change, **common)
            causes.append(
                Cause(finding, [fix for fix in _input_fixes(cost, cores) if "prefetch" not in fix])
            )
        elif cost.python and cost.busy >= _WAITS:
            within = f" (`{cost.python_name}`)" if cost.python_name not in {"", stage.name} else ""
            message = (
                f"{takes}. It computes in Python{within}, where calls take turns with the"
                " interpreter's lock."
            )
            once = (
                ". Its results are random, so it must run in every epoch"
                if cost.is_random
                else ", or run it once before training"
            )
            change = (
                f"# Write `{cost.python_name or stage.name}` with TensorFlow's"
                f" operations{once}.\n{_sketch(cost)}"
            )
            finding = Finding(kind="python_map", message=message, change=change, **common)
            causes.append(
                Cause(finding, [fix for fix in _input_fixes(cost, cores) if "prefetch" not in fix])
            )
        if (gain := cost.batched_gain) and gain >= 2:
            message = (
                f"{takes}, one example at a time. On whole batches it does the same {gain:.2g}× as"
                " fast."
            )
            change = f".batch({cost.calls:.0f}).map({stage.name})"
            finding = Finding(kind="unvectorized_map", message=message, change=change, **common)
            causes.append(Cause(finding, [{"vectorize": True}]))
    return causes


def _sketch(cost: StageCost) -> str:
    """The outline of a Python map as operations on whole batches. Only the user can fill it in."""
    draws = (
        "    draws = tf.random.uniform([tf.shape(x)[0], 1])  # one for each example, never one for"
        " the batch\n"
    )
    placed = f".batch({cost.calls:.0f})" if cost.calls > 1.5 else ""
    return (
        "def on_batch(x, *rest):  # a sketch; axis 0 is the batch\n"
        f"{draws if cost.is_random else ''}"
        "    x = ...  # loops become broadcasting, tf.gather(batch_dims=) and tf.where\n"
        "    return x, *rest\n"
        f"data = data{placed}.map(on_batch)"
    )
