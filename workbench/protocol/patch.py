"""`Patch`: code to paste, as text and as the bytes that `patch` needs."""

from typing import Any, Self


class Patch(str):
    """`bytes(patch)` has each file's lines in that file's own encoding."""

    _content: bytes

    def __new__(cls, text: str, content: bytes | None = None) -> Self:
        patch = super().__new__(cls, text)
        patch._content = text.encode(errors="backslashreplace") if content is None else content
        return patch

    def __bytes__(self) -> bytes:
        return self._content

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ("".join(self), self._content)

    @classmethod
    def joined(cls, *parts: Self) -> Self:
        return cls("".join(parts), b"".join(map(bytes, parts)))
