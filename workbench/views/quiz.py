"""What a class can guess about a result, and which guesses the measurement bears out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Span = tuple[float, float]


@dataclass(frozen=True)
class QuizItem:
    prompt: str
    choices: Sequence[str]
    # Several where the intervals do not tell them apart; none where nothing was decided.
    right: Sequence[str]

    def mark(self, guess: str | None) -> str:
        if not self.right:
            return "The measurement does not tell."
        measured = f"Measured: {' or '.join(self.right)}."
        if guess is None:
            return measured
        return f"✓ {measured}" if guess in self.right else f"✗ {measured} The guess was: {guess}."


def which_range(prompt: str, spans: Mapping[str, Span], measured: Span | None) -> QuizItem:
    right = [
        name
        for name, (low, high) in spans.items()
        if measured and measured[0] <= high and low <= measured[1]
    ]
    return QuizItem(prompt, list(spans), right)


def which_is_best(prompt: str, scores: Mapping[str, Span | None]) -> list[QuizItem]:
    floor = max((span[0] for span in scores.values() if span), default=0)
    right = [name for name, span in scores.items() if span and span[1] >= floor]
    return [QuizItem(prompt, list(scores), right)] if len(scores) > 1 else []
