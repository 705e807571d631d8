"""Write the code for a Config. The Config is applied first, to learn what it changes."""

import ast

import keras

from workbench.compat.libraries import overrides
from workbench.config import Config
from workbench.config.replication import IN_PROCESSES, in_one_process
from workbench.protocol.job import Job
from workbench.protocol.patch import Patch
from workbench.questions.code.calls import WriteCode
from workbench.worker.editing.model import Edits
from workbench.worker.editing.pipeline import PipelineEdits
from workbench.worker.editing.program import Program
from workbench.worker.rewrites import proof
from workbench.worker.setup import Setup


@WriteCode.handler
def write_code(job: Job[Patch], call: WriteCode) -> Patch:
    setup = Setup(job.workload, in_one_process(job.config)).apply()
    program = setup.new_program()
    program.remarks += filter(None, [call.remark])
    if job.config.strategy in IN_PROCESSES or setup.config.pins:
        _through_fit(program, job.config)
    else:
        _in_plain_keras(program, setup)
    if call.takes_step:
        setup.new_loop().first_step(setup.warm_up_arguments())
    return program.text()


def _in_plain_keras(program: Program, setup: Setup) -> None:
    ignored, written = setup.readback.ignored, setup.workload.description.written
    # A new optimizer differs from the user's even under the same name.
    effective = {
        name: value
        for name, value in setup.config.to_dict().items()
        if name not in ignored
        and (value != (getattr(written, name) or False) or name == "optimizer")
    }
    several_devices = len(setup.devices.names) > 1 and setup.workload.capabilities.offers("fit")
    has_several_steps = (
        max(effective.get("accumulate", 1), effective.get("steps_per_execution", 1)) > 1
    )
    if several_devices and (has_several_steps or not _takes_a_batch(setup)):
        _through_fit(program, setup.config)
        return
    program.remarks += [f"{name} is left out: {reason}." for name, reason in ignored.items()]
    earlier = setup.unrewritten()
    if earlier.pipeline:
        PipelineEdits(program, setup.own_arguments["x"], earlier.pipeline).edit()
    edits = Edits(program, setup.model, Config(**effective))
    for knob in setup.knobs:
        if effective.keys() & set(knob.names):
            knob.write(edits, earlier)
    edits.finish()


def _takes_a_batch(setup: Setup) -> bool:
    """Under a strategy, Keras's `fit` first calls the model on a batch's inputs, whatever its `train_step` does."""
    if not overrides(setup.model, "train_step"):
        return True
    try:
        with proof.failing_as("the model cannot be called"):
            setup.model(
                keras.utils.unpack_x_y_sample_weight(next(iter(setup.quick_batches())))[0],
                training=False,
            )
    except proof.Unproven:
        return False
    return True


def _through_fit(program: Program, config: Config) -> None:
    """Code that calls `Workbench.fit`, for a setting under which Keras's own `fit` cannot train."""
    source, call = program.fit
    assert isinstance(call.func, ast.Attribute)
    knobs = ", ".join(
        f"{name}={dict(v) if isinstance(v, dict) else v!r}" for name, v in config.to_dict().items()
    )
    module = program.module("workbench")
    source.add_first_argument(call, source.text(call.func.value))
    source.replace(call.func, f"{module}.Workbench")
    source.append(call, f".fit({module}.Config({knobs}))")
    program.remarks.append(
        "Keras's own fit cannot train under this setting, so the workbench's takes its place."
    )
