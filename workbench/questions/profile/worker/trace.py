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
_MOST_LISTED = 500
_MOST_SPANS = 1_000_000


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
    on_device: bool


def _converted(trace: Path, tool: str) -> Any:
    converter = optional.profile_plugin()
    try:
        return json.loads(converter.xspace_to_tool_data([str(trace)], tool, {})[0])
    except Exception as error:
        raise _unreadable(trace, "xprof's converter rejects it") from error


def _unreadable(trace: Path, why: str) -> WorkloadError:
    return WorkloadError(
        f"The trace {trace} cannot be read: {why}. Check that the disk is not full, and profile"
        " again."
    )


def operations(trace: Path, notes: list[str], may_be_empty: bool = False) -> list[Operation]:
    table: dict[str, Any] = next(iter(_converted(trace, "framework_op_stats")), {"cols": []})
    columns = [column["id"] for column in table["cols"]]
    rows = table.get("rows", [])
    found = []
    for row in rows:
        cells = {column: cell["v"] for column, cell in zip(columns, row["c"], strict=True)}
        if cells["type"] != "IDLE":
            found.append(
                Operation(
                    name=cells["operation"],
                    type=cells["type"],
                    on_device=cells["host_or_device"] == "Device",
                    self_seconds=cells["total_self_time"] / 1e6,
                    total_seconds=cells["total_time"] / 1e6,
                )
            )
    if not (found or may_be_empty):
        raise _unreadable(trace, "it holds no operations")
    if len(rows) >= _MOST_LISTED:
        found += _unlisted(trace, found, notes)
    return found


def _unlisted(trace: Path, listed: list[Operation], notes: list[str]) -> list[Operation]:
    """Return the cheaper operations, which the converter's table leaves out, from their spans."""
    names = {(operation.name, operation.on_device) for operation in listed}
    seconds: dict[tuple[str, str, bool], float] = collections.defaultdict(float)
    spans = events(trace)
    for event in spans:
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
        about = event.get("args", {})
        name = event.get("name", "")
        long_name = about.get("long_name", "")
        if "step_num" in about:
            kind = "step"
        elif long_name.startswith("Iterator::"):
            kind = "Dataset"
            name = long_name
        elif "is_eager" in about or "hlo_op" in about:
            kind = name
            name_and_type = about.get("tf_op") or long_name or name
            name = name_and_type.rpartition(":")[0] or name
        else:
            continue
        if "dur" in event:
            found.append(
                Event(name, kind, event["ts"] / 1e6, event["dur"] / 1e6, event["pid"] in devices)
            )
    return sorted(found, key=lambda event: event.start)
