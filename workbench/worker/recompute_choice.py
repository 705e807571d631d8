"""Choose the parts of a model that are worth running twice, and that give the same result twice."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import keras

from workbench.compat import keras_private
from workbench.protocol.messages import Readback
from workbench.worker.activations import Forward, LayerCall, size
from workbench.worker.recomputing import recompute, recompute_between
from workbench.worker.rewrites import proof

# Bytes; a smaller saving is lost in the 5% by which a peak varies between runs.
_LEAST_SAVING = 30_000_000


@dataclass
class Blocks:
    layers: list[Any] = field(default_factory=list)  # recomputed whole
    # Arguments of `recompute_between`.
    chains: list[tuple[Any, list[int], list[int]]] = field(default_factory=list)
    # The bytes that each recomputed part no longer keeps.
    freed: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.freed)


def apply_recompute(model: Any, batches: Any, readback: Readback) -> Blocks:
    blocks, reason = _choose(model, batches)
    if reason:
        readback.ignored["recompute"] = reason
        return Blocks()
    for layer in blocks.layers:
        recompute(layer)
    for chain in blocks.chains:
        recompute_between(*chain)
    return blocks


def _choose(model: Any, batches: Any) -> tuple[Blocks, str]:
    blocks = Blocks()
    if type(model).call is keras.Model.call:
        return blocks, "the model has no `call` whose layers could be run again"
    if model.distribute_strategy.num_replicas_in_sync > 1:
        return blocks, "it is not supported under the mirrored strategy"
    if model.run_eagerly:
        return blocks, "the model runs eagerly"
    try:
        forward = proof.forward_on(model, next(iter(batches)))
    except proof.Unproven as reason:
        return blocks, str(reason)
    whole = forward.calls[-1]
    _divide(whole, forward, blocks)
    held = forward.held(whole.operations)
    # The largest part is held again while it is recomputed.
    if sum(blocks.freed) - max(blocks.freed, default=0) >= _LEAST_SAVING:
        return blocks, ""
    if held < 2 * _LEAST_SAVING:
        return (
            blocks,
            f"the activations take only {held / 1e6:.2g} MB, so the peak would not fall measurably",
        )
    return (
        blocks,
        "the model does not divide into parts that can be run again alike, and that keep much",
    )


def _divide(call: LayerCall, forward: Forward, blocks: Blocks) -> None:
    inside = set(call.operations)
    children = [
        c
        for c in forward.calls
        if c.depth == call.depth + 1 and c.operations and c.operations[0] in inside
    ]
    in_chain: list[LayerCall] = []
    if _is_graph(call.layer) and _called_once(call, forward):
        in_chain = _cut(call, children, forward, blocks)
    for child in children:
        if child in in_chain:
            continue
        if _is_large_block(child, forward):
            _divide(child, forward, blocks)
        elif _called_once(child, forward) and (freed := _freed([child], child.operations, forward)):
            blocks.layers.append(child.layer)
            blocks.freed.append(freed)


def _is_large_block(call: LayerCall, forward: Forward) -> bool:
    """Whether the layer would hold too much while it is recomputed, so that its sublayers are divided instead."""
    has_layers = len(keras_private.all_layers(call.layer)) > 1
    return (
        has_layers
        and forward.held(call.operations) > forward.held(forward.calls[-1].operations) / 3
    )


def _is_graph(layer: Any) -> bool:
    return type(layer).call is keras.Sequential.call or keras_private.has_functional_call(layer)


def _called_once(call: LayerCall, forward: Forward) -> bool:
    return sum(other.layer is call.layer for other in forward.calls) == 1


def _cut(
    call: LayerCall, children: list[LayerCall], forward: Forward, blocks: Blocks
) -> list[LayerCall]:
    """Cut where one tensor is all that later layers need, into about as many parts as each has layers."""
    if any(child.masked for child in children):  # a mask does not pass from one part to the next
        return []
    position = {op: index for index, op in enumerate(call.operations)}
    inputs = [(tensor, index) for index, op in enumerate(call.operations) for tensor in op.inputs]
    uses = [
        (tensor, index)
        for tensor, index in inputs
        if tensor.dtype.is_numeric or tensor.dtype.name == "string"
    ]
    uses += [(tensor, len(position)) for tensor in call.outputs]
    last_use = {tensor.name: (position.get(tensor.op, -1), index) for tensor, index in uses}
    goal = forward.held(call.operations) / max(2, round(math.sqrt(len(children))) + 1)
    cuts, ends = [], [0]
    for child in children[:-1]:
        end = position[child.operations[-1]] + 1
        alive = [name for name, (made, used) in last_use.items() if made < end <= used]
        alone = alive == [tensor.name for tensor in child.outputs] and len(alive) == 1
        if (
            alone
            and _called_once(child, forward)
            and forward.held(call.operations[ends[-1] : end]) >= goal * 0.8
        ):
            cuts.append(call.layer.layers.index(child.layer))
            ends.append(end)
    recomputed, covered = [], []
    for index, (start, end) in enumerate(
        itertools.pairwise([*ends, len(position)]) if cuts else ()
    ):
        part = [child for child in children if start <= position[child.operations[0]] < end]
        divisible = any(_is_large_block(child, forward) for child in part)
        if not divisible and (freed := _freed(part, call.operations[start:end], forward)):
            recomputed.append(index)
            blocks.freed.append(freed)
            covered += part
    if recomputed:
        blocks.chains.append((call.layer, cuts, recomputed))
    return covered


def _freed(part: list[LayerCall], operations: list[Any], forward: Forward) -> int:
    """The bytes that recomputing frees; 0 if a second run might differ, or a gradient be lost."""
    inside = set(operations)
    entering = {
        tensor.name: tensor for op in operations for tensor in op.inputs if tensor.op not in inside
    }
    entering = {
        name: tensor for name, tensor in entering.items() if tensor.dtype.name != "resource"
    }
    one_float = len(entering) == 1 and all(tensor.dtype.is_floating for tensor in entering.values())
    stateful = any(
        op.type.startswith("Random") or "PyFunc" in op.type or op.type in {"If", "While"}
        for op in inside
    )
    restorable = {"seed_generator_state", "moving_mean", "moving_variance"}
    variables = [variable for call in part for variable in call.layer.variables]
    assigns = sum(op.type.startswith("Assign") for op in inside) > sum(
        v.name in restorable for v in variables
    )
    if (
        not (part and one_float)
        or stateful
        or assigns
        or inside & forward.losses
        or any(c.masked for c in part)
    ):
        return 0
    if len(part[0].inputs) != 1 or not all(tensor.dtype.is_floating for tensor in part[-1].outputs):
        return 0
    return max(0, forward.held(operations) - sum(map(size, part[-1].outputs)))
