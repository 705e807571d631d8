"""`Workbench`: the front door."""

import contextlib
import itertools
import numbers
import os
import shutil
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from workbench.analysis import workers
from workbench.analysis.intake import take_in
from workbench.analysis.session import DEFAULT_TIMEOUT, Session
from workbench.capture.backend import check_backend
from workbench.capture.workload import Surroundings, Workload
from workbench.config import Config
from workbench.errors import WorkloadError
from workbench.records.comparison import Comparison
from workbench.runner.scratch import new_folder
from workbench.views.progress import progress_bar

if TYPE_CHECKING:
    from workbench.panel.panel import Panel


class Workbench:
    """Takes a snapshot of a compiled model and the arguments of its `fit`, and measures changes to them.

    Bursts run on copies in other processes: the model, its optimizer and the data stay as they are.
    """

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        with _snapshot_folder() as folder:
            from workbench.capture.live import capture

            self._open(capture(folder, model, args, kwargs), model)

    @classmethod
    def from_functions(cls, build_model: Callable[[], Any], build_data: Callable[[], Any]) -> Self:
        """Each worker calls the two functions. `build_data` returns a dataset, or fit's arguments as a dict."""
        for name, function in (("build_model", build_model), ("build_data", build_data)):
            if not callable(function) or hasattr(function, "compile"):
                raise TypeError(f"{name} must be a function without arguments, but got a {type(function).__name__}.")
        with _snapshot_folder() as folder:
            from workbench.capture.live import capture_functions

            capture_functions(folder, build_model, build_data)
            return cls._of(take_in("take_functions", "build_model or build_data", folder, Surroundings()))

    @classmethod
    def from_script(cls, path: str | os.PathLike[str], args: Sequence[str] = (), fit_index: int = 0) -> Self:
        """Run a .py or .ipynb file once, in a worker, up to its call of `fit` number `fit_index`."""
        script = Path(path).expanduser().absolute()
        if isinstance(args, str):
            raise TypeError(f"args must be a list of words, such as {args.split()!r}, but got one string.")
        if not isinstance(fit_index, numbers.Integral) or fit_index < 0:
            raise ValueError(f"fit_index must be a whole number, 0 for the first fit, but got {fit_index!r}.")
        if not script.is_file():
            raise WorkloadError(f"There is no script {script}. Give the path of a .py or .ipynb file.")
        with _snapshot_folder() as folder:
            words = [str(word) for word in args]
            return cls._of(take_in("take_script", script.name, folder, Surroundings(), script, words, int(fit_index)))

    @classmethod
    def _of(cls, workload: Workload) -> Self:
        bench = cls.__new__(cls)
        bench._open(workload, None)  # noqa: SLF001
        return bench

    def _open(self, workload: Workload, model: Any) -> None:
        self._workload, self._model = workload, model
        self._panel: Panel | None = None
        about = workload.description
        self._session = Session(
            workload.folder, about.name, about.parameters, about.gpus, about.written, about.unavailable
        )
        # Its warm workers go when they have been idle.
        weakref.finalize(self._session, _remove_if_owner, workload.folder, os.getpid())

    @property
    def model(self) -> Any:
        """The model that was handed over. For a script or functions, a copy, made in this process on first use."""
        if self._model is None:
            from workbench.capture.live import restore_model

            self._session.question([])  # refuses once closed
            self._model = restore_model(self._workload.folder, self._workload.from_functions)
        return self._model

    @property
    def results(self) -> list[Comparison]:
        """Everything measured so far, in order, the panel's runs included."""
        return self._session.results.results

    def compare(
        self,
        *configs: Config,
        effort: float = 1,
        max_memory: int | str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Comparison:
        """Measure each Config against the code as written.

        `effort` scales the number of turns. A worker whose peak passes `max_memory`, or that finishes no step for
        `timeout` seconds, becomes a row with that status. An interrupt returns what was measured.
        """
        question = self._session.question(configs, effort, max_memory, timeout)
        with progress_bar() as show:
            comparison = self._session.measure(question, lambda progress: show(progress.activity, progress.done))
            self._session.record(comparison)
        for warning in comparison.warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        return comparison

    def sweep(
        self,
        *,
        effort: float = 1,
        max_memory: int | str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        **knobs: Any,
    ) -> Comparison:
        """Compare every combination of the values given, as in `sweep(batch_size=[32, 128], xla=[False, True])`."""
        values = {
            name: list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            for name, value in knobs.items()
        }
        if not values or not all(values.values()):
            raise ValueError("sweep needs at least one value for each knob, as in sweep(batch_size=[32, 128]).")
        configs = [Config(**dict(zip(values, row, strict=True))) for row in itertools.product(*values.values())]
        return self.compare(*configs, effort=effort, max_memory=max_memory, timeout=timeout)

    def panel(self) -> "Panel":
        """The live panel. It shows as a cell's last line."""
        from workbench.panel.panel import Panel

        self._panel = self._panel or Panel(self._session)
        return self._panel

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write all results as JSON, for `wb.load`."""
        return self._session.results.save(path)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write all results as one HTML file that needs no network."""
        return self._session.results.report(path)

    def close(self) -> None:
        """End the workers and remove the snapshot. The results stay."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Workbench of {self._session.snapshot.name}, {len(self.results)} result(s)>"

    def _ipython_display_(self) -> None:
        self.panel().show()


@contextlib.contextmanager
def _snapshot_folder() -> Iterator[Path]:
    check_backend()
    workers.launcher.warm()  # it imports TensorFlow while the snapshot is taken
    folder = new_folder("snapshot-")
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # not in a fork of the kernel
        shutil.rmtree(folder, ignore_errors=True)
