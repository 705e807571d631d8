"""`Results` and the results file. docs/results-format.md describes the format."""

import dataclasses
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar

from workbench.questions.capacity.record import Capacity
from workbench.questions.check.record import Check
from workbench.questions.code.record import Code
from workbench.questions.compress.record import Compression
from workbench.questions.diagnose.record import Diagnosis
from workbench.questions.fit.record import Training
from workbench.questions.placement.record import Placement
from workbench.questions.profile.record import Profile
from workbench.questions.scale.record import Scaling
from workbench.questions.tune.record import Tuning
from workbench.results.display import Shown, write_report
from workbench.results.files import write_atomically
from workbench.results.trial import Comparison, Trial

FORMAT = "tf-workbench-results"
VERSION = 1
_LARGEST_FILE = 50_000_000

Result = Comparison | Diagnosis | Profile | Tuning | Check | Capacity | Scaling | Placement | Training | Compression


class _ByKind:
    """Tells pydantic to choose a result's class by its `kind`, without importing it before a file is opened."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        import pydantic

        return handler.generate_schema(Annotated[source, pydantic.Discriminator("kind")])


@dataclass(frozen=True)
class Results(Shown):
    """Results in the order in which they were measured."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "allow_inf_nan": False}

    results: list[Annotated[Result, _ByKind]]
    code: list[Code] = field(default_factory=list)  # what `Workbench.code` gave; no measurement, but reports show it

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the results as JSON."""
        content = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        return write_atomically(path, json.dumps(content, indent=1, allow_nan=False) + "\n")

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one HTML file that needs no network; or by the ending, Markdown with images or CSV."""
        if not self.results and not self.code:
            raise ValueError("There is nothing to report yet. Measure something first, with compare or the panel.")
        return write_report(self, path)


def load(path: str | os.PathLike[str]) -> Results:
    """Open a file that `save` wrote. Needs no TensorFlow, and runs no code from the file."""
    import pydantic

    source = Path(path).expanduser()
    content = _read_json(source)
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise ValueError(f"{source} is not a workbench results file. Give a file that save() or --save wrote.")
    version = content.pop("version", None)
    if type(version) is not int or version < 1:
        raise _damaged(source, "it has no format version")
    if version > VERSION:
        raise ValueError(f"{source} has format version {version}; this release reads {VERSION}. Upgrade tf-workbench.")
    try:
        results = pydantic.TypeAdapter(Results).validate_python(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise _damaged(source, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except TypeError as error:  # from a Config
        raise _damaged(source, str(error)) from None
    _check_numbers(source, results)
    return results


def _read_json(source: Path) -> object:
    if not source.is_file():
        raise FileNotFoundError(f"There is no results file {source}. Check the path.")
    if source.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{source} is over {_LARGEST_FILE // 10**6} MB, too large for a results file. Check the path.")
    try:
        return json.loads(source.read_bytes())  # from bytes, it detects the encoding and a byte-order mark
    except json.JSONDecodeError as error:
        raise _damaged(source, f"its JSON breaks off at line {error.lineno}") from None
    except (ValueError, RecursionError):
        raise _damaged(source, "it is not JSON text") from None


def _records(value: object) -> Iterator[Any]:
    if dataclasses.is_dataclass(value):
        yield value
    for part in vars(value).values() if dataclasses.is_dataclass(value) else value if isinstance(value, list) else ():
        yield from _records(part)


def _check_numbers(source: Path, results: Results) -> None:
    """Those that views divide by, or take the logarithm of."""
    for index, result in enumerate(results.results):
        for record in _records(result):
            for name, value in vars(record).items():
                positive = name in {"step", "batch_size"} and type(record).__name__ in {"Split", "Footprint"}
                if not (positive or isinstance(record, Trial)):
                    continue
                numbers = value if isinstance(value, tuple) else (value,)
                least = 0 if name in {"turns", "processes", "peak_device_memory", "staleness"} else 1e-18
                if any(isinstance(number, int | float) and not least <= number < 1e18 for number in numbers):
                    raise _damaged(source, f"results.{index} has an impossible {name}")


def _damaged(source: Path, how: str) -> ValueError:
    return ValueError(f"{source} is damaged, or is no results file ({how}). Get a whole copy, or save it again.")
