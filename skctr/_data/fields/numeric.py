"""Numeric columns, read as numeric features, as ids or, for integers, as both."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from skctr._data.columns import (
    EXACT_INTEGER_LIMITS,
    NUMERIC_FAMILIES,
    STRING,
    Column,
    add_decimal_variants,
    has_only_digits,
    parse_numbers,
    to_numbers,
    to_strings,
)
from skctr._data.fields.base import ColumnProfile, Field, FieldValues
from skctr._data.fields.numeric_strings import (
    NumericStrings,
    count_min_decimals,
    match_formatted_numbers,
    parse_numeric_strings,
)
from skctr._data.table import Table

_MIN_ORDINAL_CODES = 8  # fewer unique values can first appear in increasing order by chance
_N_PRECHECK_ROWS = 1000
_INTEGER_PATTERN = r"^\s*(-?\d+)(\.0+)?\s*$"  # group 1 is the canonical string
# An integer id column may have this many non-numeric strings, or half its rows if that is more.
_TOLERATED_NON_NUMERIC_IDS = 10


@dataclass(frozen=True)
class NumericField(Field):
    # Whether non-numeric strings such as "?" are accepted. True if fit saw any, or saw integers
    # stored as strings.
    allows_placeholders: bool = False
    requires_id: bool = False  # fit saw strings that their numbers do not distinguish

    value_description = "numbers"
    uses_nearest_id = True

    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        """Accept numeric columns, and string columns that parse as numbers.

        An explicit ``categorical_features`` makes the unlisted numeric columns numeric-only, but
        integers that are stored as strings remain ids.
        """
        name, index, dtype_family = column.name, column.index, column.dtype_family
        if dtype_family not in NUMERIC_FAMILIES:
            parsed = None if column.is_categorical else parse_numeric_strings(column)
            return [cls._infer_from_strings(column, parsed)] if parsed else []
        if column.is_categorical:
            return [cls(name, index, dtype_family)]
        values = _drop_non_finite(to_numbers(column.values))
        if column.has_explicit_categoricals or not _are_exact_integers(values, dtype_family):
            return [cls(name, index, dtype_family, has_id=False, has_number=True)]
        has_number = not _encodes_row_order(values, column.is_sorted_by_label)
        return [cls(name, index, dtype_family, has_number=has_number)]

    @classmethod
    def _infer_from_strings(cls, column: ColumnProfile, parsed: NumericStrings) -> Field:
        values = _drop_non_finite(parsed.numbers)
        if _are_exact_integers(values, "text"):
            return cls(
                column.name,
                column.index,
                "text",
                has_number=not _encodes_row_order(values, column.is_sorted_by_label),
                allows_placeholders=True,
                requires_id=parsed.has_codes,
            )
        requires_id = parsed.has_codes or parsed.has_equal_numbers
        return DecimalStringField(
            column.name,
            column.index,
            "float64",
            has_id=requires_id or parsed.has_repeats,
            has_number=True,
            allows_placeholders=parsed.has_non_numbers,
            requires_id=requires_id,
            min_decimals=None if parsed.has_equal_numbers else count_min_decimals(column.sample),
        )

    def read(self, table: Table) -> FieldValues:
        values = self.get_values(table)
        if values.type == STRING and not has_only_digits(values):
            values = pc.replace_substring_regex(to_strings(values), _INTEGER_PATTERN, r"\1")
        if self.has_number:
            return FieldValues(values, self._read_numbers(table, values))
        if self.dtype_family == "float32" and values.type == pa.float64() and self.normalizes_ids:
            values = values.cast(pa.float32())  # widening has changed their canonical strings
        return FieldValues(values)

    def _read_numbers(self, table: Table, values: Column) -> np.ndarray:
        if values.type != STRING:
            return to_numbers(values)
        numbers, is_invalid = parse_numbers(values)
        # In a column with ids, occasional non-numeric strings are unseen ids. Formatted numbers
        # such as "12,50" are always an error.
        max_unseen_ids = max(_TOLERATED_NON_NUMERIC_IDS, len(values) / 2)
        are_unseen_ids = self.has_id and is_invalid.sum() <= max_unseen_ids
        if is_invalid.any() and (are_unseen_ids or self.allows_placeholders):
            is_invalid = is_invalid & match_formatted_numbers(values)
        if is_invalid.any():
            hint = 'Convert it first, for example with pd.read_csv(..., decimal=",").'
            self.raise_invalid_value(table, values, int(is_invalid.argmax()), hint)
        return numbers

    def convert(self, table: Table, values: Column, dtype_family: str) -> Column | None:
        if dtype_family == "boolean":
            return values.cast(pa.int8())
        return values if dtype_family in (*NUMERIC_FAMILIES, "text") else None

    def get_onnx_dtype(self, has_long_ids: bool) -> type:
        if self.dtype_family == "text" or (self.dtype_family == "integer" and has_long_ids):
            return str
        return np.float32 if self.dtype_family == "float32" else np.float64

    def get_id_variants(self, strings: pa.Array) -> list[pa.Array]:
        return add_decimal_variants(strings)


@dataclass(frozen=True)
class DecimalStringField(NumericField):
    """Strings that parse as non-integer numbers, such as prices, versions or diagnosis codes.

    The id is the string as written, so "3.1" and "3.10" are two ids with the same number.
    """

    # The zero padding that turns a later float into its string, as 12.5 into "12.50". None if fit
    # saw several strings of one number.
    min_decimals: int | None = 0

    ids_depend_on_dtype = False
    uses_nearest_id = False

    def read(self, table: Table) -> FieldValues:
        values = self.get_values(table)
        if self.has_id:
            is_text = values.type == STRING or values.null_count == len(values)
            values = to_strings(values) if is_text else self._format_numbers(table, values)
            values = pc.utf8_trim_whitespace(values)
        return FieldValues(values, self._read_numbers(table, values))

    def _format_numbers(self, table: Table, values: Column) -> pa.Array:
        if self.min_decimals is None:
            raise ValueError(
                f'Column {self.name!r} held distinct strings of one number during fit, like "3.1" '
                f'and "3.10", but is now {values.type}, which merges them. Pass it as strings, for '
                'example with pd.read_csv(..., dtype={column: "str"}).'
            )
        strings = pc.replace_substring_regex(
            to_strings(values), r"^(-?\d+)\.?(\d*)$", r"\1.\2" + "0" * self.min_decimals
        )
        excess_zeros = rf"^(-?\d+\.\d{{{self.min_decimals},}}?)0*$"
        return pc.utf8_rtrim(pc.replace_substring_regex(strings, excess_zeros, r"\1"), ".")

    def restore_ids(self, strings: pd.Series, names: list[Any] | None) -> pd.Index:
        return pd.Index(strings)

    def get_onnx_dtype(self, has_long_ids: bool) -> type:
        return str if self.has_id else np.float64

    def get_id_variants(self, strings: pa.Array) -> list[pa.Array]:
        return [strings]


def _drop_non_finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]


def _are_exact_integers(values: np.ndarray, dtype_family: str) -> bool:
    """Whether all values are integers, and not merely because ``float32`` has rounded them."""
    is_rounded = (
        dtype_family == "float32"
        and np.abs(values).max(initial=0) >= EXACT_INTEGER_LIMITS[dtype_family]
    )
    return not is_rounded and bool((values == np.floor(values)).all())


def _compute_code_steps(first_seen: np.ndarray) -> np.ndarray:
    """Omit the largest code, which some encoders give to missing values."""
    return np.diff(first_seen[first_seen != first_seen.max(initial=0)])


def _encodes_row_order(values: np.ndarray, is_sorted_by_label: bool) -> bool:
    """Whether ``values`` are row numbers, or ordinal codes assigned in order of first appearance.

    As a numeric feature, either would leak the row order. The values of a real feature that the
    rows are sorted by also first appear in increasing order. Unlike codes they rarely decrease from
    one row to the next, so such a feature is flagged only if the labels are sorted too.
    """
    head = values[:_N_PRECHECK_ROWS]
    first_seen = pd.unique(head[head >= 0])
    if len(first_seen) < len(head) and (_compute_code_steps(first_seen) <= 0).any():
        return False  # the other rows cannot change that
    first_seen = pd.unique(values[values >= 0])  # encoders give missing values a negative code
    if len(first_seen) < _MIN_ORDINAL_CODES:
        return False
    span = np.ptp(first_seen)
    if len(first_seen) == len(values) >= 50 and span < 2 * len(values):
        return True  # too dense to be unique by chance
    steps = _compute_code_steps(first_seen)
    if (steps <= 0).any():
        return False
    if len(first_seen) == len(values):
        return is_sorted_by_label and bool(np.median(steps) < 20)
    changes = np.diff(values)
    often_decreases = (changes < 0).sum() > np.count_nonzero(changes) / 3
    return (
        (is_sorted_by_label or often_decreases)
        and first_seen.min() <= 1
        and span < 20 * len(first_seen)
    )
