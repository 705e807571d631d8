"""A stage of the input that runs in Python: a generator, a `PyDataset`, or a map."""

from collections.abc import Iterator

from workbench.protocol.rules import Hypothesis, hypothesis
from workbench.questions.diagnose.calls import StageCost
from workbench.questions.diagnose.evidence import CostlyStage, faster_input
from workbench.results.finding_kinds import FindingKind

PYTHON_SOURCE = FindingKind("python_source", "data from Python")
PYTHON_MAP = FindingKind("python_map", "a map in Python")


@CostlyStage.rule(order=10)
def python_input(costly: CostlyStage) -> Iterator[Hypothesis]:
    cost = costly.cost
    stage = cost.stage
    if cost.python and stage.kind in {"generator", "PyDataset", "decoding", "augmentation"}:
        kind = PYTHON_SOURCE
        problem, change = _about_source(cost)
    elif cost.python and not cost.waits:
        kind = PYTHON_MAP
        problem, change = _about_map(cost)
    else:
        return
    message = costly.takes + problem
    remedy = faster_input(cost, costly.cores)
    yield hypothesis(
        kind, stage.name, stage, message, remedy, change=change, severity=costly.severity
    )


def _about_source(cost: StageCost) -> tuple[str, str]:
    """Return the end of the message, and a sketch of the change."""
    if cost.stage.kind == "decoding":
        return ", and is repeated in every epoch.", ""
    if not cost.is_by_row:
        return ", in Python.", ""
    problem = f", in Python, paying for each of {cost.calls:.0f} yields."
    if cost.is_random:
        return problem, "# Yield whole batches."
    return problem, "tf.data.Dataset.from_tensor_slices((x, y))  # or yield whole batches"


def _about_map(cost: StageCost) -> tuple[str, str]:
    """Return the end of the message, and an outline of the map that only the user can fill in."""
    name = cost.python_name or cost.stage.name
    within = "" if name == cost.stage.name else f" (`{name}`)"
    problem = (
        f". It computes in Python{within}, where calls take turns with the interpreter's lock."
    )
    if cost.is_random:
        how_often = ". Its results are random, so it must run in every epoch"
        draws = (
            "    draws = tf.random.uniform([tf.shape(x)[0], 1])"
            "  # one for each example, never one for the batch\n"
        )
    else:
        how_often = ", or run it once before training"
        draws = ""
    batching = f".batch({cost.calls:.0f})" if cost.is_by_row else ""
    sketch = (
        f"# Write `{name}` with TensorFlow's operations{how_often}.\n"
        "def on_batch(x, *rest):  # a sketch; axis 0 is the batch\n"
        f"{draws}"
        "    x = ...  # loops become broadcasting, tf.gather(batch_dims=) and tf.where\n"
        "    return x, *rest\n"
        f"data = data{batching}.map(on_batch)"
    )
    return problem, sketch
