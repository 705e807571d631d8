"""A tf.data pipeline as a tree of plain stages, which can be read, changed and built again."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from workbench.capture.origins import Line, Site, definition, line_of

AUTOTUNE = -1
INPUT = "input_dataset"

# One element out for each element in, in order.
ONE_TO_ONE = frozenset({"map", "ragged", "prefetch", "cache", "options"})
# Elements come out as they went in, though maybe not all of them, or not in order.
PASSING = frozenset(
    {
        "prefetch",
        "cache",
        "options",
        "shuffle",
        "repeat",
        "take",
        "skip",
        "shard",
        "filter",
        "assert_cardinality",
        "ignore_errors",
        "take_while",
        "snapshot",
    }
)
JOINING = frozenset({"zip", "concatenate", "choose"})
# The Dataset methods that make each kind of stage, where their names differ from the kind's.
METHODS = {
    "batch": ("batch", "padded_batch", "ragged_batch"),
    "options": ("with_options",),
    "slices": ("from_tensor_slices",),
    "generator": ("from_generator",),
    "group_by_window": ("group_by_window", "bucket_by_sequence_length"),
}

# Dataset -> the call that made it, if `watching.watch` recorded one.
made_at: weakref.WeakKeyDictionary[Any, Site] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Stage:
    """`make(**arguments)` builds the stage, once the stages among its arguments are built."""

    kind: str
    make: Callable[..., Any]
    arguments: dict[str, Any]
    # The stateful operations of its functions, as they were traced.
    operations: frozenset[str] = frozenset()
    site: Site | None = None
    identity: object = dataclasses.field(default_factory=object)  # shared with its changed copies

    @property
    def input(self) -> "Stage | None":
        """The stage before this one on the main chain."""
        return self.arguments.get(INPUT)

    @property
    def inputs(self) -> list["Stage"]:
        found: list[Stage] = []
        map_stages(self.arguments, found.append)
        return found

    @property
    def function(self) -> Any:
        keys = ("map_func", "generator", "predicate")
        return next((self.arguments[key] for key in keys if key in self.arguments), None)

    @property
    def label(self) -> str:
        """The name of its function, or else its kind."""
        function = getattr(self.function, "func", self.function)  # within a partial
        name = getattr(function, "name", None) or getattr(function, "__name__", None)
        return str(name or (self.kind if function is None else type(function).__name__))

    @property
    def name(self) -> str:
        """The stage as the user would name it, such as: map `load`."""
        return self.kind if self.function is None else f"{self.kind} `{self.label}`"

    @property
    def location(self) -> Line | None:
        """Where its function is defined, or else where it was added."""
        return definition(self.function) or line_of(self.site)

    @property
    def calls_python(self) -> bool:
        return any("PyFunc" in name for name in self.operations)

    def changed(self, **arguments: Any) -> "Stage":
        return dataclasses.replace(self, arguments={**self.arguments, **arguments})

    def after(self, upstream: "Stage") -> "Stage":
        return self if self.input is upstream else self.changed(**{INPUT: upstream})

    def with_inputs(self, change: Callable[["Stage"], "Stage"]) -> "Stage":
        """Return this stage on changed inputs. If none changes it is itself, and stays built."""
        new = {old: change(old) for old in self.inputs}
        if all(old is stage for old, stage in new.items()):
            return self
        return dataclasses.replace(self, arguments=map_stages(self.arguments, new.__getitem__))

    def rewritten(self, change: Callable[["Stage"], "Stage"]) -> "Stage":
        """Apply `change` to every stage of every branch, from the sources down."""
        return change(self.with_inputs(lambda stage: stage.rewritten(change)))

    def walk(self) -> Iterator["Stage"]:
        """Yield every stage of every branch, from the sources down."""
        for stage in self.inputs:
            yield from stage.walk()
        yield self

    def chain(self) -> list["Stage"]:
        """Return the main chain, from its source or a join of branches to this stage."""
        earlier = self.input.chain() if self.input else []
        return [*earlier, self]


def linked(stages: list[Stage]) -> Stage:
    """Return the pipeline whose main chain is `stages`."""
    return functools.reduce(lambda upstream, stage: stage.after(upstream), stages)


def map_stages(value: Any, change: Callable[[Stage], Any]) -> Any:
    if isinstance(value, Stage):
        return change(value)
    return map_items(value, lambda item: map_stages(item, change))


def map_items(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a plain dict, list or tuple with `change` applied to its items.

    Any other value is returned as it is.
    """
    if type(value) is dict:
        return {key: change(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(change, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(change, value))
    return value


def batch_stages(stage: Stage) -> list[Stage]:
    """Return the stage that sets the batch size (one in each joined branch), or none.

    Inner windows are not batches.
    """
    if stage.kind in {"batch", "rebatch"}:
        return [stage] if isinstance(stage.arguments["batch_size"], int) else []
    if stage.input and stage.kind in PASSING | ONE_TO_ONE:
        return batch_stages(stage.input)
    if stage.kind in JOINING:
        branches = [batch_stages(branch) for branch in data_branches(stage)]
        if all(branches):
            return [batch for branch in branches for batch in branch]
    return []


def data_branches(stage: Stage) -> list[Stage]:
    selector = stage.arguments.get("selector_input")
    return [branch for branch in stage.inputs if branch is not selector]


def last_prefetch(pipeline: Stage) -> Stage | None:
    """Return the prefetch that holds finished batches, if there is one."""
    for stage in reversed(pipeline.chain()):
        if stage.kind == "prefetch":
            return stage
        if stage.kind not in PASSING - {"filter", "shuffle"}:
            break
    return None


def without(pipeline: Stage, kind: str) -> Stage:
    return pipeline.rewritten(
        lambda stage: stage.input if stage.kind == kind and stage.input else stage
    )
