"""Have a worker run the user's script or functions once."""

import pickle
from typing import Any

from workbench.errors import WorkloadError
from workbench.measure import workers
from workbench.runner.process import Limits, Worker, WorkerLost


def take_in(entry: str, name: str, *request: object) -> Any:
    """The Workload that `workbench.worker.intake.<entry>` makes of the request."""
    worker = Worker(workers.launcher, f"workbench.worker.intake:{entry}", pickle.dumps(request))
    try:
        outcome = pickle.loads(worker.receive(Limits()))
    except WorkerLost as lost:
        if lost.cause == "crashed" and (lost.exit_status or 0) > 0:
            said = f" It said: {words}" if (words := workers.last_words(lost.output)) else ""
            how = f"It exited with status {lost.exit_status}.{said} Check its arguments."
        else:
            how = workers.loss_as_failure(lost, Limits()).message
        raise WorkloadError(f"{name} did not reach its training. {how}") from None
    finally:
        worker.close()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
