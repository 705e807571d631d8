"""What the syntax tree of a loop tells: its header, its variables and the statements around it."""

import ast

import pytest

from workbench.capture.loops import syntax

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("header", "parts"),
    [
        ("a, b in rows", ["rows", "(a, b)", None, None]),
        ("a in tqdm(rows, total=3)", ["rows", "a", None, None]),
        ("i, a in enumerate(tqdm(rows), 1)", ["rows", "a", "i", "1"]),
        ("i, a in tqdm(enumerate(rows, start=n))", ["rows", "a", "i", "n"]),
        ("a in zip(rows, more)", ["zip(rows, more)", "a", None, None]),
        ("pair in enumerate(rows)", None),
        ("i, (j, a) in enumerate(enumerate(rows))", None),
    ],
)
def test_a_header_gives_the_data_the_batch_and_the_counter(header, parts):
    found = syntax.header_of(ast.parse(f"for {header}: pass").body[0])
    assert (found and [part and ast.unparse(part) for part in found]) == parts


@pytest.mark.parametrize(
    ("code", "stored", "loaded", "read_first"),
    [
        ("a = b\nc = a", "a c", "b a", "b"),
        ("a += b", "a", "a b", "a b"),
        ("a.b = c[d] = e", "", "a c d e", "a c d e"),
        ("a = [b * c for b in d]", "a", "c d", "c d"),
        ("def f(a): return a + b", "f", "b", "b"),
        ("import a.b, c as d", "a d", "", ""),
        ("with a as b: c = b\nd = c", "b c d", "a b c", "a"),
        ("if a: b = 1\nc = b", "b c", "a b", "a b"),
        ("if a: b = 1\nelse: b = 2\nc = b", "b c", "a b", "a"),
        ("for a in b: c = a\nd = a", "a c d", "b a", "b a"),
        ("try: a = 1\nexcept E: b = a", "a b", "E a", "a"),
    ],
)
def test_the_variables_that_statements_set_and_read(code, stored, loaded, read_first):
    body = ast.parse(code).body
    assert syntax.stored(body) == stored.split()
    assert syntax.loaded(body) == loaded.split()
    assert syntax.read_first(body) == read_first.split()


def test_the_places_around_a_line_begin_in_its_function():
    tree = ast.parse("for a in b:\n  def f():\n    while c:\n      d; e\n    g")
    places = syntax.places_around(tree, 4, end=(4, 10))
    assert [ast.unparse(place.statement)[:5] for place in places] == ["while", "e"]
    assert list(map(ast.unparse, places[0].later)) == ["g"]
    assert syntax.loops_among(places) == [places[0].statement]


def test_a_function_is_found_by_its_first_decorator():
    tree = ast.parse("@a\n@b\ndef f(): pass\ng = lambda: 0")
    found = [syntax.def_at(tree, line) for line in (1, 2, 3, 4)]
    assert found == [tree.body[0], None, None, None]
