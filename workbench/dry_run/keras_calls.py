"""`KerasCall`: one call of `fit`, `evaluate` or `predict`, and which other calls would do the same.

Each `against_` method returns a clause on why a change could alter the results, or "".
"""

import inspect
import logging
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture import effects
from workbench.capture.callbacks import STEP_METHODS
from workbench.compat.interfaces import ModelLike
from workbench.compat.keras_private import all_layers, compile_arguments
from workbench.compat.libraries import inner_optimizer, is_keras_2, library_of, overrides
from workbench.dry_run.comparison import largest_difference
from workbench.dry_run.data import rows_in
from workbench.dry_run.record import DATA_ARGUMENTS, DEFAULT_BATCH_SIZE, ON_BATCH, SAME_ON_BATCH
from workbench.dry_run.values import NUMBERS, sample_of

_STEPS = {"fit": "train_step", "evaluate": "test_step", "predict": "predict_step"}
# The arguments that only Keras's loop over batches can honour.
_NEED_THE_LOOP = (
    "callbacks",
    "steps",
    "steps_per_epoch",
    "validation_data",
    "validation_split",
    "initial_epoch",
)
_RATES = ("rate", "dropout", "recurrent_dropout", "stddev")
_ROUNDING = 1e-4
_logger = logging.getLogger(__name__)


class KerasCall:
    def __init__(
        self,
        kind: str,
        real: Any,
        model: ModelLike,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        """Raise TypeError if Keras's method `real` does not take these arguments."""
        signature = inspect.signature(real)
        self.kind = kind
        self.model: Any = model
        self.parameters = tuple(signature.parameters)[1:]
        _, *named = signature.bind(model, *args, **kwargs).arguments.items()
        self.given = dict(named)
        self.given |= self.given.pop("kwargs", {})
        self._real = real
        self._data = {
            name: self.given[name] for name in DATA_ARGUMENTS if self.given.get(name) is not None
        }
        self.batch_size = self.given.get("batch_size") or DEFAULT_BATCH_SIZE
        self.rows = rows_in(self.given.get("x"))

    def run(self, **changes: Any) -> Any:
        return self._real(self.model, **self.given | changes)

    @property
    def is_one_batch(self) -> bool:
        return bool(0 < self.rows <= self.batch_size)

    @property
    def is_one_step(self) -> bool:
        """Whether it runs the model's step once, and does nothing else."""
        return self.is_one_batch and not self._needs_the_loop()

    @property
    def first_input(self) -> str:
        """The code that leads from `x` to its first array, such as `[0]`."""
        x = self.given.get("x")
        path = ""
        while isinstance(x, list | tuple | dict) and x:
            key = next(iter(x)) if isinstance(x, dict) else 0
            path += f"[{key!r}]"
            x = x[key]
        return path

    @property
    def conversions(self) -> dict[str, str]:
        """For each table among the data, the code that makes the same array as Keras's pipeline."""
        floatx = keras.config.floatx()
        codes = {}
        for name, value in self._data.items():
            if _is_table(value):
                cast = f'"{floatx}"' if _has_floats(value) else ""
                column = "[:, None]" if value.ndim == 1 else ""
                codes[name] = f".to_numpy({cast}){column}"
        return codes

    @property
    def resets_metrics_on_batch(self) -> bool:
        """Whether `*_on_batch` logs that batch alone. Older Keras 3 logs a running mean."""
        method = inspect.unwrap(library_of(self.model).Model.test_on_batch)
        return "reset_metrics" in method.__code__.co_names

    def run_directly(self) -> Any:
        """Give the result of `run` through the method for one batch."""
        model = self.model
        data = {name: _as_array(value) for name, value in self._data.items()}
        options = {name: self.given[name] for name in SAME_ON_BATCH if name in self.given}
        if self.kind != "fit":
            return getattr(model, ON_BATCH[self.kind])(**data, **options)
        if not self.resets_metrics_on_batch:
            model.reset_metrics()
        logs = model.train_on_batch(**data, **options, return_dict=True)
        history = library_of(model).callbacks.History()
        history.set_model(model)
        history.on_train_begin()
        history.on_epoch_end(0, {name: np.asarray(value).tolist() for name, value in logs.items()})
        return history

    def against_direct_call(self) -> str:
        model = self.model
        if reason := self._needs_the_loop() or self._has_own_methods(ON_BATCH[self.kind]):
            return reason
        for name, value in self._data.items():
            is_plain = all(map(_is_plain_array, tf.nest.flatten(value)))
            if not (is_plain or _is_table(value)):
                return f"only Keras's pipeline can read its `{name}`"
        current = tf.distribute.get_strategy()
        if tf.distribute.has_strategy() or model.distribute_strategy is not current:
            return "the model runs under a distribution strategy"
        if is_keras_2(model) and int(np.asarray(model.steps_per_execution or 1)) > 1:
            return "Keras 2 cannot run one batch of a model that fuses steps"
        is_weighted = "sample_weight" in self._data or self.given.get("class_weight")
        if is_weighted and tf.nest.is_nested(self.given.get("y")):
            return "it has weights for several outputs"
        return self._against_direct_training() if self.kind == "fit" else ""

    def _against_direct_training(self) -> str:
        if getattr(inner_optimizer(self.model.optimizer), "use_ema", False):
            return "each fit ends by replacing the weights with their moving average"
        if self.given.get("shuffle", True) and self.rows > 1:
            for layer in all_layers(self.model):
                if _draws(layer) or getattr(layer, "stateful", False):
                    return (
                        f"fit shuffles the rows, and `{layer.name}` treats each by its place. With"
                        " shuffle=False it can be rewritten"
                    )
        return ""

    def against_larger_batch(self) -> str:
        """Say what is known without running the model."""
        if reason := self._needs_the_loop() or self._has_own_methods():
            return reason
        if not self.rows:
            return "its data makes its own batches"
        for layer in all_layers(self.model):
            if getattr(layer, "stateful", False):
                return f"`{layer.name}` carries a state from batch to batch"
        inputs = getattr(self.model, "inputs", None) if self.model.built else None
        if any(each.shape[0] for each in inputs or ()):
            return "the model's input has a fixed batch size"
        if self.kind == "evaluate" and self._has_own_metric():
            return "a metric of your own may depend on the batch"
        return ""

    def try_larger_batch(self) -> str:
        """Say whether some rows give other results in one batch than in several."""
        rows = min(self.rows, 2 * self.batch_size + 1)  # a short last batch shows a mean of means
        # Rows from all over the data, which may be sorted by class.
        chosen = slice(0, rows * (self.rows // rows), self.rows // rows)
        if not all(map(_can_be_sliced, tf.nest.flatten(self._data))):
            return "its data cannot be sampled, to compare two batch sizes"
        some = tf.nest.map_structure(lambda part: _rows_of(part, chosen), self._data)
        state = [(variable, variable.numpy()) for variable in self._changing_variables()]
        try:
            usual = self.run(**some, verbose=0)
            whole = self.run(**some, verbose=0, batch_size=rows)
        except Exception as error:
            _logger.warning("A call failed on a sample of its rows.", exc_info=True)
            return f"the model fails on a batch of {rows} with {type(error).__name__}"
        finally:
            for variable, value in state:
                variable.assign(value)
        for pair in zip(tf.nest.flatten(usual), tf.nest.flatten(whole), strict=True):
            if largest_difference(*(sample_of(part, NUMBERS) for part in pair)) > _ROUNDING:
                return "its results depend on the batch size, or on chance"
        return ""

    def _changing_variables(self) -> list[Any]:
        """Return those that a call may change, such as the seeds of dropout."""
        variables = self.model.variables if self.model.built else []
        return [each for each in variables if hasattr(each, "assign") and not each.trainable]

    def _needs_the_loop(self) -> str:
        if self.given.get("epochs", 1) != 1:
            return "it trains for several epochs"
        for name in _NEED_THE_LOOP:
            value = self.given.get(name)
            is_empty = isinstance(value, list | tuple | numbers.Real) and not value
            if value is not None and not is_empty:
                return f"it is given `{name}`"
        return ""

    def _has_own_methods(self, *further: str) -> str:
        for name in (self.kind, _STEPS[self.kind], *further):
            if overrides(self.model, name):
                return f"the model has its own `{name}`"
        return ""

    def _has_own_metric(self) -> bool:
        model = self.model
        if overrides(model, "compute_metrics"):
            return True
        if is_keras_2(model):
            metrics = [model.compiled_metrics]
        else:
            metrics = [
                value for name, value in compile_arguments(model).items() if "metric" in name
            ]
        return bool(effects.reach_of(metrics, *STEP_METHODS, "fn", "_fn").functions)


def _is_plain_array(value: Any) -> bool:
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "fiub"
    return is_numeric or isinstance(value, tf.Tensor)


def _can_be_sliced(value: Any) -> bool:
    return isinstance(value, np.ndarray | tf.Tensor) or hasattr(value, "iloc")


def _rows_of(value: Any, rows: slice) -> Any:
    return value.iloc[rows] if hasattr(value, "iloc") else value[rows]


def _column_types(table: Any) -> list[Any]:
    return list(table.dtypes) if table.ndim == 2 else [table.dtype]


def _is_table(value: Any) -> bool:
    """Return whether it is a DataFrame or a Series of plain numbers."""
    if not hasattr(value, "iloc"):
        return False
    return all(isinstance(each, np.dtype) and each.kind in "fiub" for each in _column_types(value))


def _has_floats(table: Any) -> bool:
    return any(each.kind == "f" for each in _column_types(table))


def _as_array(value: Any) -> Any:
    if not _is_table(value):
        return value
    array = value.to_numpy(keras.config.floatx() if _has_floats(value) else None)
    return array.reshape(len(array), -1)


def _draws(layer: Any) -> bool:
    """Return whether it draws random numbers in training. A recurrent cell always has a seed."""
    rates = [getattr(layer, name, None) for name in _RATES]
    known = [rate for rate in rates if isinstance(rate, numbers.Real)]
    if known:
        return any(known)
    seeds = (isinstance(value, keras.random.SeedGenerator) for value in vars(layer).values())
    return any(seeds) or type(layer).__name__.startswith("Random")
