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
def list_layers(job: Job[list[ChainLink]], _: ListLayers) -> list[ChainLink]:
    setup = Setup(job.workload, job.config).apply()
    if type(setup.model).call is keras.Model.call:
        return []
    try:
        forward = proof.forward_on(setup.model, next(iter(setup.quick_batches())))
    except proof.Unproven:  # the result then says that it has no suggestion
        return []
    # A nested model is replaced by its layers, since it often holds nearly all of the work.
    layer_calls = [call for call in forward.calls if not isinstance(call.layer, keras.Model)]
    inner = {id(part) for call in layer_calls for part in keras_private.all_layers(call.layer)[1:]}
    calls = list(
        {call.layer.name: call for call in layer_calls if id(call.layer) not in inner}.values()
    )
    order = {op: place for place, op in enumerate(forward.calls[-1].operations)}
    chain = []
    for call in calls:
        cut = max((order[op] for op in call.operations), default=-1)
        crossing = [
            t
            for op in order
            if order[op] <= cut
            for t in op.outputs
            if _is_read_later(t, order, cut)
        ]
        names = [layer.name for layer in keras_private.all_layers(call.layer)]
        chain.append(ChainLink(call.layer.name, names, sum(map(size, crossing))))
    return chain


def _is_read_later(tensor: Any, order: dict[Any, int], cut: int) -> bool:
    return any(order.get(reader, -1) > cut for reader in tensor.consumers())
