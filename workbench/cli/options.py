"""The options that several commands share. A bad value fails at once, before the script runs."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from workbench.cli.exiting import short_errors
from workbench.config import Config, parse_config
from workbench.config.values import read_argument
from workbench.errors import BadValueError
from workbench.results.files import check_writable

Decorator = Callable[[Callable[..., object]], Callable[..., object]]
PATH = click.Path(path_type=Path)


def _log_to_stderr(context: click.Context, _parameter: object, wanted: bool) -> None:
    if wanted:
        logger = logging.getLogger("workbench")
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        context.call_on_close(functools.partial(logger.removeHandler, handler))
        context.call_on_close(functools.partial(logger.setLevel, logger.level))
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)


verbose = click.option(
    "--verbose",
    "-v",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_log_to_stderr,
    help="Log each worker, and the traceback of each failure.",
)


def check_outputs(source: Path, *outputs: Path | None) -> None:
    """Check the output paths before anything is measured, so that no result is lost to one."""
    paths = [check_writable(path).resolve() for path in outputs if path]
    if len({source.resolve(), *paths}) <= len(paths):
        raise BadValueError(
            "Two of the files named are the same file. Give each output a name of its own."
        )


def checked_by(read: Callable[[Any], object], *names: str, **attributes: Any) -> Decorator:
    """Make an option whose value goes through `read`. An error from that ends the command."""

    def callback(_context: object, _parameter: object, value: object) -> object:
        with short_errors():
            return None if value is None else read(value)

    return click.option(*names, callback=callback, **attributes)


def option(
    flag: str, reader: Callable[[object], object], default: object, help: str, metavar: str
) -> Decorator:
    """Make an option for a number, which one of the readers of `config.values` checks."""
    return checked_by(
        functools.partial(read_argument, flag, reader),
        flag,
        default=None if default is None else f"{default:g}",
        show_default=True,
        help=help,
        metavar=metavar,
    )


def _read_settings(texts: tuple[str, ...]) -> list[Config]:
    return list(map(parse_config, texts))


def _read_setting(texts: tuple[str, ...]) -> Config | None:
    if len(texts) > 1:
        raise BadValueError(
            "This command takes one --try. Join its knobs with commas, as in xla=true,cache=true."
        )
    return parse_config(texts[0]) if texts else None


def _read_required_setting(texts: tuple[str, ...]) -> Config | None:
    if not texts:
        raise BadValueError("Name the setting with --try, as in --try batch_size=256,xla=true.")
    return _read_setting(texts)


_try = functools.partial(checked_by, multiple=True, metavar="KNOB=VALUE,...", help="The setting.")
settings = _try(_read_settings, "--try", "configs", help="A setting to measure. Repeatable.")
setting = _try(_read_setting, "--try", "config")
required_setting = _try(_read_required_setting, "--try", "config")
