"""Files that are read and decoded one after another, on one core."""

import ast
import re
from collections.abc import Collection

from workbench.questions.timeline.slow_lines.cause import Cause
from workbench.questions.timeline.slow_lines.syntax import (
    Code,
    Comprehension,
    Loop,
    callee,
    lines_of,
    names_in,
    packages_of,
    stored_in,
)

_DECODER = re.compile(
    r"(.*\.)?(imread|load_img|dcmread|loadmat|Image\.open|wavfile\.read)"
    r"|(numpy|librosa|nibabel|torchaudio)\.load|numpy\.(loadtxt|genfromtxt)|soundfile\.read"
    r"|cv2\.imdecode|tensorflow\.(io|image|audio)\.decode_(image|jpeg|png|wav)"
)
# What goes on with a decoded file. PIL even decodes only when the pixels are first needed.
_MEDIA_PACKAGES = {"PIL", "cv2", "imageio", "librosa", "numpy", "pydicom", "scipy", "skimage"}
_MAPS = {"map", "apply", "progress_apply"}


def decoded_one_by_one(code: Code, line: int, called: Collection[str]) -> Cause | None:
    here = code.statements_at(line)
    is_on_media = packages_of([name for name in called if "img" not in name]) <= _MEDIA_PACKAGES
    for decoder in ast.walk(code.tree):
        if not (isinstance(decoder, ast.Call) and _DECODER.fullmatch(code.full_name(decoder.func))):
            continue
        steps = _steps_from(code, decoder)
        is_slow = steps[0] in here or (is_on_media and any(step in here for step in steps))
        if is_slow and (sketch := _in_threads(code, decoder, steps)):
            message = (
                f"`{ast.unparse(decoder.func)}` reads the files one by one, on one core. Decode"
                " them in threads, or decode them once and keep the result in an .npy file."
            )
            lines = range(steps[0].lineno, lines_of(steps[-1]).stop)
            return Cause("files decoded one by one", lines, message, sketch)
    return None


def _steps_from(code: Code, decoder: ast.Call) -> list[ast.stmt]:
    """Return the decoder's statement, and those for the same file that use what it gave."""
    first = code.statement_of(decoder)
    steps = [first]
    holder = next(
        outer
        for outer in code.ancestors(decoder)
        if isinstance(outer, Loop | Comprehension | ast.FunctionDef | ast.Lambda | ast.Module)
    )
    if not isinstance(holder, Loop | ast.FunctionDef):
        return steps
    decoded = stored_in(first)
    simple = (ast.Assign, ast.AugAssign, ast.Expr, ast.Return)
    later = [node for node in ast.walk(holder) if isinstance(node, simple)]
    for statement in sorted(later, key=lambda node: node.lineno):
        if statement.lineno > first.lineno and names_in(statement) & decoded:
            steps.append(statement)
            decoded |= stored_in(statement)
    return steps


def _in_threads(code: Code, decoder: ast.Call, steps: list[ast.stmt]) -> str | None:
    """Return a sketch that decodes in a pool, or None if nothing repeats the decoder."""
    body = _body_of_loader(decoder, steps)
    if sketch := _for_each_item(code, decoder, body):
        return sketch
    function = code.function_of(decoder)
    if not isinstance(function, ast.FunctionDef):
        return None
    for node in ast.walk(code.tree):
        if not isinstance(node, ast.Call):
            continue
        if callee(node) == function.name:
            if sketch := _for_each_item(code, node, [f"return {ast.unparse(node)}"]):
                return sketch
        elif node.args and ast.unparse(node.args[0]) == function.name and _mapped_over(node):
            return _pool([], function.name, _mapped_over(node))
    return None


def _for_each_item(code: Code, call: ast.Call, body: list[str]) -> str | None:
    """Return the sketch for the loop, comprehension or `map` that repeats a call, if one does."""
    for outer in code.ancestors(call):
        if isinstance(outer, ast.FunctionDef):
            break
        if isinstance(outer, ast.For) and call not in ast.walk(outer.iter):
            needed = _preparing(outer, call)
            return _with_loader(code, outer.target, outer.iter, [*needed, *body])
        if isinstance(outer, Comprehension):
            element = outer.value if isinstance(outer, ast.DictComp) else outer.elt
            loop = outer.generators[-1]
            return _with_loader(code, loop.target, loop.iter, [f"return {ast.unparse(element)}"])
        if isinstance(outer, ast.While):
            return _with_loader(code, ast.Name("path"), ast.Name("paths"), body)
        if isinstance(outer, ast.Call) and outer.args and _mapped_over(outer):
            function = outer.args[0]
            if isinstance(function, ast.Lambda):
                return _pool([], ast.unparse(function), _mapped_over(outer))
    return None


def _mapped_over(call: ast.Call) -> str:
    """Return the items of `map(f, items)` or `items.apply(f)`, but "" for those of a pool."""
    if callee(call) not in _MAPS:
        return ""
    if isinstance(call.func, ast.Attribute):
        # A pool's `map` has two arguments, and that of tf.data cannot be told from pandas's.
        return "" if callee(call) == "map" else ast.unparse(call.func.value)
    return ast.unparse(call.args[-1])


def _preparing(loop: ast.For, call: ast.Call) -> list[str]:
    """Return the loop's assignments that the call needs, such as that of the file's path."""
    needed = names_in(call)
    lines: list[str] = []
    for statement in reversed(loop.body):
        is_earlier = lines_of(statement).stop <= call.lineno
        if is_earlier and isinstance(statement, ast.Assign) and stored_in(statement) & needed:
            needed |= names_in(statement)
            lines.insert(0, ast.unparse(statement))
    return lines


def _body_of_loader(decoder: ast.Call, steps: list[ast.stmt]) -> list[str]:
    lines = []
    result = ast.unparse(decoder)
    if isinstance(steps[0], ast.With):
        lines = [f"{name} = {result}" for name in stored_in(steps[0].items[0])]
    for step in steps:
        if isinstance(step, ast.Assign) and isinstance(step.targets[0], ast.Name | ast.Tuple):
            lines.append(ast.unparse(step))
            result = ast.unparse(step.targets[0])
        elif isinstance(step, ast.Assign):  # such as `x[i] = image`
            result = ast.unparse(step.value)
            break
        elif isinstance(step, ast.Expr) and callee(step.value) == "append":
            result = ", ".join(map(ast.unparse, getattr(step.value, "args", [])))
            break
    return [*lines, f"return {result}"]


def _with_loader(code: Code, target: ast.expr, items: ast.expr, body: list[str]) -> str:
    loader = code.unused_name("load")
    parameter = ast.unparse(target)
    if not isinstance(target, ast.Name):
        parameter = code.unused_name("item")
        body = [f"{ast.unparse(target)} = {parameter}", *body]
    definition = [f"def {loader}({parameter}):", *(f"    {line}" for line in body)]
    return _pool(definition, loader, ast.unparse(items))


def _pool(definition: list[str], function: str, items: str) -> str:
    lines = [
        "from concurrent.futures import ThreadPoolExecutor",
        *definition,
        "with ThreadPoolExecutor() as pool:",
        f"    decoded = list(pool.map({function}, {items}))",
    ]
    return "\n".join(lines)
