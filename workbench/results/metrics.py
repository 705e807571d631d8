"""Which way a metric improves, as far as its name tells."""

import re

_LESS_IS_BETTER = (
    r"loss|error|mae|mse|mape|msle|entropy|hinge|diverg|poisson|cosh|false_|perplexity"
)
_MORE_IS_BETTER = (
    r"acc|auc|precision|recall|f1|fbeta|iou|r2|cosine|true_|sensitivity|specificity|dice|psnr|ssim"
)


def less_is_better(name: str) -> bool | None:
    """Return None if the name does not tell."""
    if re.search(_LESS_IS_BETTER, name.lower()):
        return True
    if re.search(_MORE_IS_BETTER, name.lower()):
        return False
    return None
