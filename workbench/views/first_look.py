"""What the panel's first look found, for the panel and for reports."""

from matplotlib.figure import Figure

from workbench.results.first_look import FirstLook
from workbench.views import canvas, findings
from workbench.views.frame import finding_frame
from workbench.views.section import Section
from workbench.views.view import answer_view

_TITLE = "Before you tune"
_METHOD = (
    "The model's graph and its first batches were examined for faults that show without any"
    " training."
)


def _failure(look: FirstLook) -> str:
    return (
        "The first look for faults failed, so nothing says that this model can learn."
        f" {look.message}"
    )


def line(look: FirstLook) -> str:
    """Return the one line that the panel shows of a look that is not clean."""
    if not look.findings:
        return _failure(look)
    fault = look.findings[0].message.partition(". ")[0].rstrip(".")
    return f"{_TITLE}: {fault}. The Debug tab tries the remedy."


def section(look: FirstLook) -> Section:
    found = ", ".join(findings.TITLES[finding.kind] for finding in look.findings)
    sentence = f"Found {found}." if found else _failure(look)
    return Section(_TITLE, sentence, findings=look.findings, method=_METHOD)


def figure(_: FirstLook) -> Figure:
    drawn, axes = canvas.picture(1, "a")
    canvas.empty_plot(axes["a"], _TITLE, "Nothing was trained.")
    return drawn


VIEW = answer_view(section, figure, lambda look: finding_frame(look.findings))
