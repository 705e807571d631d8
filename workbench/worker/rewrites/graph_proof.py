"""Show that a training step does as a graph what it did op by op.

A graph runs the step's Python once, while it is traced. Whatever that Python counts, draws or reads
afresh in each step would then stand still.
"""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import tensorflow as tf

from workbench.worker.rewrites.proof import Unproven, failing_as
from workbench.worker.side_effects import State, changes

ONLY_ONCE = "which a graph would do only once"
RUNS_ONCE = "a graph runs the step's Python only once"


class GraphProof(abc.ABC):
    """Takes a few steps on a copy op by op, then on another copy as a graph, and compares them.

    A subclass says how the steps are taken: by a model's `train_step`, or by the user's loop.
    """

    failure: str  # the reason, if the step raises an error as a graph
    sees_private = False  # whether attributes such as `self._count` are watched too

    @abc.abstractmethod
    def train(self) -> Any:
        """Take the steps on a fresh copy, each within `watching`, and return what was learnt."""

    @abc.abstractmethod
    def require_same(self, op_by_op: Any, as_graph: Any) -> None:
        """Raise Unproven unless the two results of `train` agree."""

    def prove(self) -> None:
        op_by_op = self._run(as_graph=False)
        was_eager = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(False)
        try:
            with failing_as(self.failure):
                as_graph = self._run(as_graph=True)
        finally:
            tf.config.run_functions_eagerly(was_eager)
        self.require_same(op_by_op, as_graph)

    def _run(self, as_graph: bool) -> Any:
        self.as_graph = as_graph
        self.last_states: dict[int, State] = {}  # by function, after its latest call
        self._refusals: list[Unproven] = []
        learnt = self.train()
        if self._refusals:  # the user's loop has caught it
            raise self._refusals[0]
        return learnt

    def refuse(self, reason: str) -> NoReturn:
        self._refusals.append(Unproven(reason))
        raise self._refusals[-1]

    def refuse_changing_input(self, name: str) -> NoReturn:
        self.refuse(
            f"the step reads `{name}`, which the loop changes, and a graph would keep its first"
            " value. Use a tf.Variable"
        )

    @contextlib.contextmanager
    def watching(self, python_state: Callable[[], State], function: int = 0) -> Iterator[None]:
        """Refuse if a Python value changes within this call of a function, or since its last."""
        before = python_state()
        yield
        last = self.last_states.get(function)
        after = self.last_states[function] = python_state()
        if last is None:  # the first call also builds the layers
            return
        for name in changes(before, after, self.sees_private):
            if name not in {"random", "np.random"}:
                self.refuse(
                    f"each step changes `{name}` in Python, {ONLY_ONCE}. Move that out of the step,"
                    " or use a tf.Variable"
                )
            if not (self.as_graph and name == "random"):  # tracing itself may draw from `random`
                self.refuse(f"the step draws from `{name}`, {ONLY_ONCE}. Use tf.random")
        for name in changes(last, before):
            if "random" not in name:
                self.refuse_changing_input(name)
