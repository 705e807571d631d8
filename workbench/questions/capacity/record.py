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
        """A first guess. The gradients of the largest layer's activations are alive together with them."""
        held = self.activations.values()
        return max(1.0, (sum(held) + 2 * max(held, default=0) + 3 * self.batch) / self.batch_size)


@dataclass(frozen=True, kw_only=True)
class Capacity(Answer):
    """`config` is the setting that fits and keeps the user's effective batch; None if there is none."""

    kind: Literal["capacity"] = field(default="capacity", repr=False)
    config: Config | None  # type: ignore[assignment]
    examined: Config
    max_memory: int
    max_batch_size: int | None = None  # the largest that ran under the limit
    bounded_by_data: bool = False  # a larger batch would fit, but the data gives none
    footprint: Footprint | None = None
    bursts: list[Trial] = field(default_factory=list)  # at several batch sizes, in order
    reference: Trial | None = None  # what the options' speed-ups refer to
    options: list[Trial] = field(default_factory=list)  # ways to keep a batch that does not fit

    def predict(self, batch_size: int) -> int | None:
        """The peak in bytes, from the bursts that were measured. It is a prediction."""
        return predicted_peak(self.bursts, self.footprint, batch_size)

    @property
    def breakdown(self) -> dict[str, int]:
        """Bytes at the user's batch size. The runtime is what remains of the peak."""
        if not (known := self.footprint):
            return {}
        parts = {"weights": known.weights, "gradients": known.gradients, "optimizer state": known.optimizer}
        parts["activations"] = sum(known.activations.values())
        if not self.machine.gpus:  # else the limit is the GPU's, and these are in the host
            parts |= {"pipeline buffers": known.buffers, "data": known.data}
        if (peak := self.predict(known.batch_size)) and peak > sum(parts.values()):
            parts["runtime"] = peak - sum(parts.values())
        return parts


def memory_line(bursts: list[Trial], footprint: Footprint | None, near: float) -> tuple[int, int, float] | None:
    """A measured batch size, its peak, and the bytes for each further example, for use around `near` examples."""
    points = sorted({(b.effective.batch_size or 0): b.peak for b in bursts if b.status == "ok" and b.peak}.items())
    if not points or not footprint:
        return None
    size, peak = min(points, key=lambda point: abs(point[0] - near))
    # Two peaks that lie within each other's noise tell nothing of the slope.
    others = [
        (other, its) for other, its in points if (its - peak) * (other - size) > 0 and abs(its - peak) > 0.1 * peak
    ]
    beyond = [point for point in others if (point[0] - size) * (near - size) > 0]
    if not others:
        return size, peak, footprint.per_example
    other, its = min(beyond or others, key=lambda point: abs(point[0] - size))
    return size, peak, (its - peak) / (other - size)


def predicted_peak(bursts: list[Trial], footprint: Footprint | None, batch_size: int) -> int | None:
    if not (line := memory_line(bursts, footprint, batch_size)) or not footprint:
        return None
    size, peak, slope = line
    # Small tensors also grow the heap that the allocator keeps; large ones go back to the system, so that part ends.
    if batch_size > max(burst.effective.batch_size or 0 for burst in bursts if burst.status == "ok"):
        slope = min(slope, footprint.per_example)
    return round(peak + (batch_size - size) * slope)
