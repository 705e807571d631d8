"""Turn an exception into a finding: the cause, the place and the remedy, in one or two sentences."""

import re
import traceback
from typing import Any

import tensorflow as tf

from workbench.capture.faults import is_internal as is_internal
from workbench.capture.origins import (
    Origins,
    definition,
    is_users,
    layer_location,
    line_of,
    name_of,
    place,
    position,
)
from workbench.compat import tensorflow_private, versions
from workbench.compat.interfaces import LayerLike
from workbench.compat.libraries import is_a
from workbench.config import Config, changed
from workbench.config.replication import IN_PROCESSES
from workbench.config.schemes import DISAGREE, DISAGREE_CODE
from workbench.errors import UserError, details_of, internal_message
from workbench.protocol.messages import Failure
from workbench.protocol.out_of_memory import ADVICE, full_gpu
from workbench.results.finding import Finding, FindingKind

# An attribute of each tf.function that a knob has made of the user's step.
BY_A_KNOB = "is_by_a_knob"
_FROM_A_PEER = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.DeadlineExceededError)
_NOISE = re.compile(r"\x1b\[[\d;]*m|\{\{\w+ [^}]*\}\}|\[\[.*?\]\]|\[Op:\w+\].*")
_OF_KERAS_2 = r"Exception encountered when calling layer .*\s+"
_XLA_LACKS = re.compile(r"unsupported operations when trying to compile graph .*? on \w+: (\w+)")
# The first that matches an error's text gives its kind and its remedy.
_KNOWN: tuple[tuple[str, FindingKind, str], ...] = (
    (
        r"outside the valid range",
        "label_range",
        "Number the classes from 0, and give the model one output for each.",
    ),
    (
        r"indices\[[\d,]*\] = -?\d+ is not in",
        "graph_error",
        "Give the Embedding an input_dim above the largest id.",
    ),
    (
        r"as a Python `?bool|[Ii]terating over a symbolic|cannot be interpreted as an integer",
        "graph_error",
        (
            "Python cannot branch or loop on a tensor in a traced step: use keras.ops.where, cond"
            " or fori_loop."
        ),
    ),
    (
        r"singleton tf.Variables|variables on a non-first call|cannot add new elements of state",
        "graph_error",
        "Make variables and layers once, in __init__ or build, and not in call or train_step.",
    ),
    (
        r"has no attribute 'numpy'|convert a symbolic tf.Tensor",
        "graph_error",
        "A traced tensor has no value yet: use keras.ops in the place of NumPy.",
    ),
    (
        r"No gradients provided",
        "graph_error",
        "Compute the loss from the model's output, by differentiable operations.",
    ),
    (
        r"does not match type|expected to be a \w+ tensor|requested dtype|[Ii]ncompatible type|same"
        r" dtype|Cast \w+ to"
        r"|has DataType|of dtype|Invalid dtype|Expected \w+ passed to parameter|[Ee]xpected"
        r" (float|int)\d+",
        "dtype_mismatch",
        "Cast one of them with keras.ops.cast, or give the data the type that the model takes.",
    ),
    (
        r"Cannot (batch|add) tensor",
        "shape_mismatch",
        "Resize the examples to one shape, or use padded_batch.",
    ),
    (
        (
            r"`?target`? and `?output|`?logits`? and `?labels|labels\.shape|Argument `output`"
            r" must|Received target shape"
        ),
        "shape_mismatch",
        (
            "Match the labels to the output: a sparse loss takes class numbers, a categorical one"
            " takes one-hot rows."
        ),
    ),
    (
        r"[Ii]ncompatible|Dimensions? .*must be|same (shape|rank)|input shape|[Rr]eshape|must be"
        r" rank|expects \d+ input"
        r"|Shape of tensor|of shape .* where an element of shape",
        "shape_mismatch",
        "Make the shape that comes agree with the one that is expected.",
    ),
)


def failure(error: BaseException, config: Config, origins: Origins) -> Failure:
    """What the kernel is told of an error that ended a worker's call."""
    details = details_of(error)
    if full := out_of_memory(error):
        return full
    if isinstance(error, UserError) or is_internal(error):
        return outside_training(error)
    if config.strategy in IN_PROCESSES and isinstance(error, _FROM_A_PEER):
        message = f"A task of the cluster could not be reached: {cause(error)} Run it again."
        return Failure("failed", message, lost=True, details=details)
    if DISAGREE_CODE in str(error):
        return Failure("failed", DISAGREE, details=details)
    found = finding(error, config, origins)
    return Failure("failed", found.message, found, details=details)


def out_of_memory(error: BaseException) -> Failure | None:
    if isinstance(error, UserError):
        return None
    if not isinstance(error, tf.errors.ResourceExhaustedError | MemoryError):
        return full_gpu(str(error), details_of(error))
    on_host = isinstance(error, MemoryError) or "allocator cpu" in str(error).lower()
    on_gpu = not on_host and ("GPU" in str(error) or bool(tf.config.get_visible_devices("GPU")))
    return Failure(
        "out_of_memory",
        f"Out of memory: {cause(error)} {ADVICE}",
        details=details_of(error),
        on_gpu=on_gpu,
    )


def outside_training(error: BaseException, remedy: str = "") -> Failure:
    """For an error to which the remedies for a training step do not apply."""
    if lacking := versions.as_lacking(error):
        return Failure("failed", str(lacking), details=details_of(error))
    if is_internal(error):
        return Failure(
            "failed", internal_message(error), details=details_of(error), is_internal_error=True
        )
    message = str(error) if isinstance(error, UserError) else f"{located(error)} {remedy}"
    return Failure("failed", message, details=details_of(error))


def finding(error: BaseException, config: Config, origins: Origins) -> Finding:
    layer, function, where = _culprit(error)
    if layer is not None and not (where and _runs_users_code(layer)):
        where = layer_location(layer, origins) or where
    in_loss = any(
        frame.f_code.co_name == "compute_loss"
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    kind, remedy, fix = _remedy(error, config)
    name = name_of(layer) if layer is not None else function or ("loss" if in_loss else "fit")
    compile_site = origins.compile[-1] if in_loss and origins.compile else None
    location = position(where or line_of(compile_site, origins.fit))
    if kind == "graph_error" and (compiled := _users_xla_function(error)):
        name, layer, where, fix = compiled.__name__, None, definition(compiled), None
        location = position(where)
        remedy = (
            f"Your own jit_compile=True on `{name}` asks for XLA, whatever the knob xla says."
            " Remove it there, or move what XLA lacks out of that function."
        )
    message = f"{_sentence(layer, where, cause(error))} {remedy}"
    details = _NOISE.sub("", "".join(traceback.format_exception(error)))[-20_000:]
    return Finding(
        kind=kind,
        severity="error",
        name=str(name),
        message=message,
        fix=fix,
        details=details,
        **location,
    )


def _users_xla_function(error: BaseException) -> Any:
    """The function that XLA could not compile, if the user's own `tf.function(jit_compile=True)` asked for that."""
    if not re.search(r"XLA|tf2xla", text := str(error)):
        return None
    named = re.findall(r"__(?:inference|forward)_(?:_+backward_)?(\w+?)_\d+", text)
    compiled = (each for each in tensorflow_private.functions_compiled_by_xla() if definition(each))
    compiled = (each for each in compiled if not hasattr(each, BY_A_KNOB))
    return next((function for function in compiled if function.__name__.strip("<>") in named), None)


def located(error: BaseException) -> str:
    """The cause, after the innermost layer and line of the user's that were running."""
    layer, _, where = _culprit(error)
    return _sentence(layer, where, cause(error))


def _sentence(layer: LayerLike, where: tuple[str, int] | None, reason: str) -> str:
    if layer is not None:
        return f"In the layer `{name_of(layer)}`{f' ({place(*where)})' if where else ''}: {reason}"
    return f"At {place(*where)}: {reason}" if where else reason


def _runs_users_code(layer: LayerLike) -> bool:
    return is_a(layer, "layers.Lambda") or not type(layer).__module__.startswith(
        ("keras.", "tf_keras.")
    )


def _culprit(error: BaseException) -> tuple[Any, str | None, tuple[str, int] | None]:
    """The innermost layer, and the name and place of the user's innermost function."""
    layer = function = where = None
    for frame, number in traceback.walk_tb(error.__traceback__):
        if is_a(owner := frame.f_locals.get("self"), "layers.Layer") and not is_a(owner, "Model"):
            layer = owner
        if is_users(frame.f_code.co_filename):
            function, where = frame.f_code.co_name, (frame.f_code.co_filename, number)
    # An error in a pipeline's function, or in a graph that runs, arrives as text.
    for file, digits, name in re.findall(r'File "([^"]+)", line (\d+), in (\S+)', str(error)):
        if is_users(file):
            function, where = name, (file, int(digits))
    return layer, function, where


def cause(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"the code called sys.exit({error.code!r})."
    text = str(error.message if isinstance(error, tf.errors.OpError) else error)
    if lacking := _XLA_LACKS.search(text):
        return (
            "XLA has no type for strings."
            if "DT_STRING" in text
            else f"XLA has no operation {lacking[1]}."
        )
    text = re.sub(
        r"Could not automatically infer the output shape.*?Error encountered:",
        "",
        text,
        flags=re.DOTALL,
    )
    text = re.sub(rf"\w+: {_OF_KERAS_2}in user code:|{_OF_KERAS_2}", "", text)
    text = re.split(r"[Aa]rguments received by|=== Source Location|The op is created at", text)[0]
    if root := re.search(r"\(0\) [A-Z_]+: +(.*)", text):  # of several devices' errors
        text = f"{root[1]}\n{text}" if _NOISE.sub("", root[1]).strip() else text
    lines = [_NOISE.sub("", line).rstrip() for line in text.splitlines()]
    skipped = (
        "Exception encountered",
        "Graph execution",
        "Detected at",
        "Traceback",
        "in user code",
        "File ",
    )
    if lines and lines[0].startswith("in user code"):
        lines = [
            next(
                (line.strip() for line in lines if re.match(r" {4,}\w+(Error|Exception):", line)),
                "",
            )
        ]
    kept = [line.strip() for line in lines if line.strip() and not line.strip().startswith(skipped)]
    kept = [
        line
        for line in kept
        if not re.fullmatch(r"\d+ root error\(s\) found\.|<stack traces unavailable>", line)
    ]
    reason = " ".join(next(([line] for line in lines if line in kept), kept[:1]))
    reason = re.sub(
        r"^Error in user-defined function passed to \S+ transformation with iterator: \S+ ",
        "",
        reason,
    )
    reason = re.sub(
        r"\s+Label values:.*|\s+You can attempt the following.*| See https://\S+.*", "", reason
    )
    reason = re.sub(r"for '? = \w+\[.*?\]\(.*?\)' with", "with", reason)[:400].rstrip(" .:")
    named = isinstance(error, tf.errors.OpError) or re.match(r"\w+(Error|Exception):", reason)
    return f"{reason}." if named else f"{type(error).__name__}: {reason}".rstrip(": ") + "."


def _remedy(error: BaseException, config: Config) -> tuple[FindingKind, str, Config | None]:
    reason = cause(error)
    kind, remedy = next(
        ((kind, remedy) for regex, kind, remedy in _KNOWN if re.search(regex, reason)), (None, "")
    )
    if kind == "dtype_mismatch" and re.search(r"float16|half", reason):
        remedy = "Under mixed precision, cast constants to the layer's compute_dtype."
        return kind, remedy, changed(config, precision="float32")
    if kind is None and re.search(r"XLA|tf2xla", str(error)):
        return (
            "graph_error",
            "XLA cannot compile this step: try xla=False.",
            changed(config, xla=False),
        )
    if kind is None and (knobs := config.to_dict()):
        remedy = f"Unless the code as written fails too, try without {' or '.join(knobs)}."
    return kind or "graph_error", remedy or "Fix this error, and make a new Workbench.", None
