"""Choose the parts of a model that are worth running twice, and give the same result twice."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import keras

from workbench.compat.interfaces import ModelLike
from workbench.compat.keras_private import all_layers, has_functional_call
from workbench.protocol.messages import Readback
from workbench.worker.activations import Forward, LayerCall, size
from workbench.worker.declined import Declined
from workbench.worker.recomputing import recompute, recompute_between
from workbench.worker.rewrites import proof

# Bytes; a smaller saving is lost in the 5% by which a peak varies between runs.
_LEAST_SAVING = 30_000_000
# `recompute` puts these variables back before the second run.
_RESTORED = {"seed_generator_state", "moving_mean", "moving_variance"}
Calls = list[LayerCall]


@dataclass
class Blocks:
    layers: list[Any] = field(default_factory=list)  # each is recomputed whole
    chains: list[Any] = field(default_factory=list)  # the arguments of each `recompute_between`
    freed: list[int] = field(default_factory=list)  # the bytes that each part no longer keeps

    def __bool__(self) -> bool:
        return bool(self.freed)


def apply_recompute(model: ModelLike, batches: Any, readback: Readback) -> Blocks:
    try:
        blocks = _choose(model, batches)
    except Declined as reason:
        readback.ignored["recompute"] = str(reason)
        return Blocks()
    for layer in blocks.layers:
        recompute(layer)
    for chain in blocks.chains:
        recompute_between(*chain)
    return blocks


def _choose(model: ModelLike, batches: Any) -> Blocks:
    if type(model).call is keras.Model.call:
        raise Declined("the model has no `call` whose layers could be run again")
    if model.distribute_strategy.num_replicas_in_sync > 1:
        raise Declined("it is not supported under the mirrored strategy")
    if model.run_eagerly:
        raise Declined("the model runs eagerly")
    forward = proof.forward_on(model, next(iter(batches)))
    whole = forward.calls[-1]
    blocks = Blocks()
    _divide(whole, forward, blocks)
    # The largest part is held again while it is recomputed.
    if sum(blocks.freed) - max(blocks.freed, default=0) >= _LEAST_SAVING:
        return blocks
    held = forward.held(whole.operations)
    if held < 2 * _LEAST_SAVING:
        raise Declined(
            f"the activations take only {held / 1e6:.2g} MB, so the peak would not fall measurably"
        )
    raise Declined(
        "the model does not divide into parts that can be run again alike, and that keep much"
    )


def _divide(call: LayerCall, forward: Forward, blocks: Blocks) -> None:
    """Add to `blocks` the parts of this layer that can be recomputed."""
    inside = set(call.operations)
    children = [
        other
        for other in forward.calls
        if other.depth == call.depth + 1 and other.operations and other.operations[0] in inside
    ]
    in_chain = []
    is_graph = type(call.layer).call is keras.Sequential.call or has_functional_call(call.layer)
    # A mask does not pass from one part of a chain to the next.
    if is_graph and _called_once(call, forward) and not any(child.masked for child in children):
        in_chain = _add_chain(call, children, forward, blocks)
    for child in children:
        if child in in_chain:
            continue
        if _is_large_block(child, forward):
            _divide(child, forward, blocks)
        elif _called_once(child, forward) and (freed := _freed([child], child.operations, forward)):
            blocks.layers.append(child.layer)
            blocks.freed.append(freed)


def _is_large_block(call: LayerCall, forward: Forward) -> bool:
    """Return whether it would hold so much while it is recomputed that it is better divided."""
    whole = forward.held(forward.calls[-1].operations)
    return len(all_layers(call.layer)) > 1 and forward.held(call.operations) > whole / 3


def _called_once(call: LayerCall, forward: Forward) -> bool:
    return sum(other.layer is call.layer for other in forward.calls) == 1


def _add_chain(call: LayerCall, children: Calls, forward: Forward, blocks: Blocks) -> Calls:
    """Cut a Sequential or functional model into parts, and return the calls that are recomputed."""
    cuts = _cuts(call, children, forward)
    if not cuts:
        return []
    recomputed = []
    covered = []
    bounds = [0, *cuts.values(), len(call.operations)]
    for index, (start, end) in enumerate(itertools.pairwise(bounds)):
        operations = call.operations[start:end]
        inside = set(operations)
        part = [child for child in children if child.operations[0] in inside]
        if any(_is_large_block(child, forward) for child in part):
            continue
        if freed := _freed(part, operations, forward):
            recomputed.append(index)
            blocks.freed.append(freed)
            covered += part
    if recomputed:
        blocks.chains.append((call.layer, list(cuts), recomputed))
    return covered


def _cuts(call: LayerCall, children: Calls, forward: Forward) -> dict[int, int]:
    """Return the index of each layer to cut after, with the number of operations up to there.

    A cut lies where one tensor is all that later layers need. There are about as many parts as each
    has layers.
    """
    position = {op: index for index, op in enumerate(call.operations)}
    lifetimes = {}  # a tensor's name -> the positions where it is made and last used
    for op, index in position.items():
        for tensor in op.inputs:
            if tensor.dtype.is_numeric or tensor.dtype.name == "string":
                lifetimes[tensor.name] = position.get(tensor.op, -1), index
    for tensor in call.outputs:
        lifetimes[tensor.name] = position.get(tensor.op, -1), len(position)
    parts = max(2, round(math.sqrt(len(children))) + 1)
    least_bytes = 0.8 * forward.held(call.operations) / parts
    cuts = {}
    start = 0
    for child in children[:-1]:
        end = position[child.operations[-1]] + 1
        alive = [name for name, (made, used) in lifetimes.items() if made < end <= used]
        is_bottleneck = len(alive) == 1 and alive == [tensor.name for tensor in child.outputs]
        if not (is_bottleneck and _called_once(child, forward)):
            continue
        if forward.held(call.operations[start:end]) >= least_bytes:
            cuts[call.layer.layers.index(child.layer)] = start = end
    return cuts


def _freed(part: Calls, operations: list[Any], forward: Forward) -> int:
    """Return the bytes that recomputing frees; 0 if a second run may differ or lose a gradient."""
    if not part or len(part[0].inputs) != 1 or any(call.masked for call in part):
        return 0
    inside = set(operations)
    entering = {
        tensor.name: tensor
        for op in operations
        for tensor in op.inputs
        if tensor.op not in inside and tensor.dtype.name != "resource"
    }
    outputs = part[-1].outputs
    are_floats = all(tensor.dtype.is_floating for tensor in (*entering.values(), *outputs))
    if len(entering) != 1 or not are_floats or inside & forward.losses:
        return 0
    types = [op.type for op in operations]
    if any(
        name.startswith("Random") or "PyFunc" in name or name in {"If", "While"} for name in types
    ):
        return 0
    restored = sum(variable.name in _RESTORED for call in part for variable in call.layer.variables)
    if sum(name.startswith("Assign") for name in types) > restored:
        return 0
    return max(0, forward.held(operations) - sum(map(size, outputs)))
