"""TensorFlow's collectives between the tasks of a cluster, with a count of the bytes sent."""

import json
import multiprocessing
import time
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.compat import tensorflow_private
from workbench.worker.strategies.cluster import Cluster

_MESSAGE_BYTES = 2048


class SharedMedium:
    """An emulated slow link that carries one packet at a time.

    Make it before the cluster is forked.
    """

    def __init__(self) -> None:
        # The time at which it is free, its bytes per second, and whether it can multicast.
        self._state = multiprocessing.get_context("fork").Array("d", 3)

    def set(self, mbps: float | None, multicast: bool) -> None:
        self._state[:] = [0, (mbps or 0) * 1e6 / 8, multicast]

    def carry(self, multicast_bytes: int, unicast_bytes: int) -> bool:
        """Wait until a packet has passed. The result is only for the graph to depend on."""
        with self._state.get_lock():
            free_at, speed, multicast = self._state[:]
            # Without bytes of its own, the receiver overhears a packet that is already under way.
            size = multicast_bytes if multicast else unicast_bytes
            if speed and size:
                free_at = max(free_at, time.monotonic()) + size / speed
                self._state[0] = free_at
        time.sleep(max(0.0, free_at - time.monotonic()))
        return True


class Link:
    """Every member of an exchange must make the same call, under the same label."""

    def __init__(self, cluster: Cluster) -> None:
        tensorflow_private.tolerate_pauses(cluster.hosts.join_seconds)
        # The strategy serves only to start the collectives.
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy(cluster.resolver())
        self.rank = cluster.hosts.rank
        self.everyone = range(len(cluster.hosts.addresses))
        self.medium: SharedMedium | None = None
        with tf.device("CPU:0"):
            # The bytes that this task has sent, counted as multicast and as unicast.
            self.sent = tf.Variable(tf.zeros(2, tf.int64), trainable=False)

    def transmit(
        self,
        label: str,
        sender: int,
        receivers: Sequence[int],
        like: Any,
        already_multicast: bool = False,
    ) -> Any:
        """Return the sender's `like` in every task.

        Receivers pass any tensor of the same shape and type.
        """
        if not receivers:
            return like
        if self.rank == sender:
            size = like.shape.num_elements() * like.dtype.size
            like = self._counted(like, 0 if already_multicast else size, size * len(receivers))
        return self.broadcast(label, sender, receivers, like)

    def broadcast(self, label: str, sender: int, receivers: Sequence[int], like: Any) -> Any:
        """Transmit what is no part of a step, and so is not counted."""
        keys = _keys(f"{label} from {sender}", [sender, *receivers], like)
        with tf.device("CPU:0"):
            if self.rank == sender:
                return tf.raw_ops.CollectiveBcastSendV2(input=like, **keys) if receivers else like
            shape = tf.constant(like.shape.as_list(), tf.int32)
            return tf.raw_ops.CollectiveBcastRecvV2(shape=shape, T=like.dtype, **keys)

    def all_reduce(
        self, label: str, members: Sequence[int], part: Any, counted: bool = False
    ) -> Any:
        """Return the sum of the members' parts, by TensorFlow's ring."""
        count = len(members)
        if count == 1:
            return part
        # The ring sends within TensorFlow, so its share is taken from the ring's definition.
        if counted:
            share = round(2 * (count - 1) / count * part.shape.num_elements() * part.dtype.size)
            part = self._counted(part, share, share)
        with tf.device("CPU:0"):
            keys = _keys(label, members, part)
            return tf.raw_ops.CollectiveReduceV2(
                input=part, ordering_token=[], merge_op="Add", final_op="Id", **keys
            )

    def agree(self, value: Any) -> Any:
        """Return the chief's value, which must be short and fit in JSON."""
        text = json.dumps(value).encode() if self.rank == 0 else b""
        message = tf.constant(np.frombuffer(text.ljust(_MESSAGE_BYTES), np.int64))
        return json.loads(self.broadcast("note", 0, self.everyone[1:], message).numpy().tobytes())

    def _counted(self, packet: Any, multicast_bytes: int, unicast_bytes: int) -> Any:
        sizes = [multicast_bytes, unicast_bytes]
        with tf.control_dependencies([packet]), tf.device("CPU:0"):
            done = [self.sent.assign_add(sizes)]
            if self.medium:
                done.append(tf.numpy_function(self.medium.carry, sizes, tf.bool))
        with tf.control_dependencies(done):
            return tf.identity(packet)


def _keys(label: str, members: Sequence[int], like: Any) -> dict[str, int]:
    """Return a collective's keys, which each task derives alike without communicating."""

    def key(*parts: object) -> int:
        return 2**29 + zlib.crc32(repr(parts).encode()) % 2**29

    group = sorted(members)
    instance = key(label, group, like.shape.as_list(), like.dtype.name)
    return {"group_size": len(group), "group_key": key(group), "instance_key": instance}
