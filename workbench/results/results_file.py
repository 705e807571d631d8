"""`Results` and the results file. docs/results-format.md describes the format."""

import functools
import json
import operator
import os
import shutil
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar

from workbench.config.values import is_too_deep
from workbench.errors import BadValueError
from workbench.results import registry
from workbench.results.answer import Answer
from workbench.results.base import Displayable, Result, is_of_earlier_weights, saved_fields
from workbench.results.entries import as_json, impossible_field, not_among, records_in
from workbench.results.files import check_writable, unused_name, write_atomically
from workbench.results.first_look import FirstLook
from workbench.results.plurals import counted

FORMAT = "tf-workbench-results"
VERSION = 3  # a file of an earlier version only lacks keys that have defaults
_CODE = "code"
# The kinds that are kept apart from the measurements.
_OWN_LISTS = {_CODE: "code", "first_look": "first_looks"}
_MOST_MEGABYTES = 50
_LARGEST_FILE = _MOST_MEGABYTES * 10**6
_DEEPEST = 60


@dataclass(frozen=True)
class _Registered:
    """Tells pydantic to choose an entry's class by its `kind`.

    pydantic is imported only when a file is opened.
    """

    is_code: bool

    def __get_pydantic_core_schema__(self, _source: Any, handler: Any) -> Any:
        import pydantic

        if self.is_code:
            return handler.generate_schema(registry.records[_CODE])
        classes = dict.fromkeys(
            record for kind, record in registry.records.items() if kind != _CODE
        )
        union = functools.reduce(operator.or_, classes)
        return handler.generate_schema(Annotated[union, pydantic.Discriminator("kind")])


@dataclass(frozen=True)
class Results(Displayable):
    """The contents of a results file, as `wb.load` returns them.

    Attributes:
        results: The results, such as `Comparison` and `Diagnosis`, in the order in which they were
            measured.
        code: What `Workbench.code` wrote: a record for each Config, with the lines in its `text`.
        first_looks: The faults that the panel found without any training, in the `findings` of each
            record.

    Example:
        ```python
        runs = wb.load("runs.json")
        print([result.kind for result in runs.results])
        ```
    """

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "allow_inf_nan": False}

    results: list[Annotated[Result, _Registered(is_code=False)]]
    code: list[Annotated[Answer, _Registered(is_code=True)]] = field(default_factory=list)
    first_looks: list[FirstLook] = field(default_factory=list)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the results as JSON, for `wb.load`.

        Args:
            path: The file to write. If it holds results that these lack, it is first kept under
                another name, with a warning. It stays whole if the writing fails.

        Returns:
            The `Path` of the file.

        Raises:
            OSError: If the file cannot be written.
            ValueError: If the results take over 50 MB, which `wb.load` would refuse.

        Example:
            ```python
            wb.load("runs.json").save("copy.json")
            ```
        """
        return save(self, path)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write a report with the conclusion, the code to paste, each result and the method.

        Args:
            path: The file to write. Its ending chooses the format: ".html" is one file that needs
                no network, ".md" is Markdown with its plots in a folder beside it, and ".csv" holds
                the numbers.

        Returns:
            The `Path` of the file.

        Raises:
            ValueError: If nothing was measured yet, or for an ending that cannot be written, such
                as ".pdf".
            OSError: If the file cannot be written.

        Example:
            ```python
            wb.load("runs.json").report("report.md")
            ```
        """
        if not self.results and not self.code:
            raise BadValueError(
                "There is nothing to report yet. Measure something first, with compare or the"
                " panel."
            )
        return registry.find_view(self).write_report(self, path)


@dataclass(frozen=True, kw_only=True)
class LiveResults(Results):
    """The results of a Workbench, which can ask its model what a file has to infer."""

    weights_differ: Callable[[Result], bool]


def entries_of(results: Results) -> list[Result]:
    return [*results.first_looks, *results.results, *results.code]


def entries_in(file: Path) -> list[Result]:
    """Return the entries of a results file. One that is missing or empty has none."""
    return entries_of(load(file)) if file.is_file() and file.stat().st_size else []


def is_of_other_weights(result: Result, among: Results) -> bool:
    if isinstance(among, LiveResults):
        return among.weights_differ(result)
    return is_of_earlier_weights(result, among.results)


def load(path: str | os.PathLike[str]) -> Results:
    """Open a results file. It needs no TensorFlow, and runs no code from the file.

    Args:
        path: A file that `save` or `--save` wrote.

    Returns:
        The `Results` in the file.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is damaged, is no results file, is over 50 MB, or has a newer
            format.

    Example:
        ```python
        runs = wb.load("runs.json")
        print(runs.results[0])
        ```
    """
    source = Path(path).expanduser()
    content = _read_json(source)
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise BadValueError(
            f"{source} is not a workbench results file. Give a file that save() or --save wrote."
        )
    version = content.pop("version", None)
    if type(version) is not int or version < 1:
        raise _damaged(source, "it has no format version")
    if version > VERSION:
        raise BadValueError(
            f"{source} has format version {version}; this release reads {VERSION}. Upgrade"
            " tf-workbench."
        )
    try:
        return _validated(content)
    except ValueError as error:
        raise _damaged(source, str(error)) from None


def _validated(content: dict[str, Any]) -> Results:
    """Return the results in a file's content, or raise a ValueError that says what is wrong."""
    import pydantic

    if is_too_deep(content, _DEEPEST):
        raise ValueError(f"it has a value that is nested over {_DEEPEST} deep")
    try:
        results: Results = _adapter(*registry.records).validate_python(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except TypeError as error:  # from a Config
        raise ValueError(str(error)) from None
    for index, result in enumerate([*results.results, *results.code, *results.first_looks]):
        for record in records_in(result):
            if name := impossible_field(record):
                raise ValueError(f"results.{index} has an impossible {name}")
            getattr(record, "_after_load", lambda: None)()
    return results


@functools.cache
def _adapter(*_kinds: str) -> Any:
    """Return pydantic's validator. The kinds key the cache, since more can be registered."""
    import pydantic

    return pydantic.TypeAdapter(Results)


def save(results: Results, path: str | os.PathLike[str], given_up: Iterable[Result] = ()) -> Path:
    """Write a file that `load` opens.

    The one that it replaces is kept if it holds more than these and `given_up`.
    """
    target = check_writable(path)
    content: dict[str, Any] = {"format": FORMAT, "version": VERSION}
    for name in saved_fields(Results):
        content[name] = [as_json(entry) for entry in getattr(results, name) if _can_be_saved(entry)]
    text = json.dumps(content, indent=1) + "\n"
    if len(text) > _LARGEST_FILE:
        text = json.dumps(content) + "\n"
    if len(text) > _LARGEST_FILE:
        raise BadValueError(
            f"These results take over {_MOST_MEGABYTES} MB, so their file would not open,"
            " and none was written. Save them in parts, as in"
            " wb.Results(bench.results[:100]).save(path)."
        )
    if lacking := _only_in(target, [*entries_of(results), *given_up]):
        stem = str(target.with_name(f"{target.stem}-earlier"))
        kept = unused_name(stem, target.suffix) + target.suffix
        shutil.copy2(target, kept)
        warnings.warn(f"{target} held {lacking}, so it is kept as {kept}.", stacklevel=3)
    return write_atomically(target, text)


def _can_be_saved(entry: Result) -> bool:
    try:
        content = json.loads(json.dumps(as_json(entry), allow_nan=False))
        _validated({"results": [], _OWN_LISTS.get(entry.kind, "results"): [content]})
    except (ValueError, TypeError) as error:
        warnings.warn(
            f"The {entry.kind} of {entry.started} is not saved: the file would not open ({error}).",
            stacklevel=4,
        )
        return False
    return True


def _only_in(file: Path, known: list[Result]) -> str:
    """Say what would be lost with the file, or return "" if nothing would."""
    try:
        count = len(not_among(entries_in(file), known))
    except BadValueError:
        return "something other than results that this release can open"
    return f"{counted(count, 'result')} that would have been lost" if count else ""


def _read_json(source: Path) -> object:
    if not source.is_file():
        raise FileNotFoundError(f"There is no results file {source}. Check the path.")
    if source.stat().st_size > _LARGEST_FILE:
        raise BadValueError(
            f"{source} is over {_MOST_MEGABYTES} MB, too large for a results file. Check the path."
        )
    try:
        # Given bytes, json detects the encoding and a byte-order mark.
        return json.loads(source.read_bytes())
    except json.JSONDecodeError as error:
        raise _damaged(source, f"its JSON breaks off at line {error.lineno}") from None
    except (ValueError, RecursionError):
        raise _damaged(source, "it is not JSON text") from None


def _damaged(source: Path, how: str) -> ValueError:
    return BadValueError(
        f"{source} is damaged, or is no results file ({how}). Get a whole copy, or save it again."
    )
