"""A command for each question."""

import contextlib
import re
import threading
from pathlib import Path
from typing import Any

import click

from workbench.analysis import tasks
from workbench.bench import Workbench
from workbench.cli.script import PATH, Decorator, on_script, option, settings, short_errors
from workbench.config import Config
from workbench.config.knobs import knob_named
from workbench.config.values import count, duration, memory_size, positive


def _number(value: object) -> float:
    try:
        return positive(float(str(value)))
    except ValueError:
        raise ValueError("a number above 0") from None


def _knobs(_context: object, _parameter: object, texts: tuple[str, ...]) -> list[str] | None:
    with short_errors():
        return [knob_named(name).name for text in texts for name in re.split(r"[,;\s]+", text) if name] or None


def _budget(default: float) -> Decorator:
    return option("--budget", duration, default, "Seconds, or a time such as 2min.", "TIME")


_timeout = option("--timeout", duration, tasks.TIMEOUT, "Seconds to wait for a step.", "TIME")
_max_memory = option("--max-memory", memory_size, None, "A limit on a worker's peak, such as 4GB.", "SIZE")


def _one(configs: list[Config]) -> Config | None:
    return next(iter(configs), None)


@on_script
@settings(most=None)
@option("--effort", _number, 1, "Scales the number of turns.", "NUMBER")
@_max_memory
@_timeout
def compare(bench: Workbench, configs: list[Config], **options: Any) -> object:
    """Measure settings against SCRIPT (.py or .ipynb) as written. Its own arguments follow `--`."""
    return bench.compare(*configs, **options)


@on_script
@settings(most=1)
@_timeout
def diagnose(bench: Workbench, configs: list[Config], **options: Any) -> object:
    """Say why SCRIPT trains slowly, and measure the fixes."""
    return bench.diagnose(_one(configs), **options)


@on_script
@settings(most=1)
@click.option("--logdir", type=PATH, default=tasks.LOGDIR, show_default=True, help="Where the trace goes.")
@click.option("--tensorboard", is_flag=True, help="Then serve TensorBoard on loopback, until Ctrl-C.")
@_timeout
def profile(bench: Workbench, configs: list[Config], logdir: Path, tensorboard: bool, **options: Any) -> object:
    """Show the time of each layer and stage of SCRIPT."""
    result = bench.profile(_one(configs), logdir, **options)
    if tensorboard and result.status == "ok":
        click.echo(f"TensorBoard is at {bench.tensorboard()}. Press Ctrl-C to end it and see the table.")
        with contextlib.suppress(KeyboardInterrupt):
            threading.Event().wait()
    return result


@on_script
@_budget(tasks.TUNE_BUDGET)
@_max_memory
@click.option(
    "--knobs", multiple=True, callback=_knobs, metavar="KNOB,...", help="[default: those that leave learning alone]"
)
def tune(bench: Workbench, **options: Any) -> object:
    """Search for the fastest setting of SCRIPT."""
    return bench.tune(**options)


@on_script
@settings(most=1, required=True)
@option("--seeds", count, tasks.SEEDS, "Runs of each side.", "COUNT")
@option("--epochs", _number, None, "Train for so long, whatever the budget.", "NUMBER")
@_budget(tasks.CHECK_BUDGET)
@_timeout
def check(bench: Workbench, configs: list[Config], **options: Any) -> object:
    """Test whether a setting learns as well as SCRIPT as written."""
    return bench.check(configs[0], **options)


@on_script
@settings(most=1, required=True)
def code(bench: Workbench, configs: list[Config]) -> object:
    """Print the diff that applies a setting to SCRIPT."""
    return bench.code(configs[0])


@on_script
@settings(most=1)
@_budget(tasks.DEBUG_BUDGET)
@click.option("--callbacks", is_flag=True, help="Run the script's own callbacks too.")
@option("--max-memory", memory_size, None, "Also find what fits under this limit, such as 4GB.", "SIZE")
@_timeout
def debug(bench: Workbench, configs: list[Config], max_memory: int | None, timeout: float, **options: Any) -> object:
    """Find the cause of a NaN, an error, a leak or a lack of memory in SCRIPT."""
    found = bench.debug(_one(configs), timeout=timeout, **options)
    if found.status == "out_of_memory" or (max_memory and found.status == "ok"):
        click.echo(f"{bench.capacity(max_memory, _one(configs), timeout=timeout)}\n")
    return found


@on_script
@settings(most=1)
@_max_memory
@_timeout
def capacity(bench: Workbench, configs: list[Config], **options: Any) -> object:
    """Break down the memory of SCRIPT, and find the largest batch that fits."""
    return bench.capacity(config=_one(configs), **options)


COMMANDS = (compare, diagnose, profile, tune, check, code, debug, capacity)
