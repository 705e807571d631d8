"""What the kernel and the workers of `code` say to each other."""

from workbench.dry_run.record import DryRunRecord
from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.patch import Patch


class WriteCode(EntryPoint[Patch]):
    """The changes to the user's source that apply the Config."""

    takes_step: bool  # whether to train for one step too, to learn if that works
    remark: str = ""
    survey: DryRunRecord | None = None  # a dry run of the original, for the knobs on calls
