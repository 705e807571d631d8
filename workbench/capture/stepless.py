"""The workload of a script that gives no training step. It has the script's text, for dry runs."""

import ast
import contextlib
import linecache
import sys
from pathlib import Path

from workbench.capture import capabilities
from workbench.capture.describe import current_globals, versions_in_use, visible_gpu_names
from workbench.capture.origins import Origins, encoding_of, imported_modules, source_text
from workbench.capture.reading import find_all
from workbench.capture.script import notebook_cells
from workbench.capture.workload import Description, Script, Workload
from workbench.compat.notebook import as_python
from workbench.config import Config
from workbench.config.knobs import KNOBS


def without_step(folder: Path, script: Script, why: str) -> Workload:
    """Write the snapshot. `why` is what a question that needs a step will say."""
    offered = capabilities.without_step(why)
    description = Description(
        name=script.path.name,
        parameters=None,
        written=Config(),
        unavailable={name: offered.lacks[name] for name in KNOBS if name in offered.lacks},
        gpus=visible_gpu_names(),
        settings=current_globals(),
        versions=versions_in_use("tf_keras" in sys.modules),
        is_spread=False,
        capabilities=offered,
    )
    origins = _origins(script)
    workload = Workload(folder, description, calls_own_fit=False, origins=origins, script=script)
    workload.store()
    return workload


def _origins(script: Script) -> Origins:
    """Return all of the script's text, whether or not it has run."""
    origins = Origins(script=str(script.path), command_line=tuple(script.args))
    if script.path.suffix.lower() == ".ipynb":
        for file, typed in notebook_cells(script.path).items():
            if source := _source_of_cell(file, typed):
                origins.sources[file] = source
                origins.typed[file] = typed
    else:
        origins.sources[str(script.path)] = source_text(str(script.path))
    waiting = list(origins.sources.values())
    while waiting:
        text = waiting.pop()
        modules = _modules_in(script.path.parent, text) | imported_modules([text])
        for name, file in modules.items():
            origins.modules[name] = file
            if file not in origins.sources:
                origins.sources[file] = source_text(file)
                waiting.append(origins.sources[file])
    files = [file for file in origins.sources if file not in origins.typed]
    origins.encodings = {file: encoding_of(file) for file in files}
    return origins


def _source_of_cell(file: str, typed: str) -> str:
    """Return a cell as Python, or "" if only a running shell can tell, as with `ls`."""
    if file in linecache.cache:
        return source_text(file)
    source = as_python(typed)
    with contextlib.suppress(SyntaxError):
        tree = ast.parse(source)
        if find_all(ast.Call, tree) or not all(isinstance(each, ast.Expr) for each in tree.body):
            return source
    return ""


def _modules_in(folder: Path, text: str) -> dict[str, str]:
    """Return the files in this folder that the text imports, by the names of their modules."""
    names = []
    with contextlib.suppress(SyntaxError):  # a run of the script reports that
        for node in ast.walk(ast.parse(text.removeprefix("\ufeff"))):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    files = {}
    for name in names:
        stem = folder.joinpath(*name.split("."))
        for path in filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py")):
            files[name] = str(path)
    return files
