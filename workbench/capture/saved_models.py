"""What `tf.saved_model.load` gave, as within a layer of TF Hub, travels as a SavedModel again."""

import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf

from workbench.capture.building import new_scratch_folder

Way = tuple[str, ...]  # the names that lead from a loaded object to one of its parts


def is_loaded(value: Any) -> bool:
    is_trackable = isinstance(value, tf.__internal__.tracking.Trackable)
    return is_trackable and "graph_debug_info" in getattr(value, "__dict__", ())


def _children(part: Any) -> dict[str, Any]:
    return dict(tf.train.TrackableView.children(part, save_type="savedmodel", cache={}))


def parts_of(root: Any) -> list[tuple[Any, Way]]:
    """Return its variables, functions and other objects, which a layer may refer to as well."""
    found: list[tuple[Any, Way]] = [(root, ())]
    seen = {id(root)}
    for part, way in found:  # it grows meanwhile
        for name, child in _children(part).items():
            if id(child) not in seen:
                seen.add(id(child))
                found.append((child, (*way, name)))
    return found


def follow(root: Any, way: Way) -> Any:
    for name in way:
        root = _children(root)[name]
    return root


def files_of(root: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(root, folder)
        return {
            str(file.relative_to(folder)): file.read_bytes()
            for file in Path(folder).rglob("*")
            if file.is_file()
        }


def loaded_from(files: dict[str, bytes]) -> Any:
    folder = Path(new_scratch_folder())  # it stays, since assets are read from it
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return tf.saved_model.load(str(folder))
