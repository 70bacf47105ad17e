"""Inference of each column's field type."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skctr._data.columns import (
    STRING,
    Column,
    concat_columns,
    format_extension_values,
    get_dtype_family,
    normalize_column,
)
from skctr._data.fields.base import ColumnProfile, Field
from skctr._data.fields.categorical import (
    BooleanField,
    CategoricalField,
    EmptyField,
    IntervalField,
    TimeOfDayField,
)
from skctr._data.fields.histories import HistoryField
from skctr._data.fields.lists import ListField
from skctr._data.fields.numeric import DecimalStringField, NumericField
from skctr._data.fields.one_hot import OneHotField
from skctr._data.fields.temporal import (
    CalendarField,
    DurationField,
    DurationStringField,
    TimestampField,
)
from skctr._data.fields.text import FreeTextField, TextPairField
from skctr._data.fields.vectors import VectorField
from skctr._data.monotonic_constraints import apply_monotonic_constraint, read_monotonic_directions
from skctr._data.schema import Schema
from skctr._data.table import Table
from skctr._parallel import map_in_parallel

MAX_FIELDS = 5000
MAX_TEXT_FIELDS = 20
# In order of precedence: the first type whose infer() accepts a column is used.
FIELD_TYPES: tuple[type[Field], ...] = (
    EmptyField,
    VectorField,
    NumericField,
    TimestampField,
    DurationStringField,
    IntervalField,
    TimeOfDayField,
    FreeTextField,
    CategoricalField,
    BooleanField,
    DurationField,
    ListField,
    # These are created by other types, or by pair_histories.
    # They are listed so that saved models can be loaded.
    CalendarField,
    DecimalStringField,
    HistoryField,
    OneHotField,
    TextPairField,
)
_SAMPLE_SIZE = 2000  # approximate number of strings that type inference inspects per column
_MAX_SAMPLE_STRING_LENGTH = 200  # characters


def infer_schema(
    table: Table,
    categorical_features: Any,
    text_features: Any = "auto",
    constraints: Any = None,
    field_types: Sequence[type[Field]] = FIELD_TYPES,
    is_sorted_by_label: bool = False,
) -> Schema:
    """Infer the fields of ``table``, trying ``field_types`` in order.

    ``constraints`` is the estimator's ``monotonic_cst``.
    """
    categorical_mask = _resolve_column_mask(table, categorical_features, "categorical_features")
    text_mask = _resolve_column_mask(table, text_features, "text_features")
    directions = read_monotonic_directions(constraints, table)
    one_hot_fields: dict[int, OneHotField] = {}  # by the index of their first column
    if categorical_mask is None or table.container == "sparse matrix":
        for field in OneHotField.detect_groups(table, excluded_columns=list(directions)):
            one_hot_fields[field.column_index] = field
    n_fields = table.n_columns - sum(field.width - 1 for field in one_hot_fields.values())
    if n_fields > MAX_FIELDS:
        raise ValueError(
            f"X has {n_fields:,} fields, over the limit of {MAX_FIELDS:,}. Select fewer columns, "
            "or pass tokens and tags as a single column of lists."
        )

    def infer_column(index: int) -> list[Field]:
        if index in one_hot_fields:
            return [one_hot_fields[index]]
        column = _profile_column(
            table,
            index,
            categorical_mask,
            detect_text=text_mask is None,
            is_sorted_by_label=is_sorted_by_label,
        )
        if text_mask is not None and text_mask[index]:
            column_fields = [_make_declared_text_field(column)]
        else:
            column_fields = _infer_fields(column, field_types)
        main_field, *derived_fields = column_fields
        if index in directions:
            main_field = apply_monotonic_constraint(main_field, column, directions[index])
        return [main_field, *derived_fields]

    starts_field = np.ones(table.n_columns, bool)
    for index, field in one_hot_fields.items():
        starts_field[index + 1 : index + field.n_columns] = False
    indices = np.flatnonzero(starts_field).tolist()
    fields = list(chain.from_iterable(map_in_parallel(infer_column, indices, table.n_rows)))

    text_names = [field.name for field in fields if isinstance(field, FreeTextField)]
    if len(text_names) > MAX_TEXT_FIELDS:
        raise ValueError(
            f"X has {len(text_names)} free-text columns, such as {text_names[0]!r}, over the limit "
            f"of {MAX_TEXT_FIELDS}. Concatenate some of them, or pass a subset in text_features."
        )
    return Schema(fields + TextPairField.make_pairs(fields), table.column_names)


def _profile_column(
    table: Table,
    index: int,
    categorical_mask: np.ndarray | None,
    *,
    detect_text: bool,
    is_sorted_by_label: bool,
) -> ColumnProfile:
    raw_column = table.get_column(index)
    values = normalize_column(format_extension_values(raw_column))
    is_declared_categorical = categorical_mask is not None and bool(categorical_mask[index])
    return ColumnProfile(
        name=table.get_column_name(index),
        index=index,
        values=values,
        dtype_family=get_dtype_family(values.type),
        is_categorical=pa.types.is_dictionary(raw_column.type) or is_declared_categorical,
        has_explicit_categoricals=categorical_mask is not None,
        is_sorted_by_label=is_sorted_by_label,
        sample=_sample_strings(values) if values.type == STRING else pa.array([], STRING),
        may_be_free_text=detect_text and not is_declared_categorical,
    )


def _sample_strings(strings: Column) -> pa.Array:
    """Return the unique non-empty strings of a strided sample, truncated and trimmed."""
    non_empty_rows = np.flatnonzero(pc.binary_length(strings).fill_null(0).to_numpy() > 0)
    stride = max(1, len(non_empty_rows) // _SAMPLE_SIZE)
    sample = concat_columns([strings.take(non_empty_rows[::stride])])
    sample = pc.utf8_slice_codeunits(sample, 0, _MAX_SAMPLE_STRING_LENGTH)
    sample = pc.utf8_trim_whitespace(sample).unique()
    return sample.filter(pc.not_equal(sample, ""))


def _infer_fields(column: ColumnProfile, field_types: Sequence[type[Field]]) -> list[Field]:
    for field_type in field_types:
        if fields := field_type.infer(column):
            return fields
    raise TypeError(
        f"Column {column.name!r} has type {column.values.type}, but each cell of the argument must "
        "be a string, a number, a date or a flat list. Convert or drop the column."
    )


def _make_declared_text_field(column: ColumnProfile) -> Field:
    values = column.values
    if values.type != STRING and values.null_count < len(values):
        raise ValueError(
            f"text_features contains the column {column.name!r}, which has type {values.type}. "
            "Convert it to strings, or remove it from text_features."
        )
    return FreeTextField(column.name, column.index, "text")


def _resolve_column_mask(table: Table, selection: Any, parameter: str) -> np.ndarray | None:
    """Convert names, indices, a mask or a callable to a column mask. Return None for "auto"."""
    if isinstance(selection, str):
        return None
    entries = list(selection(table.data) if callable(selection) else selection)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != table.n_columns:
            raise ValueError(
                f"{parameter} is a mask of {len(entries)} entries, but X has {table.n_columns} "
                "columns. Pass one entry per column."
            )
        return np.array(entries)
    mask = np.zeros(table.n_columns, bool)
    for entry in entries:
        mask[table.get_column_index(entry, parameter, prefer_index=True)] = True
    return mask
