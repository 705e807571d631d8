"""An exception as one or two sentences: the cause, the place and the remedy."""

import re
import sysconfig
import traceback
from pathlib import Path

import keras
import tensorflow as tf

from workbench.capture.blame import place
from workbench.config import Config
from workbench.errors import WorkloadError
from workbench.records.messages import Failure

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    str(_PACKAGE / "worker"),
    str(_PACKAGE / "capture"),
    str(_PACKAGE / "runner"),
)
_NOISE = re.compile(r"\x1b\[[\d;]*m|\{\{\w+ [^}]*\}\}|\[\[.*?\]\]|\[Op:\w+\].*")


def failure(error: BaseException, config: Config) -> Failure:
    if isinstance(error, WorkloadError):
        return Failure("failed", str(error))
    if isinstance(error, tf.errors.ResourceExhaustedError | MemoryError):
        return Failure("out_of_memory", f"Out of memory: {cause(error)} Try a smaller batch_size.")
    return Failure("failed", f"{located(error)} {_remedy(str(error), config)}")


def located(error: BaseException) -> str:
    """The cause, after the innermost layer and line of the user's that were running."""
    layer = line = None
    for frame, number in traceback.walk_tb(error.__traceback__):
        if isinstance(owner := frame.f_locals.get("self"), keras.layers.Layer) and not isinstance(owner, keras.Model):
            layer = vars(owner).get("name")
        if _is_users(frame.f_code.co_filename):
            line = place(frame.f_code.co_filename, number)
    # An error in a pipeline's function arrives as text.
    for file, digits in re.findall(r'File "([^"]+)", line (\d+)', str(error)):
        if _is_users(file):
            line = place(file, int(digits))
    where = f"In the layer `{layer}`" + (f" ({line})" if line else "") if layer else f"At {line}" if line else ""
    return f"{where}: {cause(error)}" if where else cause(error)


def _is_users(file: str) -> bool:
    return not (file.startswith((*_LIBRARIES, "<frozen", "<string")) or "site-packages" in file or "autograph" in file)


def cause(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"the code called sys.exit({error.code!r})."
    text = str(error.message if isinstance(error, tf.errors.OpError) else error)
    text = re.split(r"Arguments received by|=== Source Location|The op is created at", text)[0]
    lines = [_NOISE.sub("", line).rstrip() for line in text.splitlines()]
    skipped = ("Exception encountered", "Graph execution", "Detected at", "Traceback", "in user code", "File ")
    if lines and lines[0].startswith("in user code"):
        lines = [next((line.strip() for line in lines if re.match(r" {4}\w+(Error|Exception):", line)), "")]
    kept = [line.strip() for line in lines if line.strip() and not line.strip().startswith(skipped)]
    said = " ".join(next(([line] for line in lines if line in kept), kept[:1]))
    said = re.sub(r"^Error in user-defined function passed to \S+ transformation with iterator: \S+ ", "", said)
    said = re.sub(r"\s+Label values:.*", "", said)[:400].rstrip(" .:")
    named = isinstance(error, tf.errors.OpError) or re.match(r"\w+(Error|Exception):", said)
    return f"{said}." if named else f"{type(error).__name__}: {said}".rstrip(": ") + "."


def _remedy(text: str, config: Config) -> str:
    if (config.precision or "").startswith("mixed") and re.search(r"float16|half", text):
        return "Under mixed precision, cast constants to the layer's compute_dtype."
    if config.xla and re.search(r"XLA|tf2xla", text):
        return "XLA cannot compile this step: leave xla off."
    if "outside the valid range" in text:
        return "Number the classes from 0, and give the model one output for each."
    if knobs := config.to_dict():
        return f"Unless the code as written fails too, try without {' or '.join(knobs)}."
    return "Mend this, and make a new Workbench."
