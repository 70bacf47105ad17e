"""The fields of a table, in the order in which the network receives them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from skctr._data.columns import Column, compose_unicode, to_strings
from skctr._data.fields.base import Field, MultiValuedIds
from skctr._data.fields.histories import HistoryField, compute_match_features
from skctr._data.fields.text import TextField
from skctr._data.table import Table


class TableValues(NamedTuple):
    """The values of every field of a table."""

    ids: list[Column]  # one column per id field
    numbers: np.ndarray  # (n_numbers, n_rows)
    multi_ids: dict[int, MultiValuedIds]  # by index among the id fields
    dense: np.ndarray  # (n_rows, n_dense)


class Schema:
    """Orders the fields: those with only a number, with a number and an id, and with only an id.

    ``column_names`` is None for a table without names.
    """

    def __init__(self, fields: Iterable[Field], column_names: list[Any] | None) -> None:
        self.fields = sorted(fields, key=lambda field: (field.has_id, not field.has_number))
        self.column_names = column_names
        self.id_fields = [field for field in self.fields if field.has_id]
        self.numeric_fields = [field for field in self.fields if field.has_number]
        self.text_fields = [field for field in self.fields if isinstance(field, TextField)]
        # The primary field of each column, or group of one-hot columns, in the table's order.
        self.column_fields = sorted(
            (field for field in self.fields if not field.is_derived),
            key=lambda field: field.column_index,
        )
        self.n_columns = sum(field.n_columns for field in self.column_fields)
        self.n_numbers = len(self.numeric_fields)
        self.n_numeric_ids = sum(field.has_id for field in self.numeric_fields)
        self.monotonic_directions = {
            index: field.monotonic_direction
            for index, field in enumerate(self.fields)
            if field.monotonic_direction
        }
        self.dense_slices: dict[Field, slice] = {}
        self.n_dense = 0
        for field in self.fields:
            if field.n_dense:
                self.dense_slices[field] = slice(self.n_dense, self.n_dense + field.n_dense)
                self.n_dense += field.n_dense
        self._normalizes_ids = all(field.normalizes_ids for field in self.fields)
        self.namespaces = _assign_namespaces(self.id_fields)
        self.histories = {  # from each history to its candidate, as indices among the id fields
            index: int(self.namespaces[index])
            for index, field in enumerate(self.id_fields)
            if isinstance(field, HistoryField)
        }
        # A pooled field's constant id stays in the field's own namespace. In a shared one, it would
        # add every row to the entry of the other column's missing value.
        self.missing_value_namespaces = self.namespaces.copy()
        pooled = [index for index, field in enumerate(self.id_fields) if field.is_pooled]
        self.missing_value_namespaces[pooled] = pooled

    def format_ids(self, ids: Column) -> pa.Array:
        """Return the strings by which the vocabulary identifies a field's ``ids``."""
        return compose_unicode(to_strings(ids)) if self._normalizes_ids else to_strings(ids)

    def read(self, table: Table, indices: list[int] | None = None) -> TableValues:
        """The dense features of text fields are left at 0, for their n-gram models to fill.

        With the ascending ``indices`` of some fields, the others have no ids and unset numbers.
        """
        numbers = np.empty((self.n_numbers, table.n_rows))
        dense = np.zeros((table.n_rows, self.n_dense), np.float32)
        ids: dict[int, Column] = {}
        multi_ids, first_id_field = {}, len(self.fields) - len(self.id_fields)
        for index in range(len(self.fields)) if indices is None else indices:
            field = self.fields[index]
            values = field.read(table)
            if values.multi_ids is not None and len(values.multi_ids.row_indices):
                multi_ids[index - first_id_field] = values.multi_ids
            if values.dense is not None:
                dense[:, self.dense_slices[field]] = values.dense
            if field.has_number:
                numbers[index] = values.numbers
            if field.has_id:
                ids[index - first_id_field] = values.ids
        for history in self.histories.keys() & multi_ids.keys():
            features = compute_match_features(multi_ids[history], ids[self.histories[history]])
            dense[:, self.dense_slices[self.id_fields[history]]] = features
        return TableValues(list(ids.values()), numbers, multi_ids, dense)


def _assign_namespaces(id_fields: list[Field]) -> np.ndarray:
    """Return each id field's namespace: its own index, or that of the field whose ids it shares."""
    index_by_column = {
        field.column_index: index
        for index, field in enumerate(id_fields)
        if not field.is_derived and field.namespace_column is None
    }
    namespaces = np.arange(len(id_fields))
    for index, field in enumerate(id_fields):
        if field.namespace_column is None:
            continue
        if field.namespace_column not in index_by_column:
            raise ValueError(
                f"Column {field.name!r} shares the ids of column {field.namespace_column}, which "
                "has no ids of its own. Pass that column in categorical_features."
            )
        namespaces[index] = index_by_column[field.namespace_column]
    return namespaces
