"""Dense vector fields: a fixed-length numeric list per cell, such as a pretrained embedding."""

import math
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skctr._data.columns import (
    NUMERIC_FAMILIES,
    Column,
    concat_columns,
    get_dtype_family,
    normalize_column,
    to_strings,
)
from skctr._data.fields.base import (
    MIN_CARDINALITY_TO_RAISE,
    ColumnProfile,
    Field,
    FieldValues,
    find_first_non_null,
    match_pattern,
)
from skctr._data.table import Table

MAX_VECTOR_LENGTH = 4096
MAX_Z_SCORE = 8.0  # standardized values are clipped to this many standard deviations
_MAX_SAMPLE_ROWS = 2048  # for estimating the means and scales
_MIN_ROWS_PER_DIMENSION_SCALING = 30  # with fewer rows, all dimensions have one scale
_BLOCK_ELEMENTS = 2**18  # standardized at a time, to bound the float64 temporaries
_STRINGIFIED_VECTOR_PATTERN = r"^\w*[\[({]+\s*(-?\d*\.\d*(e[+-]?\d+)?[,\s]+){2}"  # "[0.1, -0.2, "
_NUMERIC_LIST_HINT = (
    "Pass each cell as a list of numbers. CSV files cannot store lists; use Parquet."
)


@dataclass(frozen=True)
class VectorField(Field):
    """A vector, standardized per dimension. The id indicates only whether it is present."""

    means: list[float] = field(default_factory=list, hash=False)
    scales: list[float] = field(default_factory=list, hash=False)

    value_description = "vectors"
    ids_depend_on_dtype = False
    has_user_ids = False

    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        """Accept equal-length float lists, and fixed-size lists of any numeric type."""
        if column.is_categorical:
            return []
        if column.compute_match_fraction(_STRINGIFIED_VECTOR_PATTERN) > 0.5:
            is_stringified = match_pattern(column.values, _STRINGIFIED_VECTOR_PATTERN)
            column.raise_ambiguous_type(
                "vectors stored as strings", is_stringified, _NUMERIC_LIST_HINT
            )
        if column.dtype_family != "list":
            return []
        lists = concat_columns([column.values])
        lengths = _get_list_lengths(lists)
        if not _has_numeric_elements(lists):
            if _are_unique_decimal_strings(lists.flatten()[:_MAX_SAMPLE_ROWS]):
                hint = "Convert the elements to float, or add the column to categorical_features."
                column.raise_ambiguous_type("vectors of strings or mixed types", lengths > 0, hint)
            return []
        has_floats = pa.types.is_floating(normalize_column(lists.flatten()).type)
        if not lengths.any() or not (has_floats or pa.types.is_fixed_size_list(lists.type)):
            return []

        present_rows = np.flatnonzero(lengths)
        width = np.bincount(lengths[present_rows]).argmax()  # the most common length
        stride = math.ceil(len(present_rows) / _MAX_SAMPLE_ROWS)
        sample = _flatten_numbers(lists.take(present_rows[::stride])).astype(np.float64)
        has_wrong_length = (lengths != width) & (lengths > 0)
        if has_wrong_length.any():
            if not (sample > np.floor(sample)).any():
                return []  # lists of integer ids, which a missing value has converted to floats
            hint = (
                "Pass vectors of equal length, or add the column to categorical_features if the "
                "values are ids."
            )
            column.raise_ambiguous_type(f"vectors of {width} numbers", has_wrong_length, hint)
        if width > MAX_VECTOR_LENGTH:
            raise ValueError(
                f"Column {column.name!r} holds vectors of {width:,} numbers, over the limit of "
                f"{MAX_VECTOR_LENGTH:,}. Reduce their dimension first, for example with PCA."
            )
        means, scales = _estimate_means_and_scales(sample.reshape(-1, width))
        return [cls(column.name, column.index, "list", means=means, scales=scales)]

    def read(self, table: Table) -> FieldValues:
        is_present, raw_vectors = self.read_raw_vectors(table)
        present_rows = np.flatnonzero(is_present)
        vectors = np.zeros((table.n_rows, self.n_dense), np.float32)
        means = np.array(self.means)
        scales = np.array(self.scales)
        block_rows = _BLOCK_ELEMENTS // self.n_dense
        for start in range(0, len(present_rows), block_rows):
            block = slice(start, start + block_rows)
            standardized = ((raw_vectors[block] - means) / scales).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
            vectors[present_rows[block]] = np.where(np.isnan(standardized), 0, standardized)
        return FieldValues(pa.array(is_present), dense=vectors)

    def read_raw_vectors(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the rows with any non-NaN element, and their unstandardized vectors.

        The shapes are ``(n_rows,)`` and ``(mask.sum(), n_dense)``.
        """
        lists = concat_columns([self.get_values(table)])
        width = self.n_dense
        lengths = _get_list_lengths(lists)
        is_present = lengths > 0
        if not is_present.any():
            return is_present, np.empty((0, width))
        if not _has_numeric_elements(lists):
            self.raise_invalid_value(table, lists, int(is_present.argmax()), _NUMERIC_LIST_HINT)
        has_wrong_length = is_present & (lengths != width)
        if has_wrong_length.any():
            row = int(has_wrong_length.argmax())
            raise ValueError(
                f"Column {self.name!r} held vectors of {width} numbers during fit, but row "
                f"{table.row_offset + row} has {lengths[row]}. Pass vectors of length {width}."
            )
        vectors = _flatten_numbers(lists).reshape(-1, width)
        has_number = ~np.isnan(np.fmax.reduce(vectors, axis=1))
        is_present[lengths > 0] = has_number
        return is_present, vectors if has_number.all() else vectors[has_number]

    def convert(self, table: Table, values: Column, dtype_family: str) -> Column | None:
        self.raise_invalid_value(table, values, find_first_non_null(values), _NUMERIC_LIST_HINT)

    @property
    def n_dense(self) -> int:
        return len(self.means)

    @property
    def derived_encodings(self) -> list[str]:
        return [f"vector of {self.n_dense}"]


def _has_numeric_elements(lists: Column) -> bool:
    return get_dtype_family(lists.type.value_type) in (*NUMERIC_FAMILIES, "decimal")


def _are_unique_decimal_strings(elements: pa.Array) -> bool:
    """Whether most elements are distinct strings like "0.127", which would be useless as ids."""
    if get_dtype_family(elements.type) != "text":
        return False
    n_decimals = match_pattern(to_strings(elements).unique(), r"^\s*-?\d*\.\d+\s*$").sum()
    return bool(n_decimals > max(MIN_CARDINALITY_TO_RAISE, len(elements) / 2))


def _flatten_numbers(lists: pa.Array) -> np.ndarray:
    elements = lists.flatten()
    if pa.types.is_decimal(elements.type):
        elements = elements.cast(pa.float64())
    return elements.to_numpy(zero_copy_only=False)


def _get_list_lengths(lists: pa.Array) -> np.ndarray:
    """Return the length of each list, with 0 for null."""
    if pa.types.is_null(lists.type):
        return np.zeros(len(lists), int)
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _estimate_means_and_scales(sample: np.ndarray) -> tuple[list[float], list[float]]:
    """Return the winsorized mean and standard deviation of each column of ``sample``.

    Non-finite values are imputed with the median. For a small sample, every mean is 0 and every
    scale is the overall root mean square.
    """
    # The clipping keeps the squares finite.
    sample = np.where(np.isfinite(sample), sample, np.nan).clip(-1e100, 1e100)
    median_indices = np.isfinite(sample).sum(axis=0, keepdims=True) // 2  # NaN sorts last
    medians = np.take_along_axis(np.sort(sample, axis=0), median_indices, axis=0)
    sorted_sample = np.sort(np.where(np.isnan(sample), np.nan_to_num(medians), sample), axis=0)
    n_tail_rows = len(sample) // 200  # 0.5% per tail
    winsorized = sorted_sample.clip(sorted_sample[n_tail_rows], sorted_sample[-1 - n_tail_rows])
    means = winsorized.mean(axis=0)
    scales = winsorized.std(axis=0)
    if len(sample) < _MIN_ROWS_PER_DIMENSION_SCALING:
        means = 0 * means
        scales = np.full_like(scales, np.square(sorted_sample).mean() ** 0.5)
    # Winsorizing can make a sparse dimension constant. Fall back to its unclipped deviation, then
    # to the deviation over all dimensions, then to 1.
    squared_deviations = np.square(sorted_sample - means)
    for fallback in (squared_deviations.mean(axis=0) ** 0.5, squared_deviations.mean() ** 0.5, 1.0):
        scales = np.where(scales > 1e-12 * np.abs(means), scales, fallback)
    return means.tolist(), scales.tolist()
