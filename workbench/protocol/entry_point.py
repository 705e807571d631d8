"""`EntryPoint`: a typed call from the kernel to a worker."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Self

from typing_extensions import dataclass_transform

from workbench.config import Config, own_classes
from workbench.protocol.job import Command, Job, Reply
from workbench.sandbox.files import Files
from workbench.sandbox.modes import Mode, chosen_mode

_handlers: dict[type, Callable[..., Any]] = {}


@dataclass_transform(frozen_default=True)
class EntryPoint(Generic[Reply, Command]):
    """A call's arguments. Each subclass is in a `calls.py`, and becomes a frozen dataclass.

    The kernel makes an instance, and a worker runs the function that is decorated with the class's
    `handler`. That function is in the module or package `worker` beside the `calls.py`, which the
    kernel never imports.
    """

    needs_snapshot: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True)(cls)

    def protect_files(self, files: Files) -> None:
        """Choose what the user's code sees of their files.

        By default its changes are lost with the worker.
        """
        files.enter_for_burst()

    @classmethod
    def handler(
        cls, work: Callable[[Job[Reply, Command], Self], Reply]
    ) -> Callable[[Job[Reply, Command], Self], Reply]:
        _handlers[cls] = work
        return work

    @classmethod
    def find_handler(cls) -> Callable[[Job[Reply, Command], Self], Reply]:
        if cls not in _handlers:
            importlib.import_module(".worker", cls.__module__.rpartition(".")[0])
        return _handlers[cls]


@dataclass(frozen=True)
class Request:
    """What the kernel sends to a new worker."""

    call: EntryPoint[Any, Any]
    snapshot: Path
    config: Config
    classes: dict[str, bytes] = field(init=False)  # the user's own classes that the Config names
    files: Mode = field(default_factory=chosen_mode)

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", own_classes.needed_by(self.config))
