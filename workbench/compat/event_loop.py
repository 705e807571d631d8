"""asyncio has no public way to run one loop from within another."""

import asyncio
import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def outside_the_running_loop() -> Iterator[None]:
    running = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(running)
