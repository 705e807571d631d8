"""Train a script without the workbench, or a snapshot as a burst does, and say what was seen.

Each call needs a process of its own. `in_new_process` forks it from one that has only imported
TensorFlow.
"""

import concurrent.futures
import contextlib
import io
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

CALLS = 3
_context = multiprocessing.get_context("forkserver")
# Each process would otherwise import pytest again, as the main module.
_context.set_forkserver_preload(["tensorflow", "keras", "pytest"])


def in_new_process(function, *args):
    with concurrent.futures.ProcessPoolExecutor(1, _context) as pool:
        return pool.submit(function, *args).result()


def patched(bench, config):
    """The script, and a patched copy in the working folder."""
    script = Path(bench._live.workload.origins.script)
    subprocess.run(
        ["patch", "--fuzz=0", "-o", "patched.py", script],
        input=bytes(diff := bench.code(config)),
        check=True,
    )
    assert "left out" not in diff and not diff.needs_a_hand, diff
    return script, Path("patched.py").absolute()


def with_snippets(cells, code):
    """The cells after a user has pasted each snippet where its comment says."""
    cells = [cell.split("\n") for cell in cells]
    heading = (
        r"^# (Before|After|In the place of|Remove) lines? (\d+)(?: to (\d+))? of cell (\d+):\n"
    )
    _remarks, *parts = re.split(heading, code, flags=re.MULTILINE)
    for at in reversed(range(0, len(parts), 5)):
        action, first, last, cell, body = parts[at : at + 5]
        start, end = int(first) - 1, int(last or first)
        if action == "Before":
            end = start
        elif action == "After":
            start = end
        cells[int(cell) - 1][start:end] = body.rstrip("\n").splitlines()
    return ["\n".join(lines) for lines in cells]


def printed_by(script):
    """The lines that a script prints that begin with RESULT."""
    os.chdir(script.parent)
    sys.path.insert(0, str(script.parent))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(script), run_name="__main__")
    return [line for line in output.getvalue().splitlines() if line.startswith("RESULT")]


def printed_by_cells(cells):
    """The same for a notebook's cells, which IPython runs as they were typed."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        for cell in cells:
            shell.run_cell(cell).raise_error()
    return [line for line in output.getvalue().splitlines() if line.startswith("RESULT")]


def values_after(script, name):
    """What a variable of the script holds at its end, with arrays for TensorFlow's variables."""
    os.chdir(script.parent)
    value = runpy.run_path(str(script), run_name="__main__")[name]
    assert "workbench" not in sys.modules
    return [each.numpy() if hasattr(each, "numpy") else each for each in value]


def _types(model, inputs):
    import keras

    layers = [
        layer
        for layer in model._flatten_layers()
        if layer.weights and not isinstance(layer, keras.Model)
    ]
    outputs = keras.tree.flatten(model(inputs))
    return {
        "layers": [layer.compute_dtype for layer in layers],
        "outputs": [output.dtype.name for output in outputs],
    }


def _losses(logs):
    return [float(value) for name, value in sorted(logs.items()) if "loss" in name]


def _trained(script, stops_early):
    """Run a script. Return its variables, its model, its settings, and the first steps' losses."""
    import keras

    losses = []
    calls = []
    real_fit = keras.Model.fit

    def fit(model, *args, **kwargs):
        def note(_, logs):
            losses.append(_losses(logs))
            model.stop_training = stops_early and len(losses) >= CALLS

        callback = keras.callbacks.LambdaCallback(on_batch_end=note)
        real_fit(model, *args, **kwargs | {"callbacks": [callback], "verbose": 0})
        calls.append((model, args, kwargs))

    keras.Model.fit = fit
    os.chdir(script.parent)
    names = runpy.run_path(str(script), run_name="__main__")
    assert "workbench" not in sys.modules
    del keras.Model.fit
    from workbench.capture.arguments import named_arguments, training_arguments
    from workbench.worker.knobs import read_knobs

    model, args, kwargs = calls[-1]
    settings = read_knobs(model, training_arguments(named_arguments(args, kwargs))).written
    return names, model, settings.to_dict(), losses[:CALLS]


def settings_of(script):
    """The knobs' values with which a script trains."""
    _, _, settings, _ = _trained(script, stops_early=True)
    return settings


def as_pasted(script):
    """The script has `sample`, which the model can be called on."""
    names, model, settings, losses = _trained(script, stops_early=False)
    return settings, _types(model, names["sample"]), losses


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
    """The script's `history`, and what its `model`, saved and loaded, predicts for its `sample`."""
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
