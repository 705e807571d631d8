"""`Patch`: code to paste, as text, as the bytes that `patch` needs, and as whole files."""

from typing import Any, NamedTuple, Self


class Change(NamedTuple):
    old: bytes
    new: bytes


class Patch(str):
    """`bytes(patch)` has each file's lines in that file's own encoding."""

    _content: bytes
    changes: dict[str, Change]  # by path; empty unless it is a diff
    # Each edited file or cell of `Origins.sources`, whole, as Python that runs in its place.
    sources: dict[str, str]
    # A part of the change is only described, so the edits alone do not give the Config.
    needs_a_hand: bool

    def __new__(
        cls,
        text: str,
        content: bytes | None = None,
        changes: dict[str, Change] | None = None,
        sources: dict[str, str] | None = None,
        needs_a_hand: bool = False,
    ) -> Self:
        patch = super().__new__(cls, text)
        patch._content = text.encode(errors="backslashreplace") if content is None else content
        patch.changes = changes or {}
        patch.sources = sources or {}
        patch.needs_a_hand = needs_a_hand
        return patch

    @property
    def changes_something(self) -> bool:
        return self.needs_a_hand or not all(
            line.startswith("#") for line in self.splitlines() if line
        )

    def __bytes__(self) -> bytes:
        return self._content

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (
            "".join(self),
            self._content,
            self.changes,
            self.sources,
            self.needs_a_hand,
        )

    @classmethod
    def joined(cls, *parts: Self) -> Self:
        changes = {file: change for part in parts for file, change in part.changes.items()}
        sources = {file: text for part in parts for file, text in part.sources.items()}
        needs_a_hand = any(part.needs_a_hand for part in parts)
        return cls("".join(parts), b"".join(map(bytes, parts)), changes, sources, needs_a_hand)
