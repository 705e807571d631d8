"""New imports and process settings follow the environment variables and precede their first use."""

import pytest

from tests.worker.editing.texts import edited, program_of

pytestmark = pytest.mark.quick

ENV = 'os.environ["A"] = "1"'
FIT = "m = Dense(1)\nm.fit(x)\n"


def with_marks(text, **marks):
    """The text without its marked lines, and with the code that each stands for."""
    lines = text.splitlines(keepends=True)
    old = "".join(line for line in lines if not line.strip().startswith("+"))
    for mark, code in marks.items():
        text = text.replace(f"+{mark}", code)
    return old, text


@pytest.mark.parametrize(
    "text",
    [
        '"""Doc."""\nfrom __future__ import annotations\n+IMPORT\nm = load()\n+USE\nm.fit(x)\n',
        '"""Doc."""\n+IMPORT\n+USE\nm.fit(x)\n',
        f"import os\n{ENV}\nimport keras\n+IMPORT\nm = load()\n+USE\nm.fit(x)\n",
        f"import os\nimport keras\n{ENV}\n+IMPORT\nm = load()\n+USE\nm.fit(x)\n",
        "def main():\n  import tensorflow as tf\n  +USE\n  m.fit(x)\n",
        "def other():\n  import tensorflow as tf\n+IMPORT\n+USE\nm.fit(x)\n",
        "+IMPORT\n+USE\nm.fit(x)\nimport tensorflow as tf\n",
        (
            "import tensorflow as tf\ndef main():\n  +IMPORT\n  +USE\n  m.fit(x)\n  import"
            " tensorflow as tf\n"
        ),
        f"import os\ndef main():\n  {ENV}\n  import keras\n  +IMPORT\n  +USE\n  m.fit(x)\n",
        f"import os\ndef main():\n  +IMPORT\n  +USE\n  m.fit(x)\n{ENV}\nimport keras\nmain()\n",
        "try:\n  import tensorflow as tf\nexcept ImportError:\n  raise\n+USE\nm.fit(x)\n",
    ],
)
def test_an_import_is_added_only_where_it_is_missing_and_safe(text):
    old, new = with_marks(text, IMPORT="import tensorflow as tf", USE="tf.use()")
    assert (
        edited(old, lambda program: program.before_fit(f"{program.module('tensorflow')}.use()"))
        == new
    )


@pytest.mark.parametrize(
    ("old", "name", "added"),
    [
        ("import tensorflow as flow\n", "flow", ""),
        ("tf = TfidfVectorizer()\n", "tensorflow", "import tensorflow\n"),
        ("import tensorflow.compat.v1 as tf\n", "tensorflow", "import tensorflow\n"),
    ],
)
def test_a_module_gets_a_name_that_means_nothing_else(old, name, added):
    new = edited(
        f"{old}m.fit(x)\n",
        lambda program: program.before_fit(f"{program.module('tensorflow')}.use()"),
    )
    assert new == f"{old}{added}{name}.use()\nm.fit(x)\n"


def set_threads(program):
    program.first_of_all(f"{program.module('tensorflow', program.top)}.threads()")


@pytest.mark.parametrize(
    "text",
    [
        f"import os\n{ENV}\nfrom tensorflow.keras import Dense\nimport json\n+IMPORT\n+SET\n{FIT}",
        f"import tensorflow as tf\nprint(tf.__version__)\n{ENV}\n+SET\n{FIT}",
        f"import tensorflow as tf\n+SET\nx = tf.ones(3)\nimport keras\n{FIT}",
        (
            f"import os\ndef main():\n  {ENV}\n  import tensorflow as tf\n  +SET\n  m = Dense(1)\n "
            " m.fit(x)\nmain()\n"
        ),
        f"def prepare():\n  {ENV}\n  import keras\nprepare()\n+IMPORT\n+SET\n{FIT}",
        (
            "try:\n  import tf_keras as keras\nexcept ImportError:\n  import"
            f" keras\n+IMPORT\n+SET\n{FIT}"
        ),
        (
            "if __name__ == '__main__':\n  import tensorflow as tf\n  +SET\n  m = Dense(1)\n "
            " m.fit(x)\n"
        ),
        f"import tensorflow as tf\n+SET\nfrom data import x\nimport keras\n{FIT}",
        (
            "import tensorflow as tf\n+SET\ndef load():\n  import keras\n  return tf.ones(3)\nx ="
            f" load()\n{FIT}"
        ),
        (
            f"class T:\n  def run(self):\n    {ENV}\n    import tensorflow as tf\n    +SET\n   "
            " m.fit(x)\nT().run()\n"
        ),
        f"import os\n+IMPORT\n+SET\nfrom data import x\n{FIT}",
    ],
)
def test_settings_precede_the_first_operation(text):
    old, new = with_marks(text, IMPORT="import tensorflow as tf", SET="tf.threads()")
    modules = {"data": "import tensorflow as tf\nx = tf.ones(3)\n"}
    assert edited(old, set_threads, modules=modules) == new


def test_settings_go_into_a_module_that_sets_the_environment_and_starts_tensorflow():
    module = f"import os\n{ENV}\nimport tensorflow as tf\nx = tf.ones(3)\n"
    set_threads(program := program_of(f"from data import x\n{FIT}", modules={"data": module}))
    assert program.text().sources == {
        "/project/data.py": module.replace("x =", "tf.threads()\nx =")
    }
