"""`Proposals`: the settings to try next, in the order of what their knobs could gain."""

from collections.abc import Sequence

from workbench.config import Config, changed, changes_learning
from workbench.config.knobs import KNOBS, knobs_with
from workbench.config.traits import Trait
from workbench.measure.whole_job import TimedJob
from workbench.questions.tune.space import Space

_LEAST_POTENTIAL = 0.02  # a knob that could save less than this share is not tried
_INPUT_BOUND = 0.8  # a cache's potential if the step mostly waits for its input
_MUCH_VALIDATING = 0.15  # the share of an epoch from which the validation is worth tuning
_LAUNCH_SECONDS = 0.001  # about what Python takes to launch a step; it only orders the search


class Proposals:
    def __init__(self, space: Space, job: TimedJob | None) -> None:
        """`job` is that of the best setting so far, if it has been timed."""
        self.space = space
        self._may_turn_xla_off = False in space.values.get("xla", [])
        self._epochs = job.costs.epochs if job else None
        self._validating = 0.0  # the validation's share of an epoch
        self._filling = 0.0  # the share of the job that goes to filling a cache
        if job:
            self._validating = job.parts(None)["validation"] / job.seconds(None)
        if job and self._epochs:
            self._filling = job.filling / job.seconds(self._epochs)

    def _potential(self, name: str) -> float:
        """Return the share of the time that the knob could save."""
        knob = KNOBS[name]
        split = self.space.split
        model_seconds = self.space.model_seconds
        if "input" in knob.saves:
            input_seconds = split.input if split.input_alone is None else split.input_alone
            without_launch = max(model_seconds - _LAUNCH_SECONDS, model_seconds / 4)
            share = min(1.0, input_seconds / without_launch)
            if name != "cache":
                return max(share, self._filling)
            # A cache does nothing for the first epoch.
            return share * (1 - 1 / self._epochs) if self._epochs else share
        if "validation" in knob.saves:
            return self._validating if self._validating > _MUCH_VALIDATING else 0.0
        if Trait.REMOVES_WASTE in knob.traits or (
            "recompiling" in knob.saves and split.recompiling
        ):
            return 1.0
        if "overhead" in knob.saves:
            overhead = _LAUNCH_SECONDS if split.overhead is None else split.overhead
            return min(0.9, overhead / model_seconds)
        return split.compute / split.step / 2

    def likeliest_first(self) -> list[str]:
        """Return every knob, ordered by what it could save and its chance of doing so."""
        return sorted(KNOBS, key=lambda name: -self._potential(name) * KNOBS[name].chance)

    def against_waste(self, fixes: Sequence[Config]) -> list[Config]:
        """Return a diagnosis's fixes and the knobs that remove work: together, then each alone."""
        values = self.space.values
        settings = [fix.to_dict() for fix in fixes if fix.to_dict().keys() <= values.keys()]
        for name in knobs_with(Trait.REMOVES_WASTE):
            if name not in values:
                continue
            setting = {name: values[name][0]}
            # XLA would compile for each shape.
            varies_shapes = Trait.VARIES_SHAPES in KNOBS[name].traits
            if varies_shapes and self.space.present.xla and self._may_turn_xla_off:
                setting["xla"] = False
            settings.append(setting)
        settings = [setting for setting in settings if not changes_learning(setting)]
        # Where two settings have the same knob, the earlier one's value counts.
        together = {name: value for each in reversed(settings) for name, value in each.items()}
        return list(dict.fromkeys(Config(**each) for each in (together, *settings) if each))

    def first_settings(self, base: Config, most_knobs: int) -> list[Config]:
        """Return `base` with the mild knobs all at once, and that with each risky knob added.

        Knobs are combined because one fix often shows only after another. `most_knobs` is how many
        mild ones the ablation will have time for.
        """
        promising = {
            name: values[0]
            for name, values in self.space.values.items()
            if not KNOBS[name].alters_learning(values[0])
            and self._potential(name) > _LEAST_POTENTIAL
        }
        mild_names = [
            name
            for name in self.likeliest_first()
            if name in promising and Trait.MILD in KNOBS[name].traits
        ]
        mild = {name: promising[name] for name in mild_names[:most_knobs]} | base.to_dict()
        if self.space.split.recompiling and self._may_turn_xla_off:
            mild["xla"] = False
        inputs_first = sorted(knobs_with(Trait.RISKY), key=lambda n: "input" not in KNOBS[n].saves)
        risky = [
            Config(**mild, **{name: promising[name]})
            for name in inputs_first
            if name in promising and name not in mild
        ]
        # Threads between a full cache and the model can cost more than they bring.
        all_mild = Config(**mild)
        without_threads = changed(all_mild, prefetch=base.prefetch, parallel_map=base.parallel_map)
        if "cache" in mild and self._potential("cache") >= _INPUT_BOUND:
            configs = [all_mild, without_threads, *risky]
        else:
            configs = [all_mild, *risky, without_threads]
        return [config for config in configs if config != base]

    def neighbours(self, config: Config, learning: bool = False) -> list[Config]:
        """Return `config` with one knob changed: every knob's first value before any second one.

        With `learning` the change is one that alters learning, and otherwise one that does not.
        """
        priorities: dict[Config, float] = {}
        for name, values in self.space.values.items():
            knob = KNOBS[name]
            potential = self._potential(name)
            if potential <= _LEAST_POTENTIAL and not knob.changes_learning:
                continue
            others = [value for value in values if value != getattr(config, name)]
            for rank, value in enumerate(others):
                if knob.alters_learning(value) == learning:
                    priorities.setdefault(changed(config, **{name: value}), rank - potential)
        return sorted(priorities, key=priorities.__getitem__)
