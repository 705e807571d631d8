"""Copy absl's flags, which refuse to be pickled.

A module that a worker imports would also find them unparsed. absl comes with TensorFlow.
"""

import cloudpickle
from absl import flags


def saved(values: flags.FlagValues = flags.FLAGS) -> bytes:
    by_name = {name: values[name].value for name in values}
    return bytes(cloudpickle.dumps((by_name, values.is_parsed())))


def restored(state: bytes, values: flags.FlagValues | None = None) -> flags.FlagValues:
    """Return `values`, or a new set of flags, with the saved values.

    A module may still define them afterwards.
    """
    if values is None:
        values = flags.FlagValues()
    by_name, is_parsed = cloudpickle.loads(state)
    for name, value in by_name.items():
        if name not in values:
            values[name] = flags.Flag(
                flags.ArgumentParser(), None, name, None, "", allow_override=True
            )
            values[name].using_default_value = False  # so that a later definition keeps this value
        if values[name].value is not value:
            values[name].value = value
    if is_parsed:
        values.mark_as_parsed()
    return values
