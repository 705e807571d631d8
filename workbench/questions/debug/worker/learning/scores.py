"""How good an output is, by measures of our own: the user's loss and metrics may be what is wrong."""

import math
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from workbench.questions.debug.evidence import Score
from workbench.questions.debug.worker.learning.look import ProblemType


def score(task: ProblemType, outputs: Any, labels: Any, are_logits: bool, rows: int) -> Score:
    """Both have a row for each example or position."""
    is_finite = bool(np.isfinite(outputs).all())
    outputs, labels = (
        np.nan_to_num(outputs.astype("float64"), posinf=0, neginf=0),
        labels.astype("float64"),
    )
    if task == "values":
        predicted, value = outputs, np.abs(outputs - labels).mean() if is_finite else math.inf
        constant = np.abs(labels - np.median(labels, 0)).mean()
    elif task == "binary":
        predicted = expit(outputs) if are_logits else outputs.clip(0, 1)
        value, constant = (
            ((predicted > 0.5) == labels).mean(),
            np.maximum(labels.mean(0), 1 - labels.mean(0)).mean(),
        )
    else:
        classes = labels[:, 0].astype(int) if labels.shape[1] == 1 else labels.argmax(1)
        labels = (classes[:, None] == np.arange(outputs.shape[1])).astype("float64")
        predicted = softmax(outputs, 1) if are_logits else outputs.clip(0, 1)
        value, constant = (outputs.argmax(1) == classes).mean(), labels.mean(0).max()
    spread, own = labels - labels.mean(0), predicted - predicted.mean(0)
    variance = float((spread**2).mean())
    skill = (
        1 - float(((predicted - labels) ** 2).mean()) / variance
        if variance and is_finite
        else -math.inf
    )
    norm = math.sqrt(variance * float((own**2).mean()))
    correlation = float((spread * own).mean()) / norm if norm > 1e-12 else 0.0
    return Score(task != "values", float(value), float(constant), skill, correlation, rows)
