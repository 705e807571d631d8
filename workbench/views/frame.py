"""Records as a pandas table."""

import pandas as pd

from workbench.config.knobs import KNOBS
from workbench.results.finding import Finding
from workbench.views.rows import Row

_FIELDS = ("status", "throughput", "first_epoch_throughput", "speedup")
_MORE = (
    "verdict",
    "peak_host_memory",
    "peak_device_memory",
    "startup",
    "provenance",
    "ignored",
    "message",
)


def trial_frame(every: list[Row]) -> pd.DataFrame:
    knobs = [name for name in KNOBS if any(name in row.trial.config.to_dict() for row in every)]
    return pd.DataFrame([_values(row, knobs) for row in every])


def _values(row: Row, knobs: list[str]) -> dict[str, object]:
    trial = row.trial
    low, high = trial.interval or (None, None)
    return {
        "setting": row.label,
        **{name: getattr(trial.effective, name) for name in knobs},
        **{name: getattr(trial, name) for name in _FIELDS},
        "low": low,
        "high": high,
        **{name: getattr(trial, name) for name in _MORE},
        "snapshot": trial.snapshot.id,
        "job_seconds": trial.job_seconds,
    }


def finding_frame(findings: list[Finding]) -> pd.DataFrame:
    columns = ["kind", "severity", "name", "file", "line", "message", "fix"]
    return pd.DataFrame(
        [[getattr(finding, name) for name in columns] for finding in findings], columns=columns
    )
