"""What should be shipped? Build each variant in a worker, then time them in alternating turns."""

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
from workbench.questions.compress.record import Compression, Variant, unchanged_in, with_files
from workbench.runner.scratch import new_folder

_AS_WRITTEN = Config(strategy="single")
_IN_FLOAT32 = Config(strategy="single", precision="float32")
_STOPPED = {"status": "cancelled", "message": "Stopped before it was made."}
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
    context = RunContext(options, on_progress)
    compressor = _Compressor(context, settings)
    fields = {}
    with context.running():
        context.report_progress("reading the data", 0.02)
        prepared = context.ask(PrepareExamples(compressor.files.folder, settings), _AS_WRITTEN)
        fields = prepared._asdict()
        context.warnings += fields.pop("warnings")
        context.with_room(compressor.build)
        context.with_room(compressor.time)
        if options.workload.machine.gpus:
            context.notes.append("LiteRT ran on the CPU, and TensorFlow on the GPU.")
    return Compression(
        **context.answer(),
        **fields,
        variants=list(compressor.variants()) if fields else [],
        tolerance=settings.tolerance,
        max_size=settings.max_size,
        max_latency=settings.max_latency,
        batch_size=settings.batch_size,
    )


def _families(names: list[str]) -> list[list[str]]:
    """Group the variants that one worker builds, since they share work. The slowest come first."""
    structured = [name for name in names if name.startswith(STRUCTURED)]
    sparse = [name for name in names if name.startswith("pruned_") and name not in structured]
    converted = [name for name in names if name in IN_LITERT]
    converted += [MIXED[name] for name in names if name in MIXED]
    whole = [name for name in names if name in IN_TENSORFLOW]
    return list(filter(None, [sparse, converted, structured, whole]))


class _Compressor:
    def __init__(self, context: RunContext, settings: CompressOptions) -> None:
        self.context = context
        self.settings = settings
        self.files = _Files()
        self.built: dict[str, VariantBuilt] = {}
        self.timings = Timings()

    def build(self) -> None:
        """Build the variants. Nothing is timed here, so workers run side by side where they fit."""
        machine = self.context.workload.machine
        # Fine-tuning takes as much of a GPU as training does.
        is_alone = machine.gpus or self.context.options.crowding.one_at_a_time
        at_once = 1 if is_alone else machine.cores
        self.built = {}
        waiting = _families(self.settings.names)
        running: dict[_Builder, list[str]] = {}  # with the variants that each has yet to build
        while waiting or running:
            while waiting and len(running) < at_once:
                family = waiting.pop(0)
                call = BuildVariants(self.files.folder, self.settings, family)
                config = _AS_WRITTEN if family[0] in IN_TENSORFLOW else _IN_FLOAT32
                running[self.context.start(call, config)] = family
            client = WorkerClient.first_ready(list(running))
            try:
                message = client.receive()
            except RunFailed as failed:
                if failed.may_be_crowding and len(running) > 1:
                    raise
                # The variant that it was building fails, and a new worker builds the rest.
                left = [name for name in running.pop(client) if name not in self.built]
                if left:
                    self._fail(left.pop(0), failed)
                if left:
                    waiting.append(left)
                continue
            if message is None:
                del running[client]
                client.close()
            elif isinstance(message, VariantBuilt):
                self.built[message.name] = message
            elif message.name:
                family = running[client]
                running[client] = family[family.index(message.name) :]
                done = min(1, len(self.built) / len(self.settings.names))
                activity = f"making {message.name.replace('_', ' ')}"
                self.context.report_progress(activity, 0.05 + 0.65 * done)

    def _fail(self, name: str, failed: RunFailed) -> None:
        self.built[name] = VariantBuilt(name, failed.failure.fields(), {})

    def time(self) -> None:
        self.timings = Timings(in_bursts=self.context.options.crowding.one_at_a_time)
        for group in self.context.groups([each for each in self.built.values() if each.files]):
            self._take_turns(self._load(group))
            self.context.end_workers()

    def _load(self, variants: Sequence[VariantBuilt]) -> dict[str, _Timer]:
        """Give each variant a worker, and start as many at a time as there are cores."""
        clients: dict[str, _Timer] = {}
        cores = self.context.workload.machine.cores
        for first in range(0, len(variants), cores):
            self.context.report_progress("loading the variants", 0.7 + 0.15 * first / len(variants))
            together = variants[first : first + cores]
            for variant in together:
                call = TimeVariant(self.files.folder, self.settings, variant)
                clients[variant.name] = self.context.start(call, _AS_WRITTEN)
            for variant in together:
                with self._dropping_on_failure(variant.name, clients):
                    loaded = clients[variant.name].receive()
                    assert isinstance(loaded, VariantLoaded)
                    variant.fields.update(loaded.fields)
        return clients

    def _take_turns(self, clients: dict[str, _Timer]) -> None:
        for round_ in range(ROUNDS):
            self.context.report_progress("timing", 0.85 + 0.15 * round_ / ROUNDS)
            due = [name for name in clients if self.timings.is_due(name, round_)]
            random.SystemRandom().shuffle(due)
            for name in due:
                self.context.stop_if_cancelled()
                with self._dropping_on_failure(name, clients):
                    clients[name].resume()
                    times = clients[name].receive()
                    assert isinstance(times, CallTimes)
                    self.timings.turns[name][round_] = times

    @contextlib.contextmanager
    def _dropping_on_failure(self, name: str, clients: dict[str, _Timer]) -> Iterator[None]:
        try:
            yield
        except RunFailed as failed:
            if failed.may_be_crowding and len(clients) > 1:
                raise
            self._fail(name, failed)
            del clients[name]
            self.timings.turns[name].clear()

    def variants(self) -> Iterator[Variant]:
        for name in self.settings.names:
            yield self._variant(self.built.get(name) or VariantBuilt(name, _STOPPED, {}))
            if MIXED.get(name) in self.built:
                yield self._variant(self.built[MIXED[name]])

    def _variant(self, built: VariantBuilt) -> Variant:
        unchanged = None
        if built.files and built.name not in IN_TENSORFLOW:
            unchanged = unchanged_in(built.fields["runtime"])
        timed = self.timings.fields(built.name, unchanged)
        return with_files(
            Variant(name=built.name, **built.fields, **timed), built.files, self.files
        )
