"""Whether a PyDataset can run in the processes that Keras forks, and the lines that keep its draws apart there."""

import sys
from collections.abc import Callable
from typing import Any

from workbench.worker.pipeline import behaviour, concurrency
from workbench.worker.rewrites import pooling, proof

_SECONDS = 0.15
_SEEDED_BATCHES = """\
{imports}class SeededBatches(type(data)):  # each batch draws from a seed of its own, whichever process makes it
    main_process, epoch_seed = os.getpid(), {draw}

    def on_epoch_end(self):
        super().on_epoch_end()
        self.epoch_seed = {draw}

    def __getitem__(self, index):
        if os.getpid() != self.main_process:
            seed = (self.epoch_seed + int(index)) % 2**31
{lines}        return super().__getitem__(index)

data.__class__ = SeededBatches
"""


def proven_seeding(data: Any) -> str:
    """Return the lines under which a PyDataset can be forked.

    Each process gets a copy of all that it holds.
    """
    name, seen = concurrency.name_of(data), behaviour.of_py_dataset(data, _SECONDS)
    if seen.own_generators:
        raise proof.Unproven(f"`{name}` {pooling.SHARED_GENERATOR}")
    if seen.kept or (seen.counts and seen.reseeds):
        kept = f"`{seen.kept}`" if seen.kept else "its seed"
        raise proof.Unproven(
            f"`{name}` keeps {kept} from call to call, which the processes would not share"
        )
    if "tensorflow" in _packages_run_by(lambda: data[0]):
        raise proof.Unproven(f"`{name}` calls TensorFlow, which can hang in a forked process")
    if not seen.generators:
        return ""
    seeding = pooling.seeding(seen.generators, {})
    lines = "".join(f"            {line}\n" for line in seeding.lines)
    return _SEEDED_BATCHES.format(imports=seeding.imports, draw=seeding.draw, lines=lines)


def _packages_run_by(work: Callable[[], object]) -> set[str]:
    packages = set()
    sys.setprofile(
        lambda frame, *_: packages.add(str(frame.f_globals.get("__name__")).partition(".")[0])
    )
    try:
        work()
    finally:
        sys.setprofile(None)
    return packages
