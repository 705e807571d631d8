"""`Cause`: why some lines of Python are slow, and what to write instead."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cause:
    name: str  # such as "an array grown in a loop"
    lines: range  # the numbers of the lines whose time belongs to it
    message: str
    sketch: str  # code in the user's own names, which has not been run
    new_text: str | None = None  # the whole edited text, if the edit keeps the results
