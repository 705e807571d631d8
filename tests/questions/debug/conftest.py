import pytest

from workbench.questions.debug import run


@pytest.fixture
def short_search_for_leaks(monkeypatch):
    """It ends as soon as it sees no growth."""
    monkeypatch.setattr(run, "_LEAK_SECONDS", (0, 8))
