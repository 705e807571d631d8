"""What is wrong? Watch training for its first fault; if it has none, look for a leak."""

from dataclasses import replace
from statistics import median
from typing import Any

from workbench.config import changed
from workbench.measure.context import Failed, Inquiry
from workbench.measure.options import OnProgress, Question
from workbench.protocol.messages import Leaks, Watch
from workbench.questions.diagnose.record import Diagnosis, Finding
from workbench.runner import memory

_LEAK_ROOM = 3_000_000_000
_LEAST_TRIAL_STEPS, _TRIAL_SECONDS = 100, 6.0
_CLIP = 1.0


def debug(question: Question, on_progress: OnProgress, budget: float, callbacks: bool) -> Diagnosis:
    inquiry = Inquiry(question, on_progress)
    findings: list[Finding] = []
    watch: Watch | None = None
    leaks: Leaks | None = None
    with inquiry.running():
        try:
            watch = _follow(inquiry, "questions.debug.worker.watch", "training under watch", 0.6, budget=budget)
            assert watch
            findings += watch.findings
            if findings and findings[0].kind == "diverging":
                findings[0] = _with_remedies(inquiry, findings[0], watch)
            if not any(finding.severity == "error" for finding in findings):
                room = min(_LEAK_ROOM, memory.spare() // 2)
                leaks = _follow(
                    inquiry, "questions.debug.worker.leaks", "looking for leaks", 1, callbacks=callbacks, room=room
                )
                assert leaks
                findings[:] = sorted([*findings, *leaks.findings], key=lambda finding: finding.severity != "error")
                inquiry.notes += leaks.notes
        except Failed as failed:
            if not failed.failure.finding:
                raise
            findings.insert(0, failed.failure.finding)
    diagnosis = Diagnosis(
        **inquiry.answer(),
        kind="debug",
        findings=findings,
        watched=watch.watched if watch else None,
        memory=leaks.trend if leaks else None,
    )
    object.__setattr__(diagnosis, "_batch", watch and watch.batch)
    return diagnosis


def _follow(inquiry: Inquiry, entry: str, activity: str, until: float, config: Any = None, **options: Any) -> Any:
    """The answer of an entry point that first tells how far it is."""
    start, probe = inquiry.done, inquiry.probe(entry, config, **options)
    inquiry.tell(activity)
    while isinstance(message := probe.receive(), float):
        inquiry.tell(activity, start + (until - start) * message)
        inquiry.stop_if_cancelled()
    probe.worker.close()
    inquiry.tell(activity, until)
    return message


def _with_remedies(inquiry: Inquiry, finding: Finding, watch: Watch) -> Finding:
    """Try lower learning rates until one works, and clipping."""
    examined, steps = inquiry.question.baseline, max(_LEAST_TRIAL_STEPS, 2 * watch.watched.steps)

    def works(**options: Any) -> bool:
        limits = {"budget": _TRIAL_SECONDS, "most_steps": steps, "explains": False}
        tried: Watch = _follow(
            inquiry, "questions.debug.worker.watch", "trying remedies", (inquiry.done + 1) / 2, **limits, **options
        )
        losses = [loss for _, loss in tried.watched.loss]
        faulty = any(found.severity == "error" for found in tried.findings)
        return not faulty and bool(losses) and median(losses[-20:]) <= losses[0] + 0.1 * abs(losses[0])

    words, fix = [], None
    rates = [float(f"{watch.learning_rate / 10**power:.3g}") for power in range(1, 6)] if watch.learning_rate else []
    for rate in rates:
        if works(config=(config := changed(examined, learning_rate=rate))):
            fix = config
            words.append(f"A learning rate of {rate:g} in the place of {watch.learning_rate:g} worked.")
            break
    else:
        words += (
            [f"Learning rates down to {rates[-1]:g} did not help; scale the inputs and the labels."] if rates else []
        )
    clipped = works(clip=_CLIP)
    words.append(f"Clipping with global_clipnorm={_CLIP:g} {'worked' if clipped else 'did not help'}.")
    change = f"keras.optimizers.{finding.name}(..., global_clipnorm={_CLIP})" if clipped else ""
    return replace(finding, message=" ".join([finding.message, *words]), fix=fix, change=change)
