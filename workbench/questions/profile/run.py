"""Where does the profiler see the time go?"""

from pathlib import Path
from typing import Any

from workbench.measure.context import Inquiry
from workbench.measure.options import OnProgress, Question
from workbench.questions.profile.record import Profile


def profile(question: Question, on_progress: OnProgress, logdir: Path | None) -> Profile:
    inquiry = Inquiry(question, on_progress)
    fields: dict[str, Any] = {}
    with inquiry.running():
        inquiry.tell("profiling", 0.1)
        for learnt in inquiry.probe("questions.profile.worker.profiling", logdir=logdir).messages():
            inquiry.notes += learnt.pop("notes", [])
            fields |= learnt
            inquiry.tell("reading the trace", 0.8)
    return Profile(**inquiry.answer(), **fields, logdir=str(logdir) if logdir and fields else None)
