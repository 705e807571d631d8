"""Time the first and the later epochs of a flow with a cache, without reading all its files."""

import itertools
import math
import time
from collections.abc import Callable
from typing import Any

from workbench.compat import image_flows
from workbench.compat.image_flows import flow_of
from workbench.protocol.messages import Readback, Turn
from workbench.worker.loop import Controller, Loop
from workbench.worker.pipeline import spread
from workbench.worker.rewrites import flow_cache
from workbench.worker.timing.turns import pilot, whole_epochs

_FILL_SECONDS = 0.2
_MOST_FILES = 512
_MINIATURE_SECONDS = 0.5
_BATCHES_PER_WORKER = 3
_MOST_OF_A_PASS = 0.8


class _NeverFull(dict[object, bytes]):
    """A cache in which no image is found, as in the first epoch."""

    def __contains__(self, key: object) -> bool:
        return False


class FlowStandIns:
    """Stand-ins for a flow that has a cache. They are for timing only: their labels are wrong."""

    def __init__(self, data: Any) -> None:
        """Fill a cache of its own with a few files from all over the flow."""
        self._data = data
        self._length: int = flow_of(data).n
        files = flow_cache.spread_files(data, _MOST_FILES)
        self._sample = image_flows.on_files(flow_of(data), files)
        self._sample.cached_images = {}
        started = time.perf_counter()
        self._files = []
        for path in spread.within(iter(files), _FILL_SECONDS, least=2):
            self._sample.resized_file(path)
            self._files.append(path)
        self._file_seconds = (time.perf_counter() - started) / len(self._files)

    def later_epoch(self) -> Any:
        """Return a flow of the same length, which repeats the files that are in memory."""
        return self._on(self._repeated(self._length), self._sample.cached_images)

    def first_epoch(self) -> Any:
        """Return a flow that has to decode each of its files."""
        return self._on(flow_of(self._data).filepaths, _NeverFull())

    def _repeated(self, count: int) -> list[str]:
        return list(itertools.islice(itertools.cycle(self._files), count))

    def _on(self, paths: list[str], images: dict[object, bytes]) -> Any:
        data = image_flows.on_files(self._data, paths)
        flow_of(data).cached_images = images
        return data

    @property
    def full_bytes(self) -> int:
        return flow_cache.bytes_of(self._sample, self._length)

    def note_the_rest(self, readback: Readback) -> None:
        """Count the memory of the images that are not in the cache."""
        held = len(self._files)
        if held == self._length:
            return
        readback.extra_buffer_memory += flow_cache.bytes_of(self._sample, self._length - held)
        readback.label(
            "extrapolated",
            f"The cache was filled with {held:,} of {self._length:,} images; its memory is scaled"
            " up.",
        )

    def note_late_filling(self, readback: Readback, examples: int, epochs: int) -> None:
        """Count the decoding after the first epoch, if an epoch has only so many `examples`."""
        share = min(1.0, examples / self._length)
        if flow_of(self._data).shuffle:  # each epoch draws anew from all the images
            read = 1 - (1 - share) ** epochs
        else:
            read = min(1.0, share * epochs)
        readback.preparing += (read - share) * self._length * self._file_seconds
        if share < _MOST_OF_A_PASS:
            readback.notes.append(
                f"An epoch reads {share:.0%} of the images, so the cache fills over several epochs."
                " This is the speed once it is full; the filling is counted as start-up."
            )

    def first_epoch_rate(
        self, loop: Loop, arguments: dict[str, Any], show: Callable[[Turn], None]
    ) -> float:
        """Time a short epoch on an empty cache, and return the real one's examples per second."""
        later = loop.run(arguments | {"x": self.later_epoch()}, pilot(loop))
        show(later.turn)
        size = self._data.batch_size
        step_seconds = later.step_seconds + size * self._file_seconds
        least = _BATCHES_PER_WORKER * max(1, self._data.workers)
        steps = max(least, math.ceil(_MINIATURE_SECONDS / step_seconds))
        files = flow_cache.spread_files(self._data, steps * size)
        # Keras reads some batches before it trains. Those come from memory, to save the time.
        short = self._on(self._repeated(len(files)), self._sample.cached_images)
        flow = flow_of(short)

        def on_empty_cache() -> Controller[Turn]:
            flow.cached_images = _NeverFull()
            flow.filepaths[:] = files
            return (yield from whole_epochs(loop))

        epoch = loop.run(arguments | {"x": short}, on_empty_cache())
        # Keras 2's threads go on reading ahead, and must not decode during the turns.
        flow.filepaths[:] = self._repeated(len(files))
        flow.cached_images = self._sample.cached_images
        # An epoch's fixed cost is spread over the whole epoch, not over the short one.
        fixed = min(later.start_seconds, epoch.seconds / 2)
        return epoch.examples / (epoch.seconds - fixed * (1 - len(files) / self._length))
