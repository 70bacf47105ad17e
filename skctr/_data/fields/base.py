"""The interface of a field type: inference, reading, description and ONNX export."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from skctr._data.columns import (
    Column,
    get_dtype_family,
    normalize_column,
    parse_numbers,
    restore_values,
    to_numbers,
)
from skctr._data.table import Table

LETTER = r"[a-zA-Z\x{c0}-\x{d7ff}]"  # approximates \pL, which takes milliseconds to compile
_MAX_REPR_LENGTH = 80  # of a value in an error message
MIN_CARDINALITY_TO_RAISE = 20  # with fewer unique values, an ambiguous column is read as ids
# Up to this many ids, with this many rows each on average, need no other encoding.
_MAX_FREQUENT_IDS, _MIN_ROWS_PER_FREQUENT_ID = 1000, 10


@dataclass(frozen=True)
class ColumnProfile:
    """A training column and the metadata that ``Field.infer`` needs."""

    name: Any
    index: int
    values: Column
    dtype_family: str
    is_categorical: bool  # has a categorical dtype, or is listed in categorical_features
    has_explicit_categoricals: bool  # categorical_features is not "auto"
    is_sorted_by_label: bool
    sample: pa.Array  # unique, trimmed, non-empty strings; empty for a non-string column
    may_be_free_text: bool  # text_features is "auto", and categorical_features does not list it

    @cached_property
    def has_rare_values(self) -> bool:
        """Whether the strings repeat too rarely for their ids to be enough."""
        n_present = len(self.values) - self.values.null_count
        max_ids = min(_MAX_FREQUENT_IDS, n_present / _MIN_ROWS_PER_FREQUENT_ID)
        max_ids = max(max_ids, MIN_CARDINALITY_TO_RAISE - 1)
        return len(self.sample) > max_ids or pc.count_distinct(self.values).as_py() > max_ids

    def compute_match_fraction(self, pattern: str) -> float:
        """Return the fraction of ``sample`` that matches ``pattern``, or 0 if it is empty."""
        return pc.mean(pc.match_substring_regex(self.sample, pattern)).as_py() or 0.0

    def raise_ambiguous_type(self, description: str, is_invalid: np.ndarray, hint: str) -> NoReturn:
        """Raise a ValueError that reports the first row of the mask ``is_invalid``."""
        row = int(np.argmax(is_invalid))
        raise ValueError(
            f"Column {self.name!r} looks like {description}: row {row} holds "
            f"{_format_value(self.values, row)}. {hint}"
        )


class MultiValuedIds(NamedTuple):
    """The additional ids of a multi-valued field, sorted by row and then in list order."""

    row_indices: np.ndarray
    values: Any  # a Column, or integer codes after factorization
    weights: np.ndarray


class FieldValues(NamedTuple):
    """The values of one field for all rows of a table."""

    ids: Column | None = None
    numbers: np.ndarray | None = None  # (n_rows,)
    multi_ids: MultiValuedIds | None = None
    dense: np.ndarray | None = None  # (n_rows, n_dense), with roughly unit variance


@dataclass(frozen=True)
class Field:
    """One input of the network and its source column. Each field type is a subclass.

    Dataclass attributes are saved with the model, so their values must be of builtin types.
    """

    name: Any
    column_index: int
    dtype_family: str  # during fit: a result of get_dtype_family, or "one-hot"
    has_id: bool = True
    has_number: bool = False
    monotonic_direction: int = field(default=0, kw_only=True)  # 1, -1, or 0 for no constraint
    # The index of a column whose id namespace this field shares: the same id then has one
    # vocabulary entry, one embedding and one set of target statistics in both.
    namespace_column: int | None = field(default=None, kw_only=True)
    # Whether equivalent forms of a value are one id: composed and decomposed accents, a tensor and
    # its elements, a UUID in a list and its string, and a float32 and its float64.
    normalizes_ids: bool = field(default=True, kw_only=True)

    value_description: ClassVar[str] = "scalars"  # describes the values in error messages
    is_derived: ClassVar[bool] = False  # another field is the column's main field
    is_pooled: ClassVar[bool] = False  # only multi_ids carry information; ids is constant
    is_ordered: ClassVar[bool] = False  # multi_ids keep their order and repeats up to the network
    pools_target_encodings: ClassVar[bool] = True  # multi_ids replace the encodings of ids
    ids_depend_on_dtype: ClassVar[bool] = True  # a dtype change can make known ids look unseen
    has_user_ids: ClassVar[bool] = True  # the ids are column values, not internal indicators
    uses_nearest_id: ClassVar[bool] = False  # the ids are integers, and a fraction gets the nearest
    treats_unseen_as_missing: ClassVar[bool] = False
    min_frequency: ClassVar[int] = 1  # rows that an id needs to enter the vocabulary

    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        """Return the column's fields, main field first, or ``[]`` if this type does not apply."""
        return []

    def read(self, table: Table) -> FieldValues:
        values = self.get_values(table)
        return FieldValues(values, to_numbers(values) if self.has_number else None)

    def get_raw_column(self, table: Table) -> Column:
        return table.get_column(self.column_index, self.normalizes_ids)

    def get_values(self, table: Table) -> Column:
        """Return the normalized column, converted if its dtype family has changed since fit."""
        values = normalize_column(self.get_raw_column(table))
        dtype_family = get_dtype_family(values.type)
        if dtype_family == self.dtype_family:
            return values
        if values.null_count == len(values):
            return pa.nulls(len(values))
        converted = self.convert(table, values, dtype_family)
        if converted is None:
            hint = "Convert it to the dtype that it had during fit."
            self.raise_invalid_value(table, values, find_first_non_null(values), hint)
        return converted

    def convert(self, table: Table, values: Column, dtype_family: str) -> Column | None:
        """Convert ``values``, now of ``dtype_family``, to a type that ``read`` supports.

        Return None if there is no such conversion.
        """
        return None

    def raise_invalid_value(self, table: Table, values: Column, row: int, hint: str) -> NoReturn:
        raise ValueError(
            f"Column {self.name!r} held {self.value_description} during fit, but its type has "
            f"changed: row {table.row_offset + row} holds {_format_value(values, row)}. {hint}"
        )

    @property
    def display_name(self) -> Any:
        return self.name

    @property
    def n_columns(self) -> int:
        return 1

    @property
    def n_dense(self) -> int:
        """The number of dense features projected onto the embedding. Requires ``has_id``."""
        return 0

    @property
    def derived_encodings(self) -> list[str]:
        """The names of the column's additional feature encodings, as listed in ``fields_``."""
        return []

    def restore_ids(self, strings: pd.Series, names: list[Any] | None) -> pd.Index:
        """Convert canonical id strings to the column's dtype. ``names`` are the column names."""
        return restore_values(strings, self.dtype_family)

    def get_onnx_dtype(self, has_long_ids: bool) -> type:
        """Return the dtype of the column's ONNX input.

        ``has_long_ids`` is whether any integer id is too large for ``float64`` to hold exactly.
        """
        raise ValueError(
            f"ONNX export does not support the {type(self).__name__} column {self.name!r}. Fit "
            "without it."
        )

    def get_id_variants(self, strings: pa.Array) -> list[pa.Array]:
        """Return the ids in every accepted string format, because ONNX matches strings exactly."""
        return [strings]

    def parse_ids(self, strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids as numeric ONNX input values, and a mask of the unparsable ones."""
        return parse_numbers(strings)

    def derive_numbers(self, numbers: Any) -> Any:
        """Compute the field's values from its column's, as a numpy array or ONNX graph nodes."""
        return numbers


def match_pattern(strings: Column, pattern: str) -> np.ndarray:
    """Return a mask of the strings that contain ``pattern``. It is False for nulls."""
    matches = pc.match_substring_regex(strings, pattern).fill_null(False)
    return matches.to_numpy(zero_copy_only=False)


def find_first_non_null(values: Column) -> int:
    return pc.index(values.is_valid(), True).as_py()


def _format_value(values: Column, row: int) -> str:
    return repr(values[row].as_py())[:_MAX_REPR_LENGTH]
