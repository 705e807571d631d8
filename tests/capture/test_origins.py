"""The sources that stand for cells and files."""

import linecache

import pytest

from workbench.capture.origins import register_source


@pytest.mark.quick
def test_a_form_feed_in_a_source_does_not_move_its_later_lines(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<a cell>", ())  # so that it is removed afterwards
    register_source("<a cell>", "a = 1\r\n\x0c\nb = '\u2028'\nc = 3\n")
    assert linecache.getline("<a cell>", 4) == "c = 3\n"
