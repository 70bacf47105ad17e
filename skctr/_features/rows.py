"""The two representations of rows between a table and a network."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from skctr._data.fields.base import MultiValuedIds
from skctr._data.multi_valued import take_rows


class IndexedRows(NamedTuple):
    """Rows whose ids are vocabulary indices. All ensemble members can share them."""

    ids: np.ndarray  # (n_id_fields, n_rows)
    numbers: np.ndarray  # (n_numbers, n_rows)
    multi_ids: dict[int, MultiValuedIds]  # by id field
    dense: np.ndarray  # (n_rows, n_dense)

    def take(self, rows: np.ndarray) -> IndexedRows:
        multi_ids = {field: take_rows(entries, rows) for field, entries in self.multi_ids.items()}
        return IndexedRows(self.ids[:, rows], self.numbers[:, rows], multi_ids, self.dense[rows])


class PackedIds(NamedTuple):
    """The entries of all multi-valued fields, sorted by row, then by field, then in list order."""

    row_offsets: np.ndarray  # (n_rows + 1,)
    fields: np.ndarray
    ids: np.ndarray
    weights: np.ndarray

    @classmethod
    def pack(cls, multi_ids: dict[int, MultiValuedIds], n_rows: int) -> Self:
        lengths = [len(entries.values) for entries in multi_ids.values()]
        fields = np.array(list(multi_ids), np.int16).repeat(lengths)
        rows, ids, weights = map(np.concatenate, zip(*multi_ids.values(), strict=True))
        order = rows.argsort(kind="stable")
        row_offsets = np.append(0, np.bincount(rows, minlength=n_rows).cumsum())
        return cls(row_offsets, fields[order], ids[order], weights[order].astype(np.float32))


class EncodedRows(NamedTuple):
    """Rows as one member's network reads them."""

    ids: np.ndarray  # (n_rows, n_id_fields) vocabulary indices
    numbers: np.ndarray  # (n_rows, n_numbers) positions among the knots, or standardized values
    target_encodings: np.ndarray | None  # (n_rows, n_id_fields + n_crosses, n_encodings) bytes
    dense: np.ndarray | None  # (n_rows, n_dense)
    multi_ids: PackedIds | None


def concat_rows(chunks: Iterable[EncodedRows], n_rows: int) -> EncodedRows:
    """Concatenate chunks of ``n_rows`` in total. Each can be freed once it has been copied."""
    arrays: list[Any] = []
    entries, lengths = [], np.zeros(n_rows, np.int64)
    start = 0
    for chunk in chunks:
        if len(chunk.ids) == n_rows:
            return chunk
        rows = slice(start, start + len(chunk.ids))
        arrays = arrays or [_allocate_like(array, n_rows) for array in chunk[:-1]]
        for destination, source in zip(arrays, chunk[:-1], strict=True):
            if destination is not None:
                destination[rows] = source
        if chunk.multi_ids:
            lengths[rows] = np.diff(chunk.multi_ids.row_offsets)
            entries.append(chunk.multi_ids[1:])
        start = rows.stop
    multi_ids = None
    if entries:
        columns = map(np.concatenate, zip(*entries, strict=True))
        multi_ids = PackedIds(np.append(0, lengths.cumsum()), *columns)
    return EncodedRows._make([*arrays, multi_ids])


def _allocate_like(array: np.ndarray | None, n_rows: int) -> np.ndarray | None:
    return None if array is None else np.empty((n_rows, *array.shape[1:]), array.dtype)
