"""Make graphs of a loop's cores, the functions in its body that update variables."""

import contextlib
import functools
import io
from collections.abc import Sequence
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
from workbench.worker.restored import Restored
from workbench.worker.rewrites import proof
from workbench.worker.rewrites.graph_proof import ONLY_ONCE, RUNS_ONCE, GraphProof
from workbench.worker.rewrites.proof import Namespace, Unproven

STEPS = 4
# Of the size of the updates. Adam makes much of the rounding in a gradient that is nearly 0.
_TOLERANCE = 0.05
Argument = tuple[int, int | str]  # the core's index, and the argument's position or name


@dataclass(frozen=True)
class Graphs:
    numbers: frozenset[Argument] = frozenset()  # Python numbers that change, and so become tensors
    shapes_vary: bool = False
    remarks: tuple[str, ...] = ()
    # Arrays of float64 that become float32. Op by op, TensorFlow converts them where they are used.
    doubles: frozenset[Argument] = frozenset()


def as_graphs(model: StepModel, plan: Graphs, xla: bool | None) -> list[Any]:
    return [_as_graph(core, index, plan, xla) for index, core in enumerate(model.cores)]


def _as_graph(core: Any, index: int, plan: Graphs, xla: bool | None) -> Any:
    options = {"reduce_retracing": plan.shapes_vary}
    if isinstance(core, Function):
        if xla is None or xla == tensorflow_private.is_compiled_by_xla(core):
            return core
        core, options = tensorflow_private.function_recipe(core)
    graph = tf.function(core, **options | {"jit_compile": xla})
    setattr(graph, explain.BY_A_KNOB, True)
    numbers = {key for owner, key in plan.numbers if owner == index}
    doubles = {key for owner, key in plan.doubles if owner == index}

    def given(key: int | str, value: Any) -> Any:
        if key in doubles:
            return tf.cast(value, tf.float32)
        return tf.constant(value) if key in numbers else value

    def with_tensors(*args: Any, **kwargs: Any) -> Any:
        keywords = {name: given(name, value) for name, value in kwargs.items()}
        return graph(*map(given, range(len(args)), args), **keywords)

    return with_tensors if numbers or doubles else graph


def proven_graphs(workload: Workload, batches: Sequence[Any]) -> Graphs:
    loop_proof = _LoopProof(workload, batches)
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            loop_proof.prove()
        except Unproven as as_given:
            if not loop_proof.doubles:
                raise
            loop_proof.casts_doubles = True
            try:
                loop_proof.prove()
            except Unproven:
                raise as_given from None
    return loop_proof.plan()


def prove_groups(target: Restored, plan: Graphs) -> None:
    """Raise Unproven unless several steps can run in one graph."""
    if plan.numbers:
        raise Unproven("the step gets a Python number that changes")
    dataset = target.quick_batches()
    model = proof.plain_copy(target.workload)
    cores = as_graphs(model, plan, xla=False)
    groups = model.step.groups
    assert isinstance(groups, Groups)
    model.begin_epoch(0)
    step = tensorflow_private.unconverted(lambda batch: groups.step(cores, batch, 0))
    with proof.failing_as("the step cannot be traced for batches of any size"):
        results = tf.function(step).get_concrete_function(dataset.element_spec).structured_outputs
    parts = [] if results is None else tf.nest.flatten(results)
    if any(part is None or part.shape.rank != 0 for part in parts):
        raise Unproven("the step returns more than single numbers, which would have to be kept")
    with proof.failing_as("the step cannot run within a graph's loop"):
        list(in_groups(step, 2)(dataset.take(1)))


class _LoopProof(GraphProof):
    """Compares what the loop's body adds to the weights, and notes what its cores are given."""

    failure = "the step cannot be traced"

    def __init__(self, workload: Workload, batches: Sequence[Any]) -> None:
        self._workload = workload
        self._batches = batches
        self._numbers: dict[Any, set[float]] = {}  # by `Argument`
        self._lists: dict[Argument, set[str]] = {}  # the Python numbers within other arguments
        self.doubles: set[Argument] = set()
        self.casts_doubles = False
        self._constants: set[str] = set()  # numbers that a core reads, and whose changes are unseen

    def train(self) -> Any:
        self._model: StepModel = proof.plain_copy(self._workload)
        if self.as_graph:
            self._graphs = as_graphs(self._model, self.plan(), xla=None)
        cores = [functools.partial(self._call, index) for index in range(len(self._model.cores))]
        return _updates(self._model, self._batches, cores)

    def require_same(self, op_by_op: Any, as_graph: Any) -> None:
        if _are_close(op_by_op, as_graph):
            return
        # If two runs op by op differ too, the step is random, and the difference shows nothing.
        model = proof.plain_copy(self._workload)
        if _are_close(op_by_op, _updates(model, self._batches, model.cores)):
            raise Unproven(f"{RUNS_ONCE}, and then the variables learn something else")

    def plan(self) -> Graphs:
        numbers = frozenset(key for key, values in self._numbers.items() if len(values) > 1)
        if not all(self._model.step.cores[index].has_plain_arguments for index, _ in numbers):
            raise Unproven(
                "the step gets a Python number that changes, and would be traced for each. Pass a"
                " tensor"
            )
        if any(len(values) > 1 for values in self._lists.values()):
            raise Unproven(
                "the step gets Python numbers in a list, and would be traced for each. Pass an"
                " array"
            )
        shapes = {
            str([[*getattr(part, "shape", ())][1:] for part in tf.nest.flatten(batch)])
            for batch in self._batches
        }
        names = ", ".join(f"`{name}`" for name in sorted(self._constants))
        remark = (
            f"A graph keeps the first value of {names}. If your loop changes one, make it a"
            " tf.Variable."
        )
        doubles = frozenset(self.doubles if self.casts_doubles else ())
        return Graphs(numbers, len(shapes) > 1, (remark,) if names else (), doubles)

    def _call(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        core = self._model.cores[index]
        roots = self._roots(index, [*args, *kwargs.values()])
        is_first = index not in self.last_states
        with self.watching(lambda: side_effects.python_state(roots), index):
            if self.as_graph:
                # The first call builds in Python. A trace then runs both branches of a condition on
                # a tensor, so it shows what the steps so far have not reached.
                function = core if is_first else self._graphs[index]
                with contextlib.redirect_stdout(io.StringIO()) as printed:
                    result = function(*args, **kwargs)
                if printed.getvalue() and not is_first:
                    self.refuse(f"the step calls `print`, {ONLY_ONCE}. Use tf.print")
                return result
            for key, value in (*enumerate(args), *kwargs.items()):
                self._note_argument(index, key, value)
            with side_effects.impure_calls() as calls:
                result = core(*args, **kwargs)
            if calls and not (is_first and isinstance(core, Function)):
                self.refuse(f"the step calls {calls[0]}, {ONLY_ONCE}")
            if is_first:
                self._check_what_it_reads(Reach(roots))
            return result

    def _note_argument(self, index: int, key: Any, value: Any) -> None:
        argument = index, key
        is_plain = self._model.step.cores[index].has_plain_arguments
        if type(value) in (int, float):
            self._numbers.setdefault(argument, set()).add(value)
        elif isinstance(value, list | tuple):
            numbers = [part for part in tf.nest.flatten(value) if type(part) in (int, float)]
            self._lists.setdefault(argument, set()).add(repr(numbers))
        elif is_plain and isinstance(value, np.ndarray | np.generic) and value.dtype == np.float64:
            self.doubles.add(argument)

    def _roots(self, index: int, given: list[Any]) -> Namespace:
        """Return the core, and those of its arguments that may hold something between two calls."""
        core = self._model.step.cores[index]
        roots = {core.name: core.function}
        for name, value in self._model.step.uses.items():
            is_plain = isinstance(value, int | float | str | tf.Tensor | np.ndarray)
            if not is_plain and id(value) in map(id, given):
                roots[name] = value
        return roots

    def _check_what_it_reads(self, reach: Reach) -> None:
        rebound = self._model.step.rebound
        if rebound is None:  # the loop around the step is not known
            for name in reach.outer_names:
                if type(reach.values.get(name)) in (int, float, bool):
                    self._constants.add(name)
            return
        read = {*reach.outer_names, *(f".{name}" for name in reach.attributes)}
        if read & rebound:
            self.refuse_changing_input(min(read & rebound).lstrip("."))


def _updates(model: StepModel, batches: Sequence[Any], cores: Sequence[Any]) -> Any:
    """Return what these steps add to the weights, as one vector. They span two epochs."""

    def weights() -> Any:
        return np.concatenate([[], *(np.ravel(weight.numpy()) for weight in model.weights)])

    first: Any = None
    with proof.without_noise():
        for count, batch in enumerate(batches):
            epoch, step = divmod(count, STEPS // 2)
            if step == 0:
                model.begin_epoch(epoch)
            model.step.body(cores, batch, step)
            if first is None:  # only now, since the first step may make the weights
                first = weights()
    last = weights()
    return last - first if last.shape == np.shape(first) else last


def _are_close(old: Any, new: Any) -> bool:
    if old.shape != new.shape:
        return False
    return bool(np.linalg.norm(old - new) <= _TOLERANCE * np.linalg.norm(old))
