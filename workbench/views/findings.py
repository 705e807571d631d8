"""What people read in the place of a finding's kind."""

from dataclasses import replace

from workbench.results.finding import Finding, FindingKind

TITLES: dict[FindingKind, str] = {
    "input_bound": "waiting for input",
    "compute_bound": "the model's own work",
    "overhead_bound": "launch overhead",
    "balanced": "a balanced step",
    "validation_bound": "slow validation",
    "callback_bound": "a slow callback",
    "eager": "a step that runs op by op",
    "frozen_recomputed": "frozen layers computed anew",
    "padding": "work on padding",
    "slow_setting": "a slow setting",
    "python_map": "a map in Python",
    "python_source": "data from Python",
    "unvectorized_map": "a map of single rows",
    "cache_after_random": "a cache after a random stage",
    "shuffle_memory": "a large shuffle buffer",
    "recompiling": "repeated compiling",
    "retracing": "repeated tracing",
    "nan_input": "NaN or infinity in the data",
    "nan_forward": "NaN or infinity in the forward pass",
    "nan_gradient": "NaN or infinity in the gradient",
    "diverging": "a diverging loss",
    "label_range": "labels out of range",
    "dtype_mismatch": "types that do not match",
    "shape_mismatch": "shapes that do not match",
    "graph_error": "an error in the graph",
    "memory_leak": "a memory leak",
    "predict_in_loop": "a call of predict in a loop",
    "output_mismatch": "an output that does not suit the loss",
    "broadcast": "unintended broadcasting",
    "untrained_weights": "weights that never train",
    "unscaled_input": "unscaled input",
    "split_skew": "a skewed split",
    "split_leak": "a leak between training and validation",
    "dead_units": "dead units",
    "vanishing_gradient": "a vanishing gradient",
    "not_learning": "no learning",
}
_SEVERITIES = {"info": "Note", "warning": "Warning", "error": "Error"}
_SKETCH = "# A sketch to adapt, which was not run:"


def as_shown(findings: list[Finding]) -> list[Finding]:
    """Mark each change that is no checked patch."""
    return [
        replace(each, change=f"{_SKETCH}\n{each.change}")
        if each.change and not each.is_checked
        else each
        for each in findings
    ]


def heading(finding: Finding) -> str:
    return " · ".join(
        filter(None, [f"{_SEVERITIES[finding.severity]}: {TITLES[finding.kind]}", finding.place])
    )
