"""A model's layers in order, with what would cross a cut after each."""

from typing import Any

import keras

from workbench.compat import keras_private
from workbench.protocol.job import Job
from workbench.questions.placement.calls import ChainLink, ListLayers
from workbench.worker.activations import size
from workbench.worker.rewrites import proof
from workbench.worker.setup import Setup


@ListLayers.handler
def list_layers(job: Job[list[ChainLink] | str], _: ListLayers) -> list[ChainLink] | str:
    setup = Setup(job.workload, job.config).apply()
    if type(setup.model).call is keras.Model.call:
        return "the model has no `call`"
    try:
        forward = proof.forward_on(setup.model, next(iter(setup.quick_batches())))
    except proof.Unproven as reason:
        return str(reason).rstrip(".")
    # A nested model is replaced by its layers, since it often holds nearly all of the work.
    calls = [call for call in forward.calls if not isinstance(call.layer, keras.Model)]
    inner = {id(part) for call in calls for part in keras_private.all_layers(call.layer)[1:]}
    last_calls = {call.layer.name: call for call in calls if id(call.layer) not in inner}
    order = {op: place for place, op in enumerate(forward.calls[-1].operations)}
    chain = []
    for name, call in last_calls.items():
        cut = max((order[op] for op in call.operations), default=-1)
        parts = [layer.name for layer in keras_private.all_layers(call.layer)]
        chain.append(ChainLink(name, parts, _crossing_bytes(order, cut)))
    return chain


def _crossing_bytes(order: dict[Any, int], cut: int) -> int:
    """Return the bytes of the tensors that are made up to the cut, and read after it."""
    made = [tensor for op in order if order[op] <= cut for tensor in op.outputs]
    return sum(
        size(tensor)
        for tensor in made
        if any(order.get(reader, -1) > cut for reader in tensor.consumers())
    )
