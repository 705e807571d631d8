"""`Config`: a setting of the knobs."""

import contextlib
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from workbench.config.knobs import KNOBS, KnobFields, knob_named
from workbench.config.values import read_argument
from workbench.errors import BadValueError


@dataclass(frozen=True, kw_only=True, repr=False)
class Config(KnobFields):
    """A setting of the knobs. A knob that is left out, or None, stays as your code has it.

    Args:
        {knobs}

    Returns:
        A frozen Config. Values are stored in one spelling, so equal settings are equal Configs.

    Example:
        >>> Config(batch_size=256, precision="bf16")
        Config(batch_size=256, precision='mixed_bfloat16')
    """

    def __post_init__(self) -> None:
        for name, value in self.to_dict().items():
            object.__setattr__(self, name, read_argument(name, KNOBS[name].read, value))

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in self.to_dict().items())
        return f"Config({', '.join(settings)})"

    def to_dict(self) -> dict[str, Any]:
        """Give the knobs that are set, so that `Config(**config.to_dict()) == config`.

        Returns:
            A dict from each knob's name to its value, which can be written as JSON. Knobs that are
            None are left out.

        Example:
            ```python
            wb.Config(batch_size=256, precision="bf16").to_dict()
            ```
        """
        return {name: getattr(self, name) for name in KNOBS if getattr(self, name) is not None}


Config.__doc__ = inspect.cleandoc(Config.__doc__ or "").format(
    knobs="\n    ".join(
        f"{knob.name}: {knob.help} Takes {knob.accepts}." for knob in KNOBS.values()
    )
)


def changed(config: Config, **knobs: Any) -> Config:
    """Return `config` with these knobs set, or unset by `None`."""
    return Config(**config.to_dict() | knobs)


def changes_learning(knobs: Mapping[str, Any]) -> bool:
    return any(KNOBS[name].alters_learning(value) for name, value in knobs.items())


def parse_config(text: str) -> Config:
    """Read a Config as typed on the command line.

    >>> parse_config("batch-size=64, XLA=True")
    Config(batch_size=64, xla=True)
    """
    settings: dict[str, Any] = {}
    # A space separates settings only where it follows a value and another `name=` comes next.
    spaced = re.sub(r"(=\s*[^\s,;=]+)\s+(?=[A-Za-z][\w -]*=)", r"\1,", text)
    # A comma within a schedule's parentheses separates no settings.
    for part in filter(str.strip, re.split(r"[,;](?![^()]*\))", spaced)):
        name, equals, value = _with_knob_name(part).partition("=")
        if not re.search(r"[A-Za-z]", name):
            raise BadValueError(
                f"{part.strip()!r} names no knob. Give each knob one value, as in"
                " batch_size=64,xla=true."
            )
        knob = knob_named(name)
        if knob.name in settings:
            raise BadValueError(
                f"{knob.name} is given twice in {text!r}. Try each value as a setting of its own."
            )
        if not equals and not any(choice is True for choice in knob.choices):
            raise BadValueError(
                f"{knob.name} needs a value: write {knob.name}=VALUE, with {knob.accepts}."
            )
        settings[knob.name] = value.strip() if equals else True
    if not settings:
        raise BadValueError("The setting is empty. Name a knob and its value, as in batch_size=64.")
    return Config(**settings)


def _with_knob_name(part: str) -> str:
    """Put the knob's name before a bare value that only one knob takes, such as `bf16`."""
    for name in ("precision", "strategy"):
        with contextlib.suppress(ValueError):
            return f"{name}={KNOBS[name].read(part)}"
    return part
