"""Id-only fields: strings, intervals, times of day, booleans, and columns that were empty."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skctr._data.columns import (
    NUMERIC_FAMILIES,
    Column,
    format_extension_values,
    to_numbers,
    to_strings,
)
from skctr._data.fields.base import ColumnProfile, Field, FieldValues
from skctr._data.fields.quantities import validate_no_quantities
from skctr._data.table import Table

_INTERVAL_PATTERN = r"^[(\[]-?([\d.e+-]+|inf), -?([\d.e+-]+|inf)[)\]]$"  # such as "(0, 2.5]"
_TIME_PATTERN = r"^\d\d:\d\d:\d\d(\.\d+)?$"
_ZERO_FRACTION_PATTERN = r"(:\d\d)\.0+$|(\.\d{6})000$"  # of seconds, or of microseconds


@dataclass(frozen=True)
class CategoricalField(Field):
    value_description = "strings"

    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        if column.dtype_family != "text":
            return []
        if not column.is_categorical:
            validate_no_quantities(column)
        return [cls(column.name, column.index, "text")]

    def get_raw_column(self, table: Table) -> Column:
        return format_extension_values(super().get_raw_column(table))

    def convert(self, table: Table, values: Column, dtype_family: str) -> Column | None:
        return values if dtype_family in (*NUMERIC_FAMILIES, "boolean", "timestamp") else None

    def get_onnx_dtype(self, has_long_ids: bool) -> type:
        return str


@dataclass(frozen=True)
class IntervalField(CategoricalField):
    """Intervals from ``pd.cut``.

    "(0.0, 1.0]" and "(0, 1]" are the same id, because one missing value in the input of ``pd.cut``
    turns integer edges into floats.
    """

    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        is_interval = column.compute_match_fraction(_INTERVAL_PATTERN) > 0.5
        return [cls(column.name, column.index, "text")] if is_interval else []

    def read(self, table: Table) -> FieldValues:
        strings = to_strings(self.get_values(table))
        return FieldValues(pc.replace_substring_regex(strings, r"\.0\b", ""))

    def get_id_variants(self, strings: pa.Array) -> list[pa.Array]:
        return [strings, pc.replace_substring_regex(strings, r"([(\[ ]-?\d+)([,)\]])", r"\1.0\2")]


@dataclass(frozen=True)
class TimeOfDayField(CategoricalField):
    """Times of day as ids. "14:05:00" is the same id in any unit, and as a ``datetime.time``."""

    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        is_time = column.compute_match_fraction(_TIME_PATTERN) > 0.5
        return super().infer(column) if is_time else []

    def read(self, table: Table) -> FieldValues:
        strings = to_strings(self.get_values(table))
        return FieldValues(pc.replace_substring_regex(strings, _ZERO_FRACTION_PATTERN, r"\1\2"))

    def get_id_variants(self, strings: pa.Array) -> list[pa.Array]:
        return [strings, pc.replace_substring_regex(strings, r":\d\d$", r"\0.000000")]


@dataclass(frozen=True)
class BooleanField(Field):
    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        if column.dtype_family != "boolean":
            return []
        return [cls(column.name, column.index, "boolean")]

    def convert(self, table: Table, values: Column, dtype_family: str) -> Column | None:
        if dtype_family in NUMERIC_FAMILIES:
            return pc.not_equal(pa.array(to_numbers(values), from_pandas=True), 0)
        return values if dtype_family == "text" else None

    def get_onnx_dtype(self, has_long_ids: bool) -> type:
        return np.float64


@dataclass(frozen=True)
class EmptyField(Field):
    treats_unseen_as_missing = True  # only the embedding of the missing value was trained

    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        is_empty = column.values.null_count == len(column.values)
        return [cls(column.name, column.index, "empty")] if is_empty else []

    def convert(self, table: Table, values: Column, dtype_family: str) -> Column | None:
        return None if dtype_family in ("list", "other") else values

    def get_onnx_dtype(self, has_long_ids: bool) -> type:
        return str
