"""Exchange the gradients of each worker's shards, so that all get the sum over all shards."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from workbench.config.schemes import DISAGREE_CODE, Scheme
from workbench.worker.strategies.link import Link

_TOLERANCE = 1e-3


class Exchange:
    def __init__(self, link: Link, scheme: Scheme, ranks: Sequence[int], exact: bool) -> None:
        """`ranks` are the workers' ranks in the cluster.

        `exact` codes by XOR, and sums in a fixed order.
        """
        self._link = link
        self._scheme = scheme
        self._workers = scheme.workers
        self._redundancy = scheme.redundancy
        self._ranks = ranks
        self._exact = exact
        self._me = ranks.index(link.rank)

    def __call__(self, gradients: dict[int, Any]) -> Any:
        """Return the sum over all shards, given this worker's flat gradients by shard."""
        if self._scheme.name == "all_reduce":
            own = gradients[self._me]
            return self._link.all_reduce("gradients", self._ranks, own, counted=True)
        self._pending: list[Any] = []
        if self._scheme.name == "coded":
            self._assert_copies_agree(gradients)
            total = self._coded(_padded(gradients, self._workers * self._redundancy))
        else:
            total = self._presummed(_padded(gradients, self._workers))
        size = next(iter(gradients.values())).shape[0]
        # TensorFlow would drop a send whose result nothing reads.
        with tf.control_dependencies(self._pending):
            return tf.identity(total[:size])

    def _send(self, phase: str, sender: int, receivers: Sequence[int], like: Any) -> Any:
        ranks = [self._ranks[receiver] for receiver in receivers if receiver != sender]
        sent = self._link.transmit(f"{self._scheme} {phase}", self._ranks[sender], ranks, like)
        self._pending.append(sent)
        return sent

    def _sum(self, parts: Sequence[Any]) -> Any:
        # TensorFlow may reorder additions, but not a cumulative sum.
        return tf.math.cumsum(tf.stack(parts))[-1] if self._exact else tf.add_n(parts)

    def _gather(self, piece: Any, owners: Sequence[int]) -> Any:
        pieces = [self._send("gather", owner, range(self._workers), piece) for owner in owners]
        return tf.concat(pieces, 0)

    def _presummed(self, gradients: dict[int, Any]) -> Any:
        """Send each slice to its owner, summed over runs of shards, until the owner has all."""
        workers = self._workers
        me = self._me
        slices = {shard: tf.reshape(gradients[shard], [workers, -1]) for shard in gradients}
        parts = [slices[shard][me] for shard in slices]
        for owner in range(workers):
            for offset in range(self._redundancy, workers, self._redundancy):
                sender = (owner + offset) % workers
                if sender == me:
                    length = min(self._redundancy, workers - offset)
                    run = [slices[(me + step) % workers][owner] for step in range(length)]
                    self._send(f"sum for {owner}", me, [owner], self._sum(run))
                elif owner == me:
                    parts.append(self._send(f"sum for {me}", sender, [me], parts[0]))
        return self._gather(self._sum(parts), range(workers))

    def _coded(self, gradients: dict[int, Any]) -> Any:
        """Sum within each group by coded packets, then across the groups, and gather the sums."""
        size = self._redundancy + 1
        groups = self._workers // size
        group, member = divmod(self._me, size)
        pieces = tf.unstack(tf.reshape(self._slice_of_group(gradients), [groups, -1]))
        parts = []
        for source, target in itertools.product(range(groups), repeat=2):
            if group in (source, target):
                sender = source * size + member
                receiver = target * size + member
                piece = self._send(f"piece for {target}", sender, [receiver], pieces[target])
                if target == group:
                    parts.append(piece)
        owners = [index * size + place for place in range(size) for index in range(groups)]
        return self._gather(self._sum(parts), owners)

    def _slice_of_group(self, gradients: dict[int, Any]) -> Any:
        """Return this member's slice, summed over its group's shards.

        It decodes the one shard that it did not compute.
        """
        size = self._redundancy + 1
        members = range(size)
        me = self._me % size
        first = self._me - me
        others = [member for member in members if member != me]
        segments = {
            shard - first: tf.reshape(gradients[shard], [size, size - 1, -1]) for shard in gradients
        }
        add = _xor if self._exact else tf.add
        subtract = _xor if self._exact else tf.subtract

        def segment(owner: int, sender: int) -> Any:
            """Return the part of the slice that `owner` lacks, which `sender` is to send."""
            return segments[owner][owner, sender - 1 if sender > owner else sender]

        packet = functools.reduce(add, [segment(owner, me) for owner in others])
        missing = []
        for sender in members:
            received = self._send("packet", first + sender, range(first, first + size), packet)
            if sender != me:
                known = [segment(owner, sender) for owner in others if owner != sender]
                missing.append(functools.reduce(subtract, known, received))
        parts = [tf.stack(missing) if shard == me else segments[shard][me] for shard in members]
        return tf.reshape(self._sum(parts), [-1])

    def _assert_copies_agree(self, gradients: dict[int, Any]) -> None:
        """Assert that the workers' copies of a gradient agree.

        Decoding subtracts them, and would not notice.
        """
        if self._redundancy == 1:
            return
        own = tf.stack([self._checksum(gradient) for gradient in gradients.values()])
        spread = tf.scatter_nd([[shard] for shard in gradients], own, [self._workers])
        totals = tf.gather(self._link.all_reduce("checksums", self._ranks, spread), list(gradients))
        allowed = 0 if self._exact else _TOLERANCE * tf.abs(totals)
        differ = tf.reduce_any(tf.abs(own * self._redundancy - totals) > allowed)
        self._pending.append(tf.debugging.Assert(~differ, [DISAGREE_CODE]))

    def _checksum(self, gradient: Any) -> Any:
        if self._exact:
            return tf.reduce_sum(tf.cast(tf.bitcast(gradient, tf.int32), tf.int64)) % 2**40
        return tf.reduce_sum(tf.abs(gradient))


def _padded(gradients: dict[int, Any], multiple: int) -> dict[int, Any]:
    return {
        shard: tf.pad(gradient, [[0, -gradient.shape[0] % multiple]])
        for shard, gradient in gradients.items()
    }


def _xor(one: Any, other: Any) -> Any:
    return tf.bitcast(tf.bitcast(one, tf.int32) ^ tf.bitcast(other, tf.int32), tf.float32)
