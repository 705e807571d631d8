"""Make the `Tuning` from whatever the tuner had measured when it ended."""

import math
from dataclasses import replace

from workbench.config import Config
from workbench.config.knobs import knobs_with
from workbench.config.traits import Trait
from workbench.measure.context import RunContext
from workbench.measure.statistics import Measurement
from workbench.protocol.messages import Failure
from workbench.questions.tune.patches import Patches
from workbench.questions.tune.record import Tuning
from workbench.questions.tune.script import ScriptTuning, script_ratio
from workbench.questions.tune.search import Search
from workbench.questions.tune.tuner import LATE, Tuner
from workbench.results.trial import Trial, break_even_step, overall_verdict, verdict_on
from workbench.views.wording import setting_name


def result_of(tuner: Tuner, is_confirmed: bool) -> Tuning:
    """If the winner `is_confirmed`, its figures and the baseline's are those of fresh workers."""
    search = tuner.search
    context = tuner.context
    as_written, leader = tuner.fresh if is_confirmed else (search.baseline, search.best)
    baseline = context.trial(as_written, is_baseline=True) if as_written.turns else None
    trials = {}
    for config, candidate in (search.candidates | {leader.config: leader}).items():
        trial = context.trial(candidate)
        if trial.status != "cancelled" and config != Config():
            trials[config] = trial

    if context.status == "cancelled" and not search.deadline.cancel.is_set():
        context.failure = None  # the end of the budget is no failure
    has_answer = trials or tuner.nothing_to_try or tuner.patches.passed
    if context.status == "ok" and not has_answer:
        context.failure = _budget_too_short(search)

    winner = trials.get(leader.config)
    best = break_even = None
    gains = {}
    code = ""
    if baseline and winner and overall_verdict(winner) == "faster":
        best = winner
        gains = _gains(tuner, winner)
        break_even = break_even_step(winner, baseline)
        code = tuner.patches.passed.get(search.best.in_effect, "")
        _note_what_is_missing(tuner, winner, is_confirmed, code)
    elif baseline and baseline.status == "ok" and context.status != "out_of_memory":
        best = baseline

    taken = search.best.config.to_dict()
    untried = dict.fromkeys(name for config in tuner.untried for name in config.to_dict())
    not_to_suggest = {*tuner.knobs, *context.workload.unavailable}
    return Tuning(
        **context.answer(),
        budget=search.deadline.budget,
        max_memory=context.options.limits.max_memory,
        baseline=baseline,
        best=best,
        trials=list(trials.values()),
        contributions={name: gain.value for name, gain in gains.items()},
        contribution_intervals={name: g.interval for name, g in gains.items() if g.interval},
        break_even_step=break_even,
        split=tuner.split,
        checks=tuner.learning.checks,
        code=code,
        untried=[name for name in untried if name not in taken],
        left_to_try=[name for name in knobs_with(Trait.BOLD) if name not in not_to_suggest],
        is_confirmed=is_confirmed and best is not None and best is winner,
    )


def without_search(context: RunContext, budget: float) -> Tuning:
    """Return the result for a script none of whose steps were raced."""
    as_written = Trial(config=Config(), snapshot=context.workload.snapshot, status="ok")
    baseline = as_written if context.status == "ok" else None
    limit = context.options.limits.max_memory
    return Tuning(
        **context.answer(), budget=budget, max_memory=limit, baseline=baseline, best=baseline
    )


def with_script(tuning: Tuning, script: ScriptTuning, patches: Patches) -> Tuning:
    """Add the rewrites of calls to the winner, and say what the whole script gains."""
    before = script.before
    if not before:
        return tuning
    tuning = replace(tuning, script=before.time)
    late = min(script.beyond_budget, tuning.seconds - tuning.budget)
    if late > LATE:
        note = f"Running the whole script took {late:.0f} s more than the budget had for that."
        tuning = replace(tuning, notes=[*tuning.notes, note])
    best = tuning.best
    winner = best if best and best.config != Config() else None
    if not best or not (winner or script.on_calls != Config()):
        return tuning
    setting = setting_name(script.setting(best.config))
    if failure := script.after and script.after.failure_unlike(before):
        return _without_winner(tuning, f"The script was run with {setting}, and {failure}.")
    after = script.patched(winner)
    if after is None:
        return tuning
    ratio = script_ratio(before, after)
    if verdict_on(ratio.interval) == "slower" or (not winner and ratio.value <= 1):
        speed = f"{ratio.value:.2f}× its speed"
        return _without_winner(tuning, f"With {setting} the whole script ran at {speed}.")
    best = replace(best, config=script.setting(best.config))
    if not winner:
        is_timed = script.after is not None
        tuning = replace(tuning, code=patches.passed[Config()], is_confirmed=is_timed)
    return replace(tuning, best=best, patched_script=after.time, script_interval=ratio.interval)


def _without_winner(tuning: Tuning, why: str) -> Tuning:
    return replace(
        tuning,
        best=tuning.baseline,
        contributions={},
        contribution_intervals={},
        break_even_step=None,
        code="",
        is_confirmed=False,
        warnings=[*tuning.warnings, f"{why} So that is left out."],
    )


def _budget_too_short(search: Search) -> Failure:
    budget = search.deadline.budget
    needed = max(20, 10 * math.ceil(search.seconds_per_setting), math.ceil(2 * budget))
    return Failure(
        "timeout",
        f"The budget of {budget:g} s ended before a setting was measured. Give it {needed} s or"
        " more.",
    )


def _gains(tuner: Tuner, winner: Trial) -> dict[str, Measurement]:
    """Return what each of the winner's knobs is worth. A lone knob is worth the whole gain."""
    knobs = winner.config.to_dict()
    if len(knobs) == 1 and winner.speedup:
        value = winner.job_speedup or winner.speedup
        return dict.fromkeys(knobs, Measurement(value, winner.job_interval or winner.interval))
    return {name: gain for name, gain in tuner.ablation.gains.items() if name in knobs}


def _note_what_is_missing(tuner: Tuner, winner: Trial, is_confirmed: bool, code: str) -> None:
    """Say which of the winner's last steps an interrupt has cut off."""
    context = tuner.context
    if not is_confirmed:
        context.warnings.append(
            "It ended before the winner was measured afresh, so the gain may be overstated."
        )
    unproven = tuner.ablation.unproven()
    if unproven and len(winner.config.to_dict()) > 1:
        context.notes.append(f"It did not get to try the winner without {', '.join(unproven)}.")
    if not code:
        context.notes.append(
            "No code is given, since there was no time to run it. `code` writes and runs it."
        )
