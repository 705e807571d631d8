"""Which lines apply a Config?"""

from workbench.measure.context import Inquiry
from workbench.measure.options import OnProgress, Question
from workbench.questions.code.record import Code


def code(question: Question, on_progress: OnProgress) -> Code:
    inquiry, text = Inquiry(question, on_progress), ""
    with inquiry.running():
        inquiry.tell("writing the code", 0.3)
        text = inquiry.ask("questions.code.worker")
    return Code(**inquiry.answer(), text=text)
