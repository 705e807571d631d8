"""Write the knobs on calls into a program."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from workbench.capture.origins import Origins, Site, cell_label, encoding_of, place
from workbench.config import Config
from workbench.dry_run.record import CallSite, DryRunRecord
from workbench.worker.call_knobs import predict_batch_size
from workbench.worker.call_knobs.direct_calls import DirectCall
from workbench.worker.declined import Declined
from workbench.worker.editing.program import STAND_IN, Program
from workbench.worker.editing.source import Call, Source, calls_of


class ProgramWithoutFit(Program):
    """A script in which no edit is tied to one training, so it need not have any."""

    def __init__(self, origins: Origins) -> None:
        super().__init__(origins, has_labels=False)

    def _find_fit(self, has_labels: bool, epochs: int | None) -> Call:
        return calls_of([Source(STAND_IN, "model.fit()\n")])[0]

    @property
    def _has_stand_in(self) -> bool:
        return False


def with_sources_of(origins: Origins, survey: DryRunRecord) -> Origins:
    """Return the origins with the modules and cells that only the dry run has seen call Keras."""
    missing = {site.file for site in survey.sites} & survey.sources.keys() - origins.sources.keys()
    sources = {file: survey.sources[file] for file in sorted(missing)}
    files = [file for file in missing if not cell_label(file) and Path(file).is_file()]
    return dataclasses.replace(
        origins,
        sources=origins.sources | sources,
        encodings=origins.encodings | {file: encoding_of(file) for file in files},
    )


def write_calls(program: Program, config: Config, sites: Mapping[Site, CallSite]) -> None:
    """Edit the sites, and remark on each that would gain but must be left."""
    # A call within another's arguments ends first, and must be edited first.
    in_order = sorted(sites.items(), key=lambda item: (item[0].file, item[0].end))
    is_wanted = {"direct_calls": False, "predict_batch_size": False}
    for site, facts in in_order:
        size = config.predict_batch_size
        if size and facts.is_ever_on_more and facts.kind != "fit":
            is_wanted["predict_batch_size"] = True
            try:
                predict_batch_size.write(program, _call_at(program, site, facts), facts, size)
            except Declined as reason:
                _remark(program, "predict_batch_size", site, facts, reason)
        if config.direct_calls and facts.is_often_on_one_batch:
            is_wanted["direct_calls"] = True
            try:
                DirectCall(program, _call_at(program, site, facts), facts).write()
            except Declined as reason:
                _remark(program, "direct_calls", site, facts, reason)
    if config.direct_calls and not is_wanted["direct_calls"]:
        program.remarks.append(
            "direct_calls is left out: a short run saw no predict, evaluate or fit that is called"
            " often on one batch."
        )
    if config.predict_batch_size and not is_wanted["predict_batch_size"]:
        program.remarks.append(
            "predict_batch_size is left out: a short run saw no predict or evaluate on several"
            " batches."
        )


def _call_at(program: Program, site: Site, facts: CallSite) -> Call:
    call = program.call(site)
    if not (call and call.receiver and call.name == facts.kind):
        raise Declined("its source does not call that method by name")
    return call


def _remark(program: Program, knob: str, site: Site, facts: CallSite, reason: Declined) -> None:
    where = place(site.file, site.line)
    program.remarks.append(f"{knob} leaves the {facts.kind} at {where} as it is: {reason}.")
