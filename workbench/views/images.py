"""Plots as PNG files."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image


def encoded(pixels: Any) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).convert("RGB").save(file, "PNG", compress_level=1)
    return file.getvalue()


def size_of(image: bytes) -> tuple[int, int]:
    return Image.open(io.BytesIO(image)).size


def stacked(images: Sequence[bytes]) -> bytes:
    """Several plots as one, the first on top."""
    return encoded(np.vstack([np.asarray(Image.open(io.BytesIO(image))) for image in images]))
