"""The user's own classes that a Config names, as they were defined when that Config was made."""

import contextlib
import hashlib
import sys
from collections.abc import Iterable

import cloudpickle

# Pickles of {name: class}. A spec finds its own by its "code". One from a results file finds the
# latest by name.
pickles: dict[str, bytes] = {}


def keep(classes: Iterable[type]) -> str:
    """Copy the classes, with the variables that their methods use.

    Returns a key that changes whenever those do.
    """
    named = {cls.__name__: cls for cls in classes}
    with contextlib.ExitStack() as stack:
        modules = {cls.__module__ for cls in named.values()}
        for name in modules - cloudpickle.list_registry_pickle_by_value():
            module = sys.modules.get(name)
            # A helper module can be edited and reloaded. An installed one cannot.
            if module and "-packages" not in str(getattr(module, "__file__", "")):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        pickled = cloudpickle.dumps(named)
    key = hashlib.sha256(pickled).hexdigest()[:16]
    pickles.update(dict.fromkeys([key, *named], pickled))
    return key


def needed_by(config: object) -> dict[str, bytes]:
    text = repr(config)
    return {key: pickled for key, pickled in pickles.items() if repr(key) in text}


def restored(spec: dict[str, object]) -> dict[str, type]:
    key = str(spec.get("code"))
    chosen = [pickles[key]] if key in pickles else needed_by(spec).values()
    return {name: cls for pickled in chosen for name, cls in cloudpickle.loads(pickled).items()}
