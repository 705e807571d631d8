"""How the user has chosen their files to be protected."""

import os
from typing import Literal, cast, get_args

from workbench.errors import BadValueError

Mode = Literal["private", "guarded", "real"]
VARIABLE = "WORKBENCH_FILES"
HOW_TO_ALLOW = (
    f'To let it change your files, pass --allow-writes, or first set os.environ["{VARIABLE}"] ='
    ' "real".'
)


def chosen_mode() -> Mode:
    mode = os.environ.get(VARIABLE, "").strip().lower() or "private"
    if mode not in get_args(Mode):
        choices = ", ".join(get_args(Mode))
        raise BadValueError(f"{VARIABLE} is {mode!r}. Unset it, or choose one of {choices}.")
    return cast(Mode, mode)
