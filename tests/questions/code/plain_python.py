"""Train a few steps of a script without the workbench, or of a snapshot as a burst does, and say what was seen.

Each call needs a process of its own. `in_new_process` forks it from one that has only imported TensorFlow.
"""

import concurrent.futures
import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path

CALLS = 3
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tensorflow", "keras"])


def in_new_process(function, *args):
    with concurrent.futures.ProcessPoolExecutor(1, _context) as pool:
        return pool.submit(function, *args).result()


def patched(bench, config):
    """The script, and a patched copy in the working folder."""
    script = Path(bench._live.workload.origins.script)
    subprocess.run(
        ["patch", "--fuzz=0", "-o", "patched.py", script], input=bytes(diff := bench.code(config)), check=True
    )
    assert "left out" not in diff and not diff.needs_a_hand, diff
    return script, Path("patched.py").absolute()


def values_after(script, name):
    """What a variable of the script holds at its end, with arrays in the place of TensorFlow's variables."""
    os.chdir(script.parent)
    value = runpy.run_path(str(script), run_name="__main__")[name]
    assert "workbench" not in sys.modules
    return [each.numpy() if hasattr(each, "numpy") else each for each in value]


def _types(model, inputs):
    import keras

    layers = [layer for layer in model._flatten_layers() if layer.weights and not isinstance(layer, keras.Model)]
    outputs = keras.tree.flatten(model(inputs))
    return {"layers": [layer.compute_dtype for layer in layers], "outputs": [output.dtype.name for output in outputs]}


def _losses(logs):
    return [float(value) for name, value in sorted(logs.items()) if "loss" in name]


def as_pasted(script):
    """The script has `sample`, which the model can be called on."""
    import keras

    losses, seen, real_fit = [], {}, keras.Model.fit

    def note(_, logs):
        losses.append(_losses(logs))

    def fit(model, *args, **kwargs):
        real_fit(
            model, *args, **kwargs | {"callbacks": [keras.callbacks.LambdaCallback(on_batch_end=note)], "verbose": 0}
        )
        seen.update(model=model, call=(args, kwargs))

    keras.Model.fit = fit
    os.chdir(script.parent)
    names = runpy.run_path(str(script), run_name="__main__")
    assert "workbench" not in sys.modules
    del keras.Model.fit
    from workbench.capture.arguments import named_arguments, training_arguments
    from workbench.worker.knobs import read_knobs

    model = seen["model"]
    settings = read_knobs(model, training_arguments(named_arguments(*seen["call"]))).written.to_dict()
    return settings, _types(model, names["sample"]), losses[:CALLS]


def as_measured(folder, config, sample):
    from workbench.capture.workload import Workload
    from workbench.worker.setup import Setup

    workload = Workload.open(folder)
    workload.environment.enter()
    setup = Setup(workload, config).apply()
    loop, losses = setup.new_loop(), []

    def first_calls():
        while len(losses) < CALLS:
            if not (yield):
                losses.append(_losses(loop.logs))
                if len(losses) == 1:
                    setup.read_back(loop, loop.mark())

    loop.run(setup.feed(), first_calls())
    return setup.readback, _types(setup.model, sample), losses


def run_whole(script):
    """The script's `history`, and what its `model` predicts for its `sample` once it is saved and loaded."""
    import keras

    os.chdir(script.parent)
    multiprocessing.set_start_method("fork", force=True)  # as in plain Python on Linux
    names = runpy.run_path(str(script), run_name="__main__")
    assert "workbench" not in sys.modules
    names["model"].save("whole.keras")
    if pool := names.get("pool"):
        pool.shutdown()
    predicted = keras.models.load_model("whole.keras").predict(names["sample"], verbose=0)
    return {"history": names["history"].history, "reloaded": predicted}
