import pytest

from workbench.questions.debug import run


@pytest.fixture
def short_search_for_leaks(monkeypatch):
    monkeypatch.setattr(run, "_LEAK_SECONDS", (0, 3))
