"""Uniform access to data frames, arrays and sparse matrices as Arrow columns."""

import re
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse
from sklearn.utils import check_array

from skctr._data.columns import Column, concat_columns, get_dtype_family, to_arrow_column
from skctr._data.records import convert_records, is_records, list_keys

_INDICATOR_FAMILIES = ("boolean", "integer", "float32", "float64")
_POLARS_ONLY_DTYPE_PATTERN = re.compile("Object|Int128")
_BINARY_PRECHECK_ROWS = 64  # rules out most non-binary columns without a full scan


class Table:
    """A pandas, polars or Arrow table, records, an array or a sparse matrix, converted lazily.

    ``column_names`` is None for sparse matrices, and for arrays unless it is passed. ``row_offset``
    is the index of the first row in the table that this one was sliced from, for error messages.
    """

    def __init__(self, X: Any, row_offset: int = 0, column_names: list[Any] | None = None) -> None:
        self.row_offset = row_offset
        self.column_names = column_names
        self.parsed_columns: dict[int, Column] = {}  # a cache for the fields that share a column
        if is_records(X):
            X = convert_records(X, list_keys(X))
        if isinstance(X, pd.DataFrame):
            self.container = "frame"
            self.column_names = X.columns.tolist()
        elif column_names is not None and isinstance(X, np.ndarray):
            self.container = "array"  # of read_records, which needs no validation
        elif type(X).__name__ == "LazyFrame":
            # Collecting it here could return its rows in another order than that of y.
            raise TypeError("Expected a table, but got a LazyFrame. Call .collect() on it first.")
        elif _is_arrow_compatible_table(X):
            X = _convert_polars_frame(X) if hasattr(X, "get_columns") else pa.table(X)
            self.container = "frame"
            self.column_names = X.column_names
        elif sparse.issparse(X):
            self.container = "sparse matrix"
            X = check_array(X, accept_sparse="csr", ensure_all_finite=False)
        else:
            self.container = "array"
            if isinstance(X, list | tuple):  # numpy would coerce mixed-type rows to strings
                X = np.array(X, dtype=object)
            X = check_array(X, dtype=None, ensure_all_finite=False)
        self.data = X
        self.n_rows, self.n_columns = X.shape
        if not self.n_rows or not self.n_columns:
            check_array(np.empty(X.shape))  # raises scikit-learn's standard error

    def __str__(self) -> str:
        names = "" if self.column_names is None else f" {self.column_names[:20]}"
        return f"one {self.container} of {self.n_columns} columns{names}"

    def get_column_name(self, index: int) -> Any:
        return f"x{index}" if self.column_names is None else self.column_names[index]

    def get_column_index(self, column: Any, parameter: str, prefer_index: bool = False) -> int:
        """Resolve a column name or a possibly negative index that was passed in ``parameter``.

        An integer that is also a column name is treated as a name, unless ``prefer_index``.
        """
        names = self.column_names or []
        is_integer = isinstance(column, int | np.integer)
        if column in names and not (is_integer and prefer_index):
            return names.index(column)
        if not is_integer or not -self.n_columns <= column < self.n_columns:
            raise ValueError(
                f"{parameter} contains {column!r}, which is not a column of X. Pass column names "
                f"of a data frame, or column indices below {self.n_columns}."
            )
        return int(column) % self.n_columns

    def validate_unique_names(self) -> None:
        for name, count in Counter(self.column_names or []).items():
            if count > 1:
                raise ValueError(f"X has {count} columns named {name!r}. Rename or drop them.")

    def get_column(self, index: int, unpacks_cells: bool = True) -> Column:
        if isinstance(self.data, pa.Table):
            return self.data.column(index)
        return to_arrow_column(self._get_array(index), self.get_column_name(index), unpacks_cells)

    def concat_columns(self, indices: list[int]) -> Column | None:
        """Return the columns one after the other, or None unless they have one plain type."""
        if self.container == "array":
            return _convert_array(self.data.T[indices].ravel())
        if isinstance(self.data, pa.Table):
            columns = [self.data.column(index) for index in indices]
        else:
            arrays = [self._get_array(index) for index in indices]
            if all(isinstance(array, np.ndarray) for array in arrays):
                has_one_dtype = len({array.dtype for array in arrays}) == 1
                return _convert_array(np.concatenate(arrays)) if has_one_dtype else None
            if not all(isinstance(array, pd.arrays.ArrowExtensionArray) for array in arrays):
                return None
            columns = [array.__arrow_array__() for array in arrays]
        try:
            return None if pa.types.is_dictionary(columns[0].type) else concat_columns(columns)
        except pa.ArrowInvalid:  # the types differ, which is slower to test beforehand
            return None

    def find_binary_columns(self) -> np.ndarray:
        """Return a mask, shape ``(n_columns,)``, of the columns that contain only 0 and 1."""
        X = self.data
        if self.container == "sparse matrix":
            non_binary_columns = X.indices[(X.data != 0) & (X.data != 1)]
            return np.bincount(non_binary_columns, minlength=self.n_columns) == 0
        if self._is_numeric_array:
            return ((X == 0) | (X == 1)).all(axis=0)
        head = self.slice(0, _BINARY_PRECHECK_ROWS)
        return np.array([head._is_binary(j) and self._is_binary(j) for j in range(self.n_columns)])

    def get_indicator_matrix(self, start: int, stop: int) -> sparse.csr_array:
        """Return ``X[:, start:stop] > 0`` with sorted indices. Missing values are False."""
        if self.container == "sparse matrix":
            indicators = self._csc_matrix[:, start:stop] > 0
        elif self._is_numeric_array:
            indicators = self.data[:, start:stop] > 0
        else:
            rows = [np.flatnonzero(self._read_indicator(j) > 0) for j in range(start, stop)]
            indptr = np.cumsum([0, *map(len, rows)])
            indicators = sparse.csc_array(
                (np.ones(indptr[-1], bool), np.concatenate(rows), indptr),
                shape=(self.n_rows, stop - start),
            )
        return sparse.csr_array(indicators).sorted_indices()

    def slice(self, start: int, stop: int) -> Table:
        if start == 0 and stop >= self.n_rows:
            return self
        row_indexer = self.data.iloc if isinstance(self.data, pd.DataFrame) else self.data
        return Table(row_indexer[start:stop], self.row_offset + start, self.column_names)

    def take(self, rows: np.ndarray) -> Table:
        if isinstance(self.data, pa.Table):
            columns = [cast_string_view(column).take(rows) for column in self.data.columns]
            return Table(pa.table(columns, self.column_names))
        if isinstance(self.data, pd.DataFrame):
            return Table(self.data.take(rows))
        return Table(self.data[rows])

    def to_pandas(self) -> pd.DataFrame:
        """Convert a frame or an array losslessly."""
        if isinstance(self.data, pa.Table):
            return self.data.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
        return pd.DataFrame(self.data)

    def equals_at_rows(self, index: int, rows: np.ndarray) -> bool:
        """Whether a column has the same value in each row ``i`` as in row ``rows[i]``."""
        column = cast_string_view(self.get_column(index))
        if pa.types.is_floating(column.type):  # in Arrow, NaN differs from itself
            values = column.to_numpy(zero_copy_only=False)
            return np.array_equal(values, values[rows], equal_nan=True)
        return bool(column.equals(column.take(rows)))

    def _get_array(self, index: int) -> Any:
        if isinstance(self.data, pd.DataFrame):
            return _get_pandas_column(self.data, index)
        if self.container == "array":
            return self.data[:, index]
        return self._csc_matrix[:, [index]].toarray().ravel()

    @cached_property
    def _csc_matrix(self) -> sparse.csc_array:
        return sparse.csc_array(self.data)

    @property
    def _is_numeric_array(self) -> bool:
        return self.container == "array" and self.data.dtype.kind in "biuf"

    def _is_binary(self, index: int) -> bool:
        dtype = self.get_column(index).type
        if pa.types.is_dictionary(dtype) or get_dtype_family(dtype) not in _INDICATOR_FAMILIES:
            return False
        values = self._read_indicator(index)
        return bool(((values == 0) | (values == 1)).all())

    def _read_indicator(self, index: int) -> np.ndarray:
        """Return a 0/1 column as ``float32``, with NaN for missing values."""
        try:
            column = self.get_column(index).cast(pa.float32(), safe=False)
            return column.to_numpy(zero_copy_only=False)
        except pa.ArrowException as error:
            raise ValueError(
                f"Column {self.get_column_name(index)!r} held 0 and 1 during fit, but now cannot "
                f"be cast to float ({error}). Convert it to a numeric dtype first."
            ) from None


def count_rows(X: Any) -> int:
    """Return the number of rows, which may be 0. Raise as ``Table`` does if ``X`` has no shape."""
    shape = (len(X),) if isinstance(X, list | tuple) else np.shape(X)
    return shape[0] if shape else Table(X).n_rows


def make_empty_table(names: list[Any] | None, n_columns: int) -> Any:
    """Return a zero-row frame or array, for scikit-learn's feature name and count validation."""
    empty = np.empty((0, n_columns))
    return empty if names is None else pd.DataFrame(empty, columns=names)


def _is_arrow_compatible_table(X: Any) -> bool:
    """Whether ``X`` exports an Arrow stream and is not a one-dimensional series."""
    return hasattr(X, "__arrow_c_stream__") and (not hasattr(X, "shape") or len(X.shape) == 2)


def _convert_polars_frame(frame: Any) -> pa.Table:
    """Convert the dtypes that Arrow lacks, also when nested, through Python objects."""
    converted_columns = {
        name: to_arrow_column(np.fromiter(frame[name].to_list(), object), name)
        for name, dtype in zip(frame.columns, frame.dtypes, strict=True)
        if _POLARS_ONLY_DTYPE_PATTERN.search(str(dtype if dtype.is_nested() else type(dtype)))
    }
    if not converted_columns:
        return frame.to_arrow()
    table = frame.drop(list(converted_columns)).to_arrow()
    columns = dict(zip(table.column_names, table.columns, strict=True)) | converted_columns
    return pa.table({name: columns[name] for name in frame.columns})


def _convert_array(values: np.ndarray) -> Column | None:
    """Return None where Arrow infers no type, as for mixed strings and numbers."""
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError, TypeError, ValueError:
        return None


def _get_pandas_column_via_iloc(frame: pd.DataFrame, index: int) -> Any:
    series = frame.iloc[:, index]
    return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array


# The private pandas method skips building a Series per column, which would add over 50% to the
# latency of a single-row prediction.
_get_pandas_column = getattr(pd.DataFrame, "_get_column_array", _get_pandas_column_via_iloc)


def cast_string_view(column: Column) -> Column:
    """Cast ``string_view`` to ``large_string``, because Arrow has no ``take`` kernel for it."""
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column
