"""The knobs that say where the model trains.

`devices.py` chooses a `Strategy` from all of them together.
"""

import ast

from workbench.capture.describe import weight_devices
from workbench.compat.interfaces import ModelLike
from workbench.config.pins import is_cpu
from workbench.worker.editing.model import Edits, first_statement
from workbench.worker.editing.program import Program
from workbench.worker.editing.source import At, Call, Source
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase, Values
from workbench.worker.restored import Restored


class Distribution(KnobHandler):
    names = ("strategy", "replicas", "redundancy", "coding", "device", "pins")
    phase = Phase.STRATEGY
    describes_model = False

    def read(self, model: ModelLike, arguments: Arguments) -> Values:
        replicas = model.distribute_strategy.num_replicas_in_sync
        return {
            "strategy": "mirrored" if replicas > 1 else "single",
            "replicas": replicas,
            "device": next(iter(weight_devices(model)), None),
        }

    def apply(self, target: Restored) -> None:
        target.strategy.adopt(target.model, target.readback)

    def read_back(self, target: Restored) -> Values:
        devices = target.devices.names
        values = super().read_back(target)
        values["device"] = devices[0] if len(devices) == 1 else None
        return values | target.strategy.settings()

    def write(self, edits: Edits, target: Restored) -> None:
        program = edits.program
        devices = target.devices.names
        if edits.config.device and len(devices) == 1:
            _write_visible_gpu(program, devices[0])
        if edits.config.strategy or edits.config.replicas:
            if len(devices) > 1 and is_cpu(devices[0]):
                _write_logical_cpus(program, len(devices))
            had_replicas = (target.workload.description.written.replicas or 1) > 1
            _write_strategy(program, devices, had_replicas)


def _write_visible_gpu(program: Program, device: str) -> None:
    config = f"{program.module('tensorflow', program.top)}.config"
    gpu = f'{config}.list_physical_devices("GPU")[{device.removeprefix("GPU:")}]'
    program.first_of_all(f'{config}.set_visible_devices({"[]" if is_cpu(device) else gpu}, "GPU")')


def _write_logical_cpus(program: Program, count: int) -> None:
    copies = f"config.LogicalDeviceConfiguration()] * {count}"
    has_own_call = False
    for source, call in program.calls_of("set_logical_device_configuration"):
        if "cpu" in ast.unparse(call).lower():  # the others split a GPU
            tf = program.module("tensorflow", source)
            source.set_argument(call, "logical_devices", 1, f"[{tf}.{copies}")
            has_own_call = True
    if not has_own_call:
        tf = program.module("tensorflow", program.top)
        cpu = f'{tf}.config.list_physical_devices("CPU")[0]'
        program.first_of_all(f"{tf}.config.set_logical_device_configuration({cpu}, [{tf}.{copies})")


def _write_strategy(program: Program, devices: list[str], had_replicas: bool) -> None:
    strategy = "distribute.get_strategy()"
    if len(devices) > 1:
        strategy = f"distribute.MirroredStrategy({devices})".replace("'", '"')
    has_own_call = False
    for source, call in program.calls_of("MirroredStrategy"):
        # One in a branch, such as `if gpus:`, has not run unless the model had several replicas.
        if had_replicas or source.scopes.always_runs(call):
            source.replace(call, f"{program.module('tensorflow', source)}.{strategy}")
            has_own_call = True
    if not has_own_call:
        _write_scope(program, strategy)


def _write_scope(program: Program, strategy: str) -> None:
    """Put the lines that make and compile the model under the strategy."""
    first = first_statement(program)
    compiles = list(filter(None, map(program.call, program.origins.compile)))
    if not (first and compiles):
        program.by_hand(f"make and compile the model under `with tf.{strategy}.scope():`")
        return
    source, statement = first
    start = _start_of_scope(program, source, statement, compiles[-1])
    tf = program.module("tensorflow", source)
    compiling = [
        place.statement
        for other, call in compiles
        if other is source
        for place in source.scopes.places(call)
    ]
    block = source.scopes.places(start)[-1].block
    for end in block[block.index(start) :]:
        if end in compiling:
            source.wrap(start, end, f"with {tf}.{strategy}.scope():")
            return
    # No one block holds both, as in a notebook that compiles in a later cell.
    setter = "distribute.experimental_set_strategy"
    source.insert_before(start, [f"{tf}.{setter}({tf}.{strategy})"])
    source, call = compiles[-1]
    tf = program.module("tensorflow", source)
    source.insert_after(source.scopes.statement_of(call), [f"{tf}.{setter}(None)"])


def _start_of_scope(
    program: Program, source: Source, first_layer: ast.stmt, compile_call: Call
) -> ast.stmt:
    """Return the first statement that makes variables.

    An optimizer or a metric has some too, and may be made above the model's first layer.
    """
    compile_source, call = compile_call
    making: set[ast.stmt] = set()
    for name in ast.walk(call):
        if not isinstance(name, ast.Name):
            continue
        for value in program.definitions.trail(At(compile_source, name)).ends:
            is_made = any(isinstance(part, ast.Call) for part in ast.walk(value.node))
            if is_made and value.source is source and isinstance(value.node, ast.expr):
                making.update(place.statement for place in source.scopes.places(value.node))
    for statement in source.scopes.places(first_layer)[-1].earlier:
        if statement in making and not hasattr(statement, "body"):
            return statement
    return first_layer
