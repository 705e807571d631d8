"""What every command on a script shares: its options, its checks ahead of measuring, and its exit status."""

import contextlib
import functools
import logging
import os
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import click

from workbench.bench import Workbench
from workbench.config import Config, parse_config
from workbench.config.knobs import KNOBS
from workbench.config.values import read_argument
from workbench.errors import BadValueError, is_expected, message_for
from workbench.measure.cluster import FOR_THE_CHIEF, is_launched
from workbench.protocol.patch import Patch
from workbench.questions.compare.record import Comparison
from workbench.questions.diagnose.record import Diagnosis
from workbench.results.entries import records_in
from workbench.results.files import check_writable, report_ending
from workbench.results.trial import overall_verdict
from workbench.sandbox import modes
from workbench.views.text import plain

Decorator = Callable[[Callable[..., object]], Callable[..., object]]
PATH = click.Path(path_type=Path)
_KNOB_HELP = "\b\nKnobs:\n" + "\n".join(
    f"  {knob.name:<22} {knob.accepts}" for knob in KNOBS.values()
)
_VERBOSE_HELP = "Log each worker, and the traceback of each failure."
_INCOMPLETE = 4
_INTERRUPTED = 130  # as shells report Ctrl-C
_OUR_BUG = 70  # EX_SOFTWARE of sysexits.h


class _BadInput(click.ClickException):
    exit_code = 2


class _InternalError(click.ClickException):
    exit_code = _OUR_BUG


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    """End the command with a message in the place of a traceback, which `--verbose` shows."""
    try:
        yield
    except (click.ClickException, click.Abort, click.exceptions.Exit):
        raise
    except KeyboardInterrupt:
        click.echo("Stopped.", err=True)
        sys.exit(_INTERRUPTED)
    except Exception as error:
        raise (_BadInput if is_expected(error) else _InternalError)(
            plain(message_for(error))
        ) from error


def _log_to_stderr(context: click.Context, _parameter: object, wanted: bool) -> None:
    if wanted:
        logger, handler = logging.getLogger("workbench"), logging.StreamHandler()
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
    help=_VERBOSE_HELP,
)


def check_outputs(source: Path, *outputs: Path | None) -> None:
    """Check the output paths before anything is measured, so that no result is lost to a bad path."""
    paths = [check_writable(path).resolve() for path in outputs if path]
    if len({source.resolve(), *paths}) <= len(paths):
        raise BadValueError(
            "Two of the files named are the same file. Give each output a name of its own."
        )


def option(
    flag: str, reader: Callable[[object], object], default: object, help: str, metavar: str
) -> Decorator:
    """An option that `reader` checks before the script runs, so that a bad value fails at once."""

    def read(_context: object, _parameter: object, value: object) -> object:
        with short_errors():
            return None if value is None else read_argument(flag, reader, value)

    given = None if default is None else f"{default:g}"
    return click.option(
        flag, callback=read, default=given, show_default=True, help=help, metavar=metavar
    )


def settings(repeatable: bool = False, required: bool = False) -> Decorator:
    """The option `--try`.

    The command gets `config`, which may be None, or if repeatable a list `configs`.
    """

    def read(
        _context: object, _parameter: object, texts: tuple[str, ...]
    ) -> list[Config] | Config | None:
        with short_errors():
            if not repeatable and len(texts) > 1:
                raise BadValueError(
                    "This command takes one --try. Join its knobs with commas, as in"
                    " xla=true,cache=true."
                )
            if required and not texts:
                raise BadValueError(
                    "Name the setting with --try, as in --try batch_size=256,xla=true."
                )
            configs = [parse_config(text) for text in texts]
        return configs if repeatable else next(iter(configs), None)

    name, help = (
        ("configs", "A setting to measure. Repeatable.")
        if repeatable
        else ("config", "The setting.")
    )
    return click.option(
        "--try", name, multiple=True, callback=read, metavar="KNOB=VALUE,...", help=help
    )


def on_script(ask: Callable[..., object]) -> click.Command:
    """Make a command from a function that asks a Workbench one question."""

    @click.command(epilog=_KNOB_HELP)
    @click.argument("script", type=PATH)
    @click.argument("script_args", nargs=-1)
    @click.option(
        "--fit-index",
        default=0,
        show_default=True,
        help="Which fit or training loop to take, from 0.",
    )
    @click.option(
        "--skip-earlier",
        is_flag=True,
        help="Skip the training before it. The weights are then untrained.",
    )
    @click.option("--save", type=PATH, help="Write the results as JSON.")
    @click.option("--report", type=PATH, help="Write a report: .html, .md or .csv.")
    @click.option(
        "--allow-open-cluster", is_flag=True, help="Let a cluster listen where others can reach it."
    )
    @click.option(
        "--allow-writes", is_flag=True, help="Let SCRIPT change your files up to its training."
    )
    @verbose
    @functools.wraps(ask)
    def command(
        script: Path,
        script_args: tuple[str, ...],
        fit_index: int,
        skip_earlier: bool,
        save: Path | None,
        report: Path | None,
        allow_open_cluster: bool,
        allow_writes: bool,
        **options: Any,
    ) -> None:
        with (
            short_errors(),
            mock.patch.dict(os.environ, {modes.VARIABLE: "real"} if allow_writes else {}),
        ):
            check_outputs(script, save, report, options.get("output"))
            check_outputs(options.get("against") or script, save, report)
            report_ending(report or "")
            in_cluster = "join_timeout" in options and is_launched()
            if sys.stderr.isatty():
                click.echo(f"Running {script.name} up to its training…", err=True)
            bench = Workbench.from_script(script, script_args, fit_index, skip_earlier=skip_earlier)
            with bench, warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)  # the printed result includes them
                bench._name_files_from(_as_patch_takes(script.parent))  # noqa: SLF001
                if allow_open_cluster:
                    bench.allow_open_cluster()
                result = ask(bench, **options)
            if getattr(result, "worked_for_chief", False):
                _exit_as_non_chief(result)
            if is_code := isinstance(result, Patch):
                _print_code(result, script)
            else:
                encoding = sys.stdout.encoding or "utf-8"
                click.echo(str(result).encode(encoding, "replace").decode(encoding))
            for path, write in ((save, bench.save), (report, bench.report)):
                with warnings.catch_warnings(
                    record=True, action="always", category=UserWarning
                ) as said:
                    lines = [f"Wrote {write(path)}"] if path else []
                for line in (*(warning.message for warning in said or ()), *lines):
                    click.echo(line, err=is_code)  # a diff can go straight to `patch`
        sys.exit(_exit_status(result, in_cluster))

    return command


def _as_patch_takes(folder: Path) -> str:
    """As the user named it, but from the working folder if it lies within that: `patch` refuses other names."""
    relative = os.path.relpath(folder.expanduser())
    return str(folder) if relative.startswith("..") else relative


def _print_code(code: Patch, script: Path) -> None:
    is_diff = bool(re.search(r"^\+\+\+ ", code, re.MULTILINE))
    click.echo(code if sys.stdout.isatty() else bytes(code), nl=False)
    if is_diff and os.path.relpath(script.expanduser()).startswith(".."):
        click.echo(
            "`patch -p0` refuses a file outside the working folder: use `patch"
            f" {shlex.quote(str(script))}`.",
            err=True,
        )


def _parts(result: Any) -> list[Any]:
    return [result.baseline, *result.trials] if isinstance(result, Comparison) else [result]


def _exit_as_non_chief(result: Any) -> NoReturn:
    problems = dict.fromkeys(part.message for part in _parts(result) if part.status != "ok")
    click.echo("\n".join(problems) or FOR_THE_CHIEF, err=bool(problems))
    sys.exit(bool(problems))


def _exit_status(result: Any, in_cluster: bool) -> int:
    parts = _parts(result)
    statuses = [getattr(part, "status", "ok") for part in parts]
    faults = isinstance(result, Diagnosis) and any(
        finding.severity == "error" for finding in result.findings
    )
    worse = getattr(result, "verdict", None) in {"worse", "diverges"} or getattr(
        result, "diverged", False
    )
    of_versions = isinstance(result, Comparison) and result.is_of_versions
    if "cancelled" in statuses:
        return _INTERRUPTED
    if any(getattr(part, "is_internal_error", False) for part in records_in(result)):
        return _OUR_BUG
    # In a plain comparison, only the baseline must succeed: a setting that fails is just a row.
    required = statuses if in_cluster or of_versions else statuses[:1]
    if faults or worse or any(status != "ok" for status in required):
        return 1
    if isinstance(result, Diagnosis) and result.is_incomplete:
        return _INCOMPLETE
    return (
        3
        if of_versions and any(overall_verdict(trial) == "slower" for trial in result.trials)
        else 0
    )
