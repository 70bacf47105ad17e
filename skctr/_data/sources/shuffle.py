"""An external shuffle that partitions a dataset into chunks that are uniform random samples.

Files are often sorted by time or by label, and allow only sequential reads. One pass therefore
partitions their rows into a temporary file, from which all later passes read.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from skctr._data.sources.dataset_reader import DatasetReader
from skctr._data.sources.segment_file import Segment, SegmentFile
from skctr._data.sources.type_unification import TypeUnifier
from skctr._parallel import map_in_parallel

_WRITE_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4")


class ShuffledChunks:
    """Partitions rows into ``n_shards`` shards of ``n_chunks`` chunks, and stores one shard."""

    def __init__(self, n_chunks: int, shard_index: int = 0, n_shards: int = 1) -> None:
        self._file = SegmentFile()  # each segment is one Arrow IPC stream
        self._chunk_segments: list[list[Segment]] = [[] for _ in range(n_chunks)]
        self._shard_index = shard_index
        self._n_shards = n_shards
        self._type_unifier = TypeUnifier()
        self._n_assigned_rows = 0
        self._file_row_offsets = np.arange(0)  # the dataset row index of each file's first row
        self._column_names: list[str] = []

    def close(self) -> None:
        self._file.close()

    def partition(self, reader: DatasetReader, columns: list[str], buffer_rows: int) -> None:
        """Read the dataset once and write its rows to the chunks, about ``buffer_rows`` at a time.

        Two unnamed columns are appended: the file index, and the row index within that file.
        """
        self._column_names = columns
        file_indices = {path: index for index, path in enumerate(reader.paths)}
        row_counts = Counter[int]()  # by file index
        buffer: list[pa.RecordBatch] = []
        n_buffered_rows = 0
        for file_batch in reader.read_batches(columns):
            self._type_unifier.observe_batch(file_batch)
            batch = file_batch.batch
            n_rows = len(batch)
            file_index = file_indices.get(file_batch.path, 0)
            batch = batch.append_column("", pa.array(np.full(n_rows, file_index, np.int32)))
            batch = batch.append_column("", pa.array(row_counts[file_index] + np.arange(n_rows)))
            row_counts[file_index] += n_rows
            if buffer and (batch.schema != buffer[0].schema or n_buffered_rows >= buffer_rows):
                self._write_segments(pa.Table.from_batches(buffer))
                buffer = []
                n_buffered_rows = 0
            buffer.append(batch)
            n_buffered_rows += n_rows
        self._write_segments(pa.Table.from_batches(buffer))
        file_sizes = [row_counts[index] for index in range(len(file_indices))]
        self._file_row_offsets = np.cumsum([0, *file_sizes])

    def read_chunks(
        self, columns: list[str] | None = None
    ) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Yield each chunk and its dataset row indices, both in dataset order."""
        for segments in self._chunk_segments:
            tables, segment_indices = zip(
                *(self._read_segment(segment, columns) for segment in segments), strict=True
            )
            table = pa.concat_tables(tables)
            del tables
            row_indices = np.concatenate(segment_indices)
            if (np.diff(row_indices) < 0).any():
                table = table.take(row_indices.argsort())
                row_indices = np.sort(row_indices)
            yield table, row_indices

    def _write_segments(self, table: pa.Table) -> None:
        """Assign the rows to random chunks, and append a segment to each chunk of this shard."""
        n_chunks = len(self._chunk_segments)
        n_total_chunks = n_chunks * self._n_shards
        # A shuffled round-robin assignment keeps the chunk sizes within one row of each other.
        chunk_indices = (self._n_assigned_rows + np.arange(len(table))) % n_total_chunks
        np.random.default_rng(self._n_assigned_rows).shuffle(chunk_indices)
        self._n_assigned_rows += len(table)
        order = chunk_indices.argsort(kind="stable")
        edges = chunk_indices[order].searchsorted(np.arange(n_total_chunks + 1))
        table = table.combine_chunks()

        def serialize_rows(chunk: int) -> pa.Buffer | None:
            start, stop = edges[self._shard_index * n_chunks + chunk :][:2]
            if start == stop:
                return None
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema, options=_WRITE_OPTIONS) as writer:
                writer.write_table(table.take(order[start:stop]))
            return sink.getvalue()

        n_cells = table.num_rows * table.num_columns // n_total_chunks
        buffers = map_in_parallel(serialize_rows, range(n_chunks), n_cells)
        for segments, buffer in zip(self._chunk_segments, buffers, strict=True):
            if buffer is not None:
                segments.append(self._file.append(buffer))

    def _read_segment(
        self, segment: Segment, columns: list[str] | None
    ) -> tuple[pa.Table, np.ndarray]:
        """Return the segment's rows, cast to the unified types, and their dataset row indices."""
        names = self._column_names
        column_indices = sorted(map(names.index, columns or names))
        options = pa.ipc.IpcReadOptions(
            included_fields=[*column_indices, len(names), len(names) + 1]
        )
        table = pa.ipc.open_stream(self._file.read(segment), options=options).read_all()
        file_indices, file_row_indices = (column.to_numpy() for column in table.columns[-2:])
        table = self._type_unifier.cast_table(table.select(range(table.num_columns - 2)))
        return table, self._file_row_offsets[file_indices] + file_row_indices
