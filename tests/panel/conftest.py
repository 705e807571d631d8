import pytest

from tests.panel.short_runs import ShortRuns


@pytest.fixture
def short_runs(monkeypatch):
    return ShortRuns(monkeypatch.setattr)
