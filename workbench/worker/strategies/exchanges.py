"""Exchange the gradients of the shards that each worker holds, so that every worker gets their sum over all shards."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from workbench.config.schemes import DISAGREE_CODE, Scheme
from workbench.worker.strategies.link import Link

_TOLERANCE = 1e-3


class Exchange:
    def __init__(
        self, link: Link, scheme: Scheme, ranks: Sequence[int], exact: bool = False
    ) -> None:
        """`ranks` are the workers' ranks in the cluster.

        `exact` codes by XOR, and sums in a fixed order.
        """
        self._link, self._scheme, self._ranks, self._exact = link, scheme, ranks, exact
        self._me = ranks.index(link.rank)
        self._pending: list[Any] = []

    def __call__(self, gradients: dict[int, Any]) -> Any:
        if self._scheme.name == "all_reduce":
            return self._link.all_reduce(
                "gradients", self._ranks, gradients[self._me], counted=True
            )
        size = next(iter(gradients.values())).shape[0]
        is_coded = self._scheme.name == "coded"
        unit = self._scheme.workers * (self._scheme.redundancy if is_coded else 1)
        padded = {
            shard: tf.pad(gradient, [[0, -size % unit]]) for shard, gradient in gradients.items()
        }
        self._pending = [self._copies_agree(gradients)] if is_coded else []
        total = self._coded(padded) if is_coded else self._presummed(padded)
        # TensorFlow would drop a send whose result nothing reads.
        with tf.control_dependencies(self._pending):
            return tf.identity(total[:size])

    def _send(self, phase: str, sender: int, receivers: Sequence[int], like: Any) -> Any:
        ranks = [self._ranks[receiver] for receiver in receivers if receiver != sender]
        self._pending.append(
            self._link.transmit(f"{self._scheme} {phase}", self._ranks[sender], ranks, like)
        )
        return self._pending[-1]

    def _sum(self, parts: Sequence[Any]) -> Any:
        # TensorFlow may reorder additions, but not a cumulative sum.
        return tf.math.cumsum(tf.stack(parts))[-1] if self._exact else tf.add_n(parts)

    def _gather(self, piece: Any, owners: Sequence[int]) -> Any:
        return tf.concat(
            [self._send("gather", owner, range(len(owners)), piece) for owner in owners], 0
        )

    def _presummed(self, gradients: dict[int, Any]) -> Any:
        """The owner of each slice receives it summed over runs of shards, until it has them all."""
        workers, r, me = self._scheme.workers, self._scheme.redundancy, self._me
        slices = {
            shard: tf.reshape(gradient, [workers, -1]) for shard, gradient in gradients.items()
        }
        parts = [slices[shard][me] for shard in slices]
        for owner in range(workers):
            for offset in range(r, workers, r):
                sender = (owner + offset) % workers
                if sender == me:
                    run = [
                        slices[(me + step) % workers][owner]
                        for step in range(min(r, workers - offset))
                    ]
                    self._send(f"sum for {owner}", me, [owner], self._sum(run))
                elif owner == me:
                    parts.append(self._send(f"sum for {me}", sender, [me], parts[0]))
        return self._gather(self._sum(parts), range(workers))

    def _coded(self, gradients: dict[int, Any]) -> Any:
        size = self._scheme.redundancy + 1
        groups, (group, member) = self._scheme.workers // size, divmod(self._me, size)
        pieces = tf.unstack(tf.reshape(self._slice_of_group(gradients), [groups, -1]))
        parts = []
        for source in range(groups):
            for target in range(groups):
                if group in (source, target):
                    receiver = target * size + member
                    piece = self._send(
                        f"piece for {target}", source * size + member, [receiver], pieces[target]
                    )
                    if target == group:
                        parts.append(piece)
        owners = [index * size + place for place in range(size) for index in range(groups)]
        return self._gather(self._sum(parts), owners)

    def _slice_of_group(self, gradients: dict[int, Any]) -> Any:
        """This member's slice, summed over its group's shards.

        It decodes the one shard that it did not compute.
        """
        r = self._scheme.redundancy
        me = self._me % (r + 1)
        first, others = self._me - me, [member for member in range(r + 1) if member != me]
        cut = {
            shard - first: tf.reshape(gradient, [r + 1, r, -1])
            for shard, gradient in gradients.items()
        }
        add, subtract = (_xor, _xor) if self._exact else (operator.add, operator.sub)

        def segment(owner: int, sender: int) -> Any:
            return cut[owner][owner, sender - 1 if sender > owner else sender]

        packet, missing = functools.reduce(add, [segment(owner, me) for owner in others]), []
        for sender in range(r + 1):
            received = self._send("packet", first + sender, range(first, first + r + 1), packet)
            if sender != me:
                known = [segment(owner, sender) for owner in others if owner != sender]
                missing.append(functools.reduce(subtract, known, received))
        parts = [tf.stack(missing) if shard == me else cut[shard][me] for shard in range(r + 1)]
        return tf.reshape(self._sum(parts), [-1])

    def _copies_agree(self, gradients: dict[int, Any]) -> Any:
        """Assert that the workers' copies of a gradient agree.

        Decoding subtracts them, and would not notice.
        """
        workers, r = self._scheme.workers, self._scheme.redundancy
        if r == 1:
            return tf.no_op()
        own = tf.stack([self._checksum(gradient) for gradient in gradients.values()])
        spread = tf.scatter_nd([[shard] for shard in gradients], own, [workers])
        totals = tf.gather(self._link.all_reduce("checksums", self._ranks, spread), list(gradients))
        allowed = 0 if self._exact else _TOLERANCE * tf.abs(totals)
        return tf.debugging.Assert(
            ~tf.reduce_any(tf.abs(own * r - totals) > allowed), [DISAGREE_CODE]
        )

    def _checksum(self, gradient: Any) -> Any:
        if self._exact:
            return tf.reduce_sum(tf.cast(tf.bitcast(gradient, tf.int32), tf.int64)) % 2**40
        return tf.reduce_sum(tf.abs(gradient))


def _xor(one: Any, other: Any) -> Any:
    return tf.bitcast(
        tf.bitwise.bitwise_xor(tf.bitcast(one, tf.int32), tf.bitcast(other, tf.int32)), tf.float32
    )
