import pytest

from workbench.questions.compress import run


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    """Only the whole table's tests read latencies, and its fixture chooses its own rounds."""
    monkeypatch.setattr(run, "ROUNDS", 1)
