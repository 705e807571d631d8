"""The flows that `ImageDataGenerator` makes of image files, in Keras 3 and in Keras 2."""

import copy
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from workbench.compat.datasets import take_apart
from workbench.compat.keras_2 import SequenceData
from workbench.compat.libraries import is_from_keras

# The method that makes each class of flow.
METHODS = {"DirectoryIterator": "flow_from_directory", "DataFrameIterator": "flow_from_dataframe"}

# Keras's own method still makes each batch, but from small files in memory. So the labels, the
# weights and the random draws are Keras's. PPM is the quickest format; TIFF also holds RGBA and
# 16-bit images.
CACHING_CODE = '''\
def cache_images(flow):
    """Decode and resize each file once. Every epoch still shuffles and augments anew."""
    reads_files = hasattr(flow, "filepaths") and hasattr(flow, "keep_aspect_ratio")
    if not reads_files or hasattr(flow, "cached_images"):
        return flow

    class CachedFlow(type(flow)):
        def resized_file(self, path):
            names = "color_mode", "target_size", "interpolation", "keep_aspect_ratio"
            options = {name: getattr(self, name) for name in names}
            key = path, os.path.getmtime(path), str(options)
            if key not in self.cached_images:
                image = keras.utils.load_img(path, **options)
                file = io.BytesIO()
                image.save(file, "PPM" if image.mode in ("L", "RGB") else "TIFF", compression="raw")
                self.cached_images[key] = file.getvalue()
            return io.BytesIO(self.cached_images[key])

        def _get_batches_of_transformed_samples(self, rows):
            in_memory = copy.copy(self)
            in_memory._filepaths = {row: self.resized_file(self.filepaths[row]) for row in rows}
            return super(CachedFlow, in_memory)._get_batches_of_transformed_samples(rows)

    flow.cached_images = {}
    flow.__class__ = CachedFlow
    return flow
'''


def flow_of(data: Any) -> Any:
    """Return the flow that this data of `fit` is, or None."""
    flow = data.sequence if isinstance(data, SequenceData) else data
    return flow if method_of(flow) else None


def method_of(flow: object) -> str | None:
    """Return the name of the method that makes such a flow, or None if it is none."""
    return next((METHODS[cls.__name__] for cls in type(flow).__mro__ if _is_of_keras(cls)), None)


def _is_of_keras(cls: type) -> bool:
    return cls.__name__ in METHODS and is_from_keras(cls)


def is_cached(data: Any) -> bool:
    return hasattr(flow_of(data), "resized_file")


def is_customised(flow: Any) -> bool:
    """Tell whether the user's own code may take part in reading its files."""
    return not _is_of_keras(type(flow)) or "_get_batches_of_transformed_samples" in vars(flow)


def on_files(data: Any, paths: Sequence[str]) -> Any:
    """Return a copy of a flow that reads these files. It keeps the labels of the first rows."""
    flow = copy.copy(flow_of(data))
    flow._filepaths = paths
    flow.n = len(paths)
    flow.index_array = None
    if not isinstance(data, SequenceData):
        return flow
    wrapper = copy.copy(data)
    wrapper.sequence = flow
    return wrapper


def batch_of(flow: Any, rows: Any) -> Any:
    return flow._get_batches_of_transformed_samples(rows)


def flow_behind(dataset: Any) -> Any:
    """Return the flow from which Keras's adapter has made this dataset, or None."""
    for argument in take_apart(dataset).arguments.values():
        if isinstance(argument, tf.data.Dataset):
            return flow_behind(argument)
        adapter = getattr(argument, "__self__", None)
        if hasattr(adapter, "py_dataset"):
            return flow_of(adapter.py_dataset)  # type: ignore[union-attr]
    return None
