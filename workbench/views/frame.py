"""Records as a pandas table."""

import pandas as pd

from workbench.config.knobs import KNOBS
from workbench.results.finding import Finding
from workbench.views.rows import Row


def trial_frame(rows: list[Row]) -> pd.DataFrame:
    knobs = [name for name in KNOBS if any(name in row.trial.config.to_dict() for row in rows)]
    return pd.DataFrame([_values(row, knobs) for row in rows])


def fields_of(record: object, *names: str) -> dict[str, object]:
    return {name: getattr(record, name) for name in names}


def _values(row: Row, knobs: list[str]) -> dict[str, object]:
    trial = row.trial
    low, high = trial.interval or (None, None)
    return {
        "setting": row.label,
        **fields_of(trial.effective, *knobs),
        **fields_of(trial, "status", "throughput", "first_epoch_throughput", "speedup"),
        "low": low,
        "high": high,
        **fields_of(trial, "verdict", "peak_host_memory", "peak_device_memory", "startup"),
        **fields_of(trial, "provenance", "ignored", "message"),
        "snapshot": trial.snapshot.id,
        "job_seconds": trial.job_seconds,
    }


def finding_frame(findings: list[Finding]) -> pd.DataFrame:
    columns = ["kind", "severity", "name", "file", "line", "message", "fix"]
    return pd.DataFrame([fields_of(finding, *columns) for finding in findings], columns=columns)
