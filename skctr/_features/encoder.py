"""One ensemble member's mapping from indexed rows to the arrays that its network reads."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from skctr._data.factorization import FactorizedData
from skctr._data.fields.base import MultiValuedIds
from skctr._data.multi_valued import merge_repeated_ids
from skctr._data.schema import Schema
from skctr._features.dynamic_array import DynamicArray
from skctr._features.fold_statistics import StatisticsLookup
from skctr._features.key_index import KeyIndex
from skctr._features.quantile_transform import QuantileTransform, apply_transforms
from skctr._features.rows import EncodedRows, IndexedRows, PackedIds, concat_rows
from skctr._features.target_encoder import TargetEncoder
from skctr._features.vocabulary import Vocabulary
from skctr._parallel import map_in_parallel

# The tables of target statistics. The last exists only with histories. It has the indices of the
# first, but sums the labels of the rows that hold an id in a history, instead of as the candidate.
ID_TABLE, CROSS_TABLE, HISTORY_TABLE = 0, 1, 2
ROUNDING_OFFSET = 0.5001  # just above one half, so that summation order cannot decide a tie
_CHUNK_CELLS = 2**19

type PositionLookup = Callable[[int, np.ndarray, np.ndarray], np.ndarray]
"""Like a ``StatisticsLookup``, but returns the positions of the target encodings."""


def get_chunk_rows(schema: Schema) -> int:
    """Return how many rows to encode at once, which bounds the temporary memory."""
    return max(2048, _CHUNK_CELLS // (len(schema.fields) + schema.n_dense // 8))


def get_entry_table(schema: Schema, field: int) -> int:
    """Return the table with the target statistics of a multi-valued field's entries."""
    return HISTORY_TABLE if field in schema.histories else ID_TABLE


@dataclass(frozen=True, eq=False)
class FeatureEncoder:
    """``schema`` and ``vocabulary`` are shared by all members; the rest belongs to this one."""

    schema: Schema
    vocabulary: Vocabulary
    transforms: list[QuantileTransform]  # one per numeric field
    uses_raw_numbers: bool
    functional_dependencies: list[list[int]]
    target_encoder: TargetEncoder | None
    cross_index: KeyIndex
    statistics: list[DynamicArray]  # (n_keys, n_columns) target statistics, by table

    @property
    def crosses(self) -> list[tuple[int, ...]]:
        return self.target_encoder.crosses if self.target_encoder else []

    @property
    def n_embedded_fields(self) -> int:
        fields = self.schema.id_fields if self.uses_raw_numbers else self.schema.fields
        return len(fields) + len(self.crosses) + len(self.schema.histories)

    @property
    def n_raw_numbers(self) -> int:
        return self.schema.n_numbers if self.uses_raw_numbers else 0

    def with_statistics(self, tables: list[np.ndarray]) -> Self:
        return replace(self, statistics=[DynamicArray(table) for table in tables])

    def count_ids(self, table: int = ID_TABLE) -> np.ndarray:
        """Return the total weight of the rows that hold each id."""
        n_columns = len(self.target_encoder.priors) if self.target_encoder else 1
        zero: Any = np.float32(0)
        return functools.reduce(np.add, self.statistics[table].array.T[:n_columns], zero)

    def count_lookups(self) -> np.ndarray:
        """Return the total weight of the rows that use each embedding, also in a history."""
        counts = self.count_ids()
        return counts + self.count_ids(HISTORY_TABLE) if self.schema.histories else counts

    def compute_positions(self, table: int, indices: np.ndarray | None = None) -> np.ndarray:
        """Return the target encodings of a table's ``indices``, or of all its keys."""
        encoder, statistics = self.target_encoder, self.statistics[table].array
        assert encoder is not None
        statistics = statistics if indices is None else statistics.take(indices, axis=0)
        return encoder.compute_positions(encoder.apply_time_decay(statistics))

    def get_table_indices(self, ids: np.ndarray) -> list[np.ndarray]:
        """Return each row's indices of ids and of crosses, from ``(n_id_fields, n_rows)`` ids."""
        if self.target_encoder is None or not self.crosses:
            return [ids.T]
        keys = self.target_encoder.hash_crosses(self.vocabulary.keys, ids)
        return [ids.T, self.cross_index.get_indices(keys, np.arange(len(keys))[:, None]).T]

    def encode(self, rows: IndexedRows, lookup: PositionLookup | None = None) -> EncodedRows:
        """By default, target encodings use all the statistics, which suits only unseen rows."""
        ids = np.array(rows.ids.T, order="C")
        target_encodings = None
        if self.target_encoder is not None:
            target_encodings = self._encode_targets(rows, lookup or self._look_up_positions)
        return EncodedRows(
            ids,
            apply_transforms(self.transforms, rows.numbers),
            target_encodings,
            rows.dense if self.schema.n_dense else None,
            self._pack_multi_ids(rows.multi_ids, len(ids)) if rows.multi_ids else None,
        )

    def to_position_lookup(self, lookup: StatisticsLookup | None) -> PositionLookup | None:
        encoder = self.target_encoder
        if lookup is None or encoder is None:
            return None
        return lambda *arguments: encoder.compute_positions(lookup(*arguments))

    def encode_training_rows(
        self,
        data: FactorizedData,
        rows: np.ndarray,
        lookup: PositionLookup | None,
        row_offset: int = 0,
    ) -> EncodedRows:
        """Encode ``rows`` of ``data``, whose first row is row ``row_offset`` of ``lookup``."""

        def encode_chunk(item: tuple[np.ndarray, IndexedRows]) -> EncodedRows:
            chunk, indexed = item
            if lookup is None:
                return self.encode(indexed)
            lookup_rows = row_offset + chunk
            return self.encode(
                indexed, lambda table, indices, rows: lookup(table, indices, lookup_rows[rows])
            )

        size = get_chunk_rows(self.schema)
        chunks = [rows[start : start + size] for start in range(0, max(len(rows), 1), size)]
        items = zip(chunks, self.index_rows(data, chunks), strict=True)
        return concat_rows(map_in_parallel(encode_chunk, items, len(rows)), len(rows))

    def index_rows(self, data: FactorizedData, chunks: list[np.ndarray]) -> Iterator[IndexedRows]:
        """Translate the codes of each chunk of row indices to vocabulary indices."""

        def index_uniques(field: int) -> np.ndarray:
            return self.vocabulary.get_indices(data.uniques[field].keys, field)

        index_by_code = list(map_in_parallel(index_uniques, range(len(data.uniques)), len(data)))
        for chunk in map(data.take, chunks):
            ids = np.empty_like(chunk.codes)
            for field, codes in enumerate(chunk.codes):
                index_by_code[field].take(codes, out=ids[field], mode="clip")
            multi_ids = {
                field: entries._replace(values=index_by_code[field][entries.values])
                for field, entries in chunk.multi_ids.items()
            }
            yield IndexedRows(ids, chunk.numbers, multi_ids, chunk.dense)

    def _look_up_positions(self, table: int, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.compute_positions(table, indices)

    def _encode_targets(self, rows: IndexedRows, lookup: PositionLookup) -> np.ndarray:
        """A multi-valued field gets the weighted mean of its entries' positions."""
        all_rows = np.arange(rows.ids.shape[1])
        tables = enumerate(self.get_table_indices(rows.ids))
        positions = np.concatenate([lookup(table, ids, all_rows) for table, ids in tables], axis=1)
        for field, (entry_rows, ids, weights) in rows.multi_ids.items():
            if len(ids) and self.schema.id_fields[field].pools_target_encodings:
                starts = np.flatnonzero(np.diff(entry_rows, prepend=-1))
                table = get_entry_table(self.schema, field)
                weighted = lookup(table, ids[:, None], entry_rows)[:, 0] * weights[:, None]
                means = (
                    np.add.reduceat(weighted, starts) / np.add.reduceat(weights, starts)[:, None]
                )
                positions[entry_rows[starts], field] = means + ROUNDING_OFFSET
        if self.target_encoder and self.target_encoder.leaking_fields:
            # A lookup for several members returns the encodings of each.
            unseen_positions = np.resize(self.target_encoder.unseen_positions, positions.shape[2])
            positions[:, self.target_encoder.leaking_fields] = unseen_positions
        return positions

    def _pack_multi_ids(self, multi_ids: dict[int, MultiValuedIds], n_rows: int) -> PackedIds:
        """Unordered fields are sorted by id, so that a fit does not depend on their list order."""
        fields = self.schema.id_fields
        normalized = {
            field: entries if fields[field].is_ordered else merge_repeated_ids(entries)
            for field, entries in multi_ids.items()
        }
        return PackedIds.pack(normalized, n_rows)
