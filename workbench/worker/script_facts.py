"""What the user's code around its `fit` means for the knobs."""

import ast
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from workbench.capture.callbacks import limits_steps
from workbench.capture.effects import Writes
from workbench.capture.loops.syntax import loaded, loops_among, parsed, places_around, stored
from workbench.capture.origins import Origins
from workbench.capture.reading import argument, callee, end_of
from workbench.capture.workload import Workload


@dataclass(frozen=True)
class ScriptFacts:
    # A name that the data may read -> who changes it.
    changing: Mapping[str, str] = field(default_factory=dict)
    seeds_python: bool = False  # it seeds the global generator of NumPy or of Python
    seeds_tensorflow: bool = False
    steps_per_epoch: int | None = None
    epochs: int | None = None
    has_batch_callbacks: bool = False

    @classmethod
    def of(cls, workload: Workload, steps_per_epoch: int | None) -> "ScriptFacts":
        about = workload.description
        seeds_tensorflow = about.settings.seed is not None
        seeding = (call for call in _calls(workload.origins) if "seed" in callee(call).lower())
        return cls(
            changing=dict.fromkeys(_changed_between_fits(workload.origins), "your script")
            | about.changing,
            seeds_python=seeds_tensorflow or about.seeds_numpy or any(map(_sets_a_seed, seeding)),
            seeds_tensorflow=seeds_tensorflow,
            steps_per_epoch=steps_per_epoch,
            epochs=about.epochs,
            has_batch_callbacks=bool(about.batch_callbacks),
        )


def _sets_a_seed(call: ast.Call) -> bool:
    """`seed()` draws a fresh one. A helper such as `seed_everything()` has its own."""
    given = [
        ast.unparse(value) for value in (*call.args, *(keyword.value for keyword in call.keywords))
    ]
    is_fresh = given == ["None"] or (callee(call) == "seed" and not given)
    return callee(call).islower() and not is_fresh


def _trees(origins: Origins) -> dict[str, ast.Module]:
    trees = {}
    for file, text in origins.sources.items():
        with contextlib.suppress(SyntaxError, ValueError):  # a cell that is no Python
            trees[file] = parsed(text)
    return trees


def _calls(origins: Origins) -> Iterator[ast.Call]:
    return (
        node
        for tree in _trees(origins).values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
    )


def _changed_between_fits(origins: Origins) -> set[str]:
    """Return the names that the script changes before it trains on the same data again, in a loop or further down."""
    if not (site := origins.fit) or not (tree := _trees(origins).get(site.file)):
        return set()
    fits = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and callee(node) == "fit"]
    data = next((argument(call, "x", 0) for call in fits if end_of(call) == site.end), None)
    if data is None or not (places := places_around(tree, site.line, site.end)):
        return set()
    again = [
        call.lineno
        for call in fits
        if set(loaded(call.args[:1] or call.keywords)) & set(loaded([data]))
    ]
    later = [
        statement
        for place in places
        for statement in place.later
        if statement.lineno <= max(again, default=0)
    ]
    names: set[str] = set()
    loops: list[list[ast.stmt]] = [[loop] for loop in loops_among(places)]
    for statements in (later, *loops):
        if not set(stored(statements)) & set(loaded([data])):  # else each fit gets a new dataset
            writes = Writes.of(node for statement in statements for node in ast.walk(statement))
            names |= {*stored(statements), *writes.rebound, *writes.in_place}
    return names


def may_count_steps_elsewhere(origins: Origins) -> bool:
    """Whether other calls on the model may count their steps.

    What later cells will do is not known.
    """
    if not (origins.script or "").endswith(".py") or not origins.fit:
        return True
    for call in _calls(origins):
        is_another_fit = callee(call) == "fit" and end_of(call) != origins.fit.end
        counting = {None, "steps_per_epoch", "validation_steps", "callbacks"}
        if limits_steps(call) or (
            is_another_fit and any(keyword.arg in counting for keyword in call.keywords)
        ):
            return True
    return False
