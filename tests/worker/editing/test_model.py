"""The text of the calls that make, compile and feed a model."""

import keras
import pytest

from tests.worker.editing.texts import SCRIPT, program_of
from workbench.config import Config
from workbench.worker.editing.expressions import constructor, path_to
from workbench.worker.editing.model import Edits, first_statement
from workbench.worker.editing.optimizers import edit_own_optimizer, replace_in_compile

pytestmark = pytest.mark.quick

FIT = "\nm.fit(x)\n"


@pytest.fixture(scope="module")
def model():
    inner = keras.Sequential([keras.layers.Dense(1), keras.layers.Dense(1)])
    return keras.Sequential([inner, keras.layers.Dense(1)])


def edits_of(text, model, **knobs):
    return Edits(program_of(f"import keras\n{text}{FIT}"), model, Config(**knobs))


def text_after(edits):
    return edits.program.text().sources[SCRIPT].removeprefix("import keras\n").removesuffix(FIT)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("a = 1\nm = Dense(1)\nm.compile()", 2),
        ("with a:\n  m = Dense(1)\nm.compile()", 1),
        ("if main:\n  a = 1\n  m = Dense(1)\n  m.compile()", 3),
        ("def f():\n  for a in b:\n    m = Dense(1)\n  m.compile()", 2),
    ],
)
def test_the_statement_that_begins_the_model(text, line):
    _, statement = first_statement(program_of(text + FIT))
    assert statement.lineno == line


def test_a_call_has_only_the_arguments_that_differ_from_their_defaults():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 9, 0.5)
    assert constructor(keras.optimizers.SGD(schedule, momentum=0.5), "k") == (
        "k.optimizers.SGD(learning_rate=k.optimizers.schedules.ExponentialDecay("
        "initial_learning_rate=0.1, decay_steps=9, decay_rate=0.5), momentum=0.5)"
    )


def test_a_layer_is_named_by_its_position(model):
    assert path_to(model, model.layers[0].layers[1]) == ".layers[0].layers[-1]"
    edits = edits_of("m.compile()", model)
    edits.set_on_layer(model.layers[1], "trainable = False")
    edits.set_on_layer(keras.layers.Dense(1, name="lost"), "trainable = False")
    assert edits.program.remarks == ["Do this by hand: on the layer `lost`, set trainable = False."]
    assert text_after(edits) == "m.compile()\nm.layers[-1].trainable = False"


def test_without_a_call_of_compile_a_trained_model_is_traced_again(model):
    edits = edits_of("m = load()", model)
    edits.program.origins.trained = True
    edits.set_compile_argument("jit_compile", True)
    edits.finish()
    assert text_after(edits).endswith("m.jit_compile = True\nm.make_train_function(force=True)")


def doubled(rows: list[int]) -> list[int]:
    result: list[int] = keras.ops.multiply(rows, 2)
    return result


def test_a_function_of_ours_is_written_once_under_a_free_name(model):
    edits = edits_of("doubled = 2", model)
    assert edits.define(doubled) == edits.define(doubled) == "doubled_"
    assert text_after(edits).splitlines()[1:] == [
        "def doubled_(rows):",
        "    result = keras.ops.multiply(rows, 2)",
        "    return result",
    ]


@pytest.mark.parametrize(
    ("text", "knobs", "new"),
    [
        ("m.compile(SGD(0.25))", {"learning_rate": 0.5}, "m.compile(SGD(0.5))"),
        ("o = SGD(R)\nm.compile(o)", {"optimizer": "adam"}, "Adam(learning_rate=R)\nm.compile(o)"),
        ("o = SGD(0.25)\nn.compile(o)\nm.compile(o)", {"learning_rate": 0.5}, None),
        ("m.compile(SGD(0.25))\nm.optimizer.lr.assign(1)", {"learning_rate": 0.5}, None),
        ("m.compile(SGD(0.25))\nm.load_weights(f)", {"learning_rate": 0.5}, None),
        ("m.compile('sgd')", {"learning_rate": 0.5}, None),
    ],
)
def test_an_optimizer_changes_where_it_is_made_if_that_is_enough(model, text, knobs, new):
    edits = edits_of(text, model, **knobs)
    own, wanted = keras.optimizers.SGD(0.25), keras.optimizers.Adam(0.5)
    assert edit_own_optimizer(edits, own, wanted, Config(learning_rate=0.25)) == bool(new)
    if new:
        assert text_after(edits).endswith(new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("m.compile('adam', loss)", "m.compile({}, loss)"),
        ("m.compile(loss=loss)", "m.compile(loss=loss, optimizer={})"),
        ("m.compile(**options)", "m.compile(**dict(options, optimizer={}))"),
        ("m.compile(*given)", None),
    ],
)
def test_compile_gets_another_optimizer(model, old, new):
    edits = edits_of(old, model)
    assert replace_in_compile(edits, keras.optimizers.SGD()) == bool(new)
    if new:
        assert text_after(edits) == new.format("keras.optimizers.SGD()")


class Rows:
    def __init__(self, size):
        self.size = size


@pytest.mark.parametrize(
    ("stored", "new"), [("size", "x = Rows(64)"), ("2 * size", "x = Rows(8)\nx.size = 64")]
)
def test_data_gets_a_value_where_it_is_made_if_it_stores_it_as_given(model, stored, new):
    text = f"class Rows:\n  def __init__(self, size): self.size = {stored}\nx = Rows(8)"
    edits = edits_of(text, model)
    edits.set_on_data(Rows(8), size=64)
    assert text_after(edits).endswith(new)
