"""Which lines apply a Config?"""

from workbench.analysis.inquiry import Inquiry
from workbench.analysis.question import OnProgress, Question
from workbench.records.code import Code


def code(question: Question, on_progress: OnProgress) -> Code:
    inquiry, text = Inquiry(question, on_progress), ""
    with inquiry.running():
        inquiry.tell("writing the code", 0.3)
        text = inquiry.ask("code.write")
    return Code(**inquiry.answer(), text=text)
