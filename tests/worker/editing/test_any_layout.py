"""However a script is laid out, it gets the same patch, and keeps its comments."""

import ast
import random

import pytest

from tests import helpers
from tests.worker.editing.layouts import comments_of, laid_out
from tests.worker.editing.texts import SCRIPT, program_of
from workbench.worker.editing.model import first_statement

SCRIPTS = [path for path in sorted(helpers.CASES.glob("*.py")) if ".fit(" in path.read_text()]


def set_arguments(program):
    program.fit[0].set_argument(program.fit[1], "steps_per_epoch", None, "7")
    program.set_in_calls(["batch"], "batch_size", 0, "64")
    program.set_in_calls(["compile"], "jit_compile", 7, "True")


def change_the_pipeline(program):
    for source, call in program.calls_of("batch"):
        source.append(call, f".prefetch({program.module('tensorflow', source)}.data.AUTOTUNE)")
    for source, call in program.calls_of("map"):
        if isinstance(call.func, ast.Attribute):
            source.remove_method(call)


def add_lines(program):
    program.first_of_all(f"{program.module('os', program.top)}.environ['A'] = '1'")
    program.before_fit(
        *program.localised(
            "for each in model.weights:\n    np.ones(each)", {"model": program.model}
        )
    )


def wrap_the_model(program):
    if first := first_statement(program):
        source, statement = first
        source.wrap(statement, source.scopes.places(statement)[-1].block[-1], "with scope:")


def give_other_data(program):
    fit = program.fit_call()
    program.before_fit(f"features = extract({fit.get('x')})")
    fit.model = "head"
    fit.set(x="features", y=None, validation_batch_size="512")


EDITS = [set_arguments, change_the_pipeline, add_lines, wrap_the_model, give_other_data]


def patched(text, edits):
    program = program_of(text)
    for edit in edits:
        edit(program)
    return program.text().sources.get(SCRIPT, text)


@pytest.mark.parametrize(
    "seed", [pytest.param(0, marks=pytest.mark.quick), *helpers.long_except(range(1, 12))]
)
def test_the_patch_is_the_same_up_to_layout(seed):
    for path in SCRIPTS:
        chance = random.Random(f"{path.name} {seed}")
        left_out = chance.choice(EDITS)
        edits = [edit for edit in EDITS if edit is not left_out]
        awkward = laid_out(path.read_text(), chance.random())
        plain = ast.unparse(ast.parse(awkward))
        new, expected = patched(awkward, edits), patched(plain, edits)
        assert expected != plain
        assert ast.unparse(ast.parse(new)) == ast.unparse(ast.parse(expected)), (
            f"{path.name}:\n{awkward}"
        )
        assert comments_of(new) == comments_of(awkward), f"{path.name}:\n{new}"
        assert new.count("\r\n") in {0, new.count("\n")}
