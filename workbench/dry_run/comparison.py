"""Compare the record of a patched dry run with those of the original."""

import difflib
import itertools
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from workbench.dry_run.record import Call, DryRunRecord, Epoch, Line, TrainingCall
from workbench.results.plurals import counted

# Of a value: what another order of the same sums may do to it within a short training.
_ROUNDING = 0.02
_DEVIATIONS = 4  # of the original's runs
_FARTHEST = 2.5  # times the largest distance between the outputs of two of them
# A digest's change for each example; between them it could be either.
_VARIES, _IS_STILL = 1e-4, 1e-6
_GROWTH = 20e6  # bytes in each epoch


def fell_short(
    original: DryRunRecord, patched: DryRunRecord, texts: Mapping[str, tuple[str, str]]
) -> str:
    """Say how the patched run ended, unless it got as far.

    `texts` has the old and new text of each edited source.
    """
    old, new = original.ending, patched.ending
    if new.kind == "end":
        return ""
    # The same failure in the original shows nothing.
    if new.kind == "failed" and not patched.has_trained:
        return new.reason
    if old.kind != "end" and len(patched.trainings) >= len(original.trainings):
        reached = [_position(_in_original(line, texts)) for line in new.stack]
        needed = list(map(_position, old.stack))
        is_alike = (new.kind, new.cause) == (old.kind, old.cause)
        if reached > needed or (is_alike and reached == needed):
            return ""
    if old.kind == new.kind == "late":  # where the clock ends two runs says nothing about either
        return ""
    return new.reason


def _position(line: Line) -> tuple[int, int]:
    cell = re.search(r" cell (\d+)>$", line[0])
    return int(cell[1]) if cell else 0, line[1]


def _in_original(line: Line, texts: Mapping[str, tuple[str, str]]) -> Line:
    file, number = line
    old, new = (text.splitlines() for text in texts.get(file, ("", "")))
    for _, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(
        None, old, new, False
    ).get_opcodes():
        if new_start < number <= new_end:
            return file, min(old_start + number - new_start, old_end)
    return line


def differences(original: DryRunRecord, patched: DryRunRecord) -> Iterator[str]:
    """Yield what differs that chance cannot explain, each as a clause."""
    have_ended = original.ending.kind == patched.ending.kind == "end"
    if not patched.has_trained:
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
        if len(original.trainings) != len(patched.trainings):
            yield (
                f"it has {counted(len(patched.trainings), 'training')} instead of"
                f" {len(original.trainings)}"
            )
        for old_call, new_call in _paired_calls(original, patched):
            if old_call.count == new_call.count and old_call.rows != new_call.rows:
                yield (
                    f"`{old_call.kind}` gives {counted(new_call.rows, 'row')} instead of"
                    f" {old_call.rows:,}"
                )


def _is_as_long(old: TrainingCall, new: TrainingCall) -> bool:
    return old.is_finished and new.is_finished and len(old.epochs) == len(new.epochs)


def _in_epochs(old: TrainingCall, new: TrainingCall) -> Iterator[str]:
    for before, after in zip(old.epochs, new.epochs, strict=False):
        if before.updates != after.updates:
            yield f"an epoch makes {counted(after.updates, 'update')} instead of {before.updates:,}"
        elif before.is_whole and after.is_whole and before.examples != after.examples:
            yield (
                f"an epoch has {counted(after.examples, 'example')} instead of {before.examples:,}"
            )
        elif (
            before.is_validated_whole
            and after.is_validated_whole
            and before.validated != after.validated
        ):
            yield (
                f"the validation has {counted(after.validated, 'example')} instead of"
                f" {before.validated:,}"
            )


def _in_totals(old: TrainingCall, new: TrainingCall) -> Iterator[str]:
    if old.updates != new.updates:
        yield f"it makes {counted(new.updates, 'update')} instead of {old.updates:,}"
    for hook, count in old.hook_calls.items():
        if (now := new.hook_calls.get(hook, 0)) != count:
            yield f"your `{hook}` gets {counted(now, 'call')} instead of {count:,}"
    if old.outputs is not None and new.outputs is None:
        yield "the trained model can no longer be called on your inputs"


def _in_data(old: TrainingCall, new: TrainingCall) -> Iterator[str]:
    examples = [_change(training.epochs, "examples_digest") for training in (old, new)]
    batches = [_change(training.epochs, "batches_digest") for training in (old, new)]
    if examples[0] > _VARIES and examples[1] < _IS_STILL:
        yield "the data is the same in every epoch, while the original's varies"
    elif examples[0] < _IS_STILL and examples[1] > _VARIES and not new.shapes_vary:
        # Padding moves a digest.
        yield "the data varies between epochs, while the original's does not"
    elif batches[0] > _VARIES and batches[1] < _IS_STILL:
        yield "the batches are the same in every epoch, while the original shuffles them anew"


def _change(epochs: Sequence[Epoch], digest: str) -> float:
    """Return how far a digest moves between whole epochs.

    NaN, which is neither small nor large, if there are none.
    """
    whole = [epoch for epoch in epochs if epoch.is_whole and epoch.examples]
    if len(whole) < 2:
        return math.nan
    return float(np.ptp([getattr(epoch, digest) for epoch in whole])) / math.sqrt(whole[0].examples)


def _in_memory(old: TrainingCall, new: TrainingCall) -> Iterator[str]:
    if _shows_memory(old, new) and (growth := min(_growths(new))) > _GROWTH + max(
        0, *_growths(old)
    ):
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
        calls = [call for call in record.calls if call.model in trained and call.count]
        return [call for call in calls if call.kind not in {"fit", "compile"}]

    return (
        (old, new)
        for old, new in zip(on_trained(original), on_trained(other), strict=False)
        if old.kind == new.kind
    )


def outliers(originals: Sequence[DryRunRecord], patched: DryRunRecord) -> Iterator[str]:
    """Yield each logged value and output that lies outside what these runs of the original vary by."""
    first, *others = originals
    in_others = [{name: value for name, _, value, _ in _values(first, other)} for other in others]
    for name, old, new, scale in _values(first, patched):
        seen = [old, *(values[name] for values in in_others if name in values)]
        if not _is_among(new, seen, scale):
            yield f"{name} is {new:.4g}, while the original gives {_span(seen)}"
    for number, (old_run, new_run) in enumerate(
        zip(first.trainings, patched.trainings, strict=False)
    ):
        runs = [record.trainings[number] for record in originals if number < len(record.trainings)]
        outputs = [run.outputs for run in runs if _has_outputs_like(old_run, run)]
        if _has_outputs_like(old_run, new_run) and (
            distance := _distance_beyond(new_run.outputs, outputs)
        ):
            what = "outputs on your inputs" if old_run.kind == "fit" else "weights"
            yield f"the trained model's {what} differ by {distance:.0%}"


def _values(
    original: DryRunRecord, other: DryRunRecord
) -> Iterator[tuple[str, float, float, float]]:
    """Yield each value that both runs have logged after the same training: its name, both values, and its scale."""
    is_in_step = True
    for number, (old, new) in enumerate(zip(original.trainings, other.trainings, strict=False)):
        which = f" of training {number + 1}" if number else ""
        if old.kind == "loop" and _is_as_long(old, new):
            for name in old.logs.keys() & new.logs.keys():
                yield f"`{name}`{which}", old.logs[name], new.logs[name], 0.0
        if old.kind == "fit" and (count := min(len(old.epochs), len(new.epochs))):
            before, after = old.epochs[count - 1], new.epochs[count - 1]
            for name in before.logs.keys() & after.logs.keys():
                if before.validated == after.validated or not name.startswith("val_"):
                    label = f"`{name}` in epoch {count}{which}"
                    yield (
                        label,
                        before.logs[name],
                        after.logs[name],
                        old.epochs[0].logs.get(name, 0.0),
                    )
        if not (is_in_step := _is_as_long(old, new)):
            break
    for number, (old_call, new_call) in enumerate(
        _paired_calls(original, other) if is_in_step else ()
    ):
        for name in (
            old_call.logs.keys() & new_call.logs.keys() if old_call.count == new_call.count else ()
        ):
            yield (
                f"the {name} of `{old_call.kind}` (call {number + 1})",
                old_call.logs[name],
                new_call.logs[name],
                0.0,
            )


def _is_among(value: float, seen: Sequence[float], scale: float) -> bool:
    """`scale` is the value at the start: near the end of a fall to 0, a ratio says nothing."""
    finite = [each for each in seen if math.isfinite(each)]
    if not (math.isfinite(value) and finite):
        return math.isfinite(value) == bool(finite) or len(finite) not in {0, len(seen)}
    mean = statistics.fmean(finite)
    deviation = statistics.stdev(finite) if len(finite) > 1 else 0.0
    rounding = _ROUNDING * max(abs(mean), abs(scale) / 10 if math.isfinite(scale) else 0.0, 1e-3)
    return abs(value - mean) <= rounding + _DEVIATIONS * deviation


def _span(values: Sequence[float]) -> str:
    low, high = f"{min(values):.4g}", f"{max(values):.4g}"
    return low if low == high else f"{low} to {high}"


def _has_outputs_like(old: TrainingCall, new: TrainingCall) -> bool:
    has_both = old.outputs is not None and new.outputs is not None
    return has_both and _is_as_long(old, new) and old.outputs.shape == new.outputs.shape


def _distance_beyond(outputs: np.ndarray, seen: Sequence[np.ndarray]) -> float:
    """Return the distance from the nearest of `seen`, as a share of its size, or 0 if chance explains it."""
    size = float(np.linalg.norm(np.nan_to_num(seen[0]))) or 1.0

    def distance(one: np.ndarray, other: np.ndarray) -> float:
        return float(np.linalg.norm(np.nan_to_num(one) - np.nan_to_num(other))) / size

    nearest = min(distance(outputs, each) for each in seen)
    usual = max(itertools.starmap(distance, itertools.combinations(seen, 2)), default=0.0)
    return nearest if nearest > _ROUNDING + _FARTHEST * usual else 0.0


def what_was_compared(original: DryRunRecord, patched: DryRunRecord) -> list[str]:
    """Name what `differences` and `outliers` had to go on."""
    assert original.examined is not None
    if original.examined >= len(patched.trainings):
        return []
    old, new = original.trainings[original.examined], patched.trainings[original.examined]
    found = {
        "updates": bool(old.updates and new.updates),
        "examples": any(epoch.is_whole for epoch in old.epochs),
        "variation of the data": not any(
            math.isnan(_change(each.epochs, "examples_digest")) for each in (old, new)
        ),
        "calls of your hooks": bool(old.hook_calls) and _is_as_long(old, new),
        "logged values": any(_values(original, patched)),
        "outputs" if old.kind == "fit" else "weights": _has_outputs_like(old, new),
        "growth of memory": _shows_memory(old, new),
    }
    return [name for name, is_compared in found.items() if is_compared]
