"""What the kernel and the workers that try remedies say to each other."""

from workbench.capture.workload import Script, Workload
from workbench.protocol.entry_point import EntryPoint
from workbench.sandbox.files import Files


class CapturePatched(EntryPoint[Workload]):
    """Take a snapshot of the script, with `sources` for the files and cells of those names."""

    needs_snapshot = False
    script: Script
    sources: dict[str, str]

    def protect_files(self, files: Files) -> None:
        files.enter_for_script()
