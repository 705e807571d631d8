"""The causes of slow lines. Each edit and most sketches are run beside the original."""

import itertools
import random
import textwrap

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from workbench.questions.timeline.slow_lines import cause_of

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore:the matrix subclass")]

START = """\
import numpy as np
import pandas as pd
rows = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")
table = pd.DataFrame({"a": range(6), "b": rows[:, 0], "c d": list("uvwxyz")})
buffer = np.zeros(3, "int16")
"""


def cause_in(text, called=(), earlier=()):
    """The cause of the line that is marked as slow."""
    numbered = enumerate(text.splitlines(), 1)
    (line,) = (number for number, each in numbered if "# slow" in each)
    return cause_of(text, line, set(called), earlier)


def run(text, **names):
    exec(text, names)
    return names


def assert_same(old, new):
    assert type(old) is type(new)
    if isinstance(old, pd.DataFrame):
        pd.testing.assert_frame_equal(old, new, check_exact=True)
    elif isinstance(old, pd.Series):
        pd.testing.assert_series_equal(old, new, check_exact=True)
    else:
        np.testing.assert_array_equal(old, new, strict=True)


GROWTHS = [
    ("np.empty((0, 3))", "np.append(x, [rows[i]], axis=0)"),
    ("np.empty((3, 0), 'float32')", "np.append(x, rows[i][:, None], 1)"),
    ("[]", "np.append(x, i)"),
    ("rows", "np.append(x, 0.5)"),
    ("np.array([])", "np.append(arr=x, values='é' * i)"),
    ("buffer", "np.append(x, buffer)"),
    ("rows[0]", "np.vstack([x, buffer])"),
    ("rows[0]", "np.vstack((x, np.asmatrix(rows[i])))"),
    ("rows[0]", "np.vstack((rows[i], buffer, x))"),
    ("[]", "np.hstack((x, i, buffer))"),
    ("rows[:2]", "np.dstack([x, rows[:2] * i])"),
    ("rows[0]", "np.column_stack([x, buffer])"),
    ("rows[:1]", "np.concatenate(\n(x,\nrows[i:\ni + 2]), axis=-2)"),
    ("np.zeros(0, 'float32')", "np.r_[x, i / 2]"),
    ("rows[0]", "np.c_[x, buffer]"),
    ("pd.DataFrame()", "pd.concat([x, table.iloc[[i]]])"),
    ("pd.DataFrame(columns=['a'])", "pd.concat([x, table[i:]], ignore_index=True)"),
    ("None", "pd.concat([x, pd.DataFrame([{'a': i, f'n{i % 2}': 1.5}])], axis=0, sort=True)"),
    ("table", "pd.concat([table[:1] if i % 2 else None, x]).reset_index(drop=True)"),
    ("table['a']", "pd.concat((x, pd.Series(buffer, copy=False)))"),
]
LAYOUTS = [
    "x = FIRST\nfor i in range(6):\n\tGROW  # slow\n\tbuffer += 1",
    "x = FIRST\nfor i in range(0):\n\tGROW  # slow",
    "x, y = FIRST, []\nfor i in range(6): y.append('ü'); GROW; buffer += 1  # slow",
    "x = FIRST\nfor j in range(2):\n\tfor i in range(3):\n\t\tGROW  # slow\n\tbuffer += j",
    "for j in range(2):\n\tx = FIRST\n\tfor i in range(3):\n\t\tGROW  # slow\n\tn = np.shape(x)",
    "x = FIRST\ni = 0\nwhile True:\n\ti += 1\n\tif i == 2: continue\n\tif i > 4: break\n"
    "\tGROW  # slow",
    "x = FIRST\nfor i in range(6):\n\tif i % 2:\n\t\tGROW  # slow\n\telse:\n\t\tGROW\nelse: pass",
    "def make(x):\n\tfor i in range(6):\n\t\tGROW  # slow\n\treturn x\nx = make(FIRST)",
    "x = FIRST\nx_parts = 7\nf = lambda x: x\nfor i in range(6):\n\tGROW  # slow\n\t# done\n"
    "def later(): return x",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_collected_list_gives_what_growing_gave(layout):
    chance = random.Random(layout)
    for first, growth in GROWTHS:
        text = START + layout.replace("FIRST", first).replace("GROW", f"x = {growth}")
        text = text.replace("\t", chance.choice(["\t", "  ", "    "])) + chance.choice(["", "\n"])
        newline = chance.choice(["\n", "\r\n"])
        cause = cause_in(text.replace("\n", newline))
        assert "square of the rows" in cause.message
        assert cause.new_text.count("\n") == cause.new_text.count(newline)
        assert "x = " + growth not in cause.new_text
        old = run(text)
        new = run(cause.new_text)
        assert_same(old["x"], new["x"])
        assert old.get("x_parts") == new.get("x_parts")
        assert new.keys() - {"deepcopy"} == old.keys()


def test_the_edit_reads_well_and_goes_around_the_outermost_loop():
    text = textwrap.dedent("""\
        x = numpy.empty((0, 3))
        for a in b:
          for c in a:
            x = numpy.append(x, [c], axis=0)  # slow
        print(x)
        """)
    cause = cause_in(text, {"numpy.append"}, ["import numpy"])
    assert (cause.name, cause.lines) == ("an array grown in a loop", range(4, 5))
    assert cause.new_text == textwrap.dedent("""\
        x = numpy.empty((0, 3))
        x_parts = [x]
        for a in b:
          for c in a:
            x_parts.append(numpy.array([c]))  # slow
        if len(x_parts) > 1:
          x = numpy.concatenate(x_parts, axis=0)
        del x_parts
        print(x)
        """)


GROW = "x = np.append(x, i)  # slow"


@pytest.mark.parametrize(
    "text",
    [
        f"for i in r:\n {GROW}\n print(len(x))",
        f"for i in r:\n {GROW}\n for j in r:\n  x[j] = 0",
        f"while len(x) < 9:\n {GROW}",
        f"for i in r:\n {GROW}\nelse:\n print(x)",
        f"for i in r:\n {GROW}\n x = np.vstack([x, i])",
        f"for i in r:\n {GROW}\n print(eval('x'))",
        f"for i in r:\n {GROW}\n t.query('a in @x')",
        f"for i in r:\n try:\n  {GROW}\n except ValueError: pass",
        f"try:\n for i in r:\n  {GROW}\nexcept KeyboardInterrupt: pass",
        f"for i in r:\n with suppress(ValueError):\n  {GROW}",
        f"def size(): return len(x), [x for x in r]\nfor i in r:\n {GROW}\n size()",
        f"r = (len(x) for _ in s)\nfor i in r:\n {GROW}",
        f"def f():\n global x\n for i in r:\n  {GROW}",
        f"def f(i):\n global x\n {GROW}",
        f"def f(x):\n g = lambda: x\n for i in r:\n  {GROW}\n  g()",
        "for i in r:\n x = np.append(x, x[-1] + i)  # slow",
        "for i in r:\n x = np.append(x, i)[-5:]  # slow",
        "for i in r:\n x = y = np.append(x, i)  # slow",
        "for i in r:\n x = np.append(x, i, axis=i)  # slow",
        "for i in r:\n x = i if x is None else np.vstack([x, i])  # slow",
        "for i in r:\n x = np.hstack([i, x, i])  # slow",
        "for i in r:\n x = np.hstack([x, *i])  # slow",
        "for i in r:\n x = np.r_['0,2', x, i]  # slow",
        "for i in r:\n x = pd.concat([x, i], axis=1)  # slow",
        "for i in r:\n x = pd.concat([x, i]).drop_duplicates()  # slow",
        "deepcopy = 1\nfor i in r:\n x = pd.concat([x, i])  # slow",
        "for i in r:\n x = tf.concat([x, i], 0)  # slow",
        "from numpy import vstack\nfor i in r:\n x = vstack([x, i])  # slow",
        "def add(self, i):\n self.x = np.append(self.x, i)  # slow",
        "for i in r:\n x.loc[len(x)] = [i, 1]  # slow",
        "for i in r:\n x = x._append({'a': i}, ignore_index=True)  # slow",
    ],
)
def test_growth_is_named_but_not_edited_where_the_result_could_change(text):
    cause = cause_in(text)
    assert cause.name.endswith("grown in a loop")
    assert "x_parts" in cause.sketch or "x_rows" in cause.sketch
    assert cause.new_text is None


def test_a_function_in_an_earlier_cell_may_read_the_array():
    text = f"for i in r:\n {GROW}\n report()"
    assert cause_in(text, earlier=["def report(): print(1)"]).new_text
    assert not cause_in(text, earlier=["\n\n\n\ndef report(): print(x)"]).new_text


@pytest.mark.parametrize(
    ("text", "called"),
    [
        ("x = np.append(x, i)  # slow", []),
        ("for i in r:\n y = np.append(x, i)  # slow", []),
        (f"for i in r:\n x = f(i)\n {GROW}", []),
        (f"for i in r:\n x, y = f(i)\n {GROW}", []),
        ("for i in r:\n x.append(i)  # slow", []),
        ("for i, row in t.iterrows():\n forest.predict(row)  # slow", ["sklearn.Forest.predict"]),
        ("for i, row in t.iterrows():\n pass\nf()  # slow", []),
        ("t.apply(np.mean)  # slow", ["pandas.DataFrame.apply"]),
        ("t.a.apply(lambda text: stem(text))  # slow", ["pandas.Series.apply"]),
        ("for i in r:\n t.loc[t.a == i]  # slow", ["pandas._LocationIndexer.__getitem__"]),
        ("for i in r:\n t.iloc[0]  # slow", []),
        ("x = np.load('all.npy')  # slow", ["numpy.load"]),
        ("for row in np.load('all.npy'):  # slow\n pass", ["numpy.load"]),
        ("for p in r:\n a = cv2.imread(p)\n forest.fit(a)  # slow", ["sklearn.Forest.fit"]),
        ("def f(p):\n return cv2.imread(p)  # slow\npool.map(f, r)", []),
        ("# slow", []),
    ],
)
def test_other_slow_lines_get_no_cause(text, called):
    assert cause_in(text, called) is None


@pytest.mark.parametrize(("column", "rows"), [("b", "itertuples"), ("c d", "to_dict")])
def test_each_line_of_a_loop_over_iterrows_has_the_same_cause(column, rows):
    loop = (
        f"for i, row in table.iterrows():\n    v = row['a']\n    x.append((i, v, row['{column}']))"
    )
    (cause,) = {cause_of(loop, line, {"pandas.Series.__getitem__"}) for line in (1, 2, 3)}
    assert (cause.name, cause.lines, cause.new_text) == ("a loop over iterrows", range(1, 4), None)
    assert rows in cause.sketch
    assert run(START + cause.sketch, x=[])["x"] == run(START + loop, x=[])["x"]


@pytest.mark.parametrize(
    ("text", "faster"),
    [
        ("x = [r.a for _, r in table.iterrows()]  # slow", "itertuples"),
        ("x = [(r.a, r.get('e')) for _, r in table.iterrows()]  # slow", "to_dict"),
        ("x = table.apply(lambda r: (r.a + 1) * 2, axis=1)  # slow", "(table['a'] + 1) * 2"),
        (
            "x = table.apply(lambda r: 1 if r['a'] > 1 and not r['b'] > 0 else max(r.a, 3), 1)"
            "  # slow",
            "np.where(",
        ),
        ("x = table.apply(lambda r: r['c d'].upper(), axis='columns')  # slow", "to_dict"),
        ("x = table.a.apply(lambda v: abs(v - 3))  # slow", "np.abs(table.a - 3)"),
        (
            "def f(r):\n if r.a > 3:  # slow\n  return 2\n return r.a\nx = table.apply(f, axis=1)",
            "np.where(table['a'] > 3, 2, table['a'])",
        ),
    ],
)
def test_the_sketch_for_rows_computes_the_same(text, faster):
    cause = cause_in(text, {"pandas.Series.apply"})
    assert faster in cause.sketch
    assert list(run(START + cause.sketch)["x"]) == list(run(START + text)["x"])


def test_a_row_that_is_read_by_position_is_offered_as_an_array():
    cause = cause_in("for n, (i, row) in enumerate(table.iterrows()):\n row.iloc[:-1]  # slow")
    assert list(run(START + cause.sketch)["row"]) == list(run(START)["table"].iloc[-1])


@pytest.mark.parametrize("access", ["table.iloc[i]['b']", "table.loc[i, 'b']", "table.iat[i, 1]"])
def test_the_sketch_for_an_index_reads_the_same_value(access):
    cause = cause_in(f"for i in r:\n x.append({access})  # slow")
    assert cause.name == "a table indexed row by row"
    once, each_round = cause.sketch.split("\n")
    names = run(START + once, i=4)
    assert eval(each_round, names) == eval(access, names)


@pytest.mark.parametrize(
    "text",
    [
        "x = [np.array(Image.open(p)) for p in paths]  # slow",
        "x = list(map(lambda p: np.array(Image.open(p)), paths))  # slow",
        "for p in paths:\n x.append(np.array(Image.open(p)))  # slow",
        "for i, p in enumerate(paths):\n name = str(p)\n image = Image.open(name)\n"
        " image = image.resize((2, 2))  # slow\n x.append(np.array(image))",
        "for p in paths:\n with Image.open(p) as image:\n  x.append(np.array(image))  # slow",
        "def read(p):\n return np.array(Image.open(p))  # slow\nfor p in paths:\n x += [read(p)]",
        "def read(p):\n return np.array(Image.open(p))  # slow\nx = list(map(read, paths))",
    ],
)
def test_the_sketch_for_files_decodes_the_same(text, tmp_path):
    paths = [tmp_path / f"{shade}.png" for shade in range(3)]
    for shade, path in enumerate(paths):
        Image.new("L", (4, 4), shade).save(path)
    cause = cause_in(text, {"PIL.Image.resize"}, ["from PIL import Image"])
    assert cause.name == "files decoded one by one"
    names = run(text, np=np, Image=Image, paths=paths, x=[])
    assert_same(np.array(names["x"]), np.array(run(cause.sketch, **names)["decoded"]))


def test_the_decoders_of_each_library_are_known_by_their_syntax():
    decoders = ["cv2.imread", "io.imread", "keras.utils.load_img", "rosa.load", "np.load"]
    loops = ["for p in r:\n a = {}(p)  # slow", "while r:\n a = {}(r.pop())  # slow"]
    for decoder, loop in itertools.product(decoders, loops):
        cause = cause_in(loop.format(decoder), earlier=["import librosa as rosa"])
        assert f"`{decoder}` reads the files one by one" in cause.message
