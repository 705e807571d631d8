"""Readers for values as people type them.

Each returns the one spelling that is stored, or raises.
"""

import datetime
import difflib
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypeVar

from workbench.errors import BadTypeError, BadValueError

T = TypeVar("T")
Reader = Callable[[object], object]

_AUTOTUNE = -1  # tf.data.AUTOTUNE
_YES = {"true", "yes", "on", "1"}
_NO = {"false", "no", "off", "0"}
_MEMORY = re.compile(
    r"(?P<number>\d+\.?\d*|\.\d+)\s*(?:(?P<prefix>[kmgt])(?P<binary>i)?b?|b|bytes)"
)
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ms|s|secs?|seconds?|m|mins?|minutes?|h|hours?|)")
_DEVICE = re.compile(r"/?(?:physical_)?(?:device:)?(?P<kind>cpu|gpu)(?::?(?P<index>\d+))?")


def suggestion(word: str, known: Iterable[str], meanings: Mapping[str, str] | None = None) -> str:
    """Return a sentence that offers the nearest known word, or its entry in `meanings`.

    It starts with a space, and is empty if no word is near.
    """
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    if not close:
        return ""
    return f" Did you mean {meanings[close[0]] if meanings else close[0]!r}?"


def _word(value: object) -> str:
    return str(value).strip().strip("'\"").lower()


def _whole_number(value: object) -> int | None:
    if isinstance(value, str):
        return int(_word(value)) if re.fullmatch(r"[+-]?\d+(_\d+)*", _word(value)) else None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError("a whole number")
    return int(float(value)) if float(value).is_integer() else None


def count(value: object) -> int:
    whole = _whole_number(value)
    if whole is None or not 1 <= whole < 2**31:
        raise ValueError("a whole number, 1 or more")
    return whole


def count_or_auto(off: int) -> Reader:
    """Return a reader for a count from `off` upwards, or "auto"."""

    def read(value: object) -> int | Literal["auto"]:
        word = _word(value)
        if word in {"auto", "true", "on", "yes", str(_AUTOTUNE)} or word.endswith("autotune"):
            return "auto"
        if word in {"false", "off", "no", "serial"}:
            return off
        number = _whole_number(value)
        if number is None or not off <= number < 2**31:
            raise ValueError(f'a whole number, {off} (off) or more, or "auto"')
        return number

    return read


def flag(value: object) -> bool:
    word = _word(value)
    if word not in _YES | _NO:
        raise ValueError("True or False")
    return word in _YES


def flag_or(other: str) -> Reader:
    def read(value: object) -> bool | str:
        word = _word(value)
        if word not in _YES | _NO | {other}:
            raise ValueError(f'True, False or "{other}"', suggestion(word, [other]))
        return other if word == other else word in _YES

    return read


def one_of(spellings: Mapping[str, Iterable[str]]) -> Reader:
    """Return a reader for the keys of `spellings`, and for the other spellings listed with each."""
    names = {other: name for name, others in spellings.items() for other in (name, *others)}

    def read(value: object) -> str:
        # A Keras policy has a name.
        word = re.sub(r"[-\s]", "_", _word(getattr(value, "name", value)))
        if word not in names:
            raise ValueError(
                f"one of {', '.join(map(repr, spellings))}", suggestion(word, spellings)
            )
        return names[word]

    return read


def device(value: object) -> str:
    match = _DEVICE.fullmatch(_word(getattr(value, "name", value)))
    if not match:
        raise ValueError('a device name such as "CPU:0" or "GPU:1"')
    return f"{match['kind'].upper()}:{int(match['index'] or 0)}"


def positive(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError("a number above 0")
    if not 0 < float(value) < math.inf:
        raise ValueError("a number above 0")
    return float(value)


def number(value: object) -> float:
    """Read a number above 0, also from text."""
    try:
        return positive(float(str(value)))
    except ValueError:
        raise ValueError("a number above 0") from None


def duration(value: object) -> float:
    """Read seconds from a number, or from text such as "90s", "2 min" or "1h"."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if not isinstance(value, str):
        return positive(value)
    match = _DURATION.fullmatch(_word(value))
    if not match:
        raise ValueError('a number of seconds, or a time such as "2 min"')
    amount, unit = match.groups()
    seconds = 0.001 if unit == "ms" else {"m": 60, "h": 3600}.get(unit[:1], 1)
    return positive(float(amount) * seconds)


def _bytes(value: object) -> float:
    """Read bytes from a number, or from text: "4 gb" in powers of 1000, "4GiB" of 1024."""
    word = _word(value)
    if match := _MEMORY.fullmatch(word):
        power = "bkmgt".index(match["prefix"] or "b")
        return float(match["number"]) * float(1024 if match["binary"] else 1000) ** power
    return float(word) if re.fullmatch(r"\d+\.?\d*(e\+?\d\d?)?", word) else 0.0


def memory_size(value: object) -> int:
    # Whoever types 4 means gigabytes, but a guess could be wrong by a factor of 1000.
    if (size := _bytes(value)) < 1e6:
        raise ValueError('a size of 1 MB or more with its unit, such as "4GB" or "512 MiB"')
    return int(size)


def file_size(value: object) -> int:
    if (size := _bytes(value)) < 1e3:
        raise ValueError('a size of 1 kB or more with its unit, such as "200kB" or "5 MB"')
    return int(size)


def share(value: object) -> float:
    """Read a share, given as 0.01 or as "1%"."""
    expected = 'a share from 0 to below 1, such as 0.01 or "1%"'
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(expected)
    word = _word(value)
    try:
        read = float(word[:-1]) / 100 if word.endswith("%") else float(word)
    except ValueError:
        raise ValueError(expected) from None
    if not 0 <= read < 1:
        raise ValueError(expected)
    return read


def read_argument(name: str, reader: Callable[[object], T], value: object) -> T:
    """Read one argument; an error says what was expected and what came."""
    try:
        return reader(value)
    except (TypeError, ValueError) as error:
        expected, *hint = error.args
        kind = BadTypeError if isinstance(error, TypeError) else BadValueError
        raise kind(f"{name} must be {expected}, but got {brief(value)}.{''.join(hint)}") from None


def brief(value: object) -> str:
    """Return a value as an error message quotes it."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 100
    shortener.maxlevel = 3
    return shortener.repr(value)


def is_too_deep(value: object, levels: int) -> bool:
    """Return whether dicts and lists are nested within it beyond so many levels."""
    if not isinstance(value, Mapping | list | tuple):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return not levels or any(is_too_deep(item, levels - 1) for item in items)


def optional(name: str, reader: Callable[[object], T], value: object) -> T | None:
    return None if value is None else read_argument(name, reader, value)


def several(value: object) -> list[object]:
    """Read a list from an iterable, from one value, or from text such as "1, 2"."""
    if isinstance(value, str):
        return re.findall(r"[^,;\s]+", value.strip("[]() "))
    return list(value) if isinstance(value, Iterable) else [value]
