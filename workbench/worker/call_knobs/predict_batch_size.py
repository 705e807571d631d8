"""The `predict_batch_size` knob: larger batches for a `predict` or `evaluate` on many rows."""

from workbench.dry_run.record import DEFAULT_BATCH_SIZE, CallSite
from workbench.worker.call_knobs.arguments import arguments_of, is_repeatable
from workbench.worker.declined import Declined, decline_if
from workbench.worker.editing.program import Program
from workbench.worker.editing.source import Call


def write(program: Program, call: Call, facts: CallSite, size: int, may_be_shared: bool) -> None:
    """Set the size in the call itself, since a name that it reads may also serve the training."""
    decline_if(facts.against_larger_batch)
    if may_be_shared:
        raise Declined("later calls, which were not seen, may be on a model of another library")
    largest = max(own or DEFAULT_BATCH_SIZE for own in facts.batch_sizes)
    if largest >= size:
        raise Declined(f"it has batches of {largest:,} already")
    own = arguments_of(call, facts).get("batch_size")
    if own is None:
        call.source.add_argument(call.node, "batch_size", str(size))
    elif is_repeatable(own):
        call.source.replace(own, str(size))
    else:
        raise Declined("its `batch_size` comes from a call, which must still run")
    if facts.shows_progress:
        program.remarks.append("Progress bars count fewer, larger batches.")
