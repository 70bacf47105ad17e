"""Groups of one-hot columns, each read as a single categorical field."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from skctr._data.columns import restore_values
from skctr._data.fields.base import Field, FieldValues, MultiValuedIds
from skctr._data.table import Table


@dataclass(frozen=True)
class OneHotField(Field):
    """``width`` adjacent 0/1 columns.

    A row's id is the offset of its first nonzero column. Further nonzero columns are ``multi_ids``
    of weight 1.
    """

    width: int = 1

    ids_depend_on_dtype = False

    @classmethod
    def detect_groups(cls, table: Table, excluded_columns: list[int]) -> list[Self]:
        """Return a field for each group of two or more adjacent, mutually exclusive 0/1 columns."""
        is_binary = table.find_binary_columns()
        is_binary[excluded_columns] = False
        binary_ranges = np.flatnonzero(np.diff(is_binary, prepend=False, append=False))
        fields = []
        for range_start, range_stop in binary_ranges.reshape(-1, 2).tolist():
            if range_stop - range_start < 2:
                continue
            for start, stop in _find_exclusive_groups(table, range_start, range_stop):
                name = f"{table.get_column_name(start)}..{table.get_column_name(stop - 1)}"
                fields.append(cls(name, start, "one-hot", width=stop - start))
        return fields

    def read(self, table: Table) -> FieldValues:
        indicators = table.get_indicator_matrix(self.column_index, self.column_index + self.width)
        nonzero_counts = np.diff(indicators.indptr)
        # The padding keeps the index in bounds for trailing all-zero rows.
        first_columns = np.pad(indicators.indices, (0, 1))[indicators.indptr[:-1]]
        extra_columns = indicators.indices[_mask_non_first_entries(indicators)]
        extra_rows = np.arange(table.n_rows).repeat(np.maximum(nonzero_counts - 1, 0))
        multi_ids = MultiValuedIds(extra_rows, pa.array(extra_columns), np.ones(len(extra_rows)))
        return FieldValues(pa.array(first_columns, mask=nonzero_counts == 0), multi_ids=multi_ids)

    @property
    def n_columns(self) -> int:
        return self.width

    def restore_ids(self, strings: pd.Series, names: list[Any] | None) -> pd.Index:
        if names is None:
            return restore_values(strings, "integer")
        return pd.Index(
            strings.map(lambda offset: names[self.column_index + int(offset)], na_action="ignore")
        )


def _find_exclusive_groups(table: Table, start: int, stop: int) -> list[tuple[int, int]]:
    """Greedily split the 0/1 columns ``start:stop`` into mutually exclusive groups.

    Return the ``(start, stop)`` of each group that has at least two columns.
    """
    indicators = table.get_indicator_matrix(start, stop)
    entries = np.flatnonzero(_mask_non_first_entries(indicators))
    # For each column, the nearest preceding column that is nonzero in the same row, or -1.
    nearest_conflicts = np.full(stop - start, -1)
    preceding_columns = indicators.indices[entries - 1].astype(nearest_conflicts.dtype)
    np.maximum.at(nearest_conflicts, indicators.indices[entries], preceding_columns)
    boundaries = [0]
    for column, conflict in enumerate(nearest_conflicts.tolist()):
        if conflict >= boundaries[-1]:
            boundaries.append(column)
    boundaries.append(stop - start)
    return [
        (start + left, start + right) for left, right in pairwise(boundaries) if right - left > 1
    ]


def _mask_non_first_entries(matrix: sparse.csr_array) -> np.ndarray:
    """Return a mask, shape ``(nnz,)``, that is False for the first stored entry of each row."""
    mask = np.ones(matrix.nnz + 1, bool)
    mask[matrix.indptr] = False
    return mask[:-1]
