"""Keep the user's code, while it runs for us, from changing their files or sending anything."""

from collections.abc import Callable
from typing import NoReturn

# Ends the user's code, given what it was about to do, such as "delete /run/log".
Stop = Callable[[str], NoReturn]
