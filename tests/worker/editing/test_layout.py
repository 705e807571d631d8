"""An edit changes what it is about, and leaves the layout around it as it was."""

import subprocess

import pytest

from tests.worker.editing.texts import SCRIPT, block, edited, program_of
from workbench.capture.origins import Origins
from workbench.worker.editing.program import Program

pytestmark = pytest.mark.quick


def set_batch_size(program):
    program.fit[0].set_argument(program.fit[1], "batch_size", 2, "64")


def loop_before_fit(program):
    program.before_fit(f"for w in {program.model}.weights:", "    use(w)")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("m.fit(x, y, 32, 5)", "m.fit(x, y, 64, 5)"),
        ("m.fit(x, y,)", "m.fit(x, y, batch_size=64,)"),
        ("m.fit(x, batch_size = 8, y=y)", "m.fit(x, batch_size = 64, y=y)"),
        ("m.fit(x, epochs=(2  # a, b)\n))", "m.fit(x, epochs=(2  # a, b)\n), batch_size=64)"),
        ("m.fit(x, batch_size=(  # small\n  8\n))", "m.fit(x, batch_size=(  # small\n  64\n))"),
        ("m.fit(\n  x,\n  y,  # labels\n)", "m.fit(\n  x,\n  y,  # labels\n  batch_size=64,\n)"),
        ("m.fit(\n\tx,\n\ty  # labels\n)", "m.fit(\n\tx,\n\ty,  # labels\n\tbatch_size=64\n)"),
        ("m.fit(\n  x,\n  # y,\n)", "m.fit(\n  x,\n  batch_size=64,\n  # y,\n)"),
        ("m \\\n  .fit(x)", "m \\\n  .fit(x, batch_size=64)"),
        ("m.fit(row for row in x)", "m.fit((row for row in x), batch_size=64)"),
        ('print("größe"); m.fit(größe, y, 8)', 'print("größe"); m.fit(größe, y, 64)'),
        ("if go: m.fit(x)  # once", "if go: m.fit(x, batch_size=64)  # once"),
        ("\x0c\nm.fit(x)\n", "\x0c\nm.fit(x, batch_size=64)\n"),
        (
            f"n = {' + '.join(['1'] * 600)}\nm.fit(x, y, 8)",
            f"n = {' + '.join(['1'] * 600)}\nm.fit(x, y, 64)",
        ),
    ],
    ids=lambda text: text[:40],
)
def test_an_argument_is_set_in_the_layout_of_its_call(old, new):
    assert edited(old, set_batch_size) == new


LOOP = "for w in m.weights:\n{0}{1}use(w)\n{0}"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "if go: m.fit(x)  # c\n",
            "if go:\n    " + LOOP.format("    ", "    ") + "m.fit(x)  # c\n",
        ),
        ("a = 1; m.fit(x);", "a = 1\n" + LOOP.format("", "    ") + "m.fit(x);"),
        (
            "def f():\n\treturn m.fit(x)\n",
            "def f():\n\t" + LOOP.format("\t", "\t") + "return m.fit(x)\n",
        ),
        (
            "with a:\n  h = \\\n m.fit(x)\n",
            "with a:\n  " + LOOP.format("  ", "  ") + "h = \\\n m.fit(x)\n",
        ),
        ("a\n\n# Train.\nm.fit(x)\n", "a\n\n" + LOOP.format("", "    ") + "# Train.\nm.fit(x)\n"),
        ("a\r\nm.fit(x)", "a\r\nfor w in m.weights:\r\n    use(w)\r\nm.fit(x)"),
        (
            "# coding: latin-1\nm.fit(x)",
            "# coding: latin-1\n" + LOOP.format("", "    ") + "m.fit(x)",
        ),
        (
            "try: a\nfinally: m.fit(x)\n",
            "try: a\nfinally:\n    " + LOOP.format("    ", "    ") + "m.fit(x)\n",
        ),
        (
            "if a:\n  b\nelif m.fit(x):\n  c\n",
            "if a:\n  b\nelse:\n  " + LOOP.format("  ", "  ") + "if m.fit(x):\n    c\n",
        ),
        (
            "build(  # fresh\n).fit(x)\n",
            "model = build(  # fresh\n)\nfor w in model.weights:\n    use(w)\nmodel.fit(x)\n",
        ),
    ],
)
def test_lines_go_before_fit_wherever_it_stands(old, new):
    assert edited(old, loop_before_fit) == new


def test_lines_that_need_a_comprehensions_variable_are_left_to_the_user():
    loop_before_fit(program := program_of("runs = [m.fit(x) for m in models]\n"))
    patch = program.text()
    assert (patch.needs_a_hand, patch.sources) == (True, {})
    assert "train.py:1 a statement of its own" in patch


def test_a_new_block_indents_statements_and_not_strings():
    def wrap(program):
        source = program.fit[0]
        source.wrap(source.tree.body[1], source.tree.body[3], "with scope:")

    old = 'a; b = f(\n  1)\n# off\nnote = """x\ny"""\nif c:\n  d\n#  e\n  f\nm.fit(x)\n'
    new = (
        'a\nwith scope:\n  b = f(\n    1)\n  # off\n  note = """x\ny"""\n  if c:\n    d\n#  e\n   '
        " f\nm.fit(x)\n"
    )
    assert edited(old, wrap) == new


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("d = (r.map(f)  # one\n  .cache()\n  .batch(2))", "d = (r.map(f)  # one\n  .batch(2))"),
        ("d = (r  # one\n  .cache()  # two\n  .batch(2))", "d = (r  # one\n  # two\n  .batch(2))"),
        ("d = (\n  r.batch(2)  # one\n  .cache()\n)", "d = (\n  r.batch(2)  # one\n)"),
        ("d = r \\\n  .cache() \\\n  .batch(2)", "d = r \\\n  .batch(2)"),
        ("d = r.cache(  # why\n).batch(2)", "# why\nd = r.batch(2)"),
    ],
)
def test_a_method_goes_and_its_comments_stay(old, new):
    def remove(program):
        source, call = next(program.calls_of("cache"))
        source.remove_method(call)

    assert edited(f"{old}\nm.fit(d)", remove) == f"{new}\nm.fit(d)"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("m.fit(a, b, 8, 3, verbose=0)", "head.fit(f(a), epochs=3, verbose=0)"),
        ("m.fit(verbose=0, y=b, x=a or c)", "head.fit(verbose=0, x=f((a or c)))"),
        (
            "m.fit(\n  a,  # rows\n  b,\n  epochs=3,  # few\n)",
            "head.fit(\n  f(a),  # rows\n  epochs=3,  # few\n)",
        ),
        ("m.fit(*data, epochs=3)", "head.fit(f(data[0]), epochs=3)"),
        ("m.fit(*load())", "arguments = load()\nhead.fit(f(arguments[0]))"),
        ("m.fit(**given)", 'head.fit(**dict(given, x=f(given["x"]), y=None))'),
    ],
)
def test_other_data_keeps_the_order_and_form_of_the_arguments(old, new):
    def rewrite(program):
        fit = program.fit_call()
        fit.model = "head"
        fit.set(x=f"f({fit.get('x')})", y=None, batch_size=None)

    assert edited(old, rewrite, given={"x": [], "y": []}) == new


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
def test_the_diff_applies_in_the_files_encoding(tmp_path, encoding):
    old = "m.fit(größe)  # é\r\nprint(1)"
    (path := tmp_path / "train.py").write_bytes(old.encode(encoding))
    site = program_of(old).origins.fit
    origins = Origins({SCRIPT: old}, encodings={SCRIPT: encoding}, script=SCRIPT, fit=site)
    set_batch_size(program := Program(origins, has_labels=False))
    patch = program.text()
    subprocess.run(
        ["patch", "--binary", "--fuzz=0", "-p0"], input=bytes(patch), cwd=tmp_path, check=True
    )
    new = old.replace("größe", "größe, batch_size=64").encode(encoding)
    assert path.read_bytes() == patch.changes[SCRIPT].new == new


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a\n\n# Mix.\nif go:\n  b  # well\nm.fit(x)\n", "a\n\n# Mix.\n# well\nm.fit(x)\n"),
        ("a; b; m.fit(x)\n", "a\nm.fit(x)\n"),
        ("m.fit(x)\nb\n", "m.fit(x)\n"),
    ],
)
def test_a_statement_goes_and_its_comments_stay(old, new):
    assert edited(old, lambda program: program.fit[0].remove(program.fit[0].tree.body[1])) == new


def test_a_target_that_touches_its_keywords_keeps_brackets():
    def rename(program):
        program.fit[0].replace(program.fit[0].tree.body[0].target, "c")

    assert edited("for(a, b)in d: m.fit(x)", rename) == "for(c)in d: m.fit(x)"
    assert edited("for (a, b) in d: m.fit(x)", rename) == "for c in d: m.fit(x)"


def test_a_step_moves_into_a_function_with_its_comments():
    def extract(program):
        source = program.fit[0]
        loop = source.tree.body[0]
        source.move_into_function(
            loop.body[:2], ["def step(a):", "    return b", ""], loop, "b = step(a)"
        )

    old = block('''
        for a in rows:
          # Forward.
          b = f("""x
          y""")
        #  print(b)
          g(b); m.fit(b)
    ''')
    new = block('''
        def step(a):
          # Forward.
          b = f("""x
          y""")
        #  print(b)
          g(b)
          return b

        for a in rows:
          b = step(a)
          m.fit(b)
    ''')
    assert edited(old, extract) == new
