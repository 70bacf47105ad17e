"""A cache on disk, so that a value per chunk is computed only in the first pass."""

import pickle
from collections.abc import Iterator

import pyarrow as pa

from skctr._data.sources.segment_file import Segment, SegmentFile


class ChunkCache[T]:
    """Iterates repeatedly over the ``n_chunks`` values of an iterator, by storing them in ``file``.

    A pass may stop early. The next one continues ``values`` after those that are stored.
    """

    def __init__(self, file: SegmentFile, values: Iterator[T], n_chunks: int) -> None:
        self._file, self._values, self._n_chunks = file, values, n_chunks
        self._segments: list[Segment] = []

    def __iter__(self) -> Iterator[T]:
        for index in range(self._n_chunks):
            yield self._load(index) if index < len(self._segments) else self._compute_next()

    def _compute_next(self) -> T:
        value, sink = next(self._values), pa.BufferOutputStream()
        with pa.CompressedOutputStream(sink, "lz4") as stream:
            pickle.dump(value, stream, protocol=5)
        self._segments.append(self._file.append(sink.getvalue()))
        if len(self._segments) == self._n_chunks:
            self._values = iter(())  # the suspended iterator would hold its last chunk
        return value

    def _load(self, index: int) -> T:
        buffer = pa.py_buffer(self._file.read(self._segments[index]))
        with pa.CompressedInputStream(buffer, "lz4") as stream:
            value: T = pickle.load(stream)
        return value
