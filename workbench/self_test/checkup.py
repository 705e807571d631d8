"""`Checkup`: what `wb.doctor()` found, as text for a bug report."""

import contextlib
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from workbench.errors import UserError, message_for

Status = Literal["ok", "warning", "FAILED", "not run"]


class CheckupResult(NamedTuple):
    name: str
    status: Status
    message: str


class NotAsExpected(UserError):
    """A test of the doctor's failed. The message gives the cause and the remedy."""


@dataclass(repr=False)
class Checkup:
    """What `wb.doctor()` found.

    It prints, and shows in a notebook, as plain text to paste into a bug report.

    Attributes:
        facts: The versions, the machine and its devices, by name.
        outcomes: For each test its `name`, its `status` ("ok", "warning", "FAILED" or "not run")
            and a `message`.
        ok: Whether no test failed.
        seconds: How long it took.
    """

    facts: dict[str, str] = field(default_factory=dict)
    outcomes: list[CheckupResult] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def ok(self) -> bool:
        return all(outcome.status != "FAILED" for outcome in self.outcomes)

    def __repr__(self) -> str:
        failed = sum(outcome.status == "FAILED" for outcome in self.outcomes)
        verdict = f"{failed} of {len(self.outcomes)} tests failed" if failed else "No test failed"
        lines = ["tf-workbench doctor", ""]
        lines += [_line(name, value) for name, value in self.facts.items()]
        lines.append("")
        for name, status, message in self.outcomes:
            lines.append(_line(status, f"{name}: {message}" if message else name))
        lines += ["", f"{verdict}, in {self.seconds:.0f} s."]
        return "\n".join(lines)


def _line(label: str, text: str) -> str:
    return textwrap.fill(
        text,
        110,
        initial_indent=label.ljust(10),
        subsequent_indent=" " * 10,
        break_on_hyphens=False,
    )


class Examiner:
    """Runs tests, and notes the outcome of each in its `checkup`."""

    def __init__(self, on_test: Callable[[str, int], None]) -> None:
        self.checkup = Checkup()
        self._on_test = on_test

    def note(self, name: str, status: Status, message: str = "") -> None:
        self.checkup.outcomes.append(CheckupResult(name, status, message))

    @contextlib.contextmanager
    def test(self, name: str) -> Iterator[None]:
        """Run the block as a test. An error ends the block, and becomes the outcome."""
        self._on_test(name, len(self.checkup.outcomes))
        try:
            yield
        except Exception as error:  # noqa: BLE001 - the other tests still run
            self.note(name, "FAILED", message_for(error))
        else:
            self.note(name, "ok")


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise NotAsExpected(f"{otherwise} Please report this, with the whole of this text.")


def succeeded(*records: Any) -> None:
    for record in records:
        if record.status == "cancelled":
            raise KeyboardInterrupt
        if record.status != "ok":
            raise NotAsExpected(record.message)
