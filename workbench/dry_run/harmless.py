"""`Harmless`: what holds from the first shortened training on.

Its model replaces no file, and is sent nowhere.
"""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.compat.interfaces import ModelLike
from workbench.dry_run.sparing import spare_saved_files
from workbench.sandbox import Stop
from workbench.sandbox.guard import FileGuard
from workbench.sandbox.network import NetworkGuard


class Harmless(contextlib.ExitStack):
    def __init__(
        self,
        guard_files: Callable[[], FileGuard | None],
        stop: Stop,
        applies: Callable[[], bool] = lambda: True,
    ) -> None:
        """`guard_files` is called at that training, and gives None where the files are private."""
        super().__init__()
        self.network = self.enter_context(NetworkGuard(stop, applies))
        self._guard_files = guard_files
        self._has_begun = False
        self._is_sealed = False

    def begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        if guard := self._guard_files():
            spare_saved_files(guard)
        self.network.start()

    @property
    def may_seal(self) -> bool:
        return self._has_begun and not self._is_sealed

    def seal(self) -> None:
        """Cut off native code's connections too. It cannot be undone."""
        self._is_sealed = True
        # NCCL joins GPUs through sockets of its own.
        if len(sys.modules["tensorflow"].config.get_visible_devices("GPU")) < 2:
            self.network.seal()

    def short_fit(
        self, real: Any, model: ModelLike, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Get past a `fit` with the fewest steps, for `skip_earlier`."""
        from workbench.dry_run.cuts import Cuts
        from workbench.dry_run.short_fit import ShortFit

        return ShortFit(Cuts()).run(real, model, args, kwargs)
