"""Reads a protobuf file field by field, from its wire format.

A protobuf library holds the GIL while it copies every tensor of an ONNX file. This maps the file
and steps over each field that nobody asks about, so its cost does not depend on the tensors' sizes.
"""

import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trt_async.errors import InvalidModel

MAX_DEPTH = 100  # Of messages inside messages. It is protobuf's own limit.

_LONGEST_TEXT = 1 << 16
_FIELDS_IN_A_TURN = 256  # A fraction of a millisecond's worth.
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class _Source:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path = path
        self.data = data
        self.fields_read = 0

    def damaged(self, fault: str) -> InvalidModel:
        return InvalidModel(
            f"cannot parse {self.path}: {fault}. It is damaged or truncated, so download or "
            "export it again."
        )


class Message:
    """A run of the file's bytes: a message, or a string. It is valid while the file is open."""

    __slots__ = ("_depth", "_end", "_source", "_start", "place")

    def __init__(self, source: _Source, place: int, start: int, end: int, depth: int) -> None:
        self.place = place  # Where in the file the tag of its field is.
        self._source, self._start, self._end, self._depth = source, start, end, depth

    def __iter__(self) -> Iterator[tuple[int, "int | Message"]]:
        """Each field's number and value, but for those of a fixed size, such as floats."""
        source, at = self._source, self._start
        if self._depth > MAX_DEPTH:
            raise InvalidModel(
                f"cannot parse {source.path}: it is nested more than {MAX_DEPTH} levels deep, "
                "which protobuf does not allow. Export it with fewer subgraphs inside each other."
            )
        while at < self._end:
            source.fields_read += 1
            if not source.fields_read % _FIELDS_IN_A_TURN:
                time.sleep(0)  # An event loop that wants the GIL gets it now, and not in 5 ms.
            start = at
            tag, at = self._varint(at)
            number, kind = tag >> 3, tag & 7
            value: int | Message | None = None
            if not number or (kind not in (_VARINT, _DELIMITED) and kind not in _FIXED_SIZES):
                raise source.damaged(f"byte {start:,} does not begin a field")
            if kind == _VARINT:
                value, at = self._varint(at)
            elif kind == _DELIMITED:
                size, at = self._varint(at)
                value, at = Message(source, start, at, at + size, self._depth + 1), at + size
            else:
                at += _FIXED_SIZES[kind]
            if at > self._end:
                raise source.damaged(f"the field at byte {start:,} is cut short")
            if value is not None:
                yield number, value

    def all(self, *path: int) -> Iterator["Message"]:
        """The messages or strings that these field numbers lead to, one number for each level."""
        for number, value in self:
            if number == path[0] and isinstance(value, Message):
                yield from value.all(*path[1:]) if path[1:] else (value,)

    def integer(self, field: int) -> int | None:
        """An int64. Where a field is repeated, the last one counts."""
        found = None
        for number, value in self:
            if number == field and isinstance(value, int):
                found = (value + 2**63) % 2**64 - 2**63
        return found

    def text(self, field: int) -> str:
        return ["", *map(str, self.all(field))][-1]

    def __str__(self) -> str:
        if self._end - self._start > _LONGEST_TEXT:
            raise self._source.damaged(f"the name at byte {self._start:,} is far too long")
        return self._source.data[self._start : self._end].decode(errors="surrogateescape")

    def _varint(self, at: int) -> tuple[int, int]:
        data, value = self._source.data, 0
        for index in range(at, min(at + 10, self._end)):
            byte = data[index]
            value |= (byte & 0x7F) << 7 * (index - at)
            if byte < 0x80:
                return value, index + 1
        raise self._source.damaged(f"the number at byte {at:,} has no end")


@contextmanager
def opened(path: Path) -> Iterator[Message]:
    """The message that a file holds. The file must not be empty."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield Message(_Source(path, data), 0, 0, len(data), 0)
