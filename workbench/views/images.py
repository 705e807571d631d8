"""Plots as PNG files."""

import io
from typing import Any

import numpy as np
from PIL import Image


def encoded(pictures: list[Any]) -> bytes:
    """Return one PNG of the pictures, the first on top. Each is an image or an array of pixels."""
    file = io.BytesIO()
    Image.fromarray(np.vstack(pictures)).convert("RGB").save(file, "PNG", compress_level=1)
    return file.getvalue()


def size_of(image: bytes) -> tuple[int, int]:
    return Image.open(io.BytesIO(image)).size


def stacked(images: list[bytes]) -> bytes:
    if len(images) == 1:
        return images[0]
    return encoded([Image.open(io.BytesIO(image)) for image in images])
