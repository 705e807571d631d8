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
        calls_seed = any(map(_sets_a_seed, _calls(workload.origins)))
        by_script = dict.fromkeys(_changed_between_fits(workload.origins), "your script")
        return cls(
            changing=by_script | about.changing,
            seeds_python=seeds_tensorflow or about.seeds_numpy or calls_seed,
            seeds_tensorflow=seeds_tensorflow,
            steps_per_epoch=steps_per_epoch,
            epochs=about.epochs,
            has_batch_callbacks=bool(about.batch_callbacks),
        )


def _sets_a_seed(call: ast.Call) -> bool:
    name = callee(call)
    if "seed" not in name or not name.islower():  # a class, such as SeedGenerator, sets none
        return False
    given = call.args + [keyword.value for keyword in call.keywords]
    if not given:  # `seed()` draws a fresh one, but a helper such as `seed_all()` has its own
        return name != "seed"
    return list(map(ast.unparse, given)) != ["None"]


def _trees(origins: Origins) -> dict[str, ast.Module]:
    trees = {}
    for file, text in origins.sources.items():
        with contextlib.suppress(SyntaxError, ValueError):  # a cell that is no Python
            trees[file] = parsed(text)
    return trees


def _calls(origins: Origins) -> Iterator[ast.Call]:
    for tree in _trees(origins).values():
        yield from (node for node in ast.walk(tree) if isinstance(node, ast.Call))


def _changed_between_fits(origins: Origins) -> set[str]:
    """Return the names that change before the same data trains again, in a loop or further down."""
    site = origins.fit
    tree = _trees(origins).get(site.file) if site else None
    if not site or not tree:
        return set()
    fits = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and callee(node) == "fit"]
    data = next((argument(call, "x", 0) for call in fits if end_of(call) == site.end), None)
    if data is None:
        return set()
    data_names = set(loaded([data]))
    on_the_data = [
        call for call in fits if data_names.intersection(loaded(call.args[:1] or call.keywords))
    ]
    last_line = max((call.lineno for call in on_the_data), default=0)
    places = places_around(tree, site.line, site.end)
    later = [each for place in places for each in place.later if each.lineno <= last_line]
    names: set[str] = set()
    loops: list[list[ast.stmt]] = [[loop] for loop in loops_among(places)]
    for statements in (later, *loops):
        if data_names.isdisjoint(stored(statements)):  # else each fit gets a new dataset
            writes = Writes.of(node for statement in statements for node in ast.walk(statement))
            names |= {*stored(statements), *writes.rebound, *writes.in_place}
    return names


def may_count_steps_elsewhere(origins: Origins) -> bool:
    """Return whether other calls on the model may count their steps."""
    if not (origins.script or "").endswith(".py") or not origins.fit:
        return True  # what later cells will do is not known
    counting = {None, "steps_per_epoch", "validation_steps", "callbacks"}  # None is `**options`
    for call in _calls(origins):
        is_another_fit = callee(call) == "fit" and end_of(call) != origins.fit.end
        counts = any(keyword.arg in counting for keyword in call.keywords)
        if limits_steps(call) or (is_another_fit and counts):
            return True
    return False
