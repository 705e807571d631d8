"""`Capacity`: what takes the memory, and what fits."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from workbench.config import Config
from workbench.results.answer import Answer
from workbench.results.trial import Trial


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Bytes, added up from the sizes of tensors at one batch size."""

    batch_size: int
    weights: int
    gradients: int
    optimizer: int
    activations: dict[str, int]  # layer -> what the backward pass needs of it
    batch: int
    buffers: int  # of shuffle, cache and prefetch
    data: int  # the user's arrays

    _POSITIVE: ClassVar = ("batch_size",)

    @property
    def per_example(self) -> float:
        """A first guess of the bytes per example.

        The largest activations are in memory along with their gradients.
        """
        held = self.activations.values()
        return max(1.0, (sum(held) + 2 * max(held, default=0) + 3 * self.batch) / self.batch_size)


@dataclass(frozen=True, kw_only=True)
class Capacity(Answer):
    """What `Workbench.capacity` returns: what takes the memory, and the largest batch that fits.

    Attributes:
        config: The setting that fits and keeps your effective batch size, or None if there is none.
        examined: The setting that was examined.
        max_memory: The memory limit, in bytes.
        max_batch_size: The largest batch that ran under the limit, in examples, or None if none
            did.
        bounded_by_data: Whether the search stopped because the data gives no larger batch.
        footprint: The bytes of weights, gradients, optimizer state, each layer's activations,
            buffers and data, added up from the sizes of tensors at your batch size. None if that
            failed.
        breakdown: Bytes for each part of the memory at your batch size. "runtime" is the rest of
            the peak.
        bursts: A `Trial` for each batch size that was tried, in order.
        options: If your batch does not fit, a `Trial` each of `accumulate`, `recompute` and
            `precision`.
        reference: The `Trial` that the options' speed-ups refer to: your own batch, run without the
            limit if the machine has the room, or else the largest batch that fits. None without
            options.
        kind: "capacity", its name in a results file.
        status, message: "ok", or else how the run ended, with the cause and the remedy.
        notes, warnings: What to know before trusting the numbers.
        details: The worker's traceback and log after a failure. It is never saved.

    Example:
        ```python
        capacity = bench.capacity(max_memory="1GB")
        print(capacity.max_batch_size, capacity.breakdown)
        ```
    """

    kind: Literal["capacity"] = field(default="capacity", repr=False)
    config: Config | None  # type: ignore[assignment]
    examined: Config
    max_memory: int
    max_batch_size: int | None = None
    bounded_by_data: bool = False
    footprint: Footprint | None = None
    bursts: list[Trial] = field(default_factory=list)
    reference: Trial | None = None
    options: list[Trial] = field(default_factory=list)

    def predict(self, batch_size: int) -> int | None:
        """Predict the peak memory at a batch size from the measured bursts. It runs nothing.

        Args:
            batch_size: The number of examples in a batch. It has no default.

        Returns:
            The predicted peak in bytes, or None if no burst ran.

        Example:
            ```python
            capacity = bench.capacity(max_memory="1GB")
            print(capacity.predict(256))
            ```
        """
        return predicted_peak(self.bursts, self.footprint, batch_size)

    @property
    def breakdown(self) -> dict[str, int]:
        """Bytes at the user's batch size. The runtime is what remains of the peak."""
        known = self.footprint
        if known is None:
            return {}
        parts = {
            "weights": known.weights,
            "gradients": known.gradients,
            "optimizer state": known.optimizer,
            "activations": sum(known.activations.values()),
        }
        # With a GPU the limit is on its memory, and these two are in the host's.
        if not self.machine.gpus:
            parts |= {"pipeline buffers": known.buffers, "data": known.data}
        rest = (self.predict(known.batch_size) or 0) - sum(parts.values())
        if rest > 0:
            parts["runtime"] = rest
        return parts


class MemoryLine(NamedTuple):
    """The peak as a straight line through one measured batch size."""

    size: int
    peak: int
    slope: float  # bytes for each further example


def _peaks(bursts: list[Trial]) -> dict[int, int]:
    """Return the peak of each batch size that ran, from the smallest size on."""
    ran = (burst for burst in bursts if burst.status == "ok")
    return dict(
        sorted((burst.effective.batch_size or 0, burst.peak) for burst in ran if burst.peak)
    )


def memory_line(bursts: list[Trial], footprint: Footprint, near: int) -> MemoryLine | None:
    """Return the line to use around `near` examples, or None if no burst ran."""
    peaks = _peaks(bursts)
    if not peaks:
        return None
    size = min(peaks, key=lambda other: abs(other - near))
    peak = peaks[size]
    # Two peaks that lie within each other's noise tell nothing of the slope.
    slopes = {
        other: (other_peak - peak) / (other - size)
        for other, other_peak in peaks.items()
        if abs(other_peak - peak) > 0.1 * peak
    }
    rising = [other for other in slopes if slopes[other] > 0]
    if not rising:
        return MemoryLine(size, peak, footprint.per_example)
    on_that_side = [other for other in rising if (other - size) * (near - size) > 0]
    neighbour = min(on_that_side or rising, key=lambda other: abs(other - size))
    return MemoryLine(size, peak, slopes[neighbour])


def predicted_peak(bursts: list[Trial], footprint: Footprint | None, batch_size: int) -> int | None:
    if footprint is None or (line := memory_line(bursts, footprint, batch_size)) is None:
        return None
    slope = line.slope
    # The measured slope includes heap that the allocator keeps for small tensors. Large ones go
    # back to the system, so that growth does not continue beyond the sizes that were measured.
    if batch_size > max(_peaks(bursts)):
        slope = min(slope, footprint.per_example)
    return round(line.peak + (batch_size - line.size) * slope)
