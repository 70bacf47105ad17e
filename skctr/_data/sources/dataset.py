"""The row source of an Arrow dataset, which is read one chunk at a time."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from skctr._data.columns import concat_columns, normalize_column
from skctr._data.factorization import LabeledData
from skctr._data.sources.base import Chunks
from skctr._data.sources.chunk_cache import ChunkCache
from skctr._data.sources.dataset_reader import DatasetReader
from skctr._data.sources.segment_file import SegmentFile
from skctr._data.sources.shuffle import ShuffledChunks
from skctr._data.splits.groups import hash_groups
from skctr._data.table import Table
from skctr._distributed import ProcessGroup
from skctr._objectives.errors import RowError
from skctr._objectives.label_encoder import LabelEncoder, WeightedLabels
from skctr._objectives.losses import Loss
from skctr._objectives.objective import Objective, make_label_encoder
from skctr._objectives.offsets import absorb_offsets, read_offsets, validate_offset_columns
from skctr._objectives.sample_weights import read_weights, validate_nonzero_weights

CHUNK_CELLS = 2**24
MAX_VALIDATION_ROWS = 200_000
_CELL_BYTES = 16  # a longer string or vector counts as several cells
_OVERHEAD_CELLS = 12  # per row, for its label, weight, fold and indices


class ColumnRoles(NamedTuple):
    """The names of the columns that ``fit_dataset`` gives a role other than that of a feature."""

    labels: list[str]
    weight: str | None
    groups: str | None
    offsets: list[str]

    @property
    def target_columns(self) -> list[str]:
        """The columns that only the loss reads."""
        weight = [] if self.weight is None else [self.weight]
        return list(dict.fromkeys([*self.labels, *weight, *self.offsets]))


class DatasetSource:
    """Shuffles the dataset into chunks once, so that a row has the same fold in every pass.

    If ``is_shared``, all ranks have the same dataset and divide it. Otherwise each has one shard.
    """

    validation_set_name = "the validation dataset"

    def __init__(
        self,
        reader: DatasetReader,
        validation_reader: DatasetReader | None,
        roles: ColumnRoles,
        loss: Loss,
        group: ProcessGroup,
        is_shared: bool,
        validates_by_group: bool = False,
    ) -> None:
        self._roles, self._loss, self._group = roles, loss, group
        self.has_offsets = bool(roles.offsets)
        self._categorical_columns = reader.categorical_columns
        reader.validate_columns(roles.target_columns)  # before any pass over the files
        excluded = {*roles.target_columns, *reader.find_auxiliary_columns()}
        self._features = [name for name in reader.column_names if name not in excluded]
        validation_columns = columns = self._features + roles.target_columns
        if roles.groups and roles.groups not in columns:
            columns = [*columns, roles.groups]
        reader.validate_columns(columns)
        self._validates_by_group = validates_by_group
        validation_columns = columns if validates_by_group else validation_columns
        if validation_reader:
            validation_reader.validate_columns(validation_columns)
        if any(names != self._features for names in group.gather(self._features)):
            raise ValueError("The ranks' datasets have different columns. Give all the same.")

        n_dataset_rows = self._count_rows(reader)
        n_shards = group.size if is_shared else 1
        shard_sizes = group.gather(n_dataset_rows // n_shards)
        self.n_rows = n_dataset_rows if is_shared else sum(shard_sizes)
        self.max_validation_fraction = MAX_VALIDATION_ROWS / self.n_rows
        self._row_index_scale = self.n_rows / n_dataset_rows  # all shards span the same indices
        row_cells = max(group.gather(self._count_row_cells(reader))) + _OVERHEAD_CELLS
        self._chunk_rows = max(1, CHUNK_CELLS // row_cells)
        self.n_chunks = -(-max(shard_sizes) // self._chunk_rows)
        if min(shard_sizes) < max(1, self.n_chunks):
            raise ValueError(
                f"A rank has only {min(shard_sizes)} rows. Use fewer ranks, or more rows."
            )

        self._chunks = ShuffledChunks(self.n_chunks, group.rank % n_shards, n_shards)
        self._chunks.partition(reader, columns, self._chunk_rows)
        self.label_encoder = self._fit_label_encoder(make_label_encoder(loss, len(roles.labels)))
        self.validation_set = None
        if validation_reader:
            self.validation_set = self._read_validation_set(validation_reader, validation_columns)
        self._cache_file = SegmentFile()

    def close(self) -> None:
        self._chunks.close()
        self._cache_file.close()

    def cache_chunks[T](self, values: Iterator[T]) -> Chunks[T]:
        if self.n_chunks == 1:
            return Chunks(1, lambda: values)
        cache = ChunkCache(self._cache_file, values, self.n_chunks)
        return Chunks(self.n_chunks, lambda: cache)

    def read_chunks(self) -> Iterator[LabeledData]:
        for chunk_index, (table, row_indices) in enumerate(self._chunks.read_chunks()):
            # Only the first chunk is used to infer the schema, so only it needs category dtypes.
            data = self._to_labeled_data(table, row_indices, restores_categories=chunk_index == 0)
            data = data._replace(
                row_indices=row_indices * self._row_index_scale, groups=self._read_groups(table)
            )
            del table
            yield data

    def _read_groups(self, table: pa.Table) -> np.ndarray | None:
        name = self._roles.groups
        return hash_groups(table[name], f"Column {name!r}") if name else None

    def _count_rows(self, reader: DatasetReader) -> int:
        n_rows = reader.count_rows(self._roles.labels[0])
        if not n_rows:
            raise ValueError(f"The {reader.name} has no rows. Check its path and its filter.")
        return n_rows

    def _count_row_cells(self, reader: DatasetReader) -> int:
        batch = next(part.batch for part in reader.read_batches(self._features) if len(part.batch))
        row_bytes = (normalize_column(column).nbytes // len(batch) for column in batch.columns)
        return sum(max(1, n_bytes // _CELL_BYTES) for n_bytes in row_bytes)

    def _fit_label_encoder(self, encoder: LabelEncoder) -> LabelEncoder:
        summaries: list[WeightedLabels] = []
        for table, row_indices in self._chunks.read_chunks(self._roles.target_columns):
            labels, weights, _ = self._read_targets(encoder, table, row_indices)
            chunk = labels[weights > 0], weights[weights > 0]
            summaries = [encoder.summarize([*summaries, chunk])]
        labels, weights = encoder.summarize(self._group.gather(summaries[0]))
        validate_nonzero_weights(weights)
        return encoder.fit(labels, weights, np.inf if self._roles.weight else self.n_rows)

    def _read_validation_set(self, reader: DatasetReader, columns: list[str]) -> LabeledData:
        """Return this rank's part of a random sample of at most ``MAX_VALIDATION_ROWS`` rows."""
        n_shards = -(-self._count_rows(reader) // MAX_VALIDATION_ROWS)
        with closing(ShuffledChunks(1, 0, n_shards)) as sample:
            sample.partition(reader, columns, self._chunk_rows)
            table, row_indices = next(sample.read_chunks())
            data = self._to_labeled_data(table, row_indices, restores_categories=False)
        if self._validates_by_group:
            data = data._replace(groups=self._read_groups(table))
        validate_nonzero_weights(data.weights)
        data = data.drop_zero_weights()
        first_row = min(self._group.rank, len(data.y) - 1)
        return data.take(np.arange(first_row, len(data.y), self._group.size))

    def _to_labeled_data(
        self, table: pa.Table, row_indices: np.ndarray, restores_categories: bool
    ) -> LabeledData:
        encoder = self.label_encoder
        labels, weights, offsets = self._read_targets(encoder, table, row_indices)
        validate_offset_columns(offsets, encoder.n_outputs, Objective(self._loss, encoder).link)
        encoded = encoder.encode(labels[weights > 0], ", ".join(self._roles.labels))
        y = np.zeros((len(labels), *encoded.shape[1:]), encoded.dtype)
        y[weights > 0] = encoded
        columns = {name: table[name] for name in self._features}
        for name in self._categorical_columns & set(columns) if restores_categories else ():
            if table[name].null_count < len(table):
                columns[name] = concat_columns([table[name]]).dictionary_encode()
        return LabeledData(Table(pa.table(columns)), y, weights, row_indices, offsets=offsets)

    def _read_targets(
        self, encoder: LabelEncoder, table: pa.Table, row_indices: np.ndarray
    ) -> tuple[Any, np.ndarray, np.ndarray | None]:
        """Return the labels, the weights and the offsets."""
        label_names, weight_name, _, offset_names = self._roles
        columns = {
            name: normalize_column(table[name]).to_numpy(False)
            for name in self._roles.target_columns
        }
        y, description = columns[label_names[0]], f"The label column {label_names[0]!r}"
        if len(label_names) > 1:
            y, description = pd.DataFrame(columns)[label_names], "the labels"
        try:
            weights = weight_name and columns[weight_name]
            weights = read_weights(weights, len(table), f"Column {weight_name!r}")
            offset = pd.DataFrame(columns)[offset_names] if offset_names else None
            offsets = read_offsets(offset, self._loss, weights, f"The offset {offset_names}")
            labels, weights = encoder.read_weighted(y, weights, description)
            return absorb_offsets(self._loss, labels, weights, offsets)
        except RowError as error:
            raise error.with_row_index(int(row_indices[error.row_index])) from None
