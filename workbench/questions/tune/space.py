"""The settings that `tune` may try, in the order that a step's split makes promising."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.config import Config, changed, changes_learning
from workbench.config.fusing import nearest_that_fits
from workbench.config.knobs import KNOBS, unknown_knob
from workbench.errors import BadTypeError, BadValueError
from workbench.measure.options import WorkloadInfo
from workbench.measure.whole_job import TimedJob, larger_validation_batch
from workbench.results.step_times import Split
from workbench.results.trial import Trial, overall_verdict

Knobs = dict[str, tuple[Any, ...] | None]  # None leaves the values to the tuner

_MILD_KNOBS = (
    "cache",
    "parallel_map",
    "prefetch",
    "vectorize",
    "steps_per_execution",
    "allocator",
    "validation_batch_size",
)
_INPUT_KNOBS = ("cache", "parallel_map", "prefetch", "vectorize", "processes")
_RISKY_KNOBS = ("processes", "xla", "threads")
_OF_WASTE = ("eager", "precompute", "trim_padding")
_UNKNOWN = Split(
    step=0.01, input=0.003, overhead=None, recompiling=None, compute=0.007, input_alone=None
)
_INPUT_BOUND = 0.8
_LEAST_PROMISE, _MUCH_VALIDATING = 0.02, 0.15
_LAUNCH_SECONDS = 0.001  # about what Python takes to launch a step; it only orders the search


@dataclass(frozen=True)
class Known:
    """What earlier results have shown of the code as written."""

    split: Split | None = None
    fixes: Sequence[Config] = ()  # of the latest diagnosis
    trials: Sequence[Trial] = ()

    def useless(self) -> dict[tuple[str, Any], str]:
        """The values of knobs that are not worth another try, each with the reason."""
        found: dict[tuple[str, Any], str] = {}
        for trial in self.trials:
            if len(knobs := trial.config.to_dict()) != 1 or trial.status not in {"ok", "failed"}:
                continue
            (setting,) = knobs.items()
            found.pop(setting, None)
            if trial.status == "failed" or trial.ignored:
                found[setting] = "it failed" if trial.status == "failed" else "it had no effect"
            elif trial.verdict == "slower" and overall_verdict(trial) != "faster":
                found[setting] = f"it measured {trial.speedup:.2f}×"
            elif (
                setting == ("cache", True)
                and trial.interval
                and trial.interval[1] < 1.1
                and trial.verdict != "faster"
            ):
                found[setting] = "it gained nothing"
        return found


def read_knobs(knobs: object) -> Knobs:
    if knobs is None:
        return {name: None for name, knob in KNOBS.items() if not knob.changes_learning}
    if isinstance(knobs, str):
        knobs = [knobs]
    if not isinstance(knobs, Iterable):
        raise BadTypeError(
            "knobs must be a list of names, or a dict of names and their values, but got"
            f" {knobs!r}."
        )
    read: Knobs = {}
    for name, values in (
        knobs.items() if isinstance(knobs, Mapping) else ((name, None) for name in knobs)
    ):
        if name not in KNOBS:
            raise BadValueError(unknown_knob(str(name)))
        several = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        given = None if values is None else values if several else [values]
        read[name] = (
            None
            if given is None
            else tuple(getattr(Config(**{name: value}), name) for value in given)
        )
    if not read or () in read.values():
        raise BadValueError(
            'knobs is empty, or one has no values. Name some, as in knobs=["xla", "prefetch"].'
        )
    return read


class Space:
    def __init__(
        self,
        workload: WorkloadInfo,
        knobs: Knobs,
        written: Config,
        split: Split | None,
        known: Known | None = None,
        job: TimedJob | None = None,
    ) -> None:
        """`written` holds the knobs' values in the setting that the search goes on from, as its worker read them."""
        split = split or _UNKNOWN
        parts = job.parts(None) if job else {}
        self._validating = parts["validation"] / sum(parts.values()) if parts else 0.0
        epochs = job.costs.epochs if job else None
        self._epochs = epochs
        self._filling = job.filling / sum(job.parts(epochs).values()) if job and epochs else 0.0
        useless = (known or Known()).useless()
        self.skipped: dict[tuple[str, Any], str] = {}
        self._workload, self._written, self._split = workload, written, split
        self._model_seconds = split.step - split.input - (split.recompiling or 0)
        self.values: dict[str, list[Any]] = {}
        for name, given in knobs.items():
            own = self._own_values(name)
            ranked = (
                own
                if given is None
                else sorted(given, key=lambda v: own.index(v) if v in own else len(own))
            )
            values = [
                value for value in ranked if value is not None and value != getattr(written, name)
            ]
            if given is None:
                self.skipped |= {
                    (name, value): useless[name, value]
                    for value in values
                    if (name, value) in useless
                }
                values = [value for value in values if (name, value) not in useless]
            lifted = name == "xla" and workload.written.eager and not written.eager
            if values and (lifted or name not in workload.unavailable):
                self.values[name] = values

    def _own_values(self, name: str) -> list[Any]:
        """The values to try where the user gives none, the most promising first."""
        machine, written = self._workload.machine, self._written
        fused = (
            [128, 32, 8]
            if self._model_seconds < 0.004
            else [8, 32]
            if self._model_seconds < 0.03
            else [4]
        )
        fused = list(
            dict.fromkeys(nearest_that_fits(count, self._workload.whole_steps) for count in fused)
        )
        values: dict[str, list[Any]] = {
            "cache": [True],
            "prefetch": ["auto"],
            "parallel_map": ["auto", max(8, 2 * machine.cores), max(32, 4 * machine.cores)],
            "steps_per_execution": [
                count for count in fused if count > (written.steps_per_execution or 1)
            ],
            "eager": [False],
            "precompute": [True],
            "trim_padding": [True],
            "vectorize": [True],
            "processes": [machine.cores] if machine.cores > 1 else [],
            "validation_batch_size": [larger_validation_batch(written)],
            "threads": sorted({1, machine.cores // 2} - {0}, reverse=True),
            "allocator": [] if machine.gpus else ["pooled", "system"],
            "recompute": [],  # it never gains speed
            "device": ["CPU:0"] if machine.gpus else [],
            "batch_size": [(written.batch_size or 32) * factor for factor in (2, 4, 8)],
            "strategy": ["mirrored", "single"] if len(machine.gpus) > 1 else ["single"],
            "replicas": [],
        }
        return values.get(name, list(KNOBS[name].choices))

    def _promise(self, name: str) -> float:
        """The share of the step that the knob acts on."""
        split = self._split
        if name in _INPUT_KNOBS:  # relative to the model's time without the launch overhead
            alone = split.input if split.input_alone is None else split.input_alone
            share = min(
                1.0, alone / max(self._model_seconds - _LAUNCH_SECONDS, self._model_seconds / 4)
            )
            if name == "cache":  # which does nothing for the first epoch
                return share * (1 - 1 / self._epochs) if self._epochs else share
            return max(share, self._filling)
        if name == "validation_batch_size":
            return self._validating if self._validating > _MUCH_VALIDATING else 0.0
        if name in _OF_WASTE or (name == "xla" and split.recompiling):
            return 1.0
        if name == "steps_per_execution":
            return min(
                0.9,
                (_LAUNCH_SECONDS if split.overhead is None else split.overhead)
                / self._model_seconds,
            )
        return split.compute / split.step / 2

    def by_promise(self) -> list[str]:
        """Return every knob, the likeliest to gain first.

        The others only overlap what a cache removes.
        """

        def likelihood(name: str) -> float:
            if name in {*_RISKY_KNOBS, "prefetch", "vectorize", "allocator"}:
                return self._promise(name) / 3
            return self._promise(name) * (0.6 if name == "parallel_map" else 1)

        return sorted(KNOBS, key=likelihood, reverse=True)

    def against_waste(self, fixes: Sequence[Config]) -> list[Config]:
        """The settings that remove work, and the fixes of a diagnosis: all together, and then each alone."""
        waste = [{name: self.values[name][0]} for name in _OF_WASTE if name in self.values]
        # It would compile for each length.
        if self._written.xla and False in self.values.get("xla", []):
            waste = [
                knobs | {"xla": False} if "trim_padding" in knobs else knobs for knobs in waste
            ]
        allowed = [fix.to_dict() for fix in fixes if fix.to_dict().keys() <= self.values.keys()]
        each = [knobs for knobs in (*allowed, *waste) if not changes_learning(knobs)]
        together = {name: value for knobs in reversed(each) for name, value in knobs.items()}
        return list(dict.fromkeys(Config(**knobs) for knobs in (together, *each) if knobs))

    def first_settings(self, base: Config, most_knobs: int) -> list[Config]:
        """Return the settings to try first: the knobs that seldom hurt at once, and those with each riskier knob.

        One fix often shows only after another. `most_knobs` is how many there will be time to try
        the winner without.
        """
        first = {
            name: values[0]
            for name, values in self.values.items()
            if not changes_learning({name: values[0]})
        }
        first = {
            name: value for name, value in first.items() if self._promise(name) > _LEAST_PROMISE
        }
        likeliest = [name for name in self.by_promise() if name in _MILD_KNOBS and name in first][
            :most_knobs
        ]
        mild = {name: first[name] for name in likeliest} | base.to_dict()
        if self._split.recompiling and False in self.values.get("xla", []):
            mild["xla"] = False
        risky = [
            Config(**mild, **{name: first[name]})
            for name in _RISKY_KNOBS
            if name in first.keys() - mild
        ]
        # Threads between a full cache and the model can cost more than they bring.
        lean = [changed(Config(**mild), prefetch=base.prefetch, parallel_map=base.parallel_map)]
        others = (
            [*lean, *risky]
            if "cache" in mild and self._promise("cache") >= _INPUT_BOUND
            else [*risky, *lean]
        )
        return [config for config in dict.fromkeys([Config(**mild), *others]) if config != base]

    def neighbours(self, config: Config, learning: bool = False) -> list[Config]:
        """`config` with one knob added or changed: a knob that changes learning if `learning`, or else another."""
        moves = [
            (rank - self._promise(name), changed(config, **{name: value}))
            for name, values in self.values.items()
            for rank, value in enumerate(
                value for value in values if value != getattr(config, name)
            )
            if KNOBS[name].alters_learning(value) == learning
        ]
        moves.sort(key=lambda move: move[0])
        return [neighbour for _, neighbour in moves if self._may_gain(neighbour, config)]

    def _may_gain(self, neighbour: Config, config: Config) -> bool:
        (name, _), *_ = neighbour.to_dict().items() - config.to_dict().items()
        return self._promise(name) > _LEAST_PROMISE or KNOBS[name].changes_learning
