"""A count with its noun in the right number."""


def counted(count: int, thing: str) -> str:
    """Return words such as "no step", "1 step" or "1,200 steps"."""
    if not count:
        return f"no {thing}"
    return f"{count:,} {thing}{'' if count == 1 else 's'}"
