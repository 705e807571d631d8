import itertools

import numpy as np
import pytest
from matplotlib.text import Text

from workbench.questions.compress.options import variant_names
from workbench.questions.compress.record import Variant
from workbench.questions.compress.view import scatter
from workbench.views import canvas


def crowded(seed):
    """Four variants far apart, and the others in a heap."""
    draw, variants = np.random.default_rng(seed), []
    for place, name in enumerate(variant_names({"pruned_50": 0.5, "pruned_80": 0.8})):
        size, latency = np.exp(
            draw.normal((4, 5) if place < 4 else (1, 0), 2 if place < 4 else 0.2 + seed / 5)
        )
        variants.append(
            Variant(name=name, status="ok", size=int(1e4 * size), latency=1e-5 * latency, drop=0)
        )
    return variants


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(4))
def test_no_label_covers_another_or_a_point(seed):
    variants = crowded(seed)
    figure = scatter(variants, variants[6], 0.01, None)
    canvas.png(figure)
    plot, key = figure.axes
    points = plot.transData.transform(
        [(variant.size / 1e3, variant.latency * 1e3) for variant in variants]
    )
    for texts in (plot.texts, key.get_yticklabels()):
        boxes = [Text.get_window_extent(text) for text in texts]
        assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
        assert not any(box.count_contains(points) for box in boxes)
