"""Values of `steps_per_execution` under which an epoch keeps its number of steps."""

import math


def divisors(steps: int) -> list[int]:
    small = [count for count in range(1, math.isqrt(steps) + 1) if steps % count == 0]
    return sorted({*small, *(steps // count for count in small)})


def largest_that_fits(wanted: int, whole_steps: int | None) -> int:
    """Return `wanted`, or the largest smaller value that divides `whole_steps`."""
    if not whole_steps:
        return wanted
    return max(count for count in divisors(whole_steps) if count <= wanted)


def nearest_that_fits(wanted: int, whole_steps: int | None) -> int:
    """Return the divisor of `whole_steps` that is nearest to `wanted` as a ratio; 1 if there is none to fuse by."""
    if not whole_steps:
        return wanted
    fitting = [count for count in divisors(whole_steps) if 1 < count <= 8 * wanted]
    return min(fitting, key=lambda count: abs(math.log(count / wanted)), default=1)
