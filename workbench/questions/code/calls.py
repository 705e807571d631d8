"""What the kernel and the workers of `code` say to each other."""

from dataclasses import dataclass

from workbench.protocol.entry_point import EntryPoint


@dataclass(frozen=True)
class WriteCode(EntryPoint[str]):
    """The changes to the user's source that apply the Config."""
