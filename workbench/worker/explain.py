"""Turn an exception into one or two sentences: the cause, the place and the remedy."""

import re
import traceback
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from workbench.capture.faults import is_internal as is_internal
from workbench.capture.origins import Origins, is_users, layer_location, line_of, name_of, place
from workbench.compat import versions
from workbench.compat.interfaces import LayerLike
from workbench.compat.libraries import is_a
from workbench.config import Config
from workbench.config.replication import IN_PROCESSES
from workbench.config.schemes import DISAGREE, DISAGREE_CODE
from workbench.errors import UserError, details_of, internal_message
from workbench.protocol.messages import Failure
from workbench.protocol.out_of_memory import ADVICE, full_gpu
from workbench.protocol.rules import Evidence, Hypothesis, Where, hypothesis, in_brackets
from workbench.results.finding_kinds import FindingKind
from workbench.worker.source_lines import compile_line, runs_users_code

# An attribute of each tf.function that a knob has made of the user's step.
BY_A_KNOB = "is_by_a_knob"
_FROM_A_PEER = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.DeadlineExceededError)

# The parts of the messages of TensorFlow and Keras that surround the cause.
_NOISE = re.compile(r"\x1b\[[\d;]*m|\{\{\w+ [^}]*\}\}|\[\[.*?\]\]|\[Op:\w+\].*")
_OF_KERAS_2 = r"Exception encountered when calling layer .*\s+"
_PREAMBLES = (
    r"(?s)Could not automatically infer the output shape.*?Error encountered:",
    rf"\w+: {_OF_KERAS_2}in user code:|{_OF_KERAS_2}",
)
_APPENDIX = r"[Aa]rguments received by|=== Source Location|The op is created at"
_FRAMING_LINE = re.compile(
    r"\s*(Exception encountered|Graph execution|Detected at|Traceback|in user code|File "
    r"|\d+ root error\(s\) found\.$|<stack traces unavailable>$|$)"
)
_ASIDES = (
    r"^Error in user-defined function passed to \S+ transformation with iterator: \S+ "
    r"|\s+Label values:.*|\s+You can attempt the following.*| See https://\S+.*"
)
_XLA_LACKS = re.compile(r"unsupported operations when trying to compile graph .*? on \w+: (\w+)")


class Culprit(NamedTuple):
    """The innermost layer, and the user's innermost function with its line, in a traceback."""

    layer: LayerLike | None
    function: str
    where: Where

    def sentence(self, reason: str) -> str:
        if self.layer is not None:
            return f"In the layer `{name_of(self.layer)}`{in_brackets(self.where)}: {reason}"
        return f"At {place(*self.where)}: {reason}" if self.where else reason


@dataclass(frozen=True)
class RaisedError(Evidence):
    """An exception of the user's training. The first rule that yields explains it."""

    folder = "runtime"

    error: BaseException
    config: Config
    origins: Origins
    culprit: Culprit

    def says(self, pattern: str) -> bool:
        """Return whether the cause that the library gives matches this regular expression."""
        return bool(re.search(pattern, cause(self.error)))

    def explained(self, kind: FindingKind, advice: str, **fields: Any) -> Hypothesis:
        """Return a hypothesis that gives the place, the cause, and then this advice."""
        layer, name, where = self.culprit
        frames = traceback.walk_tb(self.error.__traceback__)
        in_loss = any(frame.f_code.co_name == "compute_loss" for frame, _ in frames)
        if layer is not None:
            name = name_of(layer)
        elif not name:
            name = "loss" if in_loss else "fit"
        if where is None:
            where = compile_line(self.origins) if in_loss else line_of(self.origins.fit)
        message = f"{self.culprit.sentence(cause(self.error))} {advice}"
        details = _NOISE.sub("", "".join(traceback.format_exception(self.error)))
        return hypothesis(kind, name, where, message, details=details[-20_000:], **fields)


def by_rules(error: BaseException, config: Config, origins: Origins) -> Hypothesis:
    """Return what the rules in `rules/runtime/` make of an exception in training."""
    layer, function, where = _culprit(error)
    if layer is not None and not (where and runs_users_code(layer)):
        where = layer_location(layer, origins) or where
    return next(RaisedError(error, config, origins, Culprit(layer, function, where)).hypotheses())


def failure(error: BaseException, config: Config, origins: Origins) -> Failure:
    """Return what the kernel is told of an error that ended a worker's call."""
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
    finding = by_rules(error, config, origins).finding
    return Failure("failed", finding.message, finding, details=details)


def out_of_memory(error: BaseException) -> Failure | None:
    """Return the failure if the error means that memory ran out, and otherwise None."""
    if isinstance(error, UserError):
        return None
    if not isinstance(error, tf.errors.ResourceExhaustedError | MemoryError):
        return full_gpu(str(error), details_of(error))
    on_host = isinstance(error, MemoryError) or "allocator cpu" in str(error).lower()
    on_gpu = not on_host and ("GPU" in str(error) or bool(tf.config.get_visible_devices("GPU")))
    message = f"Out of memory: {cause(error)} {ADVICE}"
    return Failure("out_of_memory", message, details=details_of(error), on_gpu=on_gpu)


def outside_training(error: BaseException, remedy: str = "") -> Failure:
    """Return the failure for an error to which the remedies for a training step do not apply."""
    details = details_of(error)
    if lacking := versions.as_lacking(error):
        return Failure("failed", str(lacking), details=details)
    if is_internal(error):
        return Failure("failed", internal_message(error), details=details, is_internal_error=True)
    message = str(error) if isinstance(error, UserError) else f"{located(error)} {remedy}"
    return Failure("failed", message, details=details)


def located(error: BaseException) -> str:
    """Return the cause, after the innermost layer and line of the user's that were running."""
    return _culprit(error).sentence(cause(error))


def _culprit(error: BaseException) -> Culprit:
    layer = where = None
    function = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if is_a(owner, "layers.Layer") and not is_a(owner, "Model"):
            layer = owner
        if is_users(frame.f_code.co_filename):
            function = frame.f_code.co_name
            where = (frame.f_code.co_filename, line)
    # An error in a pipeline's function, or in a graph that runs, arrives as text.
    for file, digits, name in re.findall(r'File "([^"]+)", line (\d+), in (\S+)', str(error)):
        if is_users(file):
            function = name
            where = (file, int(digits))
    return Culprit(layer, function, where)


def cause(error: BaseException) -> str:
    """Return the one sentence of the error's message that says what went wrong."""
    if isinstance(error, SystemExit):
        return f"the code called sys.exit({error.code!r})."
    is_of_an_op = isinstance(error, tf.errors.OpError)
    text = str(error.message if isinstance(error, tf.errors.OpError) else error)
    if lacking := _XLA_LACKS.search(text):
        if "DT_STRING" in text:
            return "XLA has no type for strings."
        return f"XLA has no operation {lacking[1]}."
    reason = re.sub(_ASIDES, "", _main_line(text))
    reason = re.sub(r"for '? = \w+\[.*?\]\(.*?\)' with", "with", reason)
    reason = reason[:400].rstrip(" .:")
    if not is_of_an_op and not re.match(r"\w+(Error|Exception):", reason):
        reason = f"{type(error).__name__}: {reason}".rstrip(": ")
    return f"{reason}."


def _main_line(text: str) -> str:
    for preamble in _PREAMBLES:
        text = re.sub(preamble, "", text)
    text = re.split(_APPENDIX, text)[0]
    root = re.search(r"\(0\) [A-Z_]+: +(.*)", text)  # the first of several devices' errors
    if root and _NOISE.sub("", root[1]).strip():
        text = f"{root[1]}\n{text}"
    lines = [_NOISE.sub("", line).rstrip() for line in text.splitlines()]
    if lines and lines[0].startswith("in user code"):  # AutoGraph indents the original error
        lines = [line for line in lines if re.match(r" {4,}\w+(Error|Exception):", line)]
    lines = [line for line in lines if not _FRAMING_LINE.match(line)]
    # Indented lines are mostly quoted source, so they come last.
    lines.sort(key=lambda line: line[0].isspace())
    return lines[0].strip() if lines else ""
