"""What the kernel and the workers of `code` say to each other."""

from workbench.protocol.entry_point import EntryPoint


class WriteCode(EntryPoint[str]):
    """The changes to the user's source that apply the Config."""
