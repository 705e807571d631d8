"""Cache the decoded images of a flow of `ImageDataGenerator`, and show that no pixel changes."""

import copy
import io
import os
from typing import Any

import numpy as np

from workbench.capture.generators import GeneratorCall
from workbench.capture.loops.reach import Reach
from workbench.compat import image_flows
from workbench.compat.image_flows import CACHING_CODE, flow_of
from workbench.worker.editing.program import Program
from workbench.worker.pipeline import spread
from workbench.worker.rewrites import proof

WRAPPED = (
    "your own code stands between the flow of images and the training, and only a flow that fit"
    " gets itself is cached"
)
_PROVEN_FILES = 4
_ENTRY_BYTES = 350  # an image's key, its file's header, and its place in the dictionary


def obstacle(data: Any) -> str | None:
    """Return why a flow cannot get a cache."""
    flow = flow_of(data)
    if image_flows.is_cached(flow):
        return None
    if image_flows.is_customised(flow):
        return f"`{type(flow).__name__}` may read its files in a way of your own"
    if data.use_multiprocessing and data.workers:
        return "with use_multiprocessing, each epoch's processes would start with an empty cache"
    return None


def wraps_a_flow(code: Any) -> bool:
    """Tell whether a function, a generator or a PyDataset of the user's draws from a flow."""
    roots = vars(code) if isinstance(code, GeneratorCall) else {"self": code}
    reach = Reach(roots, ("__getitem__", "sequence"))
    makes_one = not reach.attributes.isdisjoint(image_flows.METHODS.values())
    return makes_one or any(map(image_flows.method_of, reach.values.values()))


def cache(data: Any) -> None:
    """Give the flow a cache, by the code that the user gets."""
    names = proof.run_code(CACHING_CODE, {"copy": copy, "io": io, "os": os})
    names["cache_images"](flow_of(data))


def spread_files(data: Any, count: int) -> list[str]:
    """Return up to `count` of the flow's files, from all over it."""
    paths = flow_of(data).filepaths
    return [paths[row] for row in spread.positions(len(paths), count)]


def decoding_only(data: Any, count: int) -> Any:
    """Return a flow of a few of the files, which neither augments nor saves them."""
    flow = image_flows.on_files(flow_of(data), spread_files(data, count))
    flow.image_data_generator = None
    flow.save_to_dir = None
    flow.class_mode = None
    return flow


def proven_bytes(data: Any) -> int:
    """Return the size of the full cache, after comparing a few images with Keras's own."""
    flow = decoding_only(data, _PROVEN_FILES)
    rows = np.arange(flow.n)
    expected = image_flows.batch_of(flow, rows)
    cache(flow)
    if not np.array_equal(image_flows.batch_of(flow, rows), expected):
        raise proof.Unproven("the cached images differ from those that Keras reads")
    if not flow.cached_images:
        raise proof.Unproven("this version of Keras reads a flow's files in another way")
    return bytes_of(flow, flow_of(data).n)


def bytes_of(flow: Any, images: int) -> int:
    """Return the memory for so many images, judged by the largest in the flow's cache."""
    return images * (max(map(len, flow.cached_images.values())) + _ENTRY_BYTES)


def write(program: Program, arguments: list[str]) -> None:
    """Define the function, and pass these arguments of `fit` through it."""
    function = program.unused_name("cache_images")
    names = {module: program.module(module) for module in ("copy", "io")}
    program.before_fit("", *program.localised(CACHING_CODE, names | {"cache_images": function}), "")
    for name in arguments:
        if given := program.fit.argument(name, 0 if name == "x" else None):
            program.fit.source.surround(given, f"{function}(", ")")
        elif code := program.fit_call().get(name):
            program.fit_call().set(**{name: f"{function}({code})"})
        else:
            program.by_hand(f"pass the flow that fit gets as `{name}` through {function}")
