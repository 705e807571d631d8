"""The arguments of `scale`."""

from dataclasses import dataclass
from typing import Self

from workbench.config.replication import MOST_LOCAL_REPLICAS
from workbench.config.schemes import NAMES, Name
from workbench.config.values import count, duration, flag, number, optional, read_argument, several
from workbench.errors import BadValueError
from workbench.questions.scale.record import read_scheme


@dataclass(frozen=True)
class ScaleOptions:
    replicas: list[int]
    schemes: list[Name]
    link_mbps: float | None
    multicast: bool
    straggler: float
    redundancy: int | None

    @classmethod
    def read(
        cls,
        replicas: object,
        link_mbps: object = None,
        multicast: object = True,
        straggler: object = None,
        redundancy: object = None,
        schemes: object = None,
    ) -> Self:
        sizes = sorted({read_argument("replicas", count, size) for size in several(replicas)})
        if not sizes or sizes[-1] > MOST_LOCAL_REPLICAS:
            raise BadValueError(
                f"replicas must list counts up to {MOST_LOCAL_REPLICAS}, as in [1, 2, 4], since"
                f" each is a process, but got {replicas!r}. The result's `predict` goes further."
            )
        names = [read_argument("schemes", read_scheme, name) for name in several(schemes or NAMES)]
        return cls(
            sizes,
            list(dict.fromkeys(names)),
            optional("link_mbps", number, link_mbps),
            read_argument("multicast", flag, multicast),
            read_argument("straggler", duration, straggler) if straggler else 0.0,
            optional("redundancy", count, redundancy),
        )
