"""What people read in the place of a finding's kind."""

from dataclasses import replace

from workbench.results.finding import Finding
from workbench.results.finding_kinds import finding_kinds

TITLES = {name: kind.title for name, kind in finding_kinds().items()}
_SEVERITIES = {"info": "Note", "warning": "Warning", "error": "Error"}
_SKETCH = "# A sketch to adapt, which was not run:"


def as_shown(findings: list[Finding]) -> list[Finding]:
    """Return the findings, with a warning above each change that is no checked patch."""
    shown = []
    for finding in findings:
        if finding.change and not finding.is_checked:
            finding = replace(finding, change=f"{_SKETCH}\n{finding.change}")
        shown.append(finding)
    return shown


def heading(finding: Finding) -> str:
    title = f"{_SEVERITIES[finding.severity]}: {TITLES[finding.kind]}"
    return f"{title} · {finding.place}" if finding.place else title


def right_answers(findings: list[Finding], choices: list[str]) -> list[str]:
    """Return those of a quiz's choices that the findings make right."""
    answers = []
    for finding in findings:
        kind = finding_kinds()[finding.kind]
        if finding.fix or kind.answers_without_fix is None:
            answers.append(kind.quiz_answer)
        else:
            answers.append(kind.answers_without_fix.get(finding.name, ""))
    return [answer for answer in answers if answer in choices]
