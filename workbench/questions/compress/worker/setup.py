"""The workload, as every worker of `compress` restores it."""

import random
from typing import Any

from workbench.protocol.job import Job
from workbench.worker.setup import Setup


def same_setup(job: Job[Any]) -> Setup:
    """Restore the workload, so that a model which each worker builds gets the same weights."""
    random.seed(0)  # Keras seeds its initializers from this
    return Setup(job.workload, job.config)
