"""Make graphs of a loop's cores, after showing on a copy that they then do what they did."""

import contextlib
import functools
import io
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture.loops.reach import Reach
from workbench.capture.loops.step import Groups
from workbench.capture.loops.step_model import StepModel
from workbench.capture.workload import Workload
from workbench.compat import tensorflow_private
from workbench.compat.tensorflow_private import Function
from workbench.worker import explain, side_effects
from workbench.worker.loops.grouping import in_groups
from workbench.worker.rewrites import proof
from workbench.worker.rewrites.proof import Unproven

STEPS = 4
_ONCE = "which a graph would do only once"
# Of the size of the updates. Adam makes much of the rounding in a gradient that is nearly 0.
_ROUNDING = 0.05
Argument = tuple[int, int | str]  # the core's place, and the argument's position or name


@dataclass(frozen=True)
class Graphs:
    # Python numbers that change, and so go in as tensors.
    numbers: frozenset[Argument] = frozenset()
    shapes_vary: bool = False
    # Python numbers that the cores read, and whose changes we could not see.
    constants: tuple[str, ...] = ()


def as_graphs(model: StepModel, plan: Graphs, xla: bool | None) -> list[Callable[..., Any]]:
    def graph(place: int, core: Any) -> Any:
        if isinstance(core, Function):
            if xla is None or xla == tensorflow_private.is_compiled_by_xla(core):
                return core
            core, options = tensorflow_private.function_recipe(core)
        else:
            options = {"reduce_retracing": plan.shapes_vary}
        made = tf.function(core, **options | {"jit_compile": xla})
        setattr(made, explain.BY_A_KNOB, True)
        keys = {key for at, key in plan.numbers if at == place}
        return functools.partial(_with_tensors, made, keys) if keys else made

    return list(itertools.starmap(graph, enumerate(model.cores)))


def _with_tensors(graph: Any, keys: set[int | str], /, *args: Any, **kwargs: Any) -> Any:
    args = tuple(tf.constant(value) if at in keys else value for at, value in enumerate(args))
    return graph(
        *args,
        **{name: tf.constant(value) if name in keys else value for name, value in kwargs.items()},
    )


def proven_graphs(workload: Workload, batches: Sequence[Any]) -> Graphs:
    with contextlib.redirect_stdout(io.StringIO()):
        watch = _Watch(model := proof.plain_copy(workload))
        op_by_op = _updates(model, batches, watch.cores)
        plan = watch.plan(batches)
        was_eager = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(False)
        try:
            with proof.failing_as("the step cannot be traced"):
                model = proof.plain_copy(workload)
                as_graph = _updates(model, batches, _traced_in_silence(model, plan))
        finally:
            tf.config.run_functions_eagerly(was_eager)
        if not _are_close(op_by_op, as_graph):
            model = proof.plain_copy(workload)
            # Else it is random, and shows nothing.
            if _are_close(op_by_op, _updates(model, batches, model.cores)):
                raise Unproven(
                    "a graph runs the step's Python only once, and then the variables learn"
                    " something else"
                )
    return plan


def prove_groups(workload: Workload, plan: Graphs, dataset: Any) -> bool:
    model = proof.plain_copy(workload)
    cores, groups = as_graphs(model, plan, False), model.step.groups
    assert isinstance(groups, Groups)
    if plan.numbers:
        raise Unproven("the step gets a Python number that changes")
    model.begin_epoch(0)
    step = tensorflow_private.unconverted(lambda batch: groups.step(cores, batch, 0))
    with proof.failing_as("the step cannot be traced for batches of any size"):
        results = tf.function(step).get_concrete_function(dataset.element_spec).structured_outputs
    if results is not None and any(
        part is None or part.shape.rank != 0 for part in tf.nest.flatten(results)
    ):
        raise Unproven("the step returns more than single numbers, which would have to be kept")
    with proof.failing_as("the step cannot run within a graph's loop"):
        list(in_groups(step, 2)(dataset.take(1)))
    return True


def _updates(model: StepModel, batches: Sequence[Any], cores: Sequence[Any]) -> Any:
    """What these steps add to the weights, as one vector.

    The second half of them is in another epoch.
    """

    def weights() -> Any:
        return np.concatenate([[], *(np.ravel(each.numpy()) for each in model.weights)])

    half = len(batches) // 2
    first: Any = None
    with proof.without_noise():
        for at, batch in enumerate(batches):
            if at % half == 0:
                model.begin_epoch(at // half)
            model.step.body(cores, batch, at % half)
            first = weights() if first is None else first  # the first step may make them
    last = weights()
    return last - first if last.shape == np.shape(first) else last


def _are_close(old: Any, new: Any) -> bool:
    return bool(
        old.shape == new.shape and np.linalg.norm(old - new) <= _ROUNDING * np.linalg.norm(old)
    )


def _roots(
    model: StepModel, place: int, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The core, and those of its arguments that may hold something between two calls."""
    core, given = model.step.cores[place], [*args, *kwargs.values()]
    named = {
        name: value
        for name, value in model.step.uses.items()
        if any(value is other for other in given)
    }
    held = {
        name: value
        for name, value in named.items()
        if not isinstance(value, int | float | str | tf.Tensor | np.ndarray)
    }
    return {core.name: core.function} | held


class _Watch:
    """The cores as they are, watched for what a graph would not repeat."""

    def __init__(self, model: StepModel) -> None:
        self._model = model
        self.cores = [functools.partial(self._call, place) for place in range(len(model.cores))]
        self._after: dict[int, side_effects.State] = {}
        self._numbers: dict[Argument, set[float]] = {}
        self._constants: set[str] = set()
        self._problem = ""

    def _call(self, place: int, /, *args: Any, **kwargs: Any) -> Any:
        core, roots, calls = (
            self._model.cores[place],
            _roots(self._model, place, args, kwargs),
            list[str](),
        )
        for key, value in dict[int | str, Any]([*enumerate(args), *kwargs.items()]).items():
            if type(value) in (int, float):
                self._numbers.setdefault((place, key), set()).add(value)
        before = side_effects.python_state(roots)
        with side_effects.noting_calls(calls):
            result = core(*args, **kwargs)
        after, earlier = side_effects.python_state(roots), self._after.get(place)
        self._after[place] = after
        if calls and (earlier or not isinstance(core, Function)):
            self._note(f"the step calls {calls[0]}, {_ONCE}")
        if earlier is None:  # the first call also builds
            self._note_what_the_loops_set(Reach(roots))
        elif changed := side_effects.changes(before, after):
            self._note(_changing(changed[0]))
        elif changed := [
            name for name in side_effects.changes(earlier, before) if "random" not in name
        ]:
            self._note(_frozen(changed[0]))
        return result

    def _note(self, problem: str) -> None:
        self._problem = self._problem or problem

    def _note_what_the_loops_set(self, reach: Reach) -> None:
        rebound = self._model.step.rebound
        if read := sorted(
            {*reach.outer_names, *(f".{name}" for name in reach.attributes)} & (rebound or set())
        ):
            self._note(_frozen(read[0].lstrip(".")))
        if rebound is None:
            self._constants |= {
                name
                for name in reach.outer_names
                if type(reach.values.get(name)) in (int, float, bool)
            }

    def plan(self, batches: Sequence[Any]) -> Graphs:
        if self._problem:
            raise Unproven(self._problem)
        numbers = frozenset(
            argument for argument, values in self._numbers.items() if len(values) > 1
        )
        if any(not self._model.step.cores[place].has_plain_arguments for place, _ in numbers):
            raise Unproven(
                "the step gets a Python number that changes, and would be traced for each. Pass a"
                " tensor"
            )
        shapes = {
            str([[*getattr(part, "shape", ())][1:] for part in tf.nest.flatten(batch)])
            for batch in batches
        }
        return Graphs(numbers, len(shapes) > 1, tuple(sorted(self._constants)))


def _changing(name: str) -> str:
    if name in {"random", "np.random"}:
        return f"the step draws from `{name}`, {_ONCE}. Use tf.random"
    return (
        f"each step changes `{name}` in Python, {_ONCE}. Move that out of the step, or use a"
        " tf.Variable"
    )


def _frozen(name: str) -> str:
    return (
        f"the step reads `{name}`, which the loop changes, and a graph would keep its first value."
        " Use a tf.Variable"
    )


def _traced_in_silence(model: StepModel, plan: Graphs) -> list[Callable[..., Any]]:
    """A trace runs both branches of a condition on a tensor, so it shows what the steps so far have not reached."""
    graphs, called = as_graphs(model, plan, None), set[int]()

    def call(place: int, /, *args: Any, **kwargs: Any) -> Any:
        if place not in called:  # it builds in Python
            called.add(place)
            return model.cores[place](*args, **kwargs)
        roots, printed = _roots(model, place, args, kwargs), list[str]()
        before = side_effects.python_state(roots)
        with side_effects.printed_into(printed):
            result = graphs[place](*args, **kwargs)
        if changed := [
            name
            for name in side_effects.changes(before, side_effects.python_state(roots))
            if name != "random"
        ]:
            raise Unproven(_changing(changed[0]))
        if printed:
            raise Unproven(f"the step calls `print`, {_ONCE}. Use tf.print")
        return result

    return [functools.partial(call, place) for place in range(len(graphs))]
