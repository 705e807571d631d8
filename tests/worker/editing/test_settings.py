"""A value changes where it is defined, if that gives what was measured. Else the patch says so."""

import pytest

from tests.worker.editing.texts import SCRIPT, program_of

pytestmark = pytest.mark.quick

PARSER = "p = ArgumentParser()\np.add_argument('-b', '--batch-size', type=int, default=32)\n"
FIT = "\nm.fit(x, y, batch_size={})\n"


def patch_of(text, size=64, steps=None, **options):
    program = program_of(text, **options)
    program.fit[0].set_argument(program.fit[1], "batch_size", 2, str(size), was=32)
    if steps:
        program.set_steps_per_epoch(steps, was=8)
    return program.text()


@pytest.mark.parametrize(
    "text",
    [
        "BATCH = 32" + FIT.format("BATCH"),
        "BATCH: int = 32\nsize = BATCH" + FIT.format("size"),
        "EPOCHS, BATCH = 5, 32" + FIT.format("BATCH"),
        "BATCH = 8\nBATCH = 32" + FIT.format("BATCH") + "BATCH = 4",
        "BATCH = 32\nprint(f'{BATCH} rows')"
        + FIT.format("BATCH")
        + "m.predict(x, batch_size=BATCH)",
        "BATCH = 32\ndef other(BATCH): return BATCH + 1" + FIT.format("BATCH"),
        "cfg = {'batch': 32, 'width': 3}\nDense(cfg['width'])" + FIT.format("cfg['batch']"),
        "cfg = {'train': dict(batch=32)}" + FIT.format("cfg['train'].get('batch', 1)"),
        "cfg = {}" + FIT.format("cfg.get('batch', 32)"),
        "cfg = {}\ncfg['batch'] = 32" + FIT.format("int(cfg['batch'])"),
        "cfg = SimpleNamespace(batch=32)" + FIT.format("cfg.batch"),
        "cfg = SimpleNamespace(batch=32)\nrows.batch(8)" + FIT.format("cfg.batch"),
        "class CFG:\n  batch = 32" + FIT.format("CFG.batch"),
        "@dataclass\nclass C:\n  rate: float = 0.1\n  batch: int = 32\ncfg = C(0.2)"
        + FIT.format("cfg.batch"),
        "@dataclass\nclass C:\n  batch: int = 8\ncfg = C(batch=32)" + FIT.format("cfg.batch"),
        "@dataclass\nclass C:\n  batch: int = field(default=32)" + FIT.format("C().batch"),
        "class A:\n  batch = 32\nclass B(A): pass" + FIT.format("B().batch"),
        PARSER + "args = p.parse_args()" + FIT.format("args.batch_size"),
        PARSER
        + "def read(): return p.parse_args()\ndef main(a): m.fit(x, y, a.batch_size)\nmain(read())",
        PARSER + "args, _ = p.parse_known_args()" + FIT.format("args.batch_size"),
        "flags.DEFINE_integer('batch', 32, 'rows')" + FIT.format("FLAGS.batch"),
        "def train(size=32): m.fit(x, y, size)\ntrain()",
        "def train(size=8): m.fit(x, y, size)\ntrain(size=32)",
        (
            "class T:\n  def __init__(self, n=32): self.n = n\n  def fit(self): self.m.fit(x, y,"
            " self.n)\nT().run()"
        ),
        "options = dict(batch_size=32, epochs=2)\nm.fit(x, y, **options)",
        "options = {'batch_size': 32}\nm.fit(x, y, **{**options, 'epochs': 2})",
        "def train(**options): m.fit(x, y, **options)\ntrain(epochs=2, batch_size=32)",
        "data = (x, y, 32)\nm.fit(*data)",
        "data = (x, y)\nm.fit(*data, 32)",
    ],
)
def test_a_literal_changes_where_it_is_defined(text):
    patch = patch_of(text)
    assert patch.sources == {SCRIPT: text.replace("32", "64")}
    assert patch.startswith("---")  # no remark


@pytest.mark.parametrize(
    ("importing", "name"),
    [
        ("import config", "config.BATCH"),
        ("from config import BATCH as B", "B"),
        ("from config import *", "BATCH"),
    ],
)
def test_a_literal_changes_in_the_users_module(importing, name):
    patch = patch_of(importing + FIT.format(name), modules={"config": "BATCH = 32\n"})
    assert patch.sources == {"/project/config.py": "BATCH = 64\n"}
    assert "--- config.py" in patch


@pytest.mark.parametrize(
    ("before", "name", "remark"),
    [
        ("N = 32\nDense(N)", "N", "`N` is also used at train.py:2"),
        ("N = WIDTH = 32\nDense(WIDTH)", "N", "`N` is also used at train.py:2"),
        ("N = 32\ndef rate(): return 0.01 * N", "N", "`N` is also used at train.py:2"),
        (
            "N = 32\ndef make(n): return rows.batch(n)\nmake(N)",
            "N",
            "`N` is also used at train.py:2",
        ),
        ("c = dict(n=32)\nother(**c)", "c['n']", "`c['n']` is also used at train.py:2"),
        ("c = Namespace(n=32)\nuse(wrapped(c).n)", "c.n", "`c.n` is also used at train.py:2"),
        ("N = 16 * replicas", "N", "`N` is not a literal"),
        ("N = 8\nif big: N = 32", "N", "`N` is set in several places"),
    ],
)
def test_a_name_that_feeds_more_or_is_no_literal_stays_and_that_is_said(before, name, remark):
    patch = patch_of(before + FIT.format(name))
    assert patch.sources == {SCRIPT: before + FIT.format(64)}
    assert remark in patch
    assert not patch.needs_a_hand


def test_options_that_another_call_gets_too_are_overridden_for_this_one():
    text = "o = dict(batch_size=32)\nfirst.fit(x, **o)\nm.fit(x, **o)\n"
    assert patch_of(text).sources[SCRIPT] == text.replace(
        "m.fit(x, **o)", "m.fit(x, **dict(o, batch_size=64))"
    )


@pytest.mark.parametrize(
    ("text", "words", "action"),
    [
        ("cfg = yaml.safe_load(file)" + FIT.format("cfg['batch']"), (), "set `cfg['batch']` to 64"),
        (
            "cfg = json.load(file)" + FIT.format("2 * cfg['half']"),
            (),
            "set `2 * cfg['half']` to 64",
        ),
        ("import os\nN = int(os.environ.get('N', 32))" + FIT.format("N"), (), "set `N` to 64"),
        ("import sys" + FIT.format("int(sys.argv[1])"), ["32"], "set `int(sys.argv[1])` to 64"),
        (
            "cfg = dict(n=32)\ncfg.update(read())" + FIT.format("cfg['n']"),
            (),
            "set `cfg['n']` to 64",
        ),
        ("class C:\n  n: int = 32\nc = C(**read())" + FIT.format("c.n"), (), "set `c.n` to 64"),
        # It ran with 32.
        ("N = 16\nglobals().update(read())" + FIT.format("N"), (), "set `N` to 64"),
        ("def train(n=32): m.fit(x, y, n)\npartial(train, n=32)()", (), "set `n` to 64"),
        ("m.fit(x, **read())", (), "set batch_size to 64 in `**read()`"),
        *(
            (
                PARSER + "a = p.parse_args()" + FIT.format("a.batch_size"),
                words,
                "run the script with --batch-size=64",
            )
            for words in (["--batch-size", "32"], ["--batch=32"], ["-b32"])
        ),
    ],
)
def test_a_value_from_outside_is_left_to_the_user(text, words, action):
    patch = patch_of(text, words=words)
    assert (patch.needs_a_hand, patch.sources) == (True, {})
    assert action in patch


def test_steps_that_are_computed_from_the_batch_size_follow_it_only_if_that_is_exact():
    text = "N = 32\nsteps = len(x) // N\nm.fit(x, y, N, steps_per_epoch=steps)\n"
    assert patch_of(text, 64, steps=4).sources[SCRIPT] == text.replace("32", "64")
    smaller = patch_of(text, 16, steps=16)
    assert smaller.sources[SCRIPT] == text.replace("32", "16").replace("=steps", "=16")
    assert "`steps` is computed" in smaller
    scheduled = text.replace("m.fit", "CosineDecay(0.1, steps)\nm.fit")
    assert (
        patch_of(scheduled, 64, steps=4)
        .sources[SCRIPT]
        .endswith("steps)\nm.fit(x, y, 64, steps_per_epoch=4)\n")
    )


def test_one_name_for_two_settings_changes_only_if_they_agree():
    text = "N = 32\nm.fit(x, batch_size=N, validation_batch_size=N)\n"
    for size, expected in [
        ("64", text.replace("32", "64")),
        ("99", text.replace("=N,", "=64,").replace("=N", "=99")),
    ]:
        program = program_of(text)
        program.fit[0].set_argument(program.fit[1], "batch_size", 2, "64")
        program.fit[0].set_argument(program.fit[1], "validation_batch_size", None, size)
        assert program.text().sources[SCRIPT] == expected


@pytest.mark.parametrize(
    ("more", "changed"), [("", "N = 32"), ("held = Rows(N)\n", "train = Rows(N)")]
)
def test_a_class_that_stores_the_argument_is_no_other_use(more, changed):
    rows = (
        "class Rows:\n  def __init__(self, n): self.n = n\n  def __len__(self): return 99 //"
        " self.n\n"
    )
    text = f"N = 32\n{rows}train = Rows(N)\n{more}m.fit(train)\n"
    program = program_of(text)
    source, call = next(program.calls_of("Rows"))
    source.set_argument(call, "n", 0, "64")
    assert program.text().sources[SCRIPT] == text.replace(
        changed, changed.replace("32", "64").replace("(N", "(64")
    )
