"""What should be shipped? Make each variant in a worker, then let all take turns."""

import collections
import contextlib
import random
import re
import shutil
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from workbench.config import Config
from workbench.config.values import count, one_of, optional, read_argument, several, share
from workbench.measure.context import Failed, Inquiry, Probe
from workbench.measure.options import OnProgress, Question
from workbench.protocol.messages import Made, Making, Recipe
from workbench.questions.compress.latency import ROUNDS, Timings
from workbench.questions.compress.record import Compression, Variant, read_limits, with_files
from workbench.runner.scratch import new_folder

IN_TENSORFLOW = ("keras_predict", "keras_call", "tf_function", "xla")
IN_LITERT = ("litert_float32", "litert_float16", "litert_int8_dynamic", "litert_int8_full", "litert_int4")
MIXED = {"litert_int8_dynamic": "litert_int8_mixed", "litert_int4": "litert_int4_mixed"}  # made where needed
STRUCTURED = "pruned_structured"
TOLERANCE, SPARSITIES, BATCH_SIZE = 0.01, (0.5, 0.8), 64
_AS_WRITTEN, _IN_FLOAT32 = Config(strategy="single"), Config(strategy="single", precision="float32")


@dataclass(frozen=True)
class Wishes:
    names: list[str]
    sparsities: dict[str, float]
    tolerance: float
    max_size: int | None
    max_latency: float | None
    metric: str | None
    batch_size: int
    fine_tune_steps: int | None

    @classmethod
    def read(
        cls,
        tolerance: object = TOLERANCE,
        max_size: object = None,
        max_latency: object = None,
        variants: object = None,
        sparsity: object = SPARSITIES,
        metric: str | None = None,
        batch_size: object = BATCH_SIZE,
        fine_tune_steps: object = None,
    ) -> Self:
        asked = [] if variants is None else [str(name).lower().replace("-", "_") for name in several(variants)]
        if variants is not None and not asked:
            raise ValueError('variants is empty. Name some, as in variants=["tf_function", "litert_int4"].')
        shares = [read_argument("sparsity", share, value) for value in several(sparsity)]
        shares += [int(found[1]) / 100 for name in asked if (found := re.fullmatch(r"pruned_(\d\d?)(_int8)?", name))]
        sparsities = {f"pruned_{100 * value:g}": value for value in shares if value}
        names = variant_names(sparsities)
        chosen = {read_argument("variants", one_of(dict.fromkeys(names, ())), name) for name in asked}
        return cls(
            [name for name in names if name in chosen or not chosen],
            sparsities,
            *read_limits(tolerance, max_size, max_latency),
            metric=metric,
            batch_size=read_argument("batch_size", count, batch_size),
            fine_tune_steps=optional("fine_tune_steps", count, fine_tune_steps),
        )


def variant_names(sparsities: dict[str, float]) -> list[str]:
    pruned = [*sorted(sparsities, key=sparsities.__getitem__), STRUCTURED]
    return [*IN_TENSORFLOW, *IN_LITERT, *(name + ending for name in pruned for ending in ("", "_int8"))]


class _Files:
    """The folder of one Compression's files. It goes with the last variant that refers to it."""

    def __init__(self) -> None:
        self.folder = new_folder("variants-")
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True).atexit = False


def compress(question: Question, on_progress: OnProgress, wishes: Wishes) -> Compression:
    inquiry, fields = Inquiry(question, on_progress), {}
    compressor = _Compressor(inquiry, wishes)
    with inquiry.running():
        inquiry.tell("reading the data", 0.02)
        fields = inquiry.ask("questions.compress.worker.making:prepare", _AS_WRITTEN, recipe=compressor.recipe)
        inquiry.warnings += fields.pop("warnings")
        compressor.make()
        compressor.time()
    limits = {name: getattr(wishes, name) for name in ("tolerance", "max_size", "max_latency", "batch_size")}
    return Compression(**inquiry.answer(), **fields, **limits, variants=compressor.variants() if fields else [])


class _Compressor:
    def __init__(self, inquiry: Inquiry, wishes: Wishes) -> None:
        self.inquiry, self.wishes, self.files = inquiry, wishes, _Files()
        shared = {
            name: getattr(wishes, name)
            for name in ("sparsities", "tolerance", "metric", "batch_size", "fine_tune_steps")
        }
        self.recipe = Recipe(self.files.folder, **shared)
        self.made: dict[str, Made] = {}
        self.timings = Timings()

    def make(self) -> None:
        """Nothing is timed here, so workers run side by side."""
        names = self.wishes.names
        converted = [name for name in names if name in IN_LITERT]
        families = [
            [name for name in names if name.startswith("pruned_") and not name.startswith(STRUCTURED)],
            [*converted, *(MIXED[name] for name in converted if name in MIXED)],
            [name for name in names if name.startswith(STRUCTURED)],
            [name for name in names if name in IN_TENSORFLOW],
        ]
        waiting, running = collections.deque(filter(None, families)), dict[Probe, list[str]]()
        while waiting or running:
            while waiting and len(running) < self.inquiry.subject.machine.cores:
                family = waiting.popleft()
                config = _AS_WRITTEN if family[0] in IN_TENSORFLOW else _IN_FLOAT32
                running[
                    self.inquiry.probe("questions.compress.worker.making", config, recipe=self.recipe, names=family)
                ] = family
            probe = Probe.first_ready(list(running))
            try:
                message = probe.receive()
            except Failed as failed:  # the variant that it was making fails, and a new worker makes the rest
                left = [name for name in running.pop(probe) if name not in self.made]
                for name in left[:1]:
                    self._fail(name, failed)
                waiting += filter(None, [left[1:]])
                continue
            self._take(message, running, probe)

    def _take(self, message: Making | Made | None, running: dict[Probe, list[str]], probe: Probe) -> None:
        if message is None:
            del running[probe]
            probe.worker.close()
        elif isinstance(message, Made):
            self.made[message.name] = message
        elif message.name:
            running[probe] = running[probe][running[probe].index(message.name) :]
            self.inquiry.tell(f"making {message.name}", 0.05 + 0.65 * min(1, len(self.made) / len(self.wishes.names)))

    def _fail(self, name: str, failed: Failed) -> None:
        self.made[name] = Made(name, {"status": failed.failure.status, "message": failed.failure.message}, {})

    def time(self) -> None:
        probes: dict[str, Probe] = {}
        ready, cores = [made for made in self.made.values() if made.files], self.inquiry.subject.machine.cores
        for first in range(0, len(ready), cores):
            self.inquiry.tell("loading the variants", 0.7 + 0.15 * first / len(ready))
            for made in (together := ready[first : first + cores]):
                options = {
                    "runtime": made.fields.get("runtime", "litert"),
                    "files": made.files,
                    "is_whole": made.name in IN_TENSORFLOW,
                }
                probes[made.name] = self.inquiry.probe(
                    "questions.compress.worker.timing", _AS_WRITTEN, recipe=self.recipe, **options
                )
            for made in together:
                with self._failing(made.name, probes):
                    made.fields.update(probes[made.name].receive())
        for round_ in range(ROUNDS):
            self.inquiry.tell("timing", 0.85 + 0.15 * round_ / ROUNDS)
            due = [name for name in probes if self.timings.is_due(name, round_)]
            for name in random.SystemRandom().sample(due, len(due)):
                self.inquiry.stop_if_cancelled()
                with self._failing(name, probes):
                    probes[name].worker.resume()
                    self.timings.add(name, round_, probes[name].receive())

    @contextlib.contextmanager
    def _failing(self, name: str, probes: dict[str, Probe]) -> Iterator[None]:
        try:
            yield
        except Failed as failed:
            self._fail(name, failed)
            del probes[name]
            self.timings.forget(name)

    def variants(self) -> list[Variant]:
        order = [name for plain in self.wishes.names for name in (plain, MIXED.get(plain)) if name]
        stopped = {"status": "cancelled", "message": "Stopped before it was made."}
        made = [
            self.made.get(name) or Made(name, stopped, {}) for name in order if name in {*self.made, *self.wishes.names}
        ]
        return [
            with_files(Variant(name=each.name, **each.fields, **self._timed(each)), each.files, self.files)
            for each in made
        ]

    def _timed(self, made: Made) -> dict[str, Any]:
        unchanged = "litert_float32" if made.fields.get("runtime", "litert") == "litert" else "tf_function"
        return self.timings.fields(made.name, None if made.name in IN_TENSORFLOW else unchanged)
