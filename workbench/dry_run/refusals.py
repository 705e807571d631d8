"""What the user is told when a guard stops their code."""

from workbench.capture.origins import is_users, place, running_lines
from workbench.compat import file_writers
from workbench.sandbox.modes import HOW_TO_ALLOW


def about_to(action: str) -> str:
    """Return a clause such as "train.py:9 would delete /run/log"."""
    in_this_thread = [line for line in file_writers.stack() if is_users(line[0])]
    lines = in_this_thread or running_lines()
    where = place(*lines[-1]) if lines else "your code"
    return f"{where} would {action}"


def refusal_without_view(action: str, why: str) -> str:
    return (
        f"Stopped where {about_to(action)}. There is no private view of your files here ({why}),"
        f" so nothing was changed. {HOW_TO_ALLOW}"
    )


def refusal_after_skipping(action: str) -> str:
    return (
        f"Stopped where {about_to(action)}, since the skipped training has left the model"
        " untrained. Leave skip_earlier out, or move that line behind the training that you want."
    )
