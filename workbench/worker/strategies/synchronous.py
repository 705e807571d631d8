"""One process for each replica. All take the same update, by all-reduce or a coded exchange."""

import functools
import random
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from workbench.capture.stages import Stage
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.config.schemes import Name, Scheme
from workbench.protocol.messages import Readback
from workbench.worker.feed import for_fit, rows
from workbench.worker.strategies import sharding
from workbench.worker.strategies.base import StepFunction, Strategy, fused, train_with
from workbench.worker.strategies.cluster import Cluster
from workbench.worker.strategies.exchanges import Exchange
from workbench.worker.strategies.flat import assign_flat, flattened
from workbench.worker.strategies.link import Link
from workbench.worker.strategies.split_step import SplitStep


class Synchronous(Strategy):
    in_processes = True

    def __init__(self, cluster: Cluster, exact: bool) -> None:
        layout = cluster.replication
        self.link = Link(cluster)
        self.replicas = layout.replicas
        self.leads = self.link.rank == 0
        self._coded = layout.strategy == "coded"
        self._exact = exact
        name: Name = "coded" if self._coded else "all_reduce"
        self._scheme = Scheme(name, layout.replicas, layout.redundancy)
        self._shards = self._scheme.shards(self.link.rank)
        self.seed: int = self.agree(random.SystemRandom().randrange(2**30))
        self._split: SplitStep | None = None
        self.counts = tf.Variable(tf.zeros(2, tf.int64), trainable=False)

    def adopt(self, model: ModelLike, readback: Readback) -> None:
        self._model = model
        self._cautions = readback.cautions
        train_with(model, self._train_function)

    def feed(self, arguments: dict[str, Any], pipeline: Stage | None = None) -> dict[str, Any]:
        x = pipeline or arguments["x"]
        pipeline = sharding.in_fixed_order(x, self._coded) if isinstance(x, Stage) else None
        if pipeline and not self._coded:
            early = sharding.sharded_early(pipeline, self.link.rank, self.replicas)
            if early is not None:
                return {**arguments, "x": early}
        batches = keras_private.batches(for_fit(arguments, pipeline))
        # A coded worker needs several shards of each batch, and cuts them within the step.
        if not self._coded:
            batches = sharding.cut_batches(batches, self.link.rank, self.replicas)
        return {"x": batches, "shuffle": False}

    def prepare(self, spec: Any) -> None:
        if self._split:
            return
        self._split = SplitStep(self._model, spec, self.seed)
        for shard in self._shards:
            self._split.trace(shard)
        self.share(self._model.variables)  # each host has drawn weights of its own
        updates = len(self._split.updates)
        if updates > 1:
            self._cautions.append(
                f"train_step makes {updates} updates. Under this strategy all their"
                " gradients come from the weights as they were before the first."
            )
        layers = keras_private.all_layers(self._model)
        if any(getattr(layer, "synchronized", False) for layer in layers):
            self._cautions.append("BatchNormalization is not synchronized across processes.")

    def _train_function(self) -> StepFunction:
        # The step is made at the first call, since it needs the spec of the batches.
        traced = functools.cache(lambda: fused(self._model, self._step()))

        def train(iterator: Any) -> Any:
            self.prepare(iterator.element_spec)
            return traced()(iterator)

        return train

    def _step(self) -> Any:
        split = self._split
        assert split
        rank = self.link.rank
        exchange = Exchange(self.link, self._scheme, self.link.everyone, self._exact)

        def step(batch: Any) -> Any:
            examples = tf.cast(rows(batch), tf.float32)
            if self._coded:
                own = {each: sharding.shard_of(batch, each, self.replicas) for each in self._shards}
                gradients, logs = split.gradients(own)
                total = exchange(gradients)
            else:  # the number of rows is appended to the gradient, so that one exchange sums both
                gradients, logs = split.gradients({rank: batch})
                summed = exchange({rank: tf.concat([gradients[rank], [examples]], 0)})
                total = summed[:-1]
                examples = summed[-1]
            split.compiled_apply(total / examples)
            self.counts.assign_add([tf.cast(examples, tf.int64), 1])
            return logs

        return tf.function(step, autograph=False, input_signature=[split.spec])

    def settings(self) -> dict[str, Any]:
        if not self._coded:
            return {"strategy": "multi_worker", "replicas": self.replicas}
        return {
            "strategy": "coded",
            "replicas": self.replicas,
            "redundancy": self._scheme.redundancy,
            "coding": "xor" if self._exact else "additive",
        }

    def agree(self, value: Any) -> Any:
        return self.link.agree(value)

    def share(self, variables: list[Any], sender: int = 0) -> None:
        others = [rank for rank in self.link.everyone if rank != sender]
        for group, vector in _as_vectors(variables):
            assign_flat(self.link.broadcast("variables", sender, others, vector), group)

    def merge(self) -> None:
        # A metric's state is a sum, which only the chief keeps.
        for group, vector in _as_vectors(self._model.metrics_variables):
            total = self._sum("metrics", vector)
            assign_flat(total if self.leads else tf.zeros_like(total), group)
        for group, vector in _as_vectors(self._split.statistics if self._split else []):
            assign_flat(self._sum("statistics", vector) / self.replicas, group)

    def bytes_per_step(self) -> float | None:
        _, unicast_bytes = self._sum("bytes", self.link.sent.value())
        steps = int(self.counts[1])
        return int(unicast_bytes) / steps if steps else None

    def _sum(self, label: str, part: Any) -> Any:
        return self.link.all_reduce(label, self.link.everyone, part)


def _as_vectors(variables: list[Any]) -> Iterator[tuple[list[Any], Any]]:
    """Yield the float32 variables and their values as a vector, then other numbers as float64."""
    floats = [each for each in variables if each.dtype == "float32"]
    others = [each for each in variables if each.dtype not in ("float32", "string")]
    for group, dtype in ((floats, "float32"), (others, "float64")):
        if group:
            yield group, flattened((each.value for each in group), dtype)
