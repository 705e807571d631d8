"""The server that starts this kernel's workers, and the paused workers that are kept for reuse."""

from pathlib import Path

from workbench.config import Config
from workbench.protocol.messages import TurnReport
from workbench.runner.launcher import Launcher
from workbench.runner.pool import WarmPool

MAIN = "workbench.worker.main"
ENVIRONMENT = {
    "KERAS_BACKEND": "tensorflow",
    "MPLBACKEND": "agg",  # a script's plt.show() would wait for a click
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "TF_USE_LEGACY_KERAS": "0",
}
launcher = Launcher(modules=(MAIN,), environment=ENVIRONMENT)
# Keyed by snapshot and Config, each with its latest report. A spare has no Config and no report
# yet.
warm: WarmPool[tuple[Path, Config | None], TurnReport | None] = WarmPool()
