"""Memory that grows with each model that a line trains or uses."""

import ast
import functools
import itertools
import statistics
from collections.abc import Iterator

from workbench.dry_run.timing.record import Place
from workbench.measure.script_time import TimedScript
from workbench.protocol.diffs import lines_of
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.timeline.evidence import ScriptEdit, ScriptTimings
from workbench.results.finding_kinds import FindingKind

MODEL_BUILDUP = FindingKind("model_buildup", "memory that grows with each model", "warning")
_LEAST_MODELS = 4
_LEAST_STEP = 5e6  # bytes for each model
_LEAST_GROWTH = 100e6  # bytes in all
_CLEAR = "keras.backend.clear_session()"


@ScriptTimings.rule(order=50)
def model_buildup(timings: ScriptTimings) -> Iterator[Hypothesis]:
    timed = timings.timed
    for at, sizes in timed.record.memory.items():
        growth = _growth(timed, at)
        if len(sizes) < _LEAST_MODELS or growth < _LEAST_GROWTH:
            continue
        # The first model also loads TensorFlow's kernels.
        steps = [later - earlier for earlier, later in itertools.pairwise(sizes[1:])]
        if statistics.median(steps) < _LEAST_STEP:
            continue
        amounts = timed.amounts[at]
        texts = _with_clearing(timed, at)
        judge = functools.partial(_frees_memory, at)
        yield hypothesis(
            MODEL_BUILDUP,
            at.method,
            at.line,
            f"Memory grows by {growth / 1e6:,.0f} MB over the {amounts.models:,.0f} models that"
            f" `{at.method}`{in_brackets(at.line)} gets. A model that is no longer used stays in"
            " memory until Python collects cycles, which `clear_session` makes it do.",
            ScriptEdit(timed, texts=texts, judge=judge) if texts else None,
            seconds=amounts.seconds,
            change=f"{_CLEAR}  # before each model is built",
        )


def _growth(timed: TimedScript, at: Place) -> float:
    """Return the bytes by which memory grows from the second model to the last of a whole run."""
    sizes = timed.record.memory[at][1:]
    if len(sizes) < 2:
        return 0.0
    return (max(sizes) - sizes[0]) / (len(sizes) - 1) * (timed.amounts[at].models - 2)


def _frees_memory(at: Place, before: TimedScript, after: TimedScript) -> str:
    text = before.text_of(at.line)
    same = [each for each in after.record.memory if after.text_of(each.line) == text]
    growth = max((_growth(after, each) for each in same), default=None)
    if growth is None or growth > _growth(before, at) / 2:
        return ""
    seconds = after.time.total - before.time.total
    cost = f", and the script took {seconds:,.0f} s longer" if seconds >= 1 else ""
    return f"With this change it grew by {growth / 1e6:,.0f} MB{cost}."


def _with_clearing(timed: TimedScript, at: Place) -> dict[str, str]:
    """Return the text that clears the session at the start of the round or function that fits."""
    file, number = at.line
    text = timed.record.sources.get(file, "")
    tree = ast.parse(text)
    around = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.For | ast.While | ast.FunctionDef)
        and node.lineno < number <= (node.end_lineno or 0)
    ]
    keras = _name_of_keras(tree)
    if not (around and keras):
        return {}
    block = max(around, key=lambda node: node.lineno)
    has_docstring = isinstance(block, ast.FunctionDef) and ast.get_docstring(block) is not None
    first = block.body[has_docstring]
    lines = lines_of(text)
    line = lines[first.lineno - 1]
    indent = line[: first.col_offset]
    if indent.strip() or getattr(first, "decorator_list", None):
        return {}
    ending = line[len(line.rstrip("\r\n")) :] or "\n"
    lines.insert(first.lineno - 1, f"{indent}{_CLEAR.replace('keras', keras)}{ending}")
    return {file: "".join(lines)}


def _name_of_keras(tree: ast.Module) -> str | None:
    """Return what the file's own imports call Keras."""
    names: dict[str, str] = {}
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names |= {package + each.name: each.asname or each.name for each in node.names}
    for module in ("tf_keras", "keras", "tensorflow.keras"):
        if module in names:
            return names[module]
    return f"{names['tensorflow']}.keras" if "tensorflow" in names else None
