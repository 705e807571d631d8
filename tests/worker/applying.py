"""Knobs without a worker. It is apart from helpers.py, which needs no TensorFlow."""

from workbench.protocol.messages import Readback
from workbench.worker.knobs import new_handlers
from workbench.worker.restored import Restored
from workbench.worker.strategies.base import Strategy


def apply_knobs(config, model=None, **arguments):
    """Apply the knobs that are set to a model or to data, in this process."""
    target = Restored()
    vars(target).update(
        config=config, model=model, arguments=arguments, readback=Readback(), strategy=Strategy()
    )
    for knob in new_handlers():
        if config.to_dict().keys() & set(knob.names):
            knob.apply(target)
    return target
