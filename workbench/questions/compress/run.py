"""What should be shipped? Build each variant in a worker, then time them all in alternating turns."""

import collections
import contextlib
import functools
import random
import shutil
import weakref
from collections.abc import Iterator, Sequence

from workbench.config import Config
from workbench.measure.arguments import TIMEOUT, read_options
from workbench.measure.client import RunFailed, WorkerClient
from workbench.measure.context import RunContext
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.questions.compress.calls import (
    BuildVariants,
    CallTimes,
    CompressPlan,
    PrepareExamples,
    TimeVariant,
    VariantBuilt,
    VariantLoaded,
    VariantStarted,
)
from workbench.questions.compress.latency import ROUNDS, Timings
from workbench.questions.compress.options import (
    IN_LITERT,
    IN_TENSORFLOW,
    MIXED,
    STRUCTURED,
    CompressOptions,
)
from workbench.questions.compress.record import Compression, Variant, with_files
from workbench.runner.scratch import new_folder

_AS_WRITTEN, _IN_FLOAT32 = Config(strategy="single"), Config(strategy="single", precision="float32")
_Builder = WorkerClient[VariantStarted | VariantBuilt | None]
_Timer = WorkerClient[VariantLoaded | CallTimes]


class _Files:
    """The folder of one Compression's files.

    It is removed when the last variant that refers to it is collected.
    """

    def __init__(self) -> None:
        self.folder = new_folder("variants-")
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True).atexit = False


def compress_task(
    workload: WorkloadInfo, settings: CompressOptions, timeout: float = TIMEOUT
) -> Task[Compression]:
    workload.capabilities.require("compress")
    return Task(
        read_options(workload, timeout=timeout), functools.partial(compress, settings=settings)
    )


def compress(
    options: RunOptions, on_progress: OnProgress, settings: CompressOptions
) -> Compression:
    context, fields = RunContext(options, on_progress), {}
    compressor = _Compressor(context, settings)
    with context.running():
        context.report_progress("reading the data", 0.02)
        fields = context.ask(PrepareExamples(compressor.plan), _AS_WRITTEN)._asdict()
        context.warnings += fields.pop("warnings")
        compressor.make()
        context.with_room(compressor.time)
        if options.workload.machine.gpus:
            context.notes.append("LiteRT ran on the CPU, and TensorFlow on the GPU.")
    limits = {
        name: getattr(settings, name)
        for name in ("tolerance", "max_size", "max_latency", "batch_size")
    }
    return Compression(
        **context.answer(), **fields, **limits, variants=compressor.variants() if fields else []
    )


class _Compressor:
    def __init__(self, context: RunContext, settings: CompressOptions) -> None:
        self.context, self.settings, self.files = context, settings, _Files()
        shared = ("sparsities", "tolerance", "metric", "batch_size", "fine_tune_steps")
        self.plan = CompressPlan(
            self.files.folder, **{name: getattr(settings, name) for name in shared}
        )
        self.made: dict[str, VariantBuilt] = {}
        self.timings = Timings()

    def make(self) -> None:
        """Nothing is timed here, so workers run side by side where they fit."""
        names, machine = self.settings.names, self.context.workload.machine
        converted = [name for name in names if name in IN_LITERT]
        families = [
            [
                name
                for name in names
                if name.startswith("pruned_") and not name.startswith(STRUCTURED)
            ],
            [*converted, *(MIXED[name] for name in converted if name in MIXED)],
            [name for name in names if name.startswith(STRUCTURED)],
            [name for name in names if name in IN_TENSORFLOW],
        ]
        # Fine-tuning takes as much of a GPU as training does.
        at_once = 1 if machine.gpus else machine.cores
        self._make(families, at_once)
        crowded = {
            name for name, made in self.made.items() if made.fields["status"] == "out_of_memory"
        }
        if crowded and at_once > 1:
            self.context.options.crowding.make_room()
            self.made = {name: made for name, made in self.made.items() if name not in crowded}
            self._make([family for family in families if crowded & {*family}], 1)

    def _make(self, families: list[list[str]], at_once: int) -> None:
        names = self.settings.names
        waiting, running = collections.deque(filter(None, families)), dict[_Builder, list[str]]()
        while waiting or running:
            while waiting and len(running) < at_once:
                family = waiting.popleft()
                config = _AS_WRITTEN if family[0] in IN_TENSORFLOW else _IN_FLOAT32
                running[self.context.start(BuildVariants(self.plan, family), config)] = family
            client = WorkerClient.first_ready(list(running))
            try:
                message = client.receive()
            except RunFailed as failed:
                # The variant that it was making fails, and a new worker makes the rest.
                left = [name for name in running.pop(client) if name not in self.made]
                for name in left[:1]:
                    self._fail(name, failed)
                waiting += filter(None, [left[1:]])
                continue
            if message is None:
                del running[client]
                client.close()
            elif isinstance(message, VariantBuilt):
                self.made[message.name] = message
            elif message.name:
                running[client] = running[client][running[client].index(message.name) :]
                self.context.report_progress(
                    f"making {message.name.replace('_', ' ')}",
                    0.05 + 0.65 * min(1, len(self.made) / len(names)),
                )

    def _fail(self, name: str, failed: RunFailed) -> None:
        self.made[name] = VariantBuilt(name, failed.failure.fields(), {})

    def time(self) -> None:
        self.timings = Timings(in_bursts=self.context.options.crowding.one_at_a_time)
        for group in self.context.groups([made for made in self.made.values() if made.files]):
            self._time(group)
            self.context.end_workers()

    def _time(self, ready: Sequence[VariantBuilt]) -> None:
        clients: dict[str, _Timer] = {}
        cores = self.context.workload.machine.cores
        for first in range(0, len(ready), cores):
            self.context.report_progress("loading the variants", 0.7 + 0.15 * first / len(ready))
            for made in (together := ready[first : first + cores]):
                runtime, is_whole = made.fields.get("runtime", "litert"), made.name in IN_TENSORFLOW
                call = TimeVariant(self.plan, runtime, made.files, is_whole)
                clients[made.name] = self.context.start(call, _AS_WRITTEN)
            for made in together:
                with self._dropping_on_failure(made.name, clients):
                    loaded = clients[made.name].receive()
                    assert isinstance(loaded, VariantLoaded)
                    made.fields.update(loaded.fields)
        for round_ in range(ROUNDS):
            self.context.report_progress("timing", 0.85 + 0.15 * round_ / ROUNDS)
            due = [name for name in clients if self.timings.is_due(name, round_)]
            for name in random.SystemRandom().sample(due, len(due)):
                self.context.stop_if_cancelled()
                with self._dropping_on_failure(name, clients):
                    clients[name].resume()
                    times = clients[name].receive()
                    assert isinstance(times, CallTimes)
                    self.timings.add(name, round_, times)

    @contextlib.contextmanager
    def _dropping_on_failure(self, name: str, clients: dict[str, _Timer]) -> Iterator[None]:
        try:
            yield
        except RunFailed as failed:
            if failed.may_be_crowding and len(clients) > 1:
                raise
            self._fail(name, failed)
            del clients[name]
            self.timings.forget(name)

    def variants(self) -> list[Variant]:
        order = [
            name for plain in self.settings.names for name in (plain, MIXED.get(plain)) if name
        ]
        stopped = {"status": "cancelled", "message": "Stopped before it was made."}
        due = {*self.made, *self.settings.names}  # a mixed variant counts only if it was built
        return [
            self._variant(self.made.get(name) or VariantBuilt(name, stopped, {}))
            for name in order
            if name in due
        ]

    def _variant(self, made: VariantBuilt) -> Variant:
        unchanged = (
            "litert_float32" if made.fields.get("runtime", "litert") == "litert" else "tf_function"
        )
        timed = self.timings.fields(made.name, None if made.name in IN_TENSORFLOW else unchanged)
        return with_files(Variant(name=made.name, **made.fields, **timed), made.files, self.files)
