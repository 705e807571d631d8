import pytest

import workbench as wb
from tests import helpers
from tests.helpers import case, line_of
from tests.questions.debug.entry_points import findings, watched


# Under XLA nothing raises, as on a GPU.
@pytest.mark.parametrize("config", [None, wb.Config(xla=True)])
def test_label_out_of_range(config):
    with case("label_out_of_range") as bench:
        (finding,) = bench.debug(config).findings
    assert finding.kind == "label_range"
    assert "Labels reach 4, and the model has 4 outputs" in finding.message


@pytest.mark.quick
def test_float32_constant_reads_the_same_in_compare():
    with case("float32_constant") as bench:
        (finding,) = bench.debug(config := wb.Config(precision="bf16")).findings
        tried = ' With precision="float32" it trained for 100 steps.'
        assert helpers.burst(bench, **config.to_dict()).message + tried == finding.message
    assert (finding.kind, finding.name, "tf.add" in line_of(finding)) == (
        "dtype_mismatch",
        "offset",
        True,
    )
    assert "Traceback" in finding.details


def layer(*call):
    body = "\n        ".join(call)
    return (
        "class Own(layers.Layer):\n    def call(self, a):\n       "
        f" {body}\nsmall(Own(name='own')).fit(x, y)"
    )


IDS = (
    "ids = np.arange(256)[:, None] % 12\nsmall(layers.Embedding(10, 2, name='words'),"
    " layers.Flatten())"
)
ERRORS = {
    "columns": ("small().fit(x[:, :3], y)", "shape_mismatch", "layers.Dense(8)", ["4", "3"]),
    "one-hot": (
        (
            "m = small(); m.compile('sgd', 'categorical_crossentropy'); m.fit(x,"
            " np.eye(3)[y.astype(int)])"
        ),
        "shape_mismatch",
        "compile",
        ["3", "sparse"],
    ),
    "last batch": (
        layer("return tf.reshape(a, [32, 4])").replace("fit(x, y)", "fit(x[:40], y[:40])"),
        "shape_mismatch",
        "tf.reshape",
        ["`own`", "128", "batch 1"],
    ),
    "ragged examples": (
        (
            "small(keras.Input((None,)), layers.Lambda(lambda a: a[:, :1], (1,))).fit("
            "tf.data.Dataset.range(1, 9).map(lambda n: (tf.ones([n]), 0.0)).batch(4))"
        ),
        "shape_mismatch",
        "fit(",
        ["padded_batch"],
    ),
    "integers": (
        layer("return a * tf.range(4)"),
        "dtype_mismatch",
        "tf.range",
        ["int32", "float32"],
    ),
    "binary labels": (
        "small().fit(x, y + 1)",
        "label_range",
        "fit",
        ["reach 2", "between 0 and 1"],
    ),
    "ids": (
        f"{IDS}.fit(ids, y, shuffle=False)",
        "graph_error",
        "Embedding",
        ["Ids reach 11", "row 10", "input_dim=12"],
    ),
    "python if": (
        layer("if tf.reduce_sum(a) > 0:", "    return a", "return -a"),
        "graph_error",
        "if tf",
        ["keras.ops.where"],
    ),
    "variable": (
        layer("return a * tf.Variable(1.0)"),
        "graph_error",
        "tf.Variable",
        ["__init__ or build"],
    ),
    "numpy": (layer("return tf.constant(a.numpy())"), "graph_error", ".numpy()", ["keras.ops"]),
    "no gradient": (
        (
            "m = small()\ndef errors(a, b):\n    return tf.square(a - tf.round(b[:, 0]))\n"
            "m.compile('sgd', errors); m.fit(x, y)"
        ),
        "graph_error",
        "tf.round",
        ["No gradient reaches", "Round"],
    ),
    "in a map": (
        (
            "def read(a):\n    return {}[int(a[0] > 2)]\nsmall().fit(rows.map(lambda a, b:"
            " (tf.ensure_shape(tf.numpy_function(read, [a], tf.float32), [4]), b)).batch(8))"
        ),
        "graph_error",
        "return {}",
        ["KeyError"],
    ),
}


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_is_one_sentence_with_the_users_line(take, name):
    body, kind, line, words = ERRORS[name]
    (finding,) = take(body).debug().findings
    assert (finding.kind, finding.severity, line in line_of(finding)) == (kind, "error", True), (
        finding
    )
    assert [word for word in words if word not in finding.message] == [], finding.message
    assert "\n" not in finding.message
    assert len(finding.message) < 600


def test_an_operation_that_xla_lacks(take):
    bench = take(layer("return a + tf.strings.to_number(tf.as_string(a))"))
    (finding,) = bench.debug(wb.Config(xla=True)).findings
    assert (finding.kind, finding.fix, "as_string" in line_of(finding)) == (
        "graph_error",
        wb.Config(xla=False),
        True,
    )
    assert "XLA has no operation" in finding.message


def test_a_layer_cut_off_from_the_gradient_is_a_warning(take):
    bench = take(
        'small(keras.Input((4,)), layers.Dense(4, name="early"), layers.Lambda(tf.round,'
        ' name="cut")).fit(x, y)'
    )
    (finding,) = findings(watched(bench))
    assert (finding.severity, finding.name, "`early`" in finding.message) == (
        "warning",
        "cut",
        True,
    )


@pytest.mark.quick
def test_a_crash_is_a_result(take):
    diagnosis = take(layer("os.abort()")).debug()
    assert (diagnosis.status, diagnosis.findings, "crashed" in str(diagnosis)) == (
        "failed",
        [],
        True,
    )


@pytest.mark.parametrize("config", [None, wb.Config(xla=False)])
def test_strings_under_the_users_own_xla(config):
    with helpers.case("strings_under_xla") as bench:
        (finding,) = bench.debug(config).findings
        failed = helpers.burst(bench)
    assert (finding.kind, finding.name, finding.fix) == ("graph_error", "encode", None)
    assert "jit_compile=True" in helpers.line_of(finding)
    for message in (finding.message, failed.message):
        assert "no type for strings. Your own jit_compile=True on `encode`" in message


def test_a_fix_is_offered_only_if_it_trains(take):
    body = """
        calls = iter(range(10**6))
        class Odd(layers.Layer):
            def call(self, x):
                return tf.ensure_shape(tf.numpy_function(lambda v: {}, [x], tf.float32), x.shape)
            def compute_output_shape(self, shape):
                return shape
        small(keras.Input((4,)), Odd(), jit_compile=True).fit(x, y)
    """
    (works,) = take(body.format("v")).debug().findings
    assert (works.fix, "With xla=False it trained for 8 steps" in works.message) == (
        wb.Config(xla=False),
        True,
    )
    (fails,) = take(body.format("v if next(calls) < 5 else 1 // 0")).debug().findings
    assert (
        fails.fix,
        "With xla=False it fails too" in fails.message,
        "by zero" in fails.message,
    ) == (None, True, True)
