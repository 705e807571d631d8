"""Compare the record of a patched dry run with those of the original."""

import difflib
import itertools
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from workbench.capture.origins import Line
from workbench.dry_run.record import Call, DryRunRecord, Returned, TrainingCall
from workbench.results.plurals import counted

# The share by which another order of the same sums may move a value within a short training.
_ROUNDING = 0.02
_SAME_CALLS = 1e-3  # likewise, of the largest value that the calls of one kind return
_DEVIATIONS = 4  # of the original's runs
_FARTHEST = 2.5  # times the largest distance between the outputs of two of them
# Bounds on a digest's change for each example. Between them, the data may or may not vary.
_VARIES = 1e-4
_IS_CONSTANT = 1e-6
_GROWTH = 20e6  # bytes in each epoch


def fell_short(
    original: DryRunRecord, patched: DryRunRecord, texts: Mapping[str, tuple[str, str]]
) -> str:
    """Say how the patched run ended, unless it got as far.

    `texts` has the old and new text of each edited source.
    """
    old = original.ending
    new = patched.ending
    if new.kind == "end":
        return ""
    # The same failure in the original shows nothing.
    if new.kind == "failed" and not patched.has_results:
        return new.reason
    if old.kind != "end" and len(patched.trainings) >= len(original.trainings):
        reached = [_position(_in_original(line, texts)) for line in new.stack]
        needed = list(map(_position, old.stack))
        is_alike = new.kind == old.kind and new.cause == old.cause
        if reached > needed or (is_alike and reached == needed):
            return ""
    if old.kind == new.kind == "late":  # where the clock ends two runs says nothing about either
        return ""
    return new.reason


def failed_at(patched: DryRunRecord, texts: Mapping[str, tuple[str, str]]) -> Line | None:
    """Return the line of the original text at which the patched run raised an error, if it did."""
    if patched.ending.kind != "failed" or not patched.ending.stack:
        return None
    return _in_original(patched.ending.stack[-1], texts)


def _position(line: Line) -> tuple[int, int]:
    cell = re.search(r" cell (\d+)>$", line[0])
    return int(cell[1]) if cell else 0, line[1]


def _in_original(line: Line, texts: Mapping[str, tuple[str, str]]) -> Line:
    """Return the line of the original text that corresponds to one of the patched text."""
    file, number = line
    old, new = map(str.splitlines, texts.get(file, ("", "")))
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if new_start < number <= new_end:
            return file, min(old_start + number - new_start, old_end)
    return line


def differences(original: DryRunRecord, patched: DryRunRecord) -> Iterator[str]:
    """Yield what differs that chance cannot explain, each as a clause."""
    have_ended = original.ending.kind == patched.ending.kind == "end"
    if not patched.has_trained and (original.has_trained or not patched.has_results):
        yield "its training was not seen to end, so it could not be compared"
    for old, new in zip(original.trainings, patched.trainings, strict=False):
        yield from _in_epochs(old, new)
        yield from _in_data(old, new)
        yield from _in_memory(old, new)
        if _is_as_long(old, new):
            yield from _in_totals(old, new)
    # A callback that stops early may by chance stop one run sooner, and later lines may depend on
    # that.
    if have_ended and all(map(_is_as_long, original.trainings, patched.trainings)):
        yield from _instead("it has", len(patched.trainings), "training", len(original.trainings))
        for before, after in _paired_calls(original, patched):
            if before.count == after.count:
                yield from _instead(f"`{before.kind}` gives", after.rows, "row", before.rows)


def _instead(subject: str, new: int, noun: str, old: int) -> Iterator[str]:
    """Yield a clause such as "it makes 7 updates instead of 8", if the counts differ."""
    if new != old:
        yield f"{subject} {counted(new, noun)} instead of {old:,}"


def _is_as_long(old: TrainingCall, new: TrainingCall) -> bool:
    return old.is_finished and new.is_finished and len(old.epochs) == len(new.epochs)


def _in_epochs(old: TrainingCall, new: TrainingCall) -> Iterator[str]:
    for before, after in zip(old.epochs, new.epochs, strict=False):
        yield from _instead("an epoch makes", after.updates, "update", before.updates)
        if before.is_whole and after.is_whole:
            yield from _instead("an epoch has", after.examples, "example", before.examples)
        if before.is_validated_whole and after.is_validated_whole:
            yield from _instead("the validation has", after.validated, "example", before.validated)


def _in_totals(old: TrainingCall, new: TrainingCall) -> Iterator[str]:
    yield from _instead("it makes", new.updates, "update", old.updates)
    for hook, count in old.hook_calls.items():
        yield from _instead(f"your `{hook}` gets", new.hook_calls.get(hook, 0), "call", count)
    if old.outputs is not None and new.outputs is None:
        yield "the trained model can no longer be called on your inputs"


def _in_data(old: TrainingCall, new: TrainingCall) -> Iterator[str]:
    if _stops_varying(old, new, "examples_digest"):
        yield "the data is the same in every epoch, while the original's varies"
    elif _stops_varying(new, old, "examples_digest") and not new.shapes_vary:  # padding moves it
        yield "the data varies between epochs, while the original's does not"
    elif _stops_varying(old, new, "batches_digest"):
        yield "the batches are the same in every epoch, while the original shuffles them anew"


def _stops_varying(first: TrainingCall, second: TrainingCall, digest: str) -> bool:
    return _change(first, digest) > _VARIES and _change(second, digest) < _IS_CONSTANT


def _change(training: TrainingCall, digest: str) -> float:
    """Return how far a digest moves between whole epochs.

    NaN, which is neither small nor large, if there are none.
    """
    whole = [epoch for epoch in training.epochs if epoch.is_whole and epoch.examples]
    if len(whole) < 2:
        return math.nan
    return float(np.ptp([getattr(epoch, digest) for epoch in whole])) / math.sqrt(whole[0].examples)


def _in_memory(old: TrainingCall, new: TrainingCall) -> Iterator[str]:
    if _shows_memory(old, new):
        growth = min(_growths(new))
        if growth > _GROWTH + max(0, *_growths(old)):
            yield f"its memory grows by {growth / 1e6:,.0f} MB in every epoch"


def _shows_memory(old: TrainingCall, new: TrainingCall) -> bool:
    return min(len(old.epochs), len(new.epochs)) >= 3 and not new.may_fill_a_cache


def _growths(training: TrainingCall) -> list[int]:
    return [later.memory - earlier.memory for earlier, later in itertools.pairwise(training.epochs)]


def _paired_calls(original: DryRunRecord, other: DryRunRecord) -> Iterator[tuple[Call, Call]]:
    """Pair the calls on the models that were trained.

    A patch may add models, and calls on those.
    """

    def on_trained(record: DryRunRecord) -> list[Call]:
        trained = {training.model for training in record.trainings} - {None}
        return [
            call
            for call in record.calls
            if call.model in trained and call.count and call.kind not in {"fit", "compile"}
        ]

    for old, new in zip(on_trained(original), on_trained(other), strict=False):
        if old.kind == new.kind:
            yield old, new


def outliers(originals: Sequence[DryRunRecord], patched: DryRunRecord) -> Iterator[str]:
    """Yield each logged value and output that lies outside what the original's runs vary by."""
    first, *others = originals
    in_others = [{name: value for name, _, value, _ in _values(first, other)} for other in others]
    for name, old, new, scale in _values(first, patched):
        seen = [old, *(values[name] for values in in_others if name in values)]
        if not _is_among(new, seen, scale):
            yield f"{name} is {new:.4g}, while the original gives {_span(seen)}"
    pairs = zip(first.trainings, patched.trainings, strict=False)
    for number, (old_run, new_run) in enumerate(pairs):
        if _has_outputs_like(old_run, new_run):
            runs = [run for record in originals for run in record.trainings[number : number + 1]]
            outputs = [run.outputs for run in runs if _has_outputs_like(old_run, run)]
            if distance := _distance_beyond(new_run.outputs, outputs):
                what = "outputs on your inputs" if old_run.kind == "fit" else "weights"
                yield f"the trained model's {what} differ by {distance:.0%}"


def other_results(originals: Sequence[DryRunRecord], patched: DryRunRecord) -> Iterator[str]:
    """Yield each kind of call that returns other values than in any of the original's runs."""
    for kind in originals[0].returned:
        nearest = min(_between_results(kind, original, patched) for original in originals)
        pairs = itertools.combinations(originals, 2)
        usual = max((_between_results(kind, *pair) for pair in pairs), default=0.0)
        if nearest <= _SAME_CALLS + _FARTHEST * usual:
            continue
        if math.isinf(nearest):
            yield f"`{kind}` returns other shapes or NaNs, or is called another number of times"
        else:
            yield f"what `{kind}` returns differs by {nearest:.1%}"


def _between_results(kind: str, one: DryRunRecord, other: DryRunRecord) -> float:
    first = one.returned.get(kind, [])
    second = other.returned.get(kind, [])
    if one.ending.kind == other.ending.kind == "end" and len(first) != len(second):
        return math.inf
    count = min(len(first), len(second))
    if any(first[call].shapes != second[call].shapes for call in range(count)):
        return math.inf
    return largest_difference(_joined(first[:count]), _joined(second[:count]))


def _joined(results: list[Returned]) -> np.ndarray | None:
    samples = [result.sample for result in results if result.sample is not None]
    return np.concatenate(samples) if samples else None


def largest_difference(one: np.ndarray | None, other: np.ndarray | None) -> float:
    """Return it as a share of the largest value. It is infinite for other shapes or other NaNs."""
    if one is None or other is None:
        return 0.0 if one is other else math.inf
    is_finite = np.isfinite(one)
    if not np.array_equal(is_finite, np.isfinite(other)):
        return math.inf
    size = np.abs(one[is_finite]).max(initial=0) or 1.0
    return float(np.abs(one[is_finite] - other[is_finite]).max(initial=0) / size)


def _values(
    original: DryRunRecord, other: DryRunRecord
) -> Iterator[tuple[str, float, float, float]]:
    """Yield what both runs logged after the same training: its name, both values, and its scale."""
    for number, (old, new) in enumerate(zip(original.trainings, other.trainings, strict=False)):
        which = f" of training {number + 1}" if number else ""
        if old.kind == "loop" and _is_as_long(old, new):
            for name in old.logs.keys() & new.logs.keys():
                yield f"`{name}`{which}", old.logs[name], new.logs[name], 0.0
        count = min(len(old.epochs), len(new.epochs))
        if old.kind == "fit" and count:
            before = old.epochs[count - 1]
            after = new.epochs[count - 1]
            for name in before.logs.keys() & after.logs.keys():
                if before.validated == after.validated or not name.startswith("val_"):
                    label = f"`{name}` in epoch {count}{which}"
                    at_start = old.epochs[0].logs.get(name, 0.0)
                    yield label, before.logs[name], after.logs[name], at_start
        if not _is_as_long(old, new):
            return
    for number, (old_call, new_call) in enumerate(_paired_calls(original, other), 1):
        if old_call.count == new_call.count:
            for name in old_call.logs.keys() & new_call.logs.keys():
                label = f"the {name} of `{old_call.kind}` (call {number})"
                yield label, old_call.logs[name], new_call.logs[name], 0.0


def _is_among(value: float, seen: Sequence[float], scale: float) -> bool:
    """Tell whether chance explains the value.

    `scale` is the value at the start: near the end of a fall to 0, a ratio says nothing.
    """
    finite = list(filter(math.isfinite, seen))
    if not math.isfinite(value):
        return len(finite) < len(seen)
    if not finite:
        return False
    mean = statistics.fmean(finite)
    deviation = statistics.stdev(finite) if len(finite) > 1 else 0.0
    least = abs(scale) / 10 if math.isfinite(scale) else 0.0
    rounding = _ROUNDING * max(abs(mean), least, 1e-3)
    return abs(value - mean) <= rounding + _DEVIATIONS * deviation


def _span(values: Sequence[float]) -> str:
    low = f"{min(values):.4g}"
    high = f"{max(values):.4g}"
    return low if low == high else f"{low} to {high}"


def _has_outputs_like(old: TrainingCall, new: TrainingCall) -> bool:
    has_both = old.outputs is not None and new.outputs is not None
    return has_both and _is_as_long(old, new) and old.outputs.shape == new.outputs.shape


def _distance_beyond(outputs: np.ndarray, seen: Sequence[np.ndarray]) -> float:
    """Return the relative distance from the nearest of `seen`, or 0 if chance explains it."""
    size = float(np.linalg.norm(np.nan_to_num(seen[0]))) or 1.0

    def distance(one: np.ndarray, other: np.ndarray) -> float:
        return float(np.linalg.norm(np.nan_to_num(one) - np.nan_to_num(other))) / size

    nearest = min(distance(outputs, each) for each in seen)
    usual = max(itertools.starmap(distance, itertools.combinations(seen, 2)), default=0.0)
    return nearest if nearest > _ROUNDING + _FARTHEST * usual else 0.0


def what_was_compared(original: DryRunRecord, patched: DryRunRecord) -> list[str]:
    """Name what `differences` and `outliers` had to go on."""
    if original.examined is None or original.examined >= len(patched.trainings):
        return []
    old = original.trainings[original.examined]
    new = patched.trainings[original.examined]
    changes = _change(old, "examples_digest") + _change(new, "examples_digest")
    found = {
        "updates": old.updates and new.updates,
        "examples": any(epoch.is_whole for epoch in old.epochs),
        "variation of the data": not math.isnan(changes),
        "calls of your hooks": old.hook_calls and _is_as_long(old, new),
        "logged values": any(_values(original, patched)),
        "outputs" if old.kind == "fit" else "weights": _has_outputs_like(old, new),
        "growth of memory": _shows_memory(old, new),
    }
    return [name for name, is_compared in found.items() if is_compared]
