"""The libraries that some platforms have no build of.

Their lack costs one feature, and not the install.
"""

import importlib
import importlib.util
from typing import Any

from workbench.errors import WorkloadError

_NO_PROFILE_PLUGIN = (
    "Profiling needs tensorboard-plugin-profile ({}). It has no build for Intel Macs, and on Arm"
    " Linux it needs glibc 2.35. Where it runs, install it: pip install tensorboard-plugin-profile"
)
_NO_LITERT = (
    "This variant needs LiteRT and its quantizer ({}). They have no build for Intel Macs. Where"
    " they run, install them: pip install ai-edge-litert ai-edge-quantizer"
)


def _imported(module: str, problem: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise WorkloadError(problem.format(error)) from error


def check_profile_plugin() -> None:
    """Raise if it is missing, without importing it, which takes seconds."""
    if not importlib.util.find_spec("xprof"):
        raise WorkloadError(_NO_PROFILE_PLUGIN.format("it is not installed"))


def profile_plugin() -> Any:
    return _imported("xprof.convert.raw_to_tool_data", _NO_PROFILE_PLUGIN)


def litert(module: str = "interpreter") -> Any:
    return _imported(f"ai_edge_litert.{module}", _NO_LITERT)


def quantizer(module: str) -> Any:
    return _imported(f"ai_edge_quantizer.{module}", _NO_LITERT)
