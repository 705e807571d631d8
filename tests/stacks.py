"""Install the checkout into one of the stacks in stacks/.

Run: python -m tests.stacks oldest|colab FOLDER
"""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def install(name, prefix, extras=""):
    """Make the user's environment, then add this package, which must replace nothing in it."""
    stack = ROOT / "stacks" / f"{name}.txt"
    python = re.match(r"# Python (\d+\.\d+)", stack.read_text())[1]

    def uv(*arguments):
        command, environment = (
            [sys.executable, "-m", "uv", *arguments],
            {**os.environ, "PYENV_VERSION": python},
        )
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def pip(*arguments):
        return uv("pip", *arguments, "--python", prefix)

    uv("venv", "--clear", "--python", python, prefix)
    pip("install", "--requirement", stack)
    before = set(pip("freeze").splitlines())
    pip("install", "--editable", ROOT)
    assert (replaced := before - set(pip("freeze").splitlines())) == set(), replaced
    if extras:
        pip("install", "--requirement", stack, "--editable", f"{ROOT}[{extras}]")
    return prefix


if __name__ == "__main__":
    install(sys.argv[1], Path(sys.argv[2]).absolute(), "test")
