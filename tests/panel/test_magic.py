"""`%%workbench`, in a real kernel."""

from tests import helpers
from tests.capture import array_loops

CELL = """\
%env NOTE=1
model = small()  # a comment
train = rows.batch(8)
try:
    model.fit(train, epochs=3)
except Exception:
    print("caught")
print("went on")
"""
AWAITING = """\
import asyncio
from __future__ import annotations
async def load(size: Unknown):
    await asyncio.sleep(0.01)
    return rows.batch(size)
train, = await asyncio.gather(load(16))
model = small()
model.fit(train)
"""


def test_a_cell_runs_up_to_its_fit_and_comes_back_changed(start_kernel, tmp_path):
    with start_kernel(tmp_path) as kernel:
        kernel.run(
            "%load_ext workbench\nimport sys, workbench as wb\nassert 'tensorflow' not in"
            " sys.modules"
        )
        importing = kernel.run(f"%%workbench first\n{helpers.PRELUDE}small().fit(x, y)")
        kernel.run("first.panel().stop(); real = keras.Model.fit, tf.data.Dataset.__iter__")
        printed = importing + kernel.run(f"%%workbench bench\n{CELL}")
        assert "caught" not in printed and "went on" not in printed
        kernel.run(
            "bench.panel().wait(); assert bench.results[0].baseline.job.epochs == 3 and bench.model"
            " is model"
        )
        kernel.run(
            "assert real == (keras.Model.fit, tf.data.Dataset.__iter__) and not"
            " model.optimizer.iterations.numpy()"
        )
        code = kernel.run("print(bench.code(wb.Config(batch_size=64)), end='')")
        checked, _, cell = code.partition("\n")
        assert checked.startswith("# Checked on the snapshot")
        assert cell == "# In the place of cell 4:\n" + CELL.replace("batch(8)", "batch(64)")
        assert "went on" in kernel.run(code)
        refusal = kernel.client.execute_interactive("%%workbench\nsmall()", timeout=200)["content"]
        assert [line.partition(" model.fit")[0] for line in refusal["traceback"]] == [
            "WorkloadError: The cell ended without calling"
        ]

        kernel.run(f"%%workbench waited\n{AWAITING}")
        kernel.run(
            "waited.panel().stop(); assert waited.model is model and"
            " waited._session.written.batch_size == 16"
        )
        kernel.run("def later(a: Unknown): ...\nawait asyncio.sleep(0)")

        def shown(cell):
            outputs = []
            kernel.client.execute_interactive(cell, timeout=200, output_hook=outputs.append)
            contents = [
                each["content"] for each in outputs if each["msg_type"] != "update_display_data"
            ]
            return "".join(
                each.get("text") or each.get("data", {}).get("text/html", "") for each in contents
            )

        kernel.run("from workbench.measure.gpus import GpuStatus")
        kernel.run("bench._session.gpu_status = lambda: GpuStatus('', 'The GPU is asleep.')")
        assert shown("found = bench.compare(effort=0.1)\nfound").count("The GPU is asleep.") == 1
        assert shown("found").count("The GPU is asleep.") == 1


@helpers.LONG
def test_a_cell_with_a_loop_over_arrays_is_offered_a_graph(start_kernel, tmp_path):
    with start_kernel(tmp_path) as kernel:
        kernel.run(f"%load_ext workbench\n{helpers.PRELUDE}{array_loops.START}")
        kernel.run("import workbench as wb\nbefore = net.get_weights()")
        kernel.run(f"%%workbench bench\n{array_loops.TAKEN['slices'][0]}")
        kernel.run("bench.panel().stop(); np.testing.assert_equal(net.get_weights(), before)")
        code = kernel.run("print(bench.code(wb.Config(eager=False)))")
        assert "train_step(x[i:i + 48], t[i:i + 48])" in code
        kernel.run(f"{code}\nassert train_step.experimental_get_tracing_count() <= 2")
        kernel.run("assert opt.iterations.numpy() == 18")
