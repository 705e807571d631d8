"""How a knob says that it cannot apply."""


class Declined(Exception):
    """The knob is ignored. The text is the reason that the user reads."""


def decline_if(reason: str | None) -> None:
    if reason:
        raise Declined(reason)
