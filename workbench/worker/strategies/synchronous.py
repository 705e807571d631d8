"""One process for each replica, all taking the same update: by all-reduce, or by a coded exchange."""

import random
from typing import Any, TypeVar

import keras
import tensorflow as tf

from workbench.capture.stages import Stage
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.config.schemes import Scheme
from workbench.protocol.messages import Readback
from workbench.worker.feed import for_fit, rows
from workbench.worker.strategies import sharding
from workbench.worker.strategies.base import StepFunction, Strategy, fused, train_with
from workbench.worker.strategies.cluster import Cluster
from workbench.worker.strategies.exchanges import Exchange
from workbench.worker.strategies.link import Link
from workbench.worker.strategies.split_step import SplitStep

T = TypeVar("T")


class Synchronous(Strategy):
    in_processes = True

    def __init__(self, cluster: Cluster, exact: bool) -> None:
        layout, self.link = cluster.replication, Link(cluster)
        self.replicas, self.leads = layout.replicas, self.link.rank == 0
        self._coded, self._exact = layout.strategy == "coded", exact
        self._scheme = Scheme(
            "coded" if self._coded else "all_reduce", layout.replicas, layout.redundancy
        )
        self.seed: int = self.agree(random.SystemRandom().randrange(2**30))
        self._split: SplitStep | None = None
        self.counts = tf.Variable(tf.zeros(2, tf.int64), trainable=False)

    def adopt(self, model: ModelLike, readback: Readback) -> None:
        self._model, self._readback = model, readback
        train_with(model, self._train_function)

    def feed(self, arguments: dict[str, Any], pipeline: Stage | None = None) -> dict[str, Any]:
        x, rank = pipeline or arguments["x"], self.link.rank
        pipeline = sharding.in_fixed_order(x, self._coded) if isinstance(x, Stage) else None
        if self._coded:  # it needs several shards of each batch, and cuts them within the step
            return {"x": keras_private.batches(for_fit(arguments, pipeline)), "shuffle": False}
        if (
            pipeline
            and (early := sharding.sharded_early(pipeline, rank, self.replicas)) is not None
        ):
            return {**arguments, "x": early}
        whole = keras_private.batches(for_fit(arguments, pipeline))
        return {"x": sharding.cut_batches(whole, rank, self.replicas), "shuffle": False}

    def prepare(self, spec: Any) -> None:
        if self._split:
            return
        self._split = SplitStep(self._model, spec, self.seed)
        for shard in self._scheme.shards(self.link.rank):
            self._split.trace(shard)
        self.share(self._model.variables)  # each host has drawn weights of its own
        if self._split.updates > 1:
            self._readback.cautions.append(
                f"train_step makes {self._split.updates} updates. Under this strategy all their"
                " gradients come from the weights as they were before the first."
            )
        if any(
            getattr(layer, "synchronized", False) for layer in keras_private.all_layers(self._model)
        ):
            self._readback.cautions.append(
                "BatchNormalization is not synchronized across processes."
            )

    def _train_function(self) -> StepFunction:
        train: list[StepFunction] = []

        def function(iterator: Any) -> Any:
            if not train:
                self.prepare(iterator.element_spec)
                train.append(fused(self._model, self._step()))
            return train[0](iterator)

        return function

    def _step(self) -> StepFunction:
        split, link = self._split, self.link
        assert split
        exchange = Exchange(link, self._scheme, link.everyone, self._exact)
        apply = tf.function(split.apply, autograph=False, jit_compile=bool(self._model.jit_compile))

        def step(batch: Any) -> Any:
            examples = tf.cast(rows(batch), tf.float32)
            if self._coded:
                shards = self._scheme.shards(link.rank)
                gradients, logs = split.gradients(
                    {s: sharding.shard_of(batch, s, self.replicas) for s in shards}
                )
                total = exchange(gradients)
            else:  # the number of rows is appended to the gradient, so that one exchange sums both
                gradients, logs = split.gradients({link.rank: batch})
                summed = exchange({link.rank: tf.concat([gradients[link.rank], [examples]], 0)})
                total, examples = summed[:-1], summed[-1]
            apply(total / examples)
            self.counts.assign_add([tf.cast(examples, tf.int64), 1])
            return logs

        traced: StepFunction = tf.function(step, autograph=False, input_signature=[split.spec])
        return traced

    def settings(self) -> dict[str, Any]:
        if not self._coded:
            return {"strategy": "multi_worker", "replicas": self.replicas}
        coding = "xor" if self._exact else "additive"
        return {
            "strategy": "coded",
            "replicas": self.replicas,
            "redundancy": self._scheme.redundancy,
            "coding": coding,
        }

    def agree(self, value: T) -> T:
        agreed: T = self.link.agree(value)
        return agreed

    def share(self, variables: list[Any], sender: int = 0) -> None:
        others = [rank for rank in self.link.everyone if rank != sender]
        for group in _by_type(variables):
            _unpack(self.link.broadcast("variables", sender, others, _packed(group)), group)

    def merge(self) -> None:
        # A metric's state is a sum, which only the chief keeps.
        for group in _by_type(self._model.metrics_variables):
            total = self.link.all_reduce("metrics", self.link.everyone, _packed(group))
            _unpack(total if self.leads else tf.zeros_like(total), group)
        for group in _by_type(self._split.statistics if self._split else []):
            _unpack(
                self.link.all_reduce("statistics", self.link.everyone, _packed(group))
                / self.replicas,
                group,
            )

    def bytes_per_step(self) -> float | None:
        sent, steps = (
            self.link.all_reduce("bytes", self.link.everyone, self.link.sent.value()),
            int(self.counts[1]),
        )
        return int(sent[1]) / steps if steps else None


def _by_type(variables: list[Any]) -> list[list[Any]]:
    numeric = [variable for variable in variables if variable.dtype != "string"]
    groups = [[v for v in numeric if (v.dtype == "float32") == wanted] for wanted in (True, False)]
    return [group for group in groups if group]


def _packed(variables: list[Any]) -> Any:
    dtype = tf.float32 if variables[0].dtype == "float32" else tf.float64
    return tf.concat(
        [tf.reshape(tf.cast(variable.value, dtype), [-1]) for variable in variables], 0
    )


def _unpack(flat: Any, variables: list[Any]) -> None:
    sizes = [int(keras.ops.size(variable)) for variable in variables]
    for variable, part in zip(variables, tf.split(flat, sizes), strict=True):
        variable.value.assign(tf.reshape(tf.cast(part, variable.dtype), variable.value.shape))
