"""Where do the operations run, what crosses between devices, and which split would be better?"""

import bisect
import collections
import functools
import itertools
from collections.abc import Iterable
from typing import Any

from workbench.config import Config, changed
from workbench.config.replication import MOST_LOCAL_REPLICAS, in_one_process
from workbench.config.values import count, device, read_argument
from workbench.measure.arguments import TIMEOUT, checked, on_the_cpu, read_options
from workbench.measure.context import RunContext
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.questions.compare.run import compare
from workbench.questions.placement.calls import ListLayers, ReadPartitions
from workbench.questions.placement.record import Placement
from workbench.questions.profile.run import profile

# A device may get this much of an even share in extra time, if less data then crosses the cuts.
_SLACK = 0.1
_PATIENCE = 5.0  # seconds after which a close call gets no further interim test


def placement_task(
    workload: WorkloadInfo,
    config: Config | None,
    pins: object = None,
    devices: object = 2,
    timeout: float = TIMEOUT,
) -> Task[Placement]:
    workload.capabilities.require("placement")
    config = Config() if config is None else checked(workload, config)
    if pins is not None:
        config = changed(config, pins=pins)
    if isinstance(devices, Iterable) and not isinstance(devices, str):
        names = list(dict.fromkeys(read_argument("devices", device, name) for name in devices))
    else:
        number = read_argument("devices", count, devices)
        kind = "GPU" if len(workload.machine.gpus) >= number else "CPU"
        names = [f"{kind}:{index}" for index in range(min(number, MOST_LOCAL_REPLICAS))]
    options = read_options(workload, config, timeout)
    uses_a_gpu = any("GPU" in name for name in [*names, *(config.pins or {}).values()])
    if len(names) > 1 and not uses_a_gpu:
        options = on_the_cpu(options, len(names), f"a split over {len(names)} devices")
    return Task(options, functools.partial(placement, devices=names))


def placement(options: RunOptions, on_progress: OnProgress, devices: list[str]) -> Placement:
    """Read the graphs, time the step, and suggest a split if there are several `devices`."""
    context = RunContext(options, on_progress)
    fields = {}
    with context.running():
        context.report_progress("reading the graphs", 0.05)
        fields = context.ask(ReadPartitions())._asdict()
        context.notes += fields.pop("notes")
        plain = _on_one_device(context)
        if len(devices) > 1:
            fields |= _suggest(context, plain, devices)
        distinct = dict.fromkeys([options.config, fields.get("suggestion")])
        configs = [config for config in distinct if config and config != plain]
        timed = compare(
            context.changed(config=plain, configs=configs), context.within("timing", 1), _PATIENCE
        )
        context.warnings += timed.warnings
        fields |= {"baseline": timed.baseline, "trials": timed.trials}
        context.stop_if_cancelled()
    return Placement(**context.answer(), **fields)


def _on_one_device(context: RunContext) -> Config:
    """Return the baseline. Other knobs stay, so that the times differ by the placement alone."""
    strategy = "single" if context.workload.written.strategy == "mirrored" else None
    return changed(
        in_one_process(context.options.config), pins=None, strategy=strategy, replicas=None
    )


def _suggest(context: RunContext, plain: Config, devices: list[str]) -> dict[str, Any]:
    chain = context.ask(ListLayers(), plain)
    if isinstance(chain, str):
        context.notes.append(f"There is no suggestion: {chain}.")
        return {}
    without_xla = context.changed(config=changed(plain, xla=False))
    profiled = profile(without_xla, context.within("timing the layers", 0.5), None)
    context.stop_if_cancelled()
    times = {layer.name: layer.seconds for layer in profiled.layers}
    costs = [sum(times.get(name, 0) for name in link.layers) for link in chain]
    if len(chain) < len(devices) or not sum(costs):
        context.notes.append(
            f"There is no suggestion: it takes {len(devices)} layers whose time can be measured."
        )
        return {}
    ends = balanced_cuts(costs, [link.crossing for link in chain], len(devices))
    spans = dict(zip(devices, map(slice, [0, *ends], ends), strict=True))
    pins = {link.name: device for device in devices[1:] for link in chain[spans[device]]}
    suggestion = changed(plain, pins=pins, xla=None, device=devices[0] if plain.device else None)
    transfers = context.ask(ReadPartitions(), suggestion).transfers
    return {
        "suggestion": suggestion,
        "suggested_shares": {device: sum(costs[spans[device]]) / sum(costs) for device in devices},
        "suggested_bytes": sum(transfer.bytes or 0 for transfer in transfers),
    }


def balanced_cuts(costs: list[float], crossing: list[int], parts: int) -> list[int]:
    """Return the end of each part.

    Of the cuts that are nearly as even as can be, it takes those where the least crosses.

    >>> balanced_cuts([5, 0.1, 0.1, 5], [100, 10, 100, 1], 2)
    [2, 4]
    """
    sums = [0.0, *itertools.accumulate(costs)]
    count = len(costs)

    def cheapest(limit: float) -> list[int]:
        """Return the ends at which the least crosses, or none if a part must cost over `limit`."""
        # For each end that the parts so far can reach: the least that crosses, and their ends.
        best: dict[int, tuple[int, list[int]]] = {0: (0, [])}
        for _ in range(parts):
            options = collections.defaultdict(list)
            for start, (crossed, ends) in best.items():
                for end in range(start + 1, count + 1):
                    if sums[end] - sums[start] <= limit:
                        options[end].append((crossed + crossing[end - 1], [*ends, end]))
            best = {end: min(options[end]) for end in options}
        return best[count][1] if count in best else []

    limits = sorted({end - start for start, end in itertools.combinations(sums, 2)})
    tightest = bisect.bisect_left(limits, True, key=lambda limit: bool(cheapest(limit)))
    return cheapest(limits[tightest] + _SLACK * sums[-1] / parts)
