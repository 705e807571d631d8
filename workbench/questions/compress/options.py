"""The arguments of `compress`, and the variants that they name."""

import re
from dataclasses import dataclass
from typing import Self

from workbench.config.values import count, one_of, optional, read_argument, several, share
from workbench.errors import BadValueError
from workbench.questions.compress.record import read_limits

IN_TENSORFLOW = ("keras_predict", "keras_call", "tf_function", "xla")
IN_LITERT = (
    "litert_float32",
    "litert_float16",
    "litert_int8_dynamic",
    "litert_int8_full",
    "litert_int4",
)
# Each mixed variant is built only if its plain variant loses more than the tolerance.
MIXED = {"litert_int8_dynamic": "litert_int8_mixed", "litert_int4": "litert_int4_mixed"}
STRUCTURED = "pruned_structured"
TOLERANCE = 0.01
SPARSITIES = (0.5, 0.8)
BATCH_SIZE = 64


@dataclass(frozen=True)
class CompressOptions:
    names: list[str]
    sparsities: dict[str, float]  # by the name of the variant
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
        named = []
        if variants is not None:
            named = [str(name).lower().replace("-", "_") for name in several(variants)]
            if not named:
                raise BadValueError(
                    'variants is empty. Name some, as in variants=["tf_function", "litert_int4"].'
                )
        shares = [read_argument("sparsity", share, value) for value in several(sparsity)]
        for name in named:
            if pruned := re.fullmatch(r"pruned_(\d\d?)(_int8)?", name):
                shares.append(int(pruned[1]) / 100)
        sparsities = {f"pruned_{100 * value:g}": value for value in shares if value}
        names = variant_names(sparsities)
        read_name = one_of(dict.fromkeys(names, ()))
        chosen = {read_argument("variants", read_name, name) for name in named}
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
    return [
        *IN_TENSORFLOW,
        *IN_LITERT,
        *(name + ending for name in pruned for ending in ("", "_int8")),
    ]
