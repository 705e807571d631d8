"""`Compression` and `Variant`: the forms in which a trained model can be shipped, and which to choose."""

import os
import shutil
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from workbench.config.values import duration, file_size, optional, read_argument, share
from workbench.errors import BadValueError
from workbench.results.answer import Answer
from workbench.results.base import UNSAVED, Displayable, MayFail
from workbench.results.files import check_writable, replacing
from workbench.results.trial import Status, Verdict

Runtime = Literal["keras_predict", "keras_call", "tf_function", "xla", "litert"]
TFLITE, KERAS, SAVED_MODEL = ".tflite", ".keras", ""
# Version 1 of the results file holds these two facts only as sentences, so their wording is part of the format.
UNTRAINED = "The model looks untrained"
ONE_AT_A_TIME = "It converted only with a fixed batch of 1, so a larger batch runs example by example."
_AS_QUICK = 1.1  # within this factor of the lowest latency, the smaller file is the better choice


@dataclass(frozen=True, kw_only=True)
class Variant(Displayable, MayFail):
    """A number that was not measured is None. Intervals are of 95%."""

    name: str
    status: Status
    message: str = ""  # cause and remedy, unless the status is "ok"
    runtime: Runtime = "litert"
    latency: float | None = None  # seconds at a batch of 1: each turn's median, averaged
    latency_interval: tuple[float, float] | None = None
    latency_p95: float | None = None
    speedup: float | None = None  # of that latency, over tf_function
    interval: tuple[float, float] | None = None
    against_unchanged: Verdict | None = None  # its latency, against the whole float32 model in the same runtime
    throughput: float | None = None  # examples/s at the larger batch
    throughput_interval: tuple[float, float] | None = None
    memory: int | None = None  # bytes that loading it and running both batches added to a process's peak
    size: int | None = None
    compressed_size: int | None = None
    metric: float | None = None
    metric_interval: tuple[float, float] | None = None
    drop: float | None = None  # what it loses against the original, in the tolerance's terms
    drop_interval: tuple[float, float] | None = None
    agreement: float | None = None
    float_layers: list[str] = field(default_factory=list)  # of a quantized variant
    bits: dict[str, int] = field(default_factory=dict)  # of each layer's weights, in LiteRT
    sparsity: float | None = None
    parameters: int | None = None
    inputs: list[str] = field(default_factory=list)  # the names that its file takes
    custom_objects: list[str] = field(default_factory=list)  # what its .keras file needs
    notes: list[str] = field(default_factory=list)
    one_at_a_time: bool = field(default=False, repr=False, compare=False, metadata=UNSAVED)  # it takes no larger batch

    def _after_load(self) -> None:
        vars(self)["one_at_a_time"] = ONE_AT_A_TIME in self.notes

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a standard file, print the lines that run it without this package, and return its path.

        The ending chooses among this variant's formats: .tflite, .keras, or none for a SavedModel folder.
        """
        files: dict[str, Path] = vars(self).get("_files", {})
        if self.status != "ok" or not files:
            reason = self.message or "A results file holds numbers, not models."
            raise BadValueError(f"{self.name} has no file. {reason} Run compress again.")
        target = Path(path).expanduser()
        ending = target.suffix.lower() if target.suffix.lower() in {TFLITE, KERAS, ".h5", ".onnx"} else SAVED_MODEL
        if ending == SAVED_MODEL and ending not in files:
            ending = next(iter(files))
            target = target.with_name(target.name + ending)
        if ending not in files:
            formats = " or ".join(f"a {name} file" if name else "a SavedModel folder" for name in files)
            raise BadValueError(f"{self.name} is saved as {formats}, and not as {ending}. Change the path's ending.")
        if ending == SAVED_MODEL:
            _copy_folder(files[ending], target)
        else:
            with replacing(check_writable(target)) as draft:
                shutil.copyfile(files[ending], draft)
        print(self.code(target))
        return target

    def code(self, path: str | os.PathLike[str]) -> str:
        """The lines that load the saved variant, and define `predict` for a batch of NumPy arrays."""
        where, ending = repr(str(path)), Path(path).suffix.lower()
        arguments = ", ".join(f"{name}={name}" for name in self.inputs)
        if ending == KERAS:
            own = ", ".join(f"{name!r}: {name}" for name in self.custom_objects)
            options = f", custom_objects={{{own}}}, safe_mode=False" if own else ""
            call = "model.predict(x, verbose=0)" if self.runtime == "keras_predict" else "model(x, training=False)"
            lines = f"import keras\n\nmodel = keras.saving.load_model({where}, compile=False{options})\n"
            return f"{lines}\ndef predict(x):\n    return {call}\n"
        if ending == TFLITE:
            load = "from ai_edge_litert.interpreter import Interpreter\n\n"
            load += f"run = Interpreter({where}).get_signature_runner()"
        else:
            load = f"import tensorflow as tf\n\nmodel = tf.saved_model.load({where})\nrun = "
            load += "tf.function(model.serve, jit_compile=True)" if self.runtime == "xla" else "model.serve"
        remark = "  # one example at a time" if self.one_at_a_time else ""
        body = f"outputs = run({arguments}){remark}\nreturn outputs['output_0'] if len(outputs) == 1 else outputs"
        return f"{load}\n\ndef predict({', '.join(self.inputs)}):\n{textwrap.indent(body, '    ')}\n"


def is_within(drop: float | None, tolerance: float) -> bool:
    """A metric in float32 can miss an exact tolerance by its rounding."""
    return drop is not None and drop <= tolerance + 1e-6


def with_files(variant: Variant, files: dict[str, Path], holder: Any) -> Variant:
    """The files are no part of the record. They last as long as `holder` is held."""
    vars(variant).update(_files=files, _holder=holder)
    return variant


def _copy_folder(source: Path, target: Path) -> None:
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise FileExistsError(f"{target} exists. A SavedModel is a folder of its own: name a new one.")
    check_writable(target.with_name(f".{target.name}"))
    shutil.copytree(source, target, dirs_exist_ok=True)


@dataclass(frozen=True, kw_only=True)
class Compression(Answer):
    kind: Literal["compression"] = field(default="compression", repr=False)
    variants: list[Variant] = field(default_factory=list)
    metric: str | None = None  # its name; None without validation data
    drop_is_relative: bool = False  # for a metric of which less is better; else a drop is a difference
    examples: int = 0  # that the metric and the agreement come from
    batch_size: int = 0  # the larger one
    tolerance: float = 0.01
    max_size: int | None = None
    max_latency: float | None = None
    looks_untrained: bool = field(default=False, repr=False, compare=False, metadata=UNSAVED)

    def _after_load(self) -> None:
        vars(self)["looks_untrained"] = any(warning.startswith(UNTRAINED) for warning in self.warnings)

    def __getitem__(self, name: str) -> Variant:
        if found := next((variant for variant in self.variants if variant.name == name), None):
            return found
        raise KeyError(f"There is no variant {name!r}. They are: {', '.join(v.name for v in self.variants)}.")

    @property
    def recommended(self) -> Variant | None:
        """Under the limits that `compress` was given."""
        return self.recommend(self.tolerance, self.max_size, self.max_latency)

    def recommend(
        self, tolerance: float = 0.01, max_size: int | str | None = None, max_latency: float | str | None = None
    ) -> Variant | None:
        """The quickest variant within the limits; of those about as quick, the smallest. None if there is none."""
        tolerance, size, latency = read_limits(tolerance, max_size, max_latency)
        fitting = [
            (variant, variant.latency, variant.size)
            for variant in self.variants
            if variant.status == "ok" and variant.latency and variant.size and variant.drop is not None
            if is_within(variant.drop, tolerance)
            and variant.size <= (size or variant.size)
            and variant.latency <= (latency or variant.latency)
        ]
        quickest = min((seconds for _, seconds, _ in fitting), default=0)
        close = [entry for entry in fitting if entry[1] <= _AS_QUICK * quickest]
        return min(close, key=lambda entry: (entry[2], entry[1]))[0] if close else None


def read_limits(tolerance: object, max_size: object, max_latency: object) -> tuple[float, int | None, float | None]:
    return (
        read_argument("tolerance", share, tolerance),
        optional("max_size", file_size, max_size),
        optional("max_latency", duration, max_latency),
    )
