"""Training rows as integer codes, so that each unique id is formatted and hashed only once."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skctr._data.columns import STRING, Column, concat_columns, to_strings
from skctr._data.fields.base import MultiValuedIds
from skctr._data.multi_valued import merge_repeated_ids, take_rows
from skctr._data.schema import Schema
from skctr._data.table import Table
from skctr._hashing import factorize_keys, find_first_indices, hash_strings, make_salts
from skctr._parallel import map_in_parallel


class LabeledData(NamedTuple):
    table: Table
    y: np.ndarray  # encoded labels
    weights: np.ndarray
    row_indices: np.ndarray  # among all rows of the source
    groups: np.ndarray | None = None  # hashes of the user's groups
    offsets: np.ndarray | None = (
        None  # (n_rows, n_columns), unless y and weights have absorbed them
    )

    def take(self, rows: np.ndarray) -> LabeledData:
        arrays = (None if array is None else array[rows] for array in self[1:])
        return LabeledData._make([self.table.take(rows), *arrays])

    def drop_zero_weights(self) -> LabeledData:
        return self if self.weights.all() else self.take(np.flatnonzero(self.weights))


class UniqueValues(NamedTuple):
    """A field's unique ids and their hashes. The first is always the missing value."""

    strings: pa.Array
    keys: np.ndarray


@dataclass(frozen=True)
class FactorizedData:
    uniques: list[UniqueValues]  # one per id field
    codes: np.ndarray  # (n_id_fields, n_rows) indices into `uniques`
    numbers: np.ndarray  # (n_numbers, n_rows)
    multi_ids: dict[int, MultiValuedIds]  # their values are codes too
    dense: np.ndarray  # (n_rows, n_dense)
    y: np.ndarray
    weights: np.ndarray
    row_indices: np.ndarray
    groups: np.ndarray | None
    offsets: np.ndarray | None
    times: np.ndarray  # the values of the time column or, without one, the row indices

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray) -> FactorizedData:
        """Select ``rows``, which must be sorted and may repeat."""
        if len(rows) == len(self) and np.array_equal(rows, np.arange(len(rows))):
            return self
        return FactorizedData(
            self.uniques,
            self.codes.take(rows, axis=1),
            self.numbers.take(rows, axis=1),
            {field: take_rows(entries, rows) for field, entries in self.multi_ids.items()},
            self.dense[rows],
            self.y[rows],
            self.weights[rows],
            self.row_indices[rows],
            None if self.groups is None else self.groups[rows],
            None if self.offsets is None else self.offsets[rows],
            self.times[rows],
        )

    def scale_weights(self, factor: np.ndarray | float) -> FactorizedData:
        return replace(self, weights=self.weights * factor)

    def mask_first_fragments(self) -> np.ndarray:
        """Mark one fragment of each row. A split divides a row that stands for several samples."""
        return np.diff(self.row_indices, prepend=-1) != 0

    def compact(self) -> FactorizedData:
        """Drop the unique values that no row refers to."""
        uniques, codes, multi_ids = [], np.empty_like(self.codes), {}
        for field, (strings, keys) in enumerate(self.uniques):
            entries = self.multi_ids.get(field)
            is_used = np.zeros(len(keys), bool)
            is_used[0] = is_used[self.codes[field]] = True
            if entries:
                is_used[entries.values] = True
            new_codes = is_used.cumsum(dtype=np.int32) - 1
            uniques.append(UniqueValues(strings.filter(is_used), keys[is_used]))
            codes[field] = new_codes[self.codes[field]]
            if entries:
                multi_ids[field] = entries._replace(values=new_codes[entries.values])
        return replace(self, uniques=uniques, codes=codes, multi_ids=multi_ids)


def factorize(schema: Schema, data: LabeledData) -> FactorizedData:
    n_rows = data.table.n_rows
    ids, numbers, multi_ids, dense = schema.read(data.table)
    codes = np.empty((len(ids), n_rows), np.int32)

    def factorize_field(field: int) -> UniqueValues:
        column, ids[field] = ids[field], None  # frees a converted column as early as possible
        entries = multi_ids.get(field)
        if entries:
            column = concat_columns([to_strings(column), to_strings(entries.values)])
        uniques, column_codes = _factorize_column(column, schema, field)
        if (namespace := schema.missing_value_namespaces[field]) != schema.namespaces[field]:
            uniques.keys[:1] = hash_strings(uniques.strings[:1], make_salts(namespace))[0]
        codes[field] = column_codes[:n_rows]
        if entries:
            entries = entries._replace(values=column_codes[n_rows:])
            is_ordered = schema.id_fields[field].is_ordered
            multi_ids[field] = entries if is_ordered else merge_repeated_ids(entries)
        return uniques

    uniques = list(map_in_parallel(factorize_field, range(len(codes)), n_rows))
    pa.default_memory_pool().release_unused()  # otherwise Arrow holds its hash tables' memory
    return FactorizedData(
        uniques, codes, numbers, multi_ids, dense, *data[1:], times=data.row_indices
    )


def _factorize_column(
    column: Column, schema: Schema, field: int
) -> tuple[UniqueValues, np.ndarray]:
    column, namespace = concat_columns([column]), schema.namespaces[field]
    if pa.types.is_null(column.type):
        column = to_strings(column)
    encoded = pc.dictionary_encode(column, "encode")
    strings = concat_columns([pa.array([""], STRING), schema.format_ids(encoded.dictionary)])
    # Several values, such as NaN and null, can have the same string.
    string_codes, keys = factorize_keys(hash_strings(strings, make_salts(namespace))[0])
    if len(keys) < len(strings):
        strings = strings.take(find_first_indices(string_codes))
    codes = string_codes[1:].astype(np.int32).take(encoded.indices.to_numpy())
    return UniqueValues(strings, keys), codes
