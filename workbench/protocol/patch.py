"""`Patch`: code to paste, as text, as the bytes that `patch` needs, and as whole files."""

from typing import Any, NamedTuple, Self

BY_HAND = "No line of yours was found for this"


class Change(NamedTuple):
    old: bytes
    new: bytes


class Patch(str):
    """`bytes(patch)` has each file's lines in that file's own encoding."""

    _content: bytes
    changes: dict[str, Change]  # by path; empty unless it is a diff

    def __new__(cls, text: str, content: bytes | None = None, changes: dict[str, Change] | None = None) -> Self:
        patch = super().__new__(cls, text)
        patch._content = text.encode(errors="backslashreplace") if content is None else content
        patch.changes = changes or {}
        return patch

    @property
    def needs_a_hand(self) -> bool:
        return f"# {BY_HAND}" in self

    def __bytes__(self) -> bytes:
        return self._content

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ("".join(self), self._content, self.changes)

    @classmethod
    def joined(cls, *parts: Self) -> Self:
        changes = {file: change for part in parts for file, change in part.changes.items()}
        return cls("".join(parts), b"".join(map(bytes, parts)), changes)
