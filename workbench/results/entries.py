"""The entries of a results file: their JSON form, and what a valid one holds."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any

from workbench.results.base import Result, saved_fields


def records_in(value: object) -> Iterator[Any]:
    """Yield a record, or those in a list, and all the records nested in them."""
    if dataclasses.is_dataclass(value):
        yield value
        yield from records_in(list(vars(value).values()))
    elif isinstance(value, list):
        for part in value:
            yield from records_in(part)


def impossible_field(record: Any) -> str | None:
    """Return the name of a field whose value `save` cannot have written, or None.

    Views divide by some numbers, or take their logarithm. A record lists those in `_POSITIVE`.
    """
    least = dict.fromkeys(getattr(record, "_NOT_NEGATIVE", ()), 0.0)
    least |= dict.fromkeys(getattr(record, "_POSITIVE", ()), 1e-18)
    saved = saved_fields(record)
    for name, value in vars(record).items():
        if value and name not in saved:
            return str(name)
        if name in least and value is not None:
            numbers = value if isinstance(value, tuple) else [value]
            if not all(least[name] <= number < 1e18 for number in numbers):
                return str(name)
    return None


def as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: as_json(getattr(value, name)) for name in saved_fields(value)}
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    return list(map(as_json, value)) if isinstance(value, list | tuple) else value


def not_among(entries: Iterable[Result], known: Iterable[Result]) -> list[Result]:
    """Return the entries whose saved form differs from that of every known one."""

    def saved(entry: Result) -> object:
        return json.loads(json.dumps(as_json(entry)))

    contents = list(map(saved, known))
    return [entry for entry in entries if saved(entry) not in contents]
