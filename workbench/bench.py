"""`Workbench`: the front door."""

import contextlib
import itertools
import numbers
import os
import shutil
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from workbench.capture.backend import check_backend
from workbench.capture.workload import ProcessEnvironment, Workload
from workbench.config import Config
from workbench.errors import BadTypeError, BadValueError, WorkloadError
from workbench.live_model import LiveModel
from workbench.measure import workers
from workbench.measure.arguments import TIMEOUT
from workbench.measure.intake import capture_in_worker
from workbench.measure.options import Task
from workbench.protocol.calls import CaptureFunctions, CaptureScript
from workbench.protocol.hosts import JOIN_SECONDS
from workbench.questions.capacity.record import Capacity
from workbench.questions.capacity.run import capacity_task
from workbench.questions.check.record import Check
from workbench.questions.check.run import CHECK_BUDGET, SEEDS, check_task
from workbench.questions.code.run import code_task
from workbench.questions.compare.record import Comparison
from workbench.questions.compare.run import against_older, compare_task
from workbench.questions.compress.options import BATCH_SIZE, SPARSITIES, TOLERANCE, CompressOptions
from workbench.questions.compress.record import Compression
from workbench.questions.compress.run import compress_task
from workbench.questions.debug.run import DEBUG_BUDGET, debug_task
from workbench.questions.diagnose.record import Diagnosis
from workbench.questions.diagnose.run import diagnose_task
from workbench.questions.fit.run import plan_fit
from workbench.questions.placement.record import Placement
from workbench.questions.placement.run import placement_task
from workbench.questions.profile.record import Profile
from workbench.questions.profile.run import LOGDIR, profile_task
from workbench.questions.scale.options import ScaleOptions
from workbench.questions.scale.record import Scaling
from workbench.questions.scale.run import scale_task
from workbench.questions.tune.record import Tuning
from workbench.questions.tune.run import TUNE_BUDGET, tune_task
from workbench.results.answer import Answer
from workbench.results.base import Result
from workbench.runner.scratch import new_folder
from workbench.session import Session
from workbench.views.progress import progress_bar

if TYPE_CHECKING:
    from workbench.panel.panel import Panel

R = TypeVar("R", bound=Result)


class Workbench:
    """Takes a snapshot of a compiled model and the arguments of its `fit`, and measures changes to them.

    Bursts run on copies in other processes: the model, its optimizer and the data stay as they are.
    """

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        with _snapshot_folder() as folder:
            self._open(LiveModel.capture(folder, model, args, kwargs))

    @classmethod
    def from_functions(cls, build_model: Callable[[], Any], build_data: Callable[[], Any]) -> Self:
        """Each worker calls the two functions. `build_data` returns a dataset, or fit's arguments as a dict."""
        for name, function in (("build_model", build_model), ("build_data", build_data)):
            if not callable(function) or hasattr(function, "compile"):
                raise BadTypeError(f"{name} must be a function without arguments, but got a {type(function).__name__}.")
        with _snapshot_folder() as folder:
            from workbench.capture.live import capture_functions

            capture_functions(folder, build_model, build_data)
            return cls._of(
                capture_in_worker(CaptureFunctions(ProcessEnvironment()), "build_model or build_data", folder)
            )

    @classmethod
    def from_script(cls, path: str | os.PathLike[str], args: Sequence[str] = (), fit_index: int = 0) -> Self:
        """Run a .py or .ipynb file once, in a worker, up to its call of `fit` number `fit_index`."""
        script = Path(path).expanduser().absolute()
        if isinstance(args, str):
            raise BadTypeError(f"args must be a list of words, such as {args.split()!r}, but got one string.")
        if not isinstance(fit_index, numbers.Integral) or fit_index < 0:
            raise BadValueError(f"fit_index must be a whole number, 0 for the first fit, but got {fit_index!r}.")
        if not script.is_file():
            raise WorkloadError(f"There is no script {script}. Give the path of a .py or .ipynb file.")
        with _snapshot_folder() as folder:
            call = CaptureScript(ProcessEnvironment(), script, [str(word) for word in args], int(fit_index))
            return cls._of(capture_in_worker(call, script.name, folder))

    @classmethod
    def _of(cls, workload: Workload) -> Self:
        bench = cls.__new__(cls)
        bench._open(LiveModel(workload))  # noqa: SLF001
        return bench

    def _open(self, live: LiveModel) -> None:
        self._live, self._session = live, Session(live)
        self._panel: Panel | None = None
        # Remove the snapshot when the session is collected. Warm workers exit on their own idle timeout.
        weakref.finalize(self._session, _remove_if_owner, live.workload.folder, os.getpid())

    @property
    def model(self) -> Any:
        """The model that was handed over. For a script or functions, a copy, made in this process on first use."""
        if not self._live.has_model:
            self._session.refuse_if_closed()
        return self._live.model

    @property
    def results(self) -> list[Result]:
        """Everything measured so far, in order, the panel's runs included."""
        return self._session.results.results

    def compare(
        self,
        *configs: Config,
        against: "Workbench | None" = None,
        effort: float = 1,
        max_memory: int | str | None = None,
        timeout: float = TIMEOUT,
        join_timeout: float = JOIN_SECONDS,
    ) -> Comparison:
        """Measure each Config against the code as written; or this code against the older version in `against`.

        `effort` scales the number of turns. A worker whose peak passes `max_memory`, or that finishes no step for
        `timeout` seconds, becomes a row with that status. An interrupt returns what was measured. Under TF_CONFIG or
        Slurm, the strategies that take several processes join that cluster, waiting `join_timeout` seconds for it.
        """
        task = compare_task(self._session.workload, configs, effort, max_memory, timeout, join_timeout)
        if against is None:
            return self._run(task)
        if not isinstance(against, Workbench):
            raise BadTypeError(
                f'against must be a Workbench, as from Workbench.from_script("old.py"), but got {against!r}.'
            )
        against._session.refuse_if_closed()  # noqa: SLF001
        return self._run(against_older(task, against._session.workload))  # noqa: SLF001

    def sweep(
        self,
        *,
        effort: float = 1,
        max_memory: int | str | None = None,
        timeout: float = TIMEOUT,
        **knobs: Any,
    ) -> Comparison:
        """Compare every combination of the values given, as in `sweep(batch_size=[32, 128], xla=[False, True])`."""
        values = {
            name: list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            for name, value in knobs.items()
        }
        if not values or not all(values.values()):
            raise BadValueError("sweep needs at least one value for each knob, as in sweep(batch_size=[32, 128]).")
        configs = [Config(**dict(zip(values, row, strict=True))) for row in itertools.product(*values.values())]
        return self.compare(*configs, effort=effort, max_memory=max_memory, timeout=timeout)

    def diagnose(self, config: Config | None = None, *, timeout: float = TIMEOUT) -> Diagnosis:
        """Say where a step's time goes and why, and measure each fix that a knob can express."""
        return self._run(diagnose_task(self._session.workload, config, timeout))

    def profile(
        self, config: Config | None = None, logdir: str | os.PathLike[str] = LOGDIR, *, timeout: float = TIMEOUT
    ) -> Profile:
        """The profiler's time for each layer and stage. The trace goes into `logdir`; see `tensorboard`."""
        return self._run(profile_task(self._session.workload, config, logdir, timeout))

    def tensorboard(self, logdir: str | os.PathLike[str] | None = None) -> str:
        """Start TensorBoard on loopback, by default on the latest profile, and return its address."""
        latest = [result.logdir for result in self.results if isinstance(result, Profile) and result.logdir]
        return self._session.tensorboard(Path(logdir or [LOGDIR, *latest][-1]).expanduser().absolute())

    def tune(
        self,
        budget: float | str = TUNE_BUDGET,
        max_memory: int | str | None = None,
        knobs: Iterable[str] | Mapping[str, Any] | None = None,
    ) -> Tuning:
        """Search for the fastest setting, for at most `budget` seconds.

        `knobs` names those that may move, or maps each to its values. By default, those that leave learning
        unchanged; a winner that uses any other must pass `check`.
        """
        return self._run(tune_task(self._session.workload, budget, max_memory, knobs, self._session.split))

    def check(
        self,
        config: Config,
        *,
        seeds: int = SEEDS,
        budget: float | str = CHECK_BUDGET,
        epochs: float | None = None,
        timeout: float = TIMEOUT,
    ) -> Check:
        """Train `config` and the code as written from the same weights, and compare what they learn.

        Each run takes your epochs, or as much of them as fits in about `budget` seconds in all. `epochs` fixes it.
        """
        return self._run(check_task(self._session.workload, config, seeds, budget, epochs, timeout))

    def code(self, config: Config) -> str:
        """The lines of plain TensorFlow and Keras that apply `config`: for a script, a diff."""
        written = self._run(code_task(self._session.workload, config))
        if written.status == "cancelled":
            raise KeyboardInterrupt
        if written.status != "ok":
            raise _as_error(written, f"{config} cannot be applied.")
        return written.text

    def debug(
        self,
        config: Config | None = None,
        *,
        budget: float | str = DEBUG_BUDGET,
        callbacks: bool = False,
        timeout: float = TIMEOUT,
    ) -> Diagnosis:
        """Find the first cause of a NaN, an error or a leak. It trains your epochs, for at most `budget` seconds.

        With `callbacks`, your own run too; never Keras's, which write files.
        """
        return self._run(debug_task(self._session.workload, config, budget, callbacks, timeout))

    def capacity(
        self, max_memory: int | str | None = None, config: Config | None = None, *, timeout: float = TIMEOUT
    ) -> Capacity:
        """Break the memory down, find the largest batch under `max_memory`, and a way to keep yours if it is larger."""
        return self._run(capacity_task(self._session.workload, max_memory, config, timeout))

    def scale(
        self,
        replicas: int | Iterable[int] = (1, 2),
        link_mbps: float | None = None,
        *,
        multicast: bool = True,
        straggler: float | str | None = None,
        redundancy: int | None = None,
        schemes: Iterable[str] | None = None,
        config: Config | None = None,
        timeout: float = TIMEOUT,
    ) -> Scaling:
        """Compare the schemes of distribution in one loop. Each replica takes a batch of its own in each step.

        `link_mbps` emulates one link that all share. `straggler` is the time by which one replica is late in each step.
        """
        asked = ScaleOptions.read(replicas, link_mbps, multicast, straggler, redundancy, schemes)
        return self._run(scale_task(self._session.workload, asked, config, timeout))

    def placement(
        self,
        config: Config | None = None,
        *,
        pins: Mapping[Any, Any] | None = None,
        devices: int | Iterable[str] = 2,
        timeout: float = TIMEOUT,
    ) -> Placement:
        """Read from TensorFlow's graphs what runs on each device and what crosses, and suggest a split over `devices`.

        `pins` maps a layer to a device, or to a layer to stay with. It is short for the knob of that name.
        """
        return self._run(placement_task(self._session.workload, config, pins, devices, timeout))

    def fit(
        self,
        config: Config | None = None,
        epochs: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        *,
        checkpoint_every: int | None = None,
        callbacks: Sequence[Any] | None = None,
        timeout: float = TIMEOUT,
        join_timeout: float = JOIN_SECONDS,
    ) -> Any:
        """Train `self.model` for real under `config`, and return a Keras History. By default for your epochs, or 3.

        With a `checkpoint` folder it saves at each epoch's end and in between (or every `checkpoint_every` steps),
        goes on by itself when a process is lost, and resumes when it is called again. An interrupt keeps its work.
        """
        options, plan = plan_fit(
            self._session.workload, config, epochs, checkpoint, checkpoint_every, timeout, join_timeout
        )
        training = self._run(self._session.fit(options, plan, callbacks))
        if training.status not in {"ok", "cancelled"}:
            raise _as_error(training, "The training failed, and the model is as it was.")
        return self._live.history

    def compress(
        self,
        tolerance: float | str = TOLERANCE,
        max_size: int | str | None = None,
        max_latency: float | str | None = None,
        *,
        variants: Iterable[str] | None = None,
        sparsity: float | Iterable[float] = SPARSITIES,
        metric: str | None = None,
        batch_size: int = BATCH_SIZE,
        fine_tune_steps: int | None = None,
        timeout: float = TIMEOUT,
    ) -> Compression:
        """Make small and quick variants of `self.model` as it is now, measure them, and recommend one.

        `tolerance` is what the metric may lose: 0.01 is one point of accuracy, or 1% of a metric that should be low.
        """
        asked = CompressOptions.read(
            tolerance, max_size, max_latency, variants, sparsity, metric, batch_size, fine_tune_steps
        )
        return self._run(self._session.on_live_model(compress_task(self._session.workload, asked, timeout)))

    def allow_open_cluster(self) -> None:
        """Let local clusters run outside a private network. Whoever can reach this machine can then run code on it."""
        self._session.refuse_if_closed()
        self._live.change(open_cluster=True)

    def _run(self, task: Task[R]) -> R:
        with progress_bar() as show:
            result = self._session.run(task, lambda progress: show(progress.activity, progress.done, progress.printed))
            self._session.record(result)
        for warning in result.warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=3)
        return result

    def panel(self) -> "Panel":
        """The live panel. It shows as a cell's last line."""
        from workbench.panel.panel import Panel

        self._panel = self._panel or Panel(self._session)
        return self._panel

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write all results as JSON, for `wb.load`."""
        return self._session.results.save(path)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write all results as one HTML file that needs no network; or by the ending, as Markdown or CSV."""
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


def _as_error(failed: Answer, what: str) -> WorkloadError:
    return WorkloadError(f"{what} {failed.message}", details=failed.details, is_internal_error=failed.is_internal_error)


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
