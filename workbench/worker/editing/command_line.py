"""The options that a script declares with argparse or Abseil, and whether its command line gave them."""

import ast
from collections.abc import Sequence
from typing import NamedTuple

from workbench.capture.reading import argument, callee
from workbench.worker.editing.source import At

PARSERS = frozenset({"parse_args", "parse_known_args"})


class Option(NamedTuple):
    name: str  # of the attribute that holds its value
    flags: list[str]  # the long ones last
    default: At | None
    takes_a_value: bool = True  # as `--flag=value`

    def is_among(self, words: Sequence[str]) -> bool:
        return any(_gives(word, flag) for word in words for flag in self.flags)


def declared(at: At) -> Option | None:
    """Return the option that this call declares, if it is such a call."""
    source, call = at
    assert isinstance(call, ast.Call)
    strings = [
        each.value
        for each in call.args
        if isinstance(each, ast.Constant) and isinstance(each.value, str)
    ]
    if not strings:
        return None
    if callee(call).startswith("DEFINE_"):
        default = argument(call, "default", 1)
        return Option(
            strings[0],
            [f"--no{strings[0]}", f"--{strings[0]}"],
            At(source, default) if default else None,
        )
    if callee(call) != "add_argument":
        return None
    flags = sorted(strings, key=lambda flag: flag.startswith("--"))
    name = (
        next((flag for flag in flags if flag.startswith("--")), flags[0])
        .lstrip("-")
        .replace("-", "_")
    )
    if isinstance(destination := argument(call, "dest", None), ast.Constant):
        name = str(destination.value)
    is_plain = flags[0].startswith("-") and not argument(call, "action", None)
    default = argument(call, "default", None) if is_plain else None
    return Option(name, flags, At(source, default) if default else None, is_plain)


def _gives(word: str, flag: str) -> bool:
    given = word.partition("=")[0]
    if not flag.startswith("--"):
        return word.startswith(flag)  # as in -b64
    is_abbreviation = given.startswith("--") and len(given) > 2 and flag.startswith(given)
    return is_abbreviation or given == flag[1:]


def reads_argv(parsing: ast.Call) -> bool:
    """Whether a parser reads the command line or nothing, and not a list that the script makes up."""
    words = argument(parsing, "args", 0)
    return words is None or ast.unparse(words) in {"[]", "''", "None", "argv", "sys.argv[1:]"}


def is_absl_flags(node: ast.expr) -> bool:
    return ast.unparse(node).rpartition(".")[2] == "FLAGS"
