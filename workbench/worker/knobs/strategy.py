"""The knobs that say where the model trains. `devices.py` chooses a `Strategy` from all of them together."""

from typing import Any

from workbench.capture.describe import weight_devices
from workbench.worker.editing.model import Edits, first_statement
from workbench.worker.editing.program import Program
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.restored import Restored


class Distribution(KnobHandler):
    names, phase = ("strategy", "replicas", "redundancy", "coding", "device", "pins"), Phase.STRATEGY

    def read(self, model: Any, arguments: Arguments) -> dict[str, Any]:
        replicas = model.distribute_strategy.num_replicas_in_sync
        return {
            "strategy": "mirrored" if replicas > 1 else "single",
            "replicas": replicas,
            "device": next(iter(weight_devices(model)), None),
        }

    def apply(self, target: Restored) -> None:
        target.strategy.adopt(target.model, target.readback)

    def read_back(self, target: Restored) -> dict[str, Any]:
        device = target.devices.names[0] if len(target.devices.names) == 1 else None
        return self.read(target.model, target.arguments) | {"device": device} | target.strategy.settings()

    def write(self, edits: Edits, target: Restored) -> None:
        program, devices = edits.program, target.devices.names
        if edits.config.device and len(devices) == 1:
            name = program.module("tensorflow", program.top)
            gpu = f'{name}.config.list_physical_devices("GPU")[{devices[0][4:]}]' if "GPU" in devices[0] else "[]"
            program.first_of_all(f'{name}.config.set_visible_devices({gpu}, "GPU")')
        if edits.config.strategy or edits.config.replicas:
            if len(devices) > 1 and "CPU" in devices[0]:
                _edit_logical_devices(program, len(devices))
            _edit_strategy(program, devices)


def _edit_logical_devices(program: Program, count: int) -> None:
    name = program.module("tensorflow", program.top)
    logical = f"[{name}.config.LogicalDeviceConfiguration()] * {count}"
    if not program.set_in_calls(["set_logical_device_configuration"], "logical_devices", 1, logical):
        cpu = f'{name}.config.list_physical_devices("CPU")[0]'
        program.first_of_all(f"{name}.config.set_logical_device_configuration({cpu}, {logical})")


def _edit_strategy(program: Program, devices: list[str]) -> None:
    names = ", ".join(f'"{name}"' for name in devices)
    strategy = f"distribute.MirroredStrategy([{names}])" if len(devices) > 1 else "distribute.get_strategy()"
    own = list(program.calls_of("MirroredStrategy"))
    for source, call in own:
        source.replace(call, f"{program.module('tensorflow', source)}.{strategy}")
    if own:
        return
    if first := first_statement(program):
        source, statement = first
        ends = [site.end for site in program.origins.compile if site.file == source.file]
        around = [node for end in ends for node in source.statements_around(end)]
        blocks = source.statements_around((statement.lineno, statement.col_offset + 1))[:-1]
        enclosing = [block for block in blocks if block is not statement]
        for last in around:
            outer = source.statements_around((last.lineno, last.col_offset + 1))
            if last.lineno >= statement.lineno and outer[: outer.index(last)] == enclosing:
                source.wrap(statement, last, f"with {program.module('tensorflow', source)}.{strategy}.scope():")
                return
    program.remarks.append(f"Make and compile the model under: with tf.{strategy}.scope():")
