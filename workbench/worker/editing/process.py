"""The edits for the knobs that belong to a process."""

from workbench.capture.describe import POOLED_ALLOCATOR
from workbench.config import Config
from workbench.worker.editing.model import first_statement
from workbench.worker.editing.program import Program


def edit_process(program: Program, config: Config, devices: list[str]) -> None:
    def tf() -> str:
        return program.module("tensorflow", program.top)

    if config.allocator:
        value = str(config.allocator == "pooled").lower()
        program.first_of_all(f'{program.module("os", program.top)}.environ["{POOLED_ALLOCATOR}"] = "{value}"')
    for setter in ("set_intra_op_parallelism_threads", "set_inter_op_parallelism_threads") * bool(config.threads):
        own = list(program.calls_of(setter))
        for source, call in own:
            source.set_argument(call, "num_threads", 0, str(config.threads))
        if not own:
            program.first_of_all(f"{tf()}.config.threading.{setter}({config.threads})")
    if config.device and len(devices) == 1:
        gpu = f'{tf()}.config.list_physical_devices("GPU")[{devices[0][4:]}]' if "GPU" in devices[0] else "[]"
        program.first_of_all(f'{tf()}.config.set_visible_devices({gpu}, "GPU")')
    if config.strategy or config.replicas:
        if len(devices) > 1 and "CPU" in devices[0]:
            logical = f"[{tf()}.config.LogicalDeviceConfiguration()] * {len(devices)}"
            own = list(program.calls_of("set_logical_device_configuration"))
            for source, call in own:
                source.set_argument(call, "logical_devices", 1, logical)
            if not own:
                cpu = f'{tf()}.config.list_physical_devices("CPU")[0]'
                program.first_of_all(f"{tf()}.config.set_logical_device_configuration({cpu}, {logical})")
        _edit_strategy(program, devices)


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
        for last in around:
            outer = source.statements_around((last.lineno, last.col_offset + 1))
            if last.lineno >= statement.lineno and outer[: outer.index(last)] == [
                b for b in blocks if b is not statement
            ]:
                source.wrap(statement, last, f"with {program.module('tensorflow', source)}.{strategy}.scope():")
                return
    program.remarks.append(f"Make and compile the model under: with tf.{strategy}.scope():")
