"""Take a snapshot of the user's script with a remedy's edits in it."""

from typing import Any

from workbench.capture import script as scripts
from workbench.capture.workload import Workload
from workbench.compat.hooks import Hooks
from workbench.dry_run.sources import Sources
from workbench.protocol.calls import CaptureScript
from workbench.protocol.job import Job
from workbench.questions.remedies.calls import CapturePatched
from workbench.worker.intake import capture_script


@CapturePatched.handler
def capture_patched(job: Job[Workload], call: CapturePatched) -> Workload:
    hooks = Hooks()
    texts = Sources(call.sources, cuts_loops=False)
    texts.install(hooks)

    def run_edited(run: Any, script: Any, _parse: Any, later_cells: Any) -> None:
        run(script, texts.parse, later_cells)

    hooks.around(scripts, "run", run_edited)
    return capture_script(job, CaptureScript(call.script, skip_earlier=True))
