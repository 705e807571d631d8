"""Find the stage that differs in each epoch: one that draws, keeps state or reads what changes."""

import re
from collections.abc import Mapping

from workbench.capture import effects
from workbench.capture.building import build, source
from workbench.capture.callbacks import is_variable
from workbench.capture.stages import Stage, without
from workbench.compat.libraries import is_a
from workbench.compat.traces import AsTraced
from workbench.worker.pipeline import behaviour

# Stateful operations that give the same result each time.
_REPEATABLE = re.compile(
    r"Assert|Print(V2)?|ReadFile|VariableShape|Lookup\w*(Find|Size)\w*|HashTable\w*"
    r"|If|While|Case|StatefulPartitionedCall|CheckNumerics\w*|MatchingFiles|(?!Shuffle|Random)\w*Dataset(V\d)?"
    r"|ReadVariableOp|ResourceGather(Nd)?"  # tested by `changing_input` instead
    r"|\w*PyFunc\w*"  # and these by running them
)
_SECONDS = 0.25
_RANDOM = "is random"


def random_stage(last: Stage) -> Stage | None:
    """Return the stage whose draws make `last` vary, given that its main chain so far does not."""
    return next((stage for stage in _unchecked(last) if _own_variation(stage) == _RANDOM), None)


def why_it_varies(last: Stage, changing: Mapping[str, str]) -> str | None:
    """Return why `last` may differ between epochs, given that its main chain so far does not.

    `changing` holds the names that other code changes, each with who does.
    """
    for stage in _unchecked(last):
        if reason := changing_input(stage, changing) or _free_variable(stage):
            return reason
        if problem := _own_variation(stage):
            return f"the {stage.name} {problem}"
    return None


def why_examples_vary(pipeline: Stage, changing: Mapping[str, str]) -> str | None:
    """Return why a pipeline's examples differ between epochs.

    A shuffle only orders them, and a cache keeps them.
    """

    def as_source(stage: Stage) -> Stage:
        if stage.kind == "cache" and stage.input:
            return source(build(stage.input), "cached")
        return stage

    ordered = without(pipeline, "shuffle").rewritten(as_source)
    return next(filter(None, (why_it_varies(stage, changing) for stage in ordered.chain())), None)


def _unchecked(last: Stage) -> list[Stage]:
    """Return `last`, after the stages of the branches that join the main chain there."""
    branches = [branch for branch in last.inputs if branch is not last.input]
    return [stage for branch in branches for stage in branch.walk()] + [last]


def _own_variation(stage: Stage) -> str | None:
    if stage.kind in {"shuffle", "random"} or not all(map(_REPEATABLE.fullmatch, stage.operations)):
        return _RANDOM
    if not (stage.kind == "opaque" or stage.calls_python):
        return None
    seen = behaviour.of_stage(stage, _SECONDS)
    if seen.kept and not seen.generators:
        return f"keeps `{seen.kept}` from call to call"
    return _RANDOM if seen.is_random else None


def _reads_variables(stage: Stage) -> bool:
    return stage.calls_python or any(
        name.startswith(("ReadVariable", "ResourceGather")) for name in stage.operations
    )


def changing_input(stage: Stage, changing: Mapping[str, str]) -> str | None:
    """Return which value the stage reads that other code changes.

    A graph keeps the Python values of its trace.
    """
    if not (changing and _reads_variables(stage)):
        return None
    if isinstance(stage.function, AsTraced):  # a graph has no names
        name = next(iter(changing))
        return f"the {stage.name} may read `{name}`, which {changing[name]} changes"
    reach = effects.reach_of(stage.function)
    needed = effects.consulted(reach)
    for label, value in reach.values.items():
        name = effects.last_name(label)
        is_layer = is_a(value, "layers.Layer")
        if is_layer and value.name in changing:
            return f"the {stage.name} calls `{value.name}`, which {changing[value.name]} changes"
        sees_changes = stage.calls_python or is_layer or is_variable(value)
        if sees_changes and name in changing and name in needed:
            return f"the {stage.name} reads `{name}`, which {changing[name]} changes"
    return None


def _free_variable(stage: Stage) -> str | None:
    """Name a variable that the stage reads, and that is no layer's weight.

    Such a variable is there to be changed, if not by a callback then by a later line.
    """
    if not _reads_variables(stage):
        return None
    values = effects.reach_of(stage.function).values
    weights = {
        id(weight)
        for value in values.values()
        if is_a(value, "layers.Layer")
        for weight in value.weights
    }
    for label, value in values.items():
        if is_variable(value) and id(value) not in weights:
            return (
                f"the {stage.name} reads the variable `{effects.last_name(label)}`, which can"
                " change"
            )
    return None
