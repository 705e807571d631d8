"""The entries of a results file: their JSON form, and what a valid one holds."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any

from workbench.results.base import Result, saved_fields


def records_in(value: object) -> Iterator[Any]:
    """Yield a record and all the records nested in it."""
    if dataclasses.is_dataclass(value):
        yield value
        value = list(vars(value).values())
    for part in value if isinstance(value, list) else ():
        yield from records_in(part)


def impossible_field(record: Any) -> str | None:
    """The name of a field whose value `save` cannot have written, or None.

    Views divide by some numbers, or take their logarithm. A record lists those in `_POSITIVE`.
    """
    least = dict.fromkeys(getattr(record, "_NOT_NEGATIVE", ()), 0.0)
    least |= dict.fromkeys(getattr(record, "_POSITIVE", ()), 1e-18)
    for name, value in vars(record).items():
        numbers = value if isinstance(value, tuple) else (value,)
        if name in least and any(
            number is not None and not least[name] <= number < 1e18 for number in numbers
        ):
            return str(name)
    saved = saved_fields(record)
    return next((name for name, value in vars(record).items() if value and name not in saved), None)


def as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: as_json(getattr(value, name)) for name in saved_fields(value)}
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    return list(map(as_json, value)) if isinstance(value, list | tuple) else value


def not_among(entries: Iterable[Result], known: Iterable[Result]) -> list[Result]:
    """The entries that are saved otherwise than every known one."""

    def saved(entry: Result) -> object:
        return json.loads(json.dumps(as_json(entry)))

    contents = list(map(saved, known))
    return [entry for entry in entries if saved(entry) not in contents]
