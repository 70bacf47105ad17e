"""Multi-valued id fields, with a list of ids in each cell."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from skctr._data.columns import (
    NUMERIC_FAMILIES,
    Column,
    add_decimal_variants,
    concat_columns,
    format_extension_values,
    get_dtype_family,
    normalize_column,
    restore_values,
    to_strings,
)
from skctr._data.fields.base import ColumnProfile, Field, FieldValues, MultiValuedIds
from skctr._data.table import Table

_UNSUPPORTED_ELEMENT_FAMILIES = ("list", "other")
_FLAT_LIST_HINT = "Pass each cell as a flat list. CSV files cannot store lists; use Parquet."


@dataclass(frozen=True)
class ListField(Field):
    """A mean-pooled embedding bag. The elements are ``multi_ids``, and ``ids`` is all null."""

    element_family: str = ""

    value_description = "lists"
    is_pooled = True
    ids_depend_on_dtype = False

    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        if column.dtype_family != "list":
            return []
        no_elements = pa.nulls(0, column.values.type.value_type)
        element_family = get_dtype_family(format_extension_values(no_elements).type)
        if element_family in _UNSUPPORTED_ELEMENT_FAMILIES:
            return []
        return [cls(column.name, column.index, "list", element_family=element_family)]

    def read(self, table: Table) -> FieldValues:
        column = concat_columns([normalize_column(self.get_raw_column(table))])
        is_list = get_dtype_family(column.type) == "list"
        row_indices = np.arange(len(column))
        if is_list:
            elements = normalize_column(self._format_values(column.flatten()))
            row_indices = row_indices.repeat(pc.list_value_length(column).fill_null(0).to_numpy())
        else:  # each scalar is a one-element list
            elements = column
        if get_dtype_family(elements.type) in _UNSUPPORTED_ELEMENT_FAMILIES:
            self.raise_invalid_value(table, column, 0, _FLAT_LIST_HINT)
        strings = to_strings(elements)
        if not is_list:
            stringified_list_row = pc.index(pc.starts_with(strings, "["), True).as_py()
            if stringified_list_row >= 0:
                self.raise_invalid_value(table, column, stringified_list_row, _FLAT_LIST_HINT)
        is_present = pc.not_equal(strings, "")
        row_indices = row_indices[is_present.to_numpy(zero_copy_only=False)]
        weights = 1 / np.bincount(row_indices)[row_indices]
        multi_ids = MultiValuedIds(row_indices, strings.filter(is_present), weights)
        return FieldValues(pa.nulls(len(column)), multi_ids=multi_ids)

    def get_raw_column(self, table: Table) -> Column:
        return self._format_values(super().get_raw_column(table))

    def _format_values(self, values: Column) -> Column:
        return format_extension_values(values) if self.normalizes_ids else values

    def restore_ids(self, strings: pd.Series, names: list[Any] | None) -> pd.Index:
        return restore_values(strings, self.element_family)

    def get_id_variants(self, strings: pa.Array) -> list[pa.Array]:
        return (
            add_decimal_variants(strings) if self.element_family in NUMERIC_FAMILIES else [strings]
        )
