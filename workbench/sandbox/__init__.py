"""Keep the user's code, while it runs for us, from changing their files and from sending anything."""

from collections.abc import Callable
from typing import NoReturn

Stop = Callable[[str], NoReturn]  # ends the user's code, given what it was about to do, such as "delete /run/log"
