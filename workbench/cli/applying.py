"""`tune --apply`: write the winner's change into the user's files, and keep the originals."""

import shutil
from pathlib import Path

import click

from workbench.cli.exiting import short_errors
from workbench.errors import BadValueError
from workbench.protocol.patch import Patch
from workbench.questions.tune.record import Tuning
from workbench.results.files import check_writable, replacing, unused_name


def check_patchable(script: Path) -> None:
    if script.suffix.lower() == ".ipynb":
        raise BadValueError(
            "--apply changes scripts, and not notebooks. Leave it out, and paste the lines it"
            " prints."
        )
    check_writable(script)


def apply(tuning: Tuning) -> None:
    code = tuning.code
    if tuning.status != "ok" or not isinstance(code, Patch) or not code.changes:
        click.echo("No file was changed.")
        return
    with short_errors():
        if not tuning.is_confirmed:
            raise BadValueError(
                "No file was changed, since the winner was not measured afresh. Raise --budget."
            )
        if code.needs_a_hand:
            raise BadValueError(
                "No file was changed, since a part of this change must be made by hand. See above."
            )
        for file, change in code.changes.items():
            if check_writable(file).read_bytes() != change.old:
                raise BadValueError(
                    f"No file was changed, since {file} was edited meanwhile. Tune it again."
                )
        for file, change in code.changes.items():
            kept = unused_name(f"{file}.orig")
            shutil.copy2(file, kept)
            with replacing(Path(file)) as draft:
                draft.write_bytes(change.new)
            click.echo(f"Changed {file}. The original is {Path(kept).name}.")
