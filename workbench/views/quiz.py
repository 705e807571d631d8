"""What a class can guess about a result, and which guesses the measurement bears out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf

from workbench.questions.capacity.record import Capacity
from workbench.questions.check.record import Check
from workbench.questions.compress.record import Compression
from workbench.questions.diagnose.record import Diagnosis
from workbench.questions.placement.record import Placement
from workbench.questions.profile.record import Profile
from workbench.questions.scale.record import Scaling
from workbench.questions.tune.record import Tuning
from workbench.results.trial import Comparison, Trial
from workbench.views import wording

_UNCLEAR = "no clear difference"
_LIMITS = {"input_bound": "input", "compute_bound": "compute", "overhead_bound": "overhead", "balanced": "balanced"}
_CAUSES = {
    "the data": {"nan_input", "label_range"},
    "the forward pass": {"nan_forward"},
    "the gradient": {"nan_gradient"},
    "the learning rate": {"diverging"},
    "the graph": {"graph_error", "shape_mismatch", "dtype_mismatch", "retracing"},
    "a leak": {"memory_leak", "predict_in_loop"},
}
_MOST_LAYERS = 8

Span = tuple[float, float]


@dataclass(frozen=True)
class Riddle:
    prompt: str
    choices: Sequence[str]
    right: Sequence[str]  # several where the intervals do not tell them apart; none where nothing was decided

    def mark(self, guess: str | None) -> str:
        if not self.right:
            return "The measurement does not tell."
        measured = f"Measured: {' or '.join(self.right)}."
        if guess is None:
            return measured
        return f"✓ {measured}" if guess in self.right else f"✗ {measured} The guess was: {guess}."


def riddles_of(result: object) -> list[Riddle]:
    """No prompt, and no order of choices, gives the answer away."""
    match result:
        case Comparison():
            return [_speed(trial, result.baseline) for trial in result.trials]
        case Diagnosis(kind="debug"):
            first = result.findings[0].kind if result.findings else None
            right = [cause for cause, kinds in _CAUSES.items() if first in kinds]
            healthy = ["nothing"] * (first is None and result.status == "ok")
            return [Riddle("Where is the fault?", [*_CAUSES, "nothing"], right + healthy)]
        case Diagnosis():
            right = [_LIMITS[finding.kind] for finding in result.findings if finding.kind in _LIMITS]
            return [Riddle("What limits a step?", list(_LIMITS.values()), right)]
        case Profile():
            return _costliest_layer(result)
        case Tuning():
            spans = {"under 1.5×": (0, 1.5), "1.5× to 3×": (1.5, 3.0), "over 3×": (3, inf)}
            gain = (result.best.interval or (1.0, 1.0)) if result.best else None
            return [_within("What speed-up does the search find?", spans, gain)]
        case Check():
            choices = ["learns", "worse", "diverges"]
            prompt = f"Does it still learn with {wording.setting_name(result.config)}?"
            return [Riddle(prompt, choices, [result.verdict] * (result.verdict in choices))]
        case Capacity():
            spans = {"under 100": (0, 99), "100 to 999": (100, 999), "1,000 or more": (1000, inf)}
            size = (result.max_batch_size,) * 2 if result.max_batch_size else None
            return [_within(f"How large a batch fits in {wording.size(result.max_memory)}?", spans, size)]
        case Placement():
            spans = {"under 10 kB": (0, 9_999), "10 kB to 1 MB": (10**4, 10**6), "over 1 MB": (10**6 + 1, inf)}
            sent = (result.bytes_per_step,) * 2 if result.devices else None
            return [_within("How much crosses between devices in a step?", spans, sent)]
        case Scaling():
            most = max((point.replicas for point in result.points), default=1)
            gains = {point.scheme: point.interval for point in result.points if point.replicas == most > 1}
            return _best(f"Which scheme is fastest with {most} replicas?", gains)  # type: ignore[arg-type]
        case Compression():
            speeds = {
                variant.name: (span := variant.latency_interval) and (-span[1], -span[0]) for variant in result.variants
            }
            return _best("Which variant answers a single example soonest?", speeds)
    return []


def _speed(trial: Trial, baseline: Trial) -> Riddle:
    name = wording.trial_name(trial, baseline)
    right = [trial.verdict if trial.verdict in {"faster", "slower"} else _UNCLEAR] if trial.verdict else []
    return Riddle(name[0].upper() + name[1:], ["faster", "slower", _UNCLEAR], right * (trial.status == "ok"))


def _costliest_layer(profile: Profile) -> list[Riddle]:
    costly = sorted(profile.layers, key=lambda layer: -layer.seconds)[:_MOST_LAYERS]
    if len(costly) < 2:
        return []
    # A profile has no intervals, and its shares move by about a tenth from run to run.
    right = [layer.name for layer in costly if layer.seconds > 0.9 * costly[0].seconds]
    return [Riddle("Which layer takes longest?", [layer.name for layer in profile.layers if layer in costly], right)]


def _within(prompt: str, spans: Mapping[str, Span], measured: Span | None) -> Riddle:
    right = [name for name, (low, high) in spans.items() if measured and measured[0] <= high and low <= measured[1]]
    return Riddle(prompt, list(spans), right)


def _best(prompt: str, scores: Mapping[str, Span | None]) -> list[Riddle]:
    floor = max((span[0] for span in scores.values() if span), default=0)
    right = [name for name, span in scores.items() if span and span[1] >= floor]
    return [Riddle(prompt, list(scores), right)] if len(scores) > 1 else []
