"""The code that the knobs on calls write, given what a dry run has seen of a call."""

import ast
import inspect
from collections import Counter

import keras
import pytest

from workbench.capture.origins import Origins, Site
from workbench.config import Config
from workbench.dry_run.record import ON_BATCH, CallSite, DryRunRecord
from workbench.worker.call_knobs.writing import ProgramWithoutFit, write_calls

pytestmark = pytest.mark.quick
FILE = "/scripts/train.py"


def patch_for(text, config=None, **seen):
    """Every call of Keras in the text is taken to have run 20 times on one row."""
    survey = DryRunRecord()
    for node in ast.walk(ast.parse(text)):
        kind = getattr(getattr(node, "func", None), "attr", None)
        if kind in ON_BATCH:
            parameters = tuple(inspect.signature(getattr(keras.Model, kind)).parameters)[1:]
            facts = {
                "first_input": "",
                "conversions": {},
                "resets_metrics": True,
                "one_batch_calls": 20,
                "rows": Counter({1: 20}),
                "batch_sizes": {None},
            }
            site = Site(FILE, node.lineno, (node.end_lineno, node.end_col_offset))
            survey.sites[site] = CallSite(kind, parameters, **facts | seen)
    program = ProgramWithoutFit(Origins(sources={FILE: f"{text}\n"}, script=FILE))
    write_calls(program, config or Config(direct_calls=True), survey)
    return program.text()


VARYING = {"rows": Counter({1: 10, 2: 10})}
REWRITTEN = {
    "two in a line": (
        "a = m.predict(n.predict(x, 8), verbose=0)",
        "a = m.predict_on_batch(n.predict_on_batch(x))",
        {},
    ),
    "layout": (
        "a = m.predict(\n    x,  # one\n    verbose=0,\n)",
        "a = m.predict_on_batch(\n    x,  # one\n)",
        {},
    ),
    "positional weights": (
        "a = m.evaluate(x[None], y, None, 0, w, return_dict=True)",
        "a = m.test_on_batch(x[None], y, sample_weight=w, return_dict=True)",
        {},
    ),
    "own length": ("m.fit(x, y, batch_size=len(x))", "m.train_on_batch(x, y)", {}),
    "slice": (
        "m.fit(x[i : i + n], y, batch_size=n)",
        "m.train_on_batch(x[i : i + n], y)",
        VARYING,
    ),
    "may grow": (
        "m.fit(x, y, epochs=n)",
        "if len(x) <= 32 and n == 1:\n    m.train_on_batch(x, y)\nelse:\n    m.fit(x, y, epochs=n)",
        {},
    ),
    "drawn once": (
        "a = -m.predict(draw())",
        "a = -(m.predict_on_batch(inputs) if len(inputs := draw()) <= 32 else m.predict(inputs))",
        VARYING,
    ),
    "several inputs": (
        "a = m.predict(x)",
        "a = m.predict_on_batch(x) if len(x['age']) <= 32 else m.predict(x)",
        VARYING | {"first_input": "['age']"},
    ),
    "loss": (
        'a = m.fit(x.reshape(1, -1), y).history["loss"][0]',
        'a = m.train_on_batch(x.reshape(1, -1), y, return_dict=True)["loss"]',
        {},
    ),
    "table": (
        "a = m.predict(row)",
        "a = m.predict_on_batch(row.to_numpy())",
        {"conversions": {"x": ".to_numpy()"}},
    ),
    "any library": (
        "for m in ms:\n    a = m.predict(x)",
        'for m in ms:\n    a = m.predict_on_batch(x) if hasattr(m, "predict_on_batch") else'
        " m.predict(x)",
        {"is_in_cut_loop": True},
    ),
}
LEFT = {
    "seldom": ("m.predict(x)", "saw no predict", {"one_batch_calls": 2, "rows": Counter({1: 2})}),
    "options": ("m.predict(x, **options)", "hides its arguments", {}),
    "callbacks later": ("m.fit(x, y, callbacks=mine)", "`callbacks` is computed", {}),
    "history": ("h = m.fit(x, y)\nplot(h)", "needs the History", {}),
    "model's history": ("m.fit(x, y)\nprint(m.history)", "the model's `history`", {}),
    "running mean": ("a = m.evaluate(x, y)", "a mean over all", {"resets_metrics": False}),
    "two batches": (
        "m.predict(x)",
        "predict_batch_size=64 would make them one",
        {"one_batch_calls": 0, "is_ever_on_more": True, "rows": Counter({64: 20})},
    ),
}


@pytest.mark.parametrize("case", REWRITTEN)
def test_a_call_on_one_batch_is_rewritten(case):
    old, new, seen = REWRITTEN[case]
    assert patch_for(old, **seen).sources == {FILE: f"{new}\n"}


@pytest.mark.parametrize("case", LEFT)
def test_a_call_is_left_with_the_reason(case):
    text, reason, seen = LEFT[case]
    patch = patch_for(text, **seen)
    assert (patch.sources, reason in patch) == ({}, True), patch


def test_a_larger_batch_is_set_in_the_call_and_may_make_it_direct():
    text = "size = 16\na = m.predict(x, size)"
    seen = {
        "one_batch_calls": 0,
        "is_ever_on_more": True,
        "rows": Counter({64: 20}),
        "batch_sizes": {16},
    }

    def written(**knobs):
        return patch_for(text, Config(**knobs), **seen).sources.get(FILE)

    assert written(predict_batch_size=64) == "size = 16\na = m.predict(x, 64)\n"
    assert written(predict_batch_size=8) is None
    direct = written(predict_batch_size=64, direct_calls=True)
    assert direct == "size = 16\na = m.predict_on_batch(x)\n"
