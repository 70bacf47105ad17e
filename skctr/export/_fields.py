"""Subgraphs that convert a field's input to numbers, dense features and vocabulary indices."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from onnxscript import OpBuilder, ir

from skctr._data.fields.base import Field
from skctr._data.fields.lists import ListField
from skctr._data.fields.one_hot import OneHotField
from skctr._data.fields.temporal import CalendarField
from skctr._data.fields.text import TextPairField
from skctr._data.fields.vectors import MAX_Z_SCORE, VectorField
from skctr._data.time_zones import build_offset_table
from skctr._features.vocabulary_lookup import VocabularyLookup
from skctr.export._operators import (
    add_constant,
    count_nonzero,
    find_nonzero,
    gather_constant,
    get_length,
    map_keys,
    search_sorted,
)

# A larger exponent could overflow, which onnxruntime's Cast raises an error for.
_NUMBER_PATTERN = r"(?i)[+-]?((\d+\.?\d*|\.\d+)(e[+-]?[0-2]?\d\d?)?|inf|infinity)"


class MultiValuedIds(NamedTuple):
    """The additional ids of one id field, in coordinate format: each value is ``(n_ids,)``."""

    field_index: int
    row_indices: ir.Value
    ids: ir.Value
    weights: ir.Value  # float64


@dataclass(frozen=True)
class _TracedArray:
    """A float64 graph value that records the arithmetic of ``Field.derive_numbers`` as nodes."""

    op: OpBuilder
    value: ir.Value

    def __add__(self, addend: float) -> _TracedArray:
        return _TracedArray(self.op, self.op.Add(self.value, float(addend)))

    def __mul__(self, factor: float) -> _TracedArray:
        return _TracedArray(self.op, self.op.Mul(self.value, float(factor)))

    def __floordiv__(self, divisor: float) -> _TracedArray:
        return _TracedArray(self.op, self.op.Floor(self.op.Div(self.value, float(divisor))))

    def __mod__(self, divisor: float) -> _TracedArray:
        """The result has the divisor's sign, as in NumPy; ONNX's ``Mod`` uses the dividend's."""
        return _TracedArray(self.op, self.op.Sub(self.value, (self // divisor * divisor).value))


def read_numbers(op: OpBuilder, field: Field, column: ir.Value) -> ir.Value:
    """Return the field's ``(n, 1)`` float64 values. A non-numeric string becomes NaN."""
    if column.dtype == ir.DataType.STRING:
        is_numeric = op.RegexFullMatch(column, pattern=_NUMBER_PATTERN)
        column = op.Where(is_numeric, column, op.Constant(value_string="NaN"))
    if column.dtype != ir.DataType.DOUBLE:
        column = op.Cast(column, to=ir.DataType.DOUBLE)
    if isinstance(field, CalendarField) and field.time_zone != "UTC":
        column = _convert_to_local(op, field.time_zone, column)
    return field.derive_numbers(_TracedArray(op, column)).value


def _convert_to_local(op: OpBuilder, time_zone: str, seconds: ir.Value) -> ir.Value:
    transitions, offsets = build_offset_table(time_zone)
    # search_sorted counts the edges strictly below a value, but a transition has the new offset.
    indices = search_sorted(op, np.nextafter(transitions, -np.inf), seconds)
    return op.Add(seconds, gather_constant(op, offsets, indices))


def standardize_vectors(op: OpBuilder, field: VectorField, vectors: ir.Value) -> ir.Value:
    """Return clipped ``(n, n_dense)`` float32 z-scores, with 0 for missing values."""
    centered = op.Sub(vectors, add_constant(op, np.array(field.means)))
    z_scores = op.Div(centered, add_constant(op, np.array(field.scales)))
    z_scores = op.Where(op.IsNaN(z_scores), 0.0, z_scores)
    return op.Cast(op.Clip(z_scores, -MAX_Z_SCORE, MAX_Z_SCORE), to=ir.DataType.FLOAT)


def look_up_ids(
    op: OpBuilder, lookup: VocabularyLookup, field_index: int, column: ir.Value
) -> tuple[ir.Value, MultiValuedIds | None]:
    """Return an id field's ``(n, 1)`` vocabulary indices, and its additional ids, if any."""
    field = lookup.schema.id_fields[field_index]
    missing_id = lookup.get_missing_index(field_index)
    match field:
        case ListField() | TextPairField():
            ids = op.Expand(missing_id, op.Concat(get_length(op, column), [1], axis=0))
            return ids, _look_up_lists(op, lookup, field_index, column) if field.is_pooled else None
        case OneHotField():
            indicator_ids = lookup.get_indices(field_index, pa.array(np.arange(field.width)))
            return _look_up_one_hot(op, field_index, column, indicator_ids, missing_id)
        case VectorField():
            n_present = count_nonzero(op, op.Not(op.IsNaN(column)), keepdims=True)
            presence_ids = lookup.get_indices(field_index, pa.array([False, True])).astype(np.int64)
            return gather_constant(op, presence_ids, op.Min(n_present, 1)), None
    if column.dtype == ir.DataType.STRING:
        return _look_up_strings(op, lookup, field_index, column), None
    return _look_up_numbers(op, lookup, field_index, column), None


def _look_up_strings(
    op: OpBuilder, lookup: VocabularyLookup, field_index: int, strings: ir.Value
) -> ir.Value:
    """Map ``strings`` to vocabulary indices, matching every variant of an id's format."""
    field = lookup.schema.id_fields[field_index]
    entry_ids, entry_strings = lookup.get_known_ids(field_index)
    variants = field.get_id_variants(entry_strings)
    if field.normalizes_ids:
        variants.append(pc.utf8_normalize(entry_strings, "NFD"))
    keys = np.concatenate([variant.to_numpy(False) for variant in variants])
    key_ids = np.tile(entry_ids, len(variants))
    is_first = ~pd.Index(keys).duplicated()
    oov_id = lookup.get_unseen_index(field_index)
    return map_keys(op, strings, keys[is_first], key_ids[is_first], oov_id)


def _look_up_numbers(
    op: OpBuilder, lookup: VocabularyLookup, field_index: int, column: ir.Value
) -> ir.Value:
    """Map numbers to vocabulary indices. In an integer field, a non-integer gets the nearest id."""
    field = lookup.schema.id_fields[field_index]
    entry_ids, entry_strings = lookup.get_known_ids(field_index)
    keys, is_non_numeric = field.parse_ids(entry_strings)  # the missing value's key is NaN
    if column.dtype == ir.DataType.FLOAT:
        keys = keys.astype(np.float32)
    keys, first_indices = np.unique(keys.astype(np.float64)[~is_non_numeric], return_index=True)
    key_ids = entry_ids[~is_non_numeric][first_indices]
    numbers = read_numbers(op, field, column)
    ids = map_keys(op, numbers, keys, key_ids, lookup.get_unseen_index(field_index))

    sorted_numbers, sorted_ids, _ = lookup.get_numeric_ids(field_index)
    if not (field.has_number and field.uses_nearest_id) or not len(sorted_ids):
        return ids
    midpoints = (sorted_numbers[1:] + sorted_numbers[:-1]) / 2
    nearest_ids = gather_constant(op, sorted_ids, search_sorted(op, midpoints, numbers))
    return op.Where(op.Greater(numbers, op.Floor(numbers)), nearest_ids, ids)


def _look_up_lists(
    op: OpBuilder, lookup: VocabularyLookup, field_index: int, lists: ir.Value
) -> MultiValuedIds:
    """Map ``(n, max_length)`` strings, padded with ``""``, to ids of weight ``1 / length``."""
    is_present = op.Not(op.Equal(lists, op.Constant(value_string="")))
    row_indices = find_nonzero(op, is_present)
    strings = op.Compress(lists, op.Reshape(is_present, [-1]))
    lengths = op.Gather(count_nonzero(op, is_present, keepdims=False), row_indices)
    weights = op.Reciprocal(op.Cast(lengths, to=ir.DataType.DOUBLE))
    ids = _look_up_strings(op, lookup, field_index, strings)
    return MultiValuedIds(field_index, row_indices, ids, weights)


def _look_up_one_hot(
    op: OpBuilder,
    field_index: int,
    indicators: ir.Value,
    indicator_ids: np.ndarray,
    missing_id: int,
) -> tuple[ir.Value, MultiValuedIds]:
    """Return the id of each row's first active indicator, and the others' ids with weight 1."""
    id_table = add_constant(op, indicator_ids.astype(np.int64))
    is_active = op.Greater(indicators, 0.0)
    first_columns = op.ArgMax(op.Cast(is_active, to=ir.DataType.INT32), axis=1)
    has_active = op.Greater(count_nonzero(op, is_active, keepdims=True), 0)
    first_ids = op.Where(has_active, op.Gather(id_table, first_columns), missing_id)

    columns = add_constant(op, np.arange(len(indicator_ids)))
    is_additional = op.And(is_active, op.Greater(columns, first_columns))
    row_indices = find_nonzero(op, is_additional)
    additional_ids = op.Gather(id_table, find_nonzero(op, is_additional, axis=1))
    weights = op.ConstantOfShape(op.Shape(row_indices), value=ir.tensor(np.ones(1)))
    return first_ids, MultiValuedIds(field_index, row_indices, additional_ids, weights)
