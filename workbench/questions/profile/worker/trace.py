"""A profiler's trace as operations and spans, through xprof's converter."""

import collections
import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.compat import optional
from workbench.errors import WorkloadError

# Where xprof's converter cuts its table and its timeline off.
_MOST_LISTED, _MOST_SPANS = 500, 1_000_000


@dataclass(frozen=True)
class Operation:
    name: str
    type: str
    on_device: bool
    self_seconds: float
    total_seconds: float


@dataclass(frozen=True)
class Event:
    name: str  # of the operation, or of the step
    type: str  # "step" for a step's marker
    start: float
    seconds: float
    on_device: bool = False


def _converted(trace: Path, tool: str) -> Any:
    converter = optional.profile_plugin()
    try:
        return json.loads(converter.xspace_to_tool_data([str(trace)], tool, {})[0])
    except Exception as error:
        raise _unreadable(trace, "xprof's converter rejects it") from error


def _unreadable(trace: Path, why: str) -> WorkloadError:
    remedy = "Check that the disk is not full, and profile again."
    return WorkloadError(f"The trace {trace} cannot be read: {why}. {remedy}")


def operations(trace: Path, notes: list[str]) -> list[Operation]:
    table: dict[str, Any] = next(iter(_converted(trace, "framework_op_stats")), {"cols": []})
    columns = [column["id"] for column in table["cols"]]
    rows = [
        dict(zip(columns, (cell["v"] for cell in row["c"]), strict=True))
        for row in table.get("rows", [])
    ]
    found = []
    for row in rows:
        if row["type"] != "IDLE":
            seconds = row["total_self_time"] / 1e6, row["total_time"] / 1e6
            found.append(
                Operation(
                    row["operation"], row["type"], row["host_or_device"] == "Device", *seconds
                )
            )
    if not found:
        raise _unreadable(trace, "it holds no operations")
    return found + (_unlisted(trace, found, notes) if len(rows) >= _MOST_LISTED else [])


def _unlisted(trace: Path, listed: list[Operation], notes: list[str]) -> list[Operation]:
    """The cheaper operations, which the converter's table leaves out, from their spans."""
    names = {(operation.name, operation.on_device) for operation in listed}
    seconds: dict[tuple[str, str, bool], float] = collections.defaultdict(float)
    for event in (spans := events(trace)):
        if event.type != "step" and (event.name, event.on_device) not in names:
            seconds[event.name, event.type, event.on_device] += event.seconds
    if len(_spans(trace)) >= _MOST_SPANS or not spans:
        notes.append(
            "The trace is too long to be read whole, so part of the cheaper operations' time is"
            " missing."
        )
    return [Operation(*key, total, total) for key, total in seconds.items()]


@functools.lru_cache(maxsize=1)
def _spans(trace: Path) -> list[dict[str, Any]]:
    return list(_converted(trace, "trace_viewer").get("traceEvents", []))


def events(trace: Path) -> list[Event]:
    found = []
    processes = (event for event in _spans(trace) if event.get("name") == "process_name")
    devices = {process["pid"] for process in processes if "/device:" in process["args"]["name"]}
    for event in _spans(trace):
        about, name = event.get("args", {}), event.get("name", "")
        if "step_num" in about:
            kind = "step"
        elif (long_name := about.get("long_name", "")).startswith("Iterator::"):
            name, kind = long_name, "Dataset"
        elif "is_eager" in about or "hlo_op" in about:
            name, kind = (about.get("tf_op") or long_name or name).rpartition(":")[0] or name, name
        else:
            continue
        if "dur" in event:
            found.append(
                Event(name, kind, event["ts"] / 1e6, event["dur"] / 1e6, event["pid"] in devices)
            )
    return sorted(found, key=lambda event: event.start)
