"""How good an output is, by measures of our own: the user's loss and metrics may be what is wrong."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from workbench.questions.debug.worker.learning.look import Task


@dataclass(frozen=True)
class Score:
    is_accuracy: bool  # else the value is the mean absolute error
    value: float
    constant: float  # the value of the best prediction that ignores the inputs
    skill: float  # the share of a constant's squared error that is gone; for classes, of their probabilities
    correlation: float
    rows: int

    @property
    def metric(self) -> str:
        return "accuracy" if self.is_accuracy else "mean absolute error"

    def shown(self, value: float) -> str:
        return f"{value:.2f}" if self.is_accuracy else f"{value:,.3g}" if math.isfinite(value) else "NaN"

    def is_clearly_better_than(self, old: "Score") -> bool:
        if self.skill < 0.05:
            return False
        if not self.is_accuracy:
            return self.value < 0.7 * old.value and old.value - self.value > 0.08 * self.constant
        is_surer = self.skill - old.skill > max(0.15, 0.4 * (1 - old.skill)) and not self.is_worse_than(old)
        return is_surer or self.value - old.value > max(0.05, 1.5 / math.sqrt(self.rows))

    def is_worse_than(self, old: "Score") -> bool:
        return self.value < old.value - 0.02 if self.is_accuracy else self.value > 1.05 * old.value


def score(task: Task, outputs: Any, labels: Any, are_logits: bool, rows: int) -> Score:
    """Both have a row for each example or position."""
    is_finite = bool(np.isfinite(outputs).all())
    outputs, labels = np.nan_to_num(outputs.astype("float64"), posinf=0, neginf=0), labels.astype("float64")
    if task == "values":
        predicted, value = outputs, np.abs(outputs - labels).mean() if is_finite else math.inf
        constant = np.abs(labels - np.median(labels, 0)).mean()
    elif task == "binary":
        predicted = expit(outputs) if are_logits else outputs.clip(0, 1)
        value, constant = ((predicted > 0.5) == labels).mean(), np.maximum(labels.mean(0), 1 - labels.mean(0)).mean()
    else:
        classes = labels[:, 0].astype(int) if labels.shape[1] == 1 else labels.argmax(1)
        labels = (classes[:, None] == np.arange(outputs.shape[1])).astype("float64")
        predicted = softmax(outputs, 1) if are_logits else outputs.clip(0, 1)
        value, constant = (outputs.argmax(1) == classes).mean(), labels.mean(0).max()
    spread, own = labels - labels.mean(0), predicted - predicted.mean(0)
    variance = float((spread**2).mean())
    skill = 1 - float(((predicted - labels) ** 2).mean()) / variance if variance and is_finite else -math.inf
    norm = math.sqrt(variance * float((own**2).mean()))
    correlation = float((spread * own).mean()) / norm if norm > 1e-12 else 0.0
    return Score(task != "values", float(value), float(constant), skill, correlation, rows)
