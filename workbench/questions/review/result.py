"""Make the `Review` from whatever its steps had found when it ended."""

from collections.abc import Iterator
from dataclasses import replace

from workbench.capture.origins import Line, line_of
from workbench.capture.workload import Workload
from workbench.measure.context import RunContext
from workbench.protocol.patch import Patch
from workbench.protocol.patching import patch_between
from workbench.questions.diagnose.record import BEATS_A_CONSTANT, NO_LEARNING, OwnRun
from workbench.questions.review.causes import causes_of, saved_by_tuning, times_of
from workbench.questions.review.found import Found
from workbench.questions.review.record import Review
from workbench.questions.tune.record import Tuning
from workbench.results.script_time import ScriptTime
from workbench.views import wording

_CHECKED = "Checked "  # how the last check begins its remark
_MOST_NAMED = 3  # knobs
_WORTH_A_RECIPE = 10.0  # seconds of training that are left
_LEVELLED = 0.02  # of a curve's whole change


def patch_of(workload: Workload, found: Found) -> Patch | None:
    """Return one patch of the script as written, with the mended lines and the tuned knobs."""
    tuned = found.tuning.code if found.tuning else ""
    of_knobs = tuned if isinstance(tuned, Patch) and tuned.changes_something else None
    if not (found.texts and found.as_written):
        return of_knobs
    origins = workload.origins
    old = found.as_written.record.sources | origins.sources
    new = found.texts | (of_knobs.sources if of_knobs else {})
    remarks = of_knobs.remarks if of_knobs else [found.mended[-1].checked]
    patch = patch_between(origins, old, new, remarks)
    patch.needs_a_hand = bool(of_knobs and (of_knobs.needs_a_hand or of_knobs.has_stand_in))
    return patch


def review_of(context: RunContext, found: Found, budget: float) -> Review:
    workload = Workload.open(context.workload.folder)
    script = found.as_written.time if found.as_written else None
    subject = (
        script.name if script else f"this {'fit' if workload.capabilities.has_fit else 'loop'}"
    )
    context.warnings += _about_learning(found)
    unproven = found.unproven
    if unproven and not (found.tuning and found.tuning.warnings):  # those give the reason
        context.warnings.append(
            f"It seemed faster with {wording.setting_name(unproven.config)}, but that was not"
            " confirmed. `tune` looks at it for longer."
        )
    if found.withheld:
        context.warnings.append(found.withheld)
    answer = Review(**context.answer(), budget=budget, subject=subject, script=script)
    if found.faults:
        return replace(
            answer, findings=found.faults, seconds_before=script.total if script else None
        )

    patch = None if found.withheld else patch_of(workload, found)
    before, after = _times(found)
    if not (patch and before and after and after < before):
        after = None
    tuning = found.tuning
    has_knobs = bool(tuning and tuning.code)
    training = _training_line(workload, found)
    recipe = _about_recipe(workload, found, after or before)
    return replace(
        answer,
        findings=causes_of(found, training, before - after if before and after else 0),
        seconds_before=before,
        seconds_after=after,
        code=patch or "",
        checked=list(_checked(found, patch)),
        not_tried=list(filter(None, [recipe, *_not_tried(workload, found)])),
        suggests_recipe=bool(recipe),
        full_runs=found.full_runs,
        patched_script=_patched_script(found) if patch else None,
        tuning=tuning,
        is_confirmed=bool(patch) and (not has_knobs or bool(tuning and tuning.is_confirmed)),
        notes=list(dict.fromkeys([*answer.notes, *(tuning.notes if tuning else ())])),
    )


def _patched_script(found: Found) -> ScriptTime | None:
    if found.tuning and found.tuning.code:
        return found.tuning.patched_script
    return found.with_texts.time if found.with_texts and found.texts else None


def _times(found: Found) -> tuple[float | None, float | None]:
    if found.full_runs:
        before, after = found.full_runs
        return before.seconds, after.seconds
    if not (found.as_written and found.with_texts):
        return times_of(found.tuning) or (None, None)
    return found.as_written.time.total, found.with_texts.time.total - saved_by_tuning(found)


def _training_line(workload: Workload, found: Found) -> Line | None:
    trainings = found.as_written.trainings() if found.as_written else {}
    is_chosen = workload.script and workload.script.is_chosen
    largest = next(iter(trainings), None)
    return largest.line if largest and not is_chosen else line_of(workload.origins.fit)


def _about_learning(found: Found) -> list[str]:
    """Return a warning for what is amiss in the learning, but does not stop the review."""
    findings = found.learning.findings if found.learning else []
    amiss = [each for each in findings if each.severity != "info" and each not in found.faults]
    if found.faults or not amiss:
        return []
    if amiss[0].kind == NO_LEARNING:
        where = f" ({amiss[0].place})" if amiss[0].place else ""
        return [f"Your model{where} ends hardly better than a constant. `debug` looks into that."]
    first_sentence = amiss[0].message.partition(". ")[0].rstrip(".")
    return [f"{first_sentence}. `debug` has the rest."]


def _checked(found: Found, patch: Patch | None) -> Iterator[str]:
    if patch:
        remarks = [each for each in patch.remarks if each.startswith(_CHECKED)]
        yield from (
            each.removeprefix(_CHECKED).replace(": both", ", both", 1) for each in remarks[:1]
        )
    learning = found.learning
    if not learning or learning.status != "ok" or _about_learning(found):
        return
    examined = learning.learning.examined if learning.learning else []
    if BEATS_A_CONSTANT in examined:
        yield "the model learns, and showed no fault."
    elif learning.own_run and learning.own_run.trainings:
        yield "a short training showed no fault, but not how well the model learns."


def _not_tried(workload: Workload, found: Found) -> Iterator[str]:
    tuning = found.tuning
    if found.needs_no_knobs:
        return
    if tuning is None or tuning.status == "cancelled":
        yield "some or all of the knobs, since it ended early."
    elif tuning.status == "timeout":
        yield "the knobs, since the budget was too short for them."
    elif names := _never_tried(tuning):
        if len(names) > _MOST_NAMED + 1:
            names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more knobs"]
        yield f"{wording.names(names)}, for lack of time."
    if workload.description.own_callbacks and not (tuning and tuning.code):
        yield "your own callbacks. `diagnose` with `callbacks` says what they cost."


def _never_tried(tuning: Tuning) -> list[str]:
    tried = {name for trial in tuning.trials for name in trial.config.to_dict()}
    return [name for name in tuning.untried if name not in tried]


def _about_recipe(workload: Workload, found: Found, seconds: float | None) -> str:
    """Return why a shorter training may reach the same score, or nothing if that is unlikely."""
    own = found.learning.own_run if found.learning else None
    if not (workload.capabilities.offers("recipe") and own and seconds) or _about_learning(found):
        return ""
    if levelled := _levelling(own):
        return f"a shorter schedule. {levelled}"
    tuning = found.tuning
    script = (tuning and tuning.patched_script) or (found.with_texts and found.with_texts.time)
    training = (
        sum(each.seconds for each in script.parts if each.kind == "fit") if script else seconds
    )
    if training > max(_WORTH_A_RECIPE, seconds / 2):
        return "a larger batch with a shorter schedule. Training is still most of the time."
    return ""


def _levelling(own: OwnRun) -> str:
    names = sorted((name for name in own.logs if name.startswith("val_")), key="val_loss".__eq__)
    if not (names and own.is_whole and own.trainings == 1):
        return ""
    values = [value for value in own.logs[names[0]] if value is not None]
    if len(values) < 5:
        return ""
    sign = 1 if values[-1] > values[0] and names[0] != "val_loss" else -1
    gains = [sign * (value - values[0]) for value in values]
    epoch = 1 + next(at for at, gain in enumerate(gains) if gain >= (1 - _LEVELLED) * gains[-1])
    if epoch > 0.7 * len(values):
        return ""
    return f"Your `{names[0]}` was as good at epoch {epoch} as at the last of {len(values)}."
