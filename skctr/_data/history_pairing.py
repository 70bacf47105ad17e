"""The ``history_features`` parameter: which list columns hold the ids of which other columns."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from skctr._data.columns import compose_unicode, parse_numbers, to_strings
from skctr._data.fields.base import Field, MultiValuedIds
from skctr._data.fields.categorical import CategoricalField, EmptyField
from skctr._data.fields.histories import HistoryField, compute_match_features
from skctr._data.fields.lists import ListField
from skctr._data.fields.numeric import NumericField
from skctr._data.fields.text import TextField
from skctr._data.fields.vectors import VectorField
from skctr._data.schema import Schema
from skctr._data.table import Table

_MAX_SAMPLE_ROWS = 200_000
_MIN_OVERLAP, _MIN_SIMILARITY = 0.5, 0.65
_MIN_Z_SCORE = 4.0
_MIN_RANGE_VALUES = 25  # smaller ranges, such as of hours or ratings, are often equal by chance
_RANGE_TOLERANCE = 0.05


class _Evidence(NamedTuple):
    """That a list holds the ids of a column. Of several columns, the greatest tuple is chosen."""

    has_misses: bool  # a column that is in every row's list, such as the last item, is no candidate
    z_score: float  # of the correlation between matches and labels, or 0 if it is not significant
    similarity: float  # the Bhattacharyya coefficient of the two distributions of values


def pair_histories(
    schema: Schema, table: Table, history_features: Any, signals: np.ndarray
) -> Schema:
    """Return the schema with a ``HistoryField`` for each paired list column.

    ``signals`` is ``(n_signals, n_rows)``, the labels of ``table`` as numbers.
    """
    if isinstance(history_features, str):
        pairs = dict(_detect_pairs(schema, table, signals))
    else:
        pairs = dict(_resolve_pair(schema, table, *pair) for pair in history_features.items())
    fields = [
        _make_history_field(field, pairs[field]) if field in pairs else field
        for field in schema.fields
    ]
    return Schema(fields, schema.column_names)


def _make_history_field(field: Field, id_field: Field) -> HistoryField:
    return HistoryField(
        field.name,
        field.column_index,
        "list",
        element_family=id_field.dtype_family,
        namespace_column=id_field.column_index,
    )


def _has_scalar_ids(field: Field) -> bool:
    """The id of a free text is only its prefix."""
    is_scalar = isinstance(field, CategoricalField | NumericField)
    return field.has_id and is_scalar and not isinstance(field, TextField)


def _resolve_pair(
    schema: Schema, table: Table, list_column: Any, id_column: Any
) -> tuple[Field, Field]:
    fields = {field.column_index: field for field in schema.column_fields}
    list_field, id_field = (
        fields.get(table.get_column_index(column, "history_features"))
        for column in (list_column, id_column)
    )
    if not isinstance(list_field, ListField | VectorField | EmptyField):
        raise ValueError(
            f"history_features has the key {list_column!r}, but that column does not hold lists. "
            "Pass {list column: id column}, with a list of ids in each cell of the list column."
        )
    if id_field is None or not _has_scalar_ids(id_field):
        raise ValueError(
            f"history_features pairs {list_column!r} with the column {id_column!r}, which is not "
            "read as one id per row. If it holds ids, add it to categorical_features."
        )
    return list_field, id_field


def _detect_pairs(
    schema: Schema, table: Table, signals: np.ndarray
) -> Iterator[tuple[Field, Field]]:
    list_fields = [field for field in schema.column_fields if type(field) is ListField]
    if not list_fields:
        return
    if table.n_rows > _MAX_SAMPLE_ROWS:  # a stride could select only one candidate of each request
        rows = np.sort(np.random.default_rng(0).choice(table.n_rows, _MAX_SAMPLE_ROWS, False))
        table, signals = table.take(rows), signals[:, rows]
    id_fields = filter(_has_scalar_ids, schema.column_fields)
    columns = {field: to_strings(field.read(table).ids) for field in id_fields}
    column_frequencies = {field: _compute_frequencies(ids) for field, ids in columns.items()}
    for list_field in list_fields:
        entries = list_field.read(table).multi_ids
        assert entries is not None
        frequencies = _compute_frequencies(entries.values)
        evidence = {
            field: result
            for field, ids in columns.items()
            if (result := _test_pair(entries, frequencies, ids, column_frequencies[field], signals))
        }
        if evidence:
            yield list_field, max(evidence, key=evidence.__getitem__)


def _compute_frequencies(strings: pa.Array) -> pd.Series:
    """Return the relative frequency of each value that is not missing."""
    strings = compose_unicode(strings.filter(pc.not_equal(strings, "")))
    values, counts = pc.value_counts(strings).flatten()
    return pd.Series(counts.to_numpy(), values.to_pandas()) / pc.sum(counts, min_count=0).as_py()


def _test_pair(
    entries: MultiValuedIds,
    entry_frequencies: pd.Series,
    ids: pa.Array,
    id_frequencies: pd.Series,
    signals: np.ndarray,
) -> _Evidence | None:
    """The overlap is the geometric mean of the fraction of each side that occurs on the other."""
    in_lists, in_column = entry_frequencies.align(id_frequencies, join="inner")
    if np.sqrt(in_lists.sum() * in_column.sum()) < _MIN_OVERLAP:
        return None
    shared_values = _parse_values(in_lists.index)
    # Any two enumerations share their small integers, but few end at the same number.
    is_enumeration = np.count_nonzero(np.diff(shared_values) == 1) >= max(len(in_lists) // 2, 1)
    if is_enumeration:
        list_end, column_end = (
            _parse_values(frequencies.index)[-1]
            for frequencies in (entry_frequencies, id_frequencies)
        )
        if abs(list_end - column_end) > _RANGE_TOLERANCE * np.ptp(shared_values):
            return None
    has_match = compute_match_features(entries, ids)[:, 0]
    z_score = _test_matches(entries, ids, has_match, signals)
    similarity = float(np.sqrt(in_lists * in_column).sum())
    is_distinctive = len(shared_values) >= _MIN_RANGE_VALUES and similarity >= _MIN_SIMILARITY
    if is_enumeration and not (is_distinctive or z_score):
        return None
    has_misses = not has_match[entries.row_indices].all()
    return _Evidence(has_misses, z_score, similarity)


def _parse_values(values: pd.Index) -> np.ndarray:
    """Return the strings that are numbers, in ascending order."""
    numbers = parse_numbers(to_strings(pa.array(values)))[0]
    return np.sort(numbers[np.isfinite(numbers)])


def _test_matches(
    entries: MultiValuedIds, ids: pa.Array, has_match: np.ndarray, signals: np.ndarray
) -> float:
    """Return the z-score of the correlation of matches with a signal, or 0 if it is insignificant.

    The effects of either column alone are removed: that of the lists by subtracting their matches
    with shuffled ids, and that of the ids by centering within each id.
    """
    shuffled_ids = ids.take(np.random.default_rng(0).permutation(len(ids)))
    excess = pd.Series(has_match - compute_match_features(entries, shuffled_ids)[:, 0])
    excess -= excess.groupby(ids.dictionary_encode().indices.to_numpy()).transform("mean")
    products = excess.to_numpy() * (signals - signals.mean(axis=1, keepdims=True))
    z_score = (np.abs(products.sum(axis=1)) / np.linalg.norm(products, axis=1).clip(1e-9)).max()
    return float(z_score) if z_score > _MIN_Z_SCORE else 0.0
