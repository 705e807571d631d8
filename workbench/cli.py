"""The `workbench` command."""

import contextlib
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import click

from workbench.analysis.session import DEFAULT_TIMEOUT
from workbench.bench import Workbench
from workbench.bundle import bundled
from workbench.config import parse_config
from workbench.config.knobs import KNOBS
from workbench.config.values import memory_size, positive, read_argument
from workbench.errors import WorkloadError
from workbench.records.files import check_writable
from workbench.records.results import load

_PATH = click.Path(path_type=Path)
_KNOB_HELP = "\b\nKnobs for --try:\n" + "\n".join(f"  {knob.name:<20} {knob.accepts}" for knob in KNOBS.values())


class _BadInput(click.ClickException):
    exit_code = 2


@contextlib.contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except (WorkloadError, ValueError, TypeError, OSError) as error:
        raise _BadInput(str(error)) from None


def _check_outputs(source: Path, *outputs: Path | None) -> None:
    """Before anything is measured, so that no result is lost to a bad path."""
    paths = [check_writable(path).resolve() for path in outputs if path]
    if len({source.resolve(), *paths}) <= len(paths):
        raise ValueError("Two of the files named are the same file. Give each output a name of its own.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tf-workbench")
def main() -> None:
    """Measure what makes your Keras training faster."""


@main.command(context_settings={"ignore_unknown_options": True})
@click.option("--folder", type=_PATH, default="workbench-lessons", show_default=True, help="Where the notebooks go.")
@click.argument("jupyter_options", nargs=-1, type=click.UNPROCESSED)
def lab(folder: Path, jupyter_options: tuple[str, ...]) -> None:
    """Open the first notebook in JupyterLab, on loopback and with a token.

    Notebooks that the folder lacks are copied there; your edits are never overwritten.
    """
    notebooks = sorted(bundled("notebooks").glob("*.ipynb"))
    with _short_errors():
        folder.mkdir(parents=True, exist_ok=True)
        for notebook in notebooks:
            if not (folder / notebook.name).exists():
                shutil.copyfile(notebook, folder / notebook.name)
    os.chdir(folder)
    # The kernel is this environment's Python, even if the environment is not activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    options = ["--ip=127.0.0.1", f"--LabApp.default_url=/lab/tree/{notebooks[0].name}"]
    if os.geteuid() == 0:
        options.append("--allow-root")  # in a container there is often no other user
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *options, *jupyter_options])


@main.command(epilog=_KNOB_HELP)
@click.argument("script", type=_PATH)
@click.argument("script_args", nargs=-1)
@click.option("--try", "tries", multiple=True, metavar="KNOB=VALUE,...", help="A setting to measure. Repeatable.")
@click.option("--fit-index", default=0, show_default=True, help="Which call of fit to take, from 0.")
@click.option("--effort", default=1.0, show_default=True, help="Scales the number of turns.")
@click.option("--max-memory", metavar="SIZE", help="A limit on a worker's peak, such as 4GB.")
@click.option("--timeout", default=DEFAULT_TIMEOUT, show_default=True, help="Seconds to wait for a step.")
@click.option("--save", type=_PATH, help="Write the results as JSON.")
@click.option("--report", "report_path", type=_PATH, help="Write the results as HTML.")
def compare(
    script: Path,
    script_args: tuple[str, ...],
    tries: tuple[str, ...],
    fit_index: int,
    effort: float,
    max_memory: str | None,
    timeout: float,
    save: Path | None,
    report_path: Path | None,
) -> None:
    """Measure settings against SCRIPT (.py or .ipynb) as written. Its own arguments follow `--`."""
    with _short_errors():
        configs = [parse_config(text) for text in tries]
        read_argument("--effort", positive, effort)
        read_argument("--timeout", positive, timeout)
        limit = None if max_memory is None else read_argument("--max-memory", memory_size, max_memory)
        _check_outputs(script, save, report_path)
        if sys.stderr.isatty():
            click.echo(f"Running {script.name} up to its fit…", err=True)
        with Workbench.from_script(script, script_args, fit_index) as bench, warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # they are in the text below
            comparison = bench.compare(*configs, effort=effort, max_memory=limit, timeout=timeout)
        click.echo(str(comparison))
        for path, write in ((save, bench.save), (report_path, bench.report)):
            if path:
                click.echo(f"Wrote {write(path)}")
    statuses = {trial.status for trial in (comparison.baseline, *comparison.trials)}
    sys.exit(130 if "cancelled" in statuses else int(comparison.baseline.status != "ok"))


@main.command()
@click.argument("results", type=_PATH)
@click.option("--report", "--output", "-o", "output", type=_PATH, help="The HTML file. [default: beside RESULTS]")
def report(results: Path, output: Path | None) -> None:
    """Write a saved results file as one HTML page. Needs no TensorFlow."""
    with _short_errors():
        loaded = load(results)
        output = output or results.with_suffix(".html")
        _check_outputs(results, output)
        click.echo(f"Wrote {loaded.report(output)}")
