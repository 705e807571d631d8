import pytest

from workbench.questions.remedies import run


@pytest.fixture(autouse=True)
def no_close_calls(monkeypatch):
    monkeypatch.setattr(run, "_PATIENCE", 0)
