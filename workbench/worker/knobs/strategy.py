"""The knobs that say where the model trains.

`devices.py` chooses a `Strategy` from all of them together.
"""

import ast
from typing import Any

from workbench.capture.describe import weight_devices
from workbench.compat.interfaces import ModelLike
from workbench.worker.editing.model import Edits, first_statement
from workbench.worker.editing.program import Call, Program
from workbench.worker.editing.scopes import earlier
from workbench.worker.editing.source import At, Source
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.restored import Restored


class Distribution(KnobHandler):
    names, phase = (
        ("strategy", "replicas", "redundancy", "coding", "device", "pins"),
        Phase.STRATEGY,
    )

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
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
        return (
            self.read(target.model, target.arguments)
            | {"device": device}
            | target.strategy.settings()
        )

    def write(self, edits: Edits, target: Restored) -> None:
        program, devices = edits.program, target.devices.names
        if edits.config.device and len(devices) == 1:
            name = program.module("tensorflow", program.top)
            gpu = (
                f'{name}.config.list_physical_devices("GPU")[{devices[0][4:]}]'
                if "GPU" in devices[0]
                else "[]"
            )
            program.first_of_all(f'{name}.config.set_visible_devices({gpu}, "GPU")')
        if edits.config.strategy or edits.config.replicas:
            if len(devices) > 1 and "CPU" in devices[0]:
                _edit_logical_devices(program, len(devices))
            _edit_strategy(
                program, devices, has_one=(target.workload.description.written.replicas or 1) > 1
            )


def _edit_logical_devices(program: Program, count: int) -> None:
    calls = program.calls_of("set_logical_device_configuration")
    # The others split a GPU.
    own = [(source, call) for source, call in calls if "cpu" in ast.unparse(call).lower()]
    for source, call in own:
        source.set_argument(
            call,
            "logical_devices",
            1,
            _logical_devices(program.module("tensorflow", source), count),
        )
    if not own:
        name = program.module("tensorflow", program.top)
        cpu = f'{name}.config.list_physical_devices("CPU")[0]'
        program.first_of_all(
            f"{name}.config.set_logical_device_configuration({cpu},"
            f" {_logical_devices(name, count)})"
        )


def _logical_devices(tensorflow: str, count: int) -> str:
    return f"[{tensorflow}.config.LogicalDeviceConfiguration()] * {count}"


def _edit_strategy(program: Program, devices: list[str], has_one: bool) -> None:
    names = ", ".join(f'"{name}"' for name in devices)
    strategy = (
        f"distribute.MirroredStrategy([{names}])"
        if len(devices) > 1
        else "distribute.get_strategy()"
    )
    # One in a branch, such as `if gpus:`, has not run unless the model has several replicas.
    calls = program.calls_of("MirroredStrategy")
    own = [(source, call) for source, call in calls if has_one or source.scopes.always_runs(call)]
    for source, call in own:
        source.replace(call, f"{program.module('tensorflow', source)}.{strategy}")
    if own:
        return
    first = first_statement(program)
    compiles = [found for site in program.origins.compile if (found := program.call(site))]
    if not (first and compiles):
        program.by_hand(f"make and compile the model under `with tf.{strategy}.scope():`")
        return
    source, statement = _start_of_scope(program, first, compiles[-1])
    made = f"{program.module('tensorflow', source)}.{strategy}"
    block = source.scopes.places(statement)[-1].block
    around = [
        place.statement
        for other, call in compiles
        if other is source
        for place in source.scopes.places(call)
    ]
    if last := next((each for each in block[block.index(statement) :] if each in around), None):
        source.wrap(statement, last, f"with {made}.scope():")
        return
    # No one block holds both, as in a notebook that compiles in a later cell.
    other, call = compiles[-1]
    setter = "distribute.experimental_set_strategy"
    source.insert_before(statement, [f"{program.module('tensorflow', source)}.{setter}({made})"])
    other.insert_after(
        other.scopes.statement_of(call), [f"{program.module('tensorflow', other)}.{setter}(None)"]
    )


def _start_of_scope(
    program: Program, first: tuple[Source, ast.stmt], compiling: Call
) -> tuple[Source, ast.stmt]:
    """An optimizer or a metric has variables too, and may be made above the model's first layer."""
    source, statement = first
    names = [
        At(compiling[0], node) for node in ast.walk(compiling[1]) if isinstance(node, ast.Name)
    ]
    ends = [
        end
        for name in names
        for end in program.definitions.trail(name).ends
        if end.source is source
    ]
    made = [
        end.node for end in ends if any(isinstance(part, ast.Call) for part in ast.walk(end.node))
    ]
    making = {
        place.statement
        for node in made
        if isinstance(node, ast.expr)
        for place in source.scopes.places(node)
    }
    earlier_ones = earlier(source.scopes.places(statement)[-1])
    return source, next(
        (each for each in earlier_ones if each in making and not hasattr(each, "body")), statement
    )
