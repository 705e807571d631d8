"""Edit a text without running it: its origins are read from its calls."""

import ast
import textwrap

from workbench.capture.origins import Origins, Site
from workbench.capture.reading import callee, end_of
from workbench.worker.editing.program import Program

SCRIPT = "/project/train.py"


def sites_of(name, sources):
    """The calls of that name, in the order in which they are written."""
    return [
        Site(file, call.lineno, end_of(call))
        for file, text in sources.items()
        for call in sorted(
            (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)), key=end_of
        )
        if callee(call) == name
    ]


def program_of(text, given=None, modules=None, words=()):
    """`modules` are the texts of the script's own modules, by name."""
    files = {name: f"/project/{name}.py" for name in modules or {}}
    sources = {files[name]: text for name, text in (modules or {}).items()} | {SCRIPT: text}
    origins = Origins(
        sources, modules=files, command_line=tuple(words), script=SCRIPT, **_calls(sources)
    )
    return Program(origins, has_labels=True, given=given)


def notebook_of(*typed):
    from IPython.core.inputtransformer2 import TransformerManager

    from workbench.compat.notebook import unwrapped

    cells = {f"<train.ipynb cell {number}>": text for number, text in enumerate(typed, 1)}
    sources = {
        file: TransformerManager().transform_cell(unwrapped(text)) for file, text in cells.items()
    }
    return Program(
        Origins(sources, typed=cells, script="/project/train.ipynb", **_calls(sources)),
        has_labels=True,
    )


def _calls(sources):
    layers = {f"dense_{number}": (site,) for number, site in enumerate(sites_of("Dense", sources))}
    return {
        "fit": sites_of("fit", sources)[-1],
        "compile": tuple(sites_of("compile", sources)[-1:]),
        "layers": layers,
    }


def edited(text, edit, **options):
    """The script after `edit`, which gets its Program."""
    edit(program := program_of(text, **options))
    return program.text().sources.get(SCRIPT, text)


def block(text):
    return textwrap.dedent(text).lstrip("\n")
