"""Values of `steps_per_execution` under which an epoch keeps its number of steps."""

import math


def _divisors(steps: int, most: int) -> list[int]:
    return [count for count in range(1, min(steps, most) + 1) if steps % count == 0]


def largest_that_fits(wanted: int, whole_steps: int | None) -> int:
    """Return `wanted`, or the largest smaller value that divides `whole_steps`."""
    if not whole_steps:
        return wanted
    return _divisors(whole_steps, wanted)[-1]


def nearest_that_fits(wanted: int, whole_steps: int | None) -> int:
    """Return the divisor of `whole_steps` nearest to `wanted` as a ratio, or 1 if none is near."""
    if not whole_steps:
        return wanted
    fitting = _divisors(whole_steps, 8 * wanted)[1:]
    return min(fitting, key=lambda count: abs(math.log(count / wanted)), default=1)
