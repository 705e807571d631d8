"""What code can reach by its names, and whether that is a training."""

import ast
import functools
import json
import types

import keras
import pytest
import tensorflow as tf

from workbench.capture.loops.reach import Reach, package_of

pytestmark = pytest.mark.quick


class Trainer:
    def __init__(self):
        self.weight = tf.Variable(1.0)
        self.unused = tf.Variable(1.0)

    @property
    def dangerous(self):
        raise AssertionError("a property has run")

    def step(self):
        with tf.GradientTape() as tape:
            loss = self.weight**2 + self.dangerous
        self.weight.assign_sub(tape.gradient(loss, self.weight))

    def count(self):
        self.weight.assign_add(1)


def reach_of(code, following="all", **space):
    return Reach.of(ast.parse(code).body, space, following)


def test_only_the_attributes_that_code_names_are_followed():
    trainer = Trainer()
    reach = reach_of("trainer.step()", trainer=trainer)
    assert reach.values["trainer.weight"] is trainer.weight
    assert "trainer.unused" not in reach.values
    assert reach.learns


def test_a_counter_assigns_and_does_not_learn():
    reach = reach_of("trainer.count()", trainer=Trainer())
    assert reach.assigns
    assert not reach.learns


@pytest.mark.parametrize(
    "wrap",
    [tf.function, functools.partial, lambda step: lambda: step(), lambda step: {"key": [step]}],
)
def test_a_step_is_found_within_what_wraps_it(wrap):
    assert reach_of("run()", run=wrap(Trainer().step)).learns


def test_following_can_stop_at_a_graph_or_at_any_function():
    step = Trainer().step
    assert reach_of("run()", "python", run=step).differentiates
    assert not reach_of("run()", "python", run=tf.function(step)).differentiates
    assert not reach_of("run()", "none", run=step).differentiates


def test_apply_is_an_update_only_beside_an_optimizer():
    assert reach_of("a.apply(b)", a=keras.optimizers.SGD()).optimizes
    assert not reach_of("a.apply(b)", a=types.SimpleNamespace()).optimizes


def test_the_package_of_the_users_own_code_is_none():
    values = [json, json.loads, keras.layers.Dense, 1, Trainer, reach_of]
    assert list(map(package_of, values)) == ["json", "json", "keras", "builtins", None, None]
