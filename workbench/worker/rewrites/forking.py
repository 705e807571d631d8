"""Check that a PyDataset can run in the processes that Keras forks, and keep its draws apart."""

import sys
from typing import Any

from workbench.worker.pipeline import behaviour, concurrency
from workbench.worker.rewrites import pooling, proof

_SECONDS = 0.15
_SEEDED_BATCHES = """\
{imports}class SeededBatches(type(data)):
    # Each batch draws from a seed of its own, whichever process makes it.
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
    """Return the lines that seed each batch; none if the PyDataset draws nothing.

    Raise Unproven if it cannot be forked: each process gets its own copy of all that it holds.
    """
    name = concurrency.name_of(data)
    seen = behaviour.of_py_dataset(data, _SECONDS)
    if seen.own_generators:
        raise proof.Unproven(f"`{name}` {pooling.SHARED_GENERATOR}")
    if seen.kept or (seen.counts and seen.reseeds):
        kept = f"`{seen.kept}`" if seen.kept else "its seed"
        raise proof.Unproven(
            f"`{name}` keeps {kept} from call to call, which the processes would not share"
        )
    if _calls_tensorflow(data):
        raise proof.Unproven(f"`{name}` calls TensorFlow, which can hang in a forked process")
    if not seen.generators:
        return ""
    seeding = pooling.seeding(seen.generators, {})
    lines = "".join(f"            {line}\n" for line in seeding.lines)
    return _SEEDED_BATCHES.format(imports=seeding.imports, draw=seeding.draw, lines=lines)


def _calls_tensorflow(data: Any) -> bool:
    modules = set()
    sys.setprofile(lambda frame, *_: modules.add(str(frame.f_globals.get("__name__"))))
    try:
        data[0]
    finally:
        sys.setprofile(None)
    return any(module.partition(".")[0] == "tensorflow" for module in modules)
