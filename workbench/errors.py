"""The errors that are this package's own."""


class WorkloadError(Exception):
    """The model, data or script cannot be taken. The message names the object and the remedy."""

    __module__ = "workbench"
