"""Chance in a dry run: all runs start alike, and those after number 0 then differ as real ones would."""

import random
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.compat import keras_private
from workbench.compat.hooked import shuffle_class
from workbench.compat.hooks import Hooks
from workbench.compat.tensorflow_private import global_seed

_NUDGE = 1e-5  # about what another order of a sum does to a weight within a few steps
_EPOCHS_APART = 7


def start_alike(hooks: Hooks) -> None:
    """Give a script without seeds the same weights and order in each run.

    TensorFlow's global seed is left alone: under it, a random map draws the same numbers in every
    epoch.
    """

    def shuffle(
        real: Any,
        /,
        dataset: Any,
        input_dataset: Any,
        buffer_size: Any,
        seed: Any = None,
        *rest: Any,
        **named: Any,
    ) -> None:
        is_unseeded = seed is None and global_seed() is None
        real(dataset, input_dataset, buffer_size, 1 if is_unseeded else seed, *rest, **named)

    random.seed(0)
    np.random.seed(0)
    hooks.around(shuffle_class(), "__init__", shuffle)


def reorder(number: int, data: Any) -> None:
    if not number:
        return
    keras_private.shuffle_by(number)
    if isinstance(data, tf.data.Dataset):
        for _ in range(_EPOCHS_APART * number):  # each iterator moves the shuffles on
            iter(data)


def redraw(number: int, variables: Iterable[Any]) -> None:
    """Give dropout and augmentation other draws, and the weights another rounding."""
    if not number:
        return
    keras.utils.set_random_seed(number)
    draws = np.random.default_rng(number)
    for variable in variables:
        if keras_private.is_seed(variable):
            variable.assign([draws.integers(2**30), 0])
        elif getattr(variable, "trainable", False):
            value = variable.numpy()
            variable.assign(
                np.asarray(value * draws.normal(1, _NUDGE, value.shape)).astype(value.dtype)
            )
