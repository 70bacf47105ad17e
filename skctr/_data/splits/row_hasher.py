"""Hashing of feature rows, to find duplicates."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from skctr._data.factorization import FactorizedData
from skctr._data.fields.base import Field
from skctr._data.schema import Schema
from skctr._hashing import make_salts, mix_bits
from skctr._parallel import map_in_parallel

_ROW_ID_UNIQUE_FRACTION = 0.9  # a row id has at least this many unique values per row
_BLOCK_ROWS = 2**15  # so that the temporary arrays stay in the cache


@dataclass(frozen=True)
class RowHasher:
    """Compute a uint64 key per row from a subset of the fields."""

    id_fields: tuple[int, ...] = ()
    numeric_fields: tuple[int, ...] = ()  # those that are not also id fields
    vector_slices: tuple[slice, ...] = ()  # of the dense features
    row_id_fields: tuple[int, ...] = ()  # id fields that are excluded as nearly unique
    history_fields: tuple[int, ...] = ()  # id fields whose entries are hashed with their order

    @classmethod
    def for_all_fields(cls, schema: Schema) -> Self:
        vector_slices = tuple(
            columns for field, columns in schema.dense_slices.items() if _is_vector(field, schema)
        )
        return cls(
            id_fields=tuple(range(len(schema.id_fields))),
            numeric_fields=tuple(range(schema.n_numbers - schema.n_numeric_ids)),
            vector_slices=vector_slices,
            history_fields=tuple(schema.histories),
        )

    @classmethod
    def for_fields(cls, schema: Schema, indices: list[int]) -> Self:
        """Hash the fields at ``indices`` of ``schema.fields``."""
        first_id_field = len(schema.fields) - len(schema.id_fields)
        fields = [schema.fields[index] for index in indices]
        return cls(
            id_fields=tuple(index - first_id_field for index in indices if index >= first_id_field),
            numeric_fields=tuple(index for index in indices if index < first_id_field),
            vector_slices=tuple(
                schema.dense_slices[field] for field in fields if _is_vector(field, schema)
            ),
            history_fields=tuple(schema.histories),
        )

    @classmethod
    def without_row_ids(cls, sample: FactorizedData, schema: Schema) -> Self:
        """Exclude row ids and timestamps, in which replicas may differ.

        These are the fields that are nearly unique in ``sample``, except floats and lists.
        """
        hasher = cls.for_all_fields(schema)
        unique_limit = _ROW_ID_UNIQUE_FRACTION * len(sample)
        row_id_fields = tuple(
            field
            for field in hasher.id_fields
            if len(sample.uniques[field].keys) - 1 >= unique_limit and field not in sample.multi_ids
        )
        numeric_fields = tuple(
            field
            for field in hasher.numeric_fields
            if schema.fields[field].dtype_family.startswith("float")
            or len(pd.unique(sample.numbers[field])) < unique_limit
        )
        id_fields = tuple(field for field in hasher.id_fields if field not in row_id_fields)
        return replace(
            hasher, id_fields=id_fields, numeric_fields=numeric_fields, row_id_fields=row_id_fields
        )

    def drop_numeric_fields(self, schema: Schema) -> Self:
        """Return a hasher of only the id fields that have no numeric value."""
        id_fields = tuple(
            field for field in self.id_fields if not schema.id_fields[field].has_number
        )
        return replace(self, id_fields=id_fields, numeric_fields=(), vector_slices=())

    def factorize_fields(self, data: FactorizedData) -> list[np.ndarray]:
        """Return an array of value codes per hashed field, with the id fields first."""
        id_codes = [data.codes[field] for field in self.id_fields if field not in data.multi_ids]
        list_fields = [field for field in self.id_fields if field in data.multi_ids]
        other_values = [
            *(RowHasher(id_fields=(field,))(data) for field in list_fields),
            *(RowHasher(vector_slices=(columns,))(data) for columns in self.vector_slices),
            *(data.numbers[field] for field in self.numeric_fields),
        ]
        other_codes = [pd.factorize(values, use_na_sentinel=False)[0] for values in other_values]
        return id_codes + other_codes

    def __call__(self, data: FactorizedData) -> np.ndarray:
        keys = np.zeros(len(data), np.uint64)
        for field in data.multi_ids.keys() & self.id_fields:
            rows, codes, weights = data.multi_ids[field]
            entry_keys = data.uniques[field].keys[codes]
            if field in self.history_fields:  # which shares its keys with other fields
                entry_keys = mix_bits(entry_keys + weights.view(np.uint64) + make_salts(field))
            np.add.at(keys, rows, entry_keys)
        salts = make_salts(np.array(self.numeric_fields))

        def hash_block(start: int) -> None:
            rows = slice(start, start + _BLOCK_ROWS)
            block = keys[rows]
            for field in self.id_fields:
                block += data.uniques[field].keys.take(data.codes[field, rows])
            for field, salt in zip(self.numeric_fields, salts, strict=True):
                values = data.numbers[field, rows] + 0.0  # gives -0.0 the bit pattern of 0.0
                values[np.isnan(values)] = np.nan  # and all NaNs one bit pattern
                block += mix_bits(values.view(np.uint64) + salt)
            for columns in self.vector_slices:
                bits = data.dense[rows, columns].view(np.uint32)
                factors = make_salts(np.arange(columns.start, columns.stop)).astype(np.uint32) | 1
                block += mix_bits(np.einsum("rc,c->r", bits, factors).astype(np.uint64))
            mix_bits(block)

        list(map_in_parallel(hash_block, range(0, len(data), _BLOCK_ROWS), _BLOCK_ROWS))
        return keys


def _is_vector(field: Field, schema: Schema) -> bool:
    """The dense features of a text or a history are derived, so only its ids are hashed."""
    return bool(field.n_dense) and not field.is_pooled and field not in schema.text_fields
