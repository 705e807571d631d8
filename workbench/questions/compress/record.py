"""`Compression` and `Variant`: the forms in which a model can be shipped, and which to choose."""

import math
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from workbench.config.values import duration, file_size, optional, read_argument, share
from workbench.errors import BadValueError
from workbench.results.answer import Answer
from workbench.results.base import UNSAVED, Displayable, MayFail
from workbench.results.files import check_writable, replacing
from workbench.results.trial import Status, Verdict

Runtime = Literal["keras_predict", "keras_call", "tf_function", "xla", "litert"]
# The endings of files.
TFLITE = ".tflite"
KERAS = ".keras"
SAVED_MODEL = ""
# Version 1 of the results file holds these two facts only as sentences, so their wording is part of
# the format.
UNTRAINED = "The model looks untrained"
ONE_AT_A_TIME = (
    "It converted only with a fixed batch of 1, so a larger batch runs example by example."
)
_AS_QUICK = 1.1  # within this factor of the lowest latency, the smaller file is the better choice


@dataclass(frozen=True, kw_only=True)
class Variant(Displayable, MayFail):
    """One form in which a model can be shipped, with its measurements.

    A number that was not measured is None.

    Attributes:
        name: Such as `"litert_int8_dynamic"` or `"pruned_50"`.
        status, message: `"ok"`, or else how it failed, with the cause and the remedy.
        runtime: What ran it: `"litert"`, `"tf_function"`, `"xla"`, `"keras_call"` or
            `"keras_predict"`.
        latency: Seconds for a batch of 1: the median of each timed turn, averaged.
        latency_interval: The 95% interval of `latency`, in seconds.
        latency_p95: The 95th percentile of the seconds for a batch of 1.
        speedup: How many times as fast as the variant `tf_function` it is at a batch of 1, if that
            was measured too.
        interval: The 95% interval of `speedup`.
        against_unchanged: Its latency against that of the whole float32 model in the same runtime:
            `"faster"`, `"slower"`, `"same"` or `"inconclusive"`.
        throughput: Examples/s at the `batch_size` that `compress` was given.
        throughput_interval: The 95% interval of `throughput`, in examples/s.
        memory: Bytes that loading it and running both batch sizes added to a process's peak.
        size: Bytes on disk, without the optimizer.
        compressed_size: Bytes after compression as by gzip.
        metric: The value of the metric that `Compression.metric` names, on the validation data.
        metric_interval: The 95% interval of `metric`.
        drop: What it loses against the original: a difference for a metric such as accuracy, and a
            share for a metric that should be low. Without a metric, `1 - agreement`.
        drop_interval: The 95% interval of `drop`.
        agreement: The share of its predictions that agree with the original's, from 0 to 1.
        float_layers: The layers of a quantized variant that stayed in float.
        bits: The width in bits of each layer's weights in its LiteRT file.
        sparsity: After magnitude pruning, the share of the kernels' weights that are zero.
        parameters: The number of its parameters.
        inputs: The names of the inputs that its file takes.
        input_types: For each of them, its NumPy type, such as `"float32"`. Empty in files before
            version 3.
        custom_objects: The names of your own classes that loading its `.keras` file needs.
        notes: Sentences about how it was made.
        one_at_a_time: Whether its file takes only batches of 1.
        details: The worker's traceback and log after a failure. Not saved.

    Example:
        ```python
        compression = bench.compress(variants=["litert_int8_dynamic"])
        variant = compression["litert_int8_dynamic"]
        print(variant.latency, variant.size, variant.drop)
        ```
    """

    name: str
    status: Status
    message: str = ""
    runtime: Runtime = "litert"
    latency: float | None = None
    latency_interval: tuple[float, float] | None = None
    latency_p95: float | None = None
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    against_unchanged: Verdict | None = None
    throughput: float | None = None
    throughput_interval: tuple[float, float] | None = None
    memory: int | None = None
    size: int | None = None
    compressed_size: int | None = None
    metric: float | None = None
    metric_interval: tuple[float, float] | None = None
    drop: float | None = None
    drop_interval: tuple[float, float] | None = None
    agreement: float | None = None
    float_layers: list[str] = field(default_factory=list)
    bits: dict[str, int] = field(default_factory=dict)
    sparsity: float | None = None
    parameters: int | None = None
    inputs: list[str] = field(default_factory=list)
    input_types: dict[str, str] = field(default_factory=dict)
    custom_objects: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    one_at_a_time: bool = field(default=False, repr=False, compare=False, metadata=UNSAVED)

    def _after_load(self) -> None:
        vars(self)["one_at_a_time"] = ONE_AT_A_TIME in self.notes

    def __getstate__(self) -> dict[str, Any]:
        # `_is_stale` holds the user's model.
        return {name: value for name, value in vars(self).items() if name != "_is_stale"}

    def save(self, path: str | os.PathLike[str], *, earlier_weights: bool = False) -> Path:
        """Write this variant as a standard file, and print code that runs it without this package.

        Args:
            path: Where to write. Its ending chooses among this variant's formats: `.tflite`,
                `.keras`, or none for a SavedModel folder. If it has none and the variant is no
                SavedModel, the variant's ending is added.
            earlier_weights: Whether to write it even if the model's weights have changed since
                `compress`. Defaults to False.

        Returns:
            The path that was written.

        Raises:
            ValueError: If the model's weights have changed since, or the variant came from a
                results file.

        Example:
            ```python
            compression = bench.compress(variants=["litert_int8_dynamic"])
            compression["litert_int8_dynamic"].save("model.tflite")
            ```
        """
        if not has_file(self):
            reason = self.message or "A results file holds numbers, not models."
            raise BadValueError(f"{self.name} has no file. {reason} Run compress again.")
        is_stale = vars(self).get("_is_stale")
        if not earlier_weights and is_stale and is_stale():
            raise BadValueError(
                f"{self.name} was made from weights that the model no longer has, so it was not"
                " saved. Run compress again, or pass earlier_weights=True to save those."
            )
        files: dict[str, Path] = vars(self)["_files"]
        target = Path(path).expanduser()
        ending = target.suffix.lower()
        if ending not in {TFLITE, KERAS, ".h5", ".onnx"}:
            ending = SAVED_MODEL
        if ending == SAVED_MODEL and ending not in files:
            ending = next(iter(files))
            target = target.with_name(target.name + ending)
        if ending not in files:
            formats = " or ".join(
                f"a {name} file" if name else "a SavedModel folder" for name in files
            )
            raise BadValueError(
                f"{self.name} is saved as {formats}, and not as {ending}. Change the path's ending."
            )
        if ending == SAVED_MODEL:
            _copy_folder(files[ending], target)
        else:
            with replacing(check_writable(target)) as draft:
                shutil.copyfile(files[ending], draft)
        print(self.code(target))
        return target

    def code(self, path: str | os.PathLike[str]) -> str:
        """Return the Python code that runs the saved variant without this package.

        Args:
            path: The file or folder that `save` wrote. Only its name is used, and its ending
                chooses the loader.

        Returns:
            Source code that loads `path`, and defines `predict` for a batch of NumPy arrays.

        Example:
            ```python
            compression = bench.compress(variants=["litert_int8_dynamic"])
            print(compression["litert_int8_dynamic"].code("model.tflite"))
            ```
        """
        where = repr(str(path))
        ending = Path(path).suffix.lower()
        if ending == KERAS:
            return self._keras_code(where)
        if ending == TFLITE:
            load = (
                "from ai_edge_litert.interpreter import Interpreter\n\n"
                f"run = Interpreter({where}).get_signature_runner()"
            )
        else:
            run = "model.serve"
            if self.runtime == "xla":
                run = "tf.function(model.serve, jit_compile=True)"
            load = f"import tensorflow as tf\n\nmodel = tf.saved_model.load({where})\nrun = {run}"
        body = "\n    ".join(self._predicting_lines(self.one_at_a_time and ending == TFLITE))
        return f"import numpy as np\n{load}\n\ndef predict({', '.join(self.inputs)}):\n    {body}\n"

    def _keras_code(self, where: str) -> str:
        own = ", ".join(f"{name!r}: {name}" for name in self.custom_objects)
        options = f", custom_objects={{{own}}}, safe_mode=False" if own else ""
        call = "model(x, training=False)"
        if self.runtime == "keras_predict":
            call = "model.predict(x, verbose=0)"
        return (
            f"import keras\n\nmodel = keras.saving.load_model({where}, compile=False{options})\n\n"
            f"def predict(x):\n    return {call}\n"
        )

    def _predicting_lines(self, one_at_a_time: bool) -> Iterator[str]:
        for name in self.inputs:  # Keras casts floats by itself, and the file takes one type
            dtype = self.input_types.get(name, "")
            cast = f", {dtype!r}" if "float" in dtype else ""
            yield f"{name} = np.asarray({name}{cast})"
        rows = "[row : row + 1]" if one_at_a_time else ""
        arguments = ", ".join(f"{name}={name}{rows}" for name in self.inputs)
        if one_at_a_time:
            yield (
                f"rows = [run({arguments}) for row in range(len({self.inputs[0]}))]"
                "  # it takes batches of 1"
            )
            yield (
                "outputs = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}"
            )
        else:
            yield f"outputs = run({arguments})"
        yield "return outputs['output_0'] if len(outputs) == 1 else outputs"


def unchanged_in(runtime: Runtime) -> str:
    """Return the name of the whole float32 variant that a compressed one is compared with."""
    return "litert_float32" if runtime == "litert" else "tf_function"


def is_within(drop: float | None, tolerance: float) -> bool:
    """Return whether the drop is tolerated. A metric in float32 can miss it by its rounding."""
    return drop is not None and drop <= tolerance + 1e-6


def with_files(variant: Variant, files: dict[str, Path], holder: Any) -> Variant:
    """Attach the files outside the record's fields.

    The variant keeps `holder` alive, and with it their folder.
    """
    vars(variant).update(_files=files, _holder=holder)
    return variant


def has_file(variant: Variant) -> bool:
    return variant.status == "ok" and bool(vars(variant).get("_files"))


def guard_saving(compression: "Compression", is_stale: Callable[[], bool]) -> None:
    """Have each variant ask `is_stale` before it is saved."""
    for variant in compression.variants:
        vars(variant)["_is_stale"] = is_stale


def _copy_folder(source: Path, target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(
            f"{target} exists. A SavedModel is a folder of its own: name a new one."
        )
    check_writable(target.with_name(f".{target.name}"))
    shutil.copytree(source, target, dirs_exist_ok=True)


@dataclass(frozen=True, kw_only=True)
class Compression(Answer):
    """What `Workbench.compress` measured. Index it by a variant's name to get that `Variant`.

    Attributes:
        kind: Always `"compression"`.
        variants: Every `Variant`, including those that failed.
        recommended: The `Variant` that `recommend` chooses under the limits that `compress` was
            given, or None.
        metric: The name of the metric that judged the variants. None without labelled validation
            data.
        drop_is_relative: True if the metric should be low, so that a drop is a share. Otherwise it
            is a difference.
        examples: The number of examples that the metric and the agreement come from.
        batch_size: The batch size at which throughput was measured.
        tolerance: The largest `drop` allowed: 0.01 is one point of accuracy, or 1% of a metric that
            should be low.
        max_size: The largest size allowed, in bytes, or None.
        max_latency: The largest latency allowed, in seconds, or None.
        looks_untrained: Whether the model was no better than chance or, without a metric, had taken
            no step.
        status, message: `"ok"`, or else how it ended, with the cause and the remedy.
        notes, warnings: Sentences to read before trusting the numbers.
        details: The worker's traceback and log after a failure. Not saved.

    Example:
        ```python
        compression = bench.compress(variants=["litert_int8_dynamic"])
        print(compression.recommended)
        ```
    """

    kind: Literal["compression"] = field(default="compression", repr=False)
    variants: list[Variant] = field(default_factory=list)
    metric: str | None = None
    drop_is_relative: bool = False
    examples: int = 0
    batch_size: int = 0
    tolerance: float = 0.01
    max_size: int | None = None
    max_latency: float | None = None
    looks_untrained: bool = field(default=False, repr=False, compare=False, metadata=UNSAVED)

    _depends_on_weights: ClassVar = True

    def _after_load(self) -> None:
        vars(self)["looks_untrained"] = any(
            warning.startswith(UNTRAINED) for warning in self.warnings
        )

    def __getitem__(self, name: str) -> Variant:
        by_name = {variant.name: variant for variant in self.variants}
        if name not in by_name:
            raise KeyError(f"There is no variant {name!r}. They are: {', '.join(by_name)}.")
        return by_name[name]

    @property
    def recommended(self) -> Variant | None:
        """The variant to ship under the limits that `compress` was given, or None."""
        return self.recommend(self.tolerance, self.max_size, self.max_latency)

    def recommend(
        self,
        tolerance: float = 0.01,
        max_size: int | str | None = None,
        max_latency: float | str | None = None,
    ) -> Variant | None:
        """Choose a variant under other limits, without measuring again.

        Args:
            tolerance: The largest `drop` allowed. Defaults to 0.01: one point of accuracy, or 1% of
                a metric that should be low.
            max_size: The largest size, in bytes or as text such as `"200kB"`. Defaults to None, no
                limit.
            max_latency: The largest latency, in seconds or as text such as `"5ms"`. Defaults to
                None, no limit.

        Returns:
            The quickest `Variant` within the limits, or the smallest of those within 10% of its
            latency. None if no variant is within the limits.

        Example:
            ```python
            compression = bench.compress(variants=["litert_int8_dynamic"])
            print(compression.recommend(tolerance=0.05, max_size="5MB"))
            ```
        """
        tolerance, size, latency = read_limits(tolerance, max_size, max_latency)
        latencies = {
            variant.name: variant.latency
            for variant in self.variants
            if variant.status == "ok" and is_within(variant.drop, tolerance)
            if variant.size and variant.size <= (size or math.inf)
            if variant.latency and variant.latency <= (latency or math.inf)
        }
        limit = _AS_QUICK * min(latencies.values(), default=0)
        as_quick = [self[name] for name in latencies if latencies[name] <= limit]
        return min(as_quick, key=lambda variant: (variant.size, variant.latency), default=None)


def read_limits(
    tolerance: object, max_size: object, max_latency: object
) -> tuple[float, int | None, float | None]:
    return (
        read_argument("tolerance", share, tolerance),
        optional("max_size", file_size, max_size),
        optional("max_latency", duration, max_latency),
    )
