"""`Results` and the results file. docs/results-format.md describes the format."""

import dataclasses
import functools
import json
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar

from workbench.errors import BadValueError
from workbench.results import registry
from workbench.results.answer import Answer
from workbench.results.base import Displayable, Result, saved_fields
from workbench.results.files import write_atomically

FORMAT = "tf-workbench-results"
VERSION = 1
_CODE = "code"  # the only kind that is not a measurement; the file has a separate list for it
_LARGEST_FILE = 50_000_000


@dataclass(frozen=True)
class _Registered:
    """Tells pydantic to choose an entry's class by its `kind`. pydantic is imported only when a file is opened."""

    is_code: bool

    def __get_pydantic_core_schema__(self, _source: Any, handler: Any) -> Any:
        import pydantic

        if self.is_code:
            return handler.generate_schema(registry.records[_CODE])
        classes = dict.fromkeys(record for kind, record in registry.records.items() if kind != _CODE)
        union = functools.reduce(operator.or_, classes)
        return handler.generate_schema(Annotated[union, pydantic.Discriminator("kind")])


@dataclass(frozen=True)
class Results(Displayable):
    """The contents of a results file, as `wb.load` returns them.

    Attributes:
        results: The results, such as `Comparison` and `Diagnosis`, in the order in which they were measured.
        code: What `Workbench.code` wrote: a record for each Config, with the lines in its `text`.

    Example:
        ```python
        runs = wb.load("runs.json")
        print([result.kind for result in runs.results])
        ```
    """

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "allow_inf_nan": False}

    results: list[Annotated[Result, _Registered(is_code=False)]]
    code: list[Annotated[Answer, _Registered(is_code=True)]] = field(default_factory=list)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the results as JSON, for `wb.load`.

        Args:
            path: The file to write. An existing file is replaced, and stays whole if the writing fails.

        Returns:
            The `Path` of the file.

        Raises:
            OSError: If the file cannot be written.

        Example:
            ```python
            wb.load("runs.json").save("copy.json")
            ```
        """
        content = {"format": FORMAT, "version": VERSION, **_as_json(self)}
        return write_atomically(path, json.dumps(content, indent=1, allow_nan=False) + "\n")

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write the results as a report: the conclusion, the code to paste, each result and the method.

        Args:
            path: The file to write. Its ending chooses the format: ".html" is one file that needs no network, ".md" is
                Markdown with its plots in a folder beside it, and ".csv" holds the numbers.

        Returns:
            The `Path` of the file.

        Raises:
            ValueError: If nothing was measured yet, or for an ending that cannot be written, such as ".pdf".
            OSError: If the file cannot be written.

        Example:
            ```python
            wb.load("runs.json").report("report.md")
            ```
        """
        if not self.results and not self.code:
            raise BadValueError("There is nothing to report yet. Measure something first, with compare or the panel.")
        return registry.find_view(self).write_report(self, path)


def load(path: str | os.PathLike[str]) -> Results:
    """Open a results file. It needs no TensorFlow, and runs no code from the file.

    Args:
        path: A file that `save` or `--save` wrote.

    Returns:
        The `Results` in the file.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is damaged, is no results file, is over 50 MB, or has a newer format.

    Example:
        ```python
        runs = wb.load("runs.json")
        print(runs.results[0])
        ```
    """
    import pydantic

    source = Path(path).expanduser()
    content = _read_json(source)
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise BadValueError(f"{source} is not a workbench results file. Give a file that save() or --save wrote.")
    version = content.pop("version", None)
    if type(version) is not int or version < 1:
        raise _damaged(source, "it has no format version")
    if version > VERSION:
        raise BadValueError(
            f"{source} has format version {version}; this release reads {VERSION}. Upgrade tf-workbench."
        )
    try:
        results = pydantic.TypeAdapter(Results).validate_python(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise _damaged(source, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except TypeError as error:  # from a Config
        raise _damaged(source, str(error)) from None
    for index, result in enumerate([*results.results, *results.code]):
        for record in records_in(result):
            if name := _impossible_field(record):
                raise _damaged(source, f"results.{index} has an impossible {name}")
            getattr(record, "_after_load", lambda: None)()
    return results


def _read_json(source: Path) -> object:
    if not source.is_file():
        raise FileNotFoundError(f"There is no results file {source}. Check the path.")
    if source.stat().st_size > _LARGEST_FILE:
        megabytes = _LARGEST_FILE // 10**6
        raise BadValueError(f"{source} is over {megabytes} MB, too large for a results file. Check the path.")
    try:
        return json.loads(source.read_bytes())  # from bytes, it detects the encoding and a byte-order mark
    except json.JSONDecodeError as error:
        raise _damaged(source, f"its JSON breaks off at line {error.lineno}") from None
    except (ValueError, RecursionError):
        raise _damaged(source, "it is not JSON text") from None


def records_in(value: object) -> Iterator[Any]:
    """Yield a record and all the records nested in it."""
    if dataclasses.is_dataclass(value):
        yield value
        value = list(vars(value).values())
    for part in value if isinstance(value, list) else ():
        yield from records_in(part)


def _impossible_field(record: Any) -> str | None:
    """The name of a field whose value `save` cannot have written, or None.

    Views divide by some numbers, or take their logarithm. A record lists those in `_POSITIVE`.
    """
    least = dict.fromkeys(getattr(record, "_NOT_NEGATIVE", ()), 0.0)
    least |= dict.fromkeys(getattr(record, "_POSITIVE", ()), 1e-18)
    for name, value in vars(record).items():
        numbers = value if isinstance(value, tuple) else (value,)
        if name in least and any(number is not None and not least[name] <= number < 1e18 for number in numbers):
            return str(name)
    saved = saved_fields(record)
    return next((name for name, value in vars(record).items() if value and name not in saved), None)


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: _as_json(getattr(value, name)) for name in saved_fields(value)}
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    return list(map(_as_json, value)) if isinstance(value, list | tuple) else value


def _damaged(source: Path, how: str) -> ValueError:
    return BadValueError(f"{source} is damaged, or is no results file ({how}). Get a whole copy, or save it again.")
