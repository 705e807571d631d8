"""absl's flags, which refuse to be pickled, and which a module that a worker imports would find unparsed.

absl comes with TensorFlow.
"""

import cloudpickle
from absl import flags


def saved(values: flags.FlagValues = flags.FLAGS) -> bytes:
    return bytes(
        cloudpickle.dumps(({name: values[name].value for name in values}, values.is_parsed()))
    )


def restored(state: bytes, values: flags.FlagValues | None = None) -> flags.FlagValues:
    """`values`, or a new set of flags, with the saved values.

    A module may still define them afterwards.
    """
    values = flags.FlagValues() if values is None else values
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
