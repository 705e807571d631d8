"""Read the options that a script declares with argparse or Abseil."""

import ast
from collections.abc import Sequence
from typing import NamedTuple

from workbench.worker.editing.source import Call


class Option(NamedTuple):
    name: str  # of the attribute that holds its value
    flags: list[str]  # the long ones last
    default: ast.expr | None
    takes_a_value: bool = True  # as `--flag=value`

    def is_among(self, words: Sequence[str]) -> bool:
        """Return whether a command line with these words gives the option."""
        return any(_gives(word, flag) for word in words for flag in self.flags)


def declared_option(call: Call) -> Option | None:
    """Return the option that this call declares, if it is such a call."""
    constants = [node.value for node in call.node.args if isinstance(node, ast.Constant)]
    strings = [value for value in constants if isinstance(value, str)]
    if not strings:
        return None
    if call.name.startswith("DEFINE_"):  # Abseil's
        name = strings[0]
        return Option(name, [f"--no{name}", f"--{name}"], call.argument("default", 1))
    if call.name != "add_argument":
        return None
    long = [flag for flag in strings if flag.startswith("--")]
    flags = [flag for flag in strings if flag not in long] + long
    name = (long or flags)[0].lstrip("-").replace("-", "_")
    destination = call.argument("dest")
    if isinstance(destination, ast.Constant):
        name = str(destination.value)
    if call.argument("action") or not flags[0].startswith("-"):  # a switch, or a positional one
        return Option(name, flags, default=None, takes_a_value=False)
    return Option(name, flags, call.argument("default"))


def _gives(word: str, flag: str) -> bool:
    if not flag.startswith("--"):
        return word.startswith(flag)  # as in -b64
    given = word.partition("=")[0]
    is_abbreviation = given.startswith("--") and len(given) > 2 and flag.startswith(given)
    return is_abbreviation or given == flag[1:]  # Abseil also takes one dash


def reads_argv(parsing: Call) -> bool:
    """Return whether a parser reads the command line or nothing, and no list of the script's."""
    words = parsing.argument("args", 0)
    return words is None or ast.unparse(words) in {"[]", "''", "None", "argv", "sys.argv[1:]"}
