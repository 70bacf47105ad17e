"""A temporary file of independently written byte strings."""

import tempfile
from typing import NamedTuple

import pyarrow as pa

_MAX_IN_MEMORY_BYTES = 2**26  # beyond this, the file spills to disk


class Segment(NamedTuple):
    offset: int
    size: int


class SegmentFile:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        self._size = 0

    def close(self) -> None:
        self._file.close()

    def append(self, buffer: pa.Buffer) -> Segment:
        self._file.seek(self._size)
        segment = Segment(self._size, self._file.write(buffer))
        self._size += segment.size
        return segment

    def read(self, segment: Segment) -> bytes:
        self._file.seek(segment.offset)
        return self._file.read(segment.size)
