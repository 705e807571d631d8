"""`Capacity`: what takes the memory, and what fits."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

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
        """Predict the peak memory at a batch size from the bursts that were measured, without running anything.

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
        if not (known := self.footprint):
            return {}
        parts = {
            "weights": known.weights,
            "gradients": known.gradients,
            "optimizer state": known.optimizer,
        }
        parts["activations"] = sum(known.activations.values())
        # With a GPU the limit is on its memory, and these two are in the host's.
        if not self.machine.gpus:
            parts |= {"pipeline buffers": known.buffers, "data": known.data}
        if (peak := self.predict(known.batch_size)) and peak > sum(parts.values()):
            parts["runtime"] = peak - sum(parts.values())
        return parts


def memory_line(
    bursts: list[Trial], footprint: Footprint | None, near: float
) -> tuple[int, int, float] | None:
    """A measured batch size, its peak, and the bytes for each further example, for use around `near` examples."""
    points = sorted(
        {
            (b.effective.batch_size or 0): b.peak for b in bursts if b.status == "ok" and b.peak
        }.items()
    )
    if not points or not footprint:
        return None
    size, peak = min(points, key=lambda point: abs(point[0] - near))
    # Two peaks that lie within each other's noise tell nothing of the slope.
    distinct = [point for point in points if abs(point[1] - peak) > 0.1 * peak]
    rising = [point for point in distinct if (point[1] - peak) * (point[0] - size) > 0]
    if not rising:
        return size, peak, footprint.per_example
    on_that_side = [point for point in rising if (point[0] - size) * (near - size) > 0]
    other_size, other_peak = min(on_that_side or rising, key=lambda point: abs(point[0] - size))
    return size, peak, (other_peak - peak) / (other_size - size)


def predicted_peak(bursts: list[Trial], footprint: Footprint | None, batch_size: int) -> int | None:
    if not (line := memory_line(bursts, footprint, batch_size)) or not footprint:
        return None
    size, peak, slope = line
    # The measured slope includes heap that the allocator keeps for small tensors. Large ones go
    # back to the system, so that growth does not continue beyond the sizes that were measured.
    if batch_size > max(
        burst.effective.batch_size or 0 for burst in bursts if burst.status == "ok"
    ):
        slope = min(slope, footprint.per_example)
    return round(peak + (batch_size - size) * slope)
