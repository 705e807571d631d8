"""The entry point that writes the code for a Config. It applies the Config first, to learn what that changes."""

from workbench.capture.describe import data_settings, optimizers_of
from workbench.config import Config
from workbench.worker.code.data import edit_data
from workbench.worker.code.model import ModelEdits
from workbench.worker.code.process import edit_process
from workbench.worker.code.program import Program
from workbench.worker.entry import Job, entry
from workbench.worker.setup import Setup


@entry
def main(job: Job) -> str:
    workload = job.workload
    setup = Setup(workload, job.config)
    old, optimizers = setup.arguments, optimizers_of(setup.model)
    before = data_settings(old)
    setup.apply()

    ignored, written = setup.readback.ignored, workload.description.written
    # A new optimizer differs from the user's even under the same name.
    effective = {
        name: value
        for name, value in job.config.to_dict().items()
        if name not in ignored and (value != (getattr(written, name) or False) or name == "optimizer")
    }
    program = Program(workload.origins, has_labels="y" in old)
    program.remarks += [f"{name} is left out: {reason}." for name, reason in ignored.items()]
    edit_data(program, old, setup.arguments, before)
    ModelEdits(program, setup, optimizers).edit(Config(**effective))
    edit_process(program, Config(**effective), setup.devices.names)
    return program.text()
