"""For lessons and the docs' examples: every call is still made for real, with the fewest turns and steps."""

import functools
import inspect

from workbench import Workbench
from workbench.questions.compare import run as compare
from workbench.questions.tune import run as tune

# A number is the most that an argument may be. Anything else stands in for "all".
_LIMITS = {
    "compare": {"effort": 0.1},
    "tune": {"knobs": {"steps_per_execution": [8]}},  # a short budget would end too soon on a busy machine
    "check": {"seeds": 2, "epochs": 1},
    "debug": {"budget": 3},
    "scale": {"schemes": ["coded"]},
    "compress": {"fine_tune_steps": 10, "variants": ["tf_function", "litert_int8_dynamic"]},
}


def shorten(replace=setattr):
    replace(compare, "_PATIENCE", 0)
    replace(tune, "_MOST_FINAL_TURNS", tune._LEAST_FINAL_TURNS)
    for name, limits in _LIMITS.items():
        replace(Workbench, name, _limited(getattr(Workbench, name), limits))


def _limited(method, limits):
    @functools.wraps(method)
    def limited(*args, **kwargs):
        call = inspect.signature(method).bind(*args, **kwargs)
        call.apply_defaults()
        for name, limit in limits.items():
            given = call.arguments[name]
            call.arguments[name] = min(given, limit) if isinstance(given, int | float) else given or limit
        return method(*call.args, **call.kwargs)

    return limited
