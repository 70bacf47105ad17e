"""Supervised choice between the numeric and the categorical encoding of a column with both."""

from dataclasses import replace

import numpy as np
import pandas as pd

from skctr._data.columns import has_only_digits
from skctr._data.fields.base import Field
from skctr._data.fields.categorical import CategoricalField
from skctr._data.fields.numeric import DecimalStringField, NumericField
from skctr._data.schema import Schema
from skctr._data.table import Table
from skctr._features.quantile_transform import N_KNOTS, fit_quantile_transform
from skctr._parallel import map_in_parallel

_MAX_SAMPLE_ROWS = 50_000
_STRONG_Z_SCORE = 4.0
_WEAK_Z_SCORE = 2.0
_RARE_VALUE_ROWS = 100  # a value in fewer rows is rare
_MIN_RARE_VALUES = 8  # to test for a numeric effect among them
_MIN_ROWS_TO_DROP_NUMERIC = 1000  # the test has too little power on smaller tables
_KNOTS_PER_NEIGHBORHOOD = 6  # adjacent quantile bins that the numeric test pools
_GROUP_SIZE_SMOOTHING = 8  # pairs are weighted by 1 / (group size + this)


def select_integer_encodings(
    schema: Schema, table: Table, soft_labels: np.ndarray, weights: np.ndarray
) -> Schema:
    """Return the schema with redundant encodings removed from fields that have both.

    The id embedding is dropped if the numeric effect is significant and the ids add nothing to
    it: for a height or a distance, it could only overfit. Digit strings are usually ids, so their
    numeric encoding is dropped unless it predicts the labels of rare values. Decimal strings are
    usually numbers, so their id is dropped whenever it adds nothing.

    ``soft_labels`` is ``(n_labels, n_rows)``, with values in [0, 1].
    """
    stride = -(-table.n_rows // _MAX_SAMPLE_ROWS)
    soft_labels = soft_labels[:, ::stride]
    weights = weights[::stride]
    shared_columns = {field.namespace_column for field in schema.fields}

    def select_encoding(field: Field) -> Field:
        requires_id = isinstance(field, NumericField) and field.requires_id
        if requires_id or not (field.has_id and field.has_number):
            return field
        values = np.ascontiguousarray(np.asarray(field.read(table).numbers)[::stride])
        numeric_z, id_z = _compute_z_scores(values, soft_labels, weights)
        if _is_likely_id(field, table) and not _needs_numeric_encoding(
            values, soft_labels, weights, id_z
        ):
            return CategoricalField(field.name, field.column_index, field.dtype_family)
        if (
            id_z < _STRONG_Z_SCORE
            and field.column_index not in shared_columns
            and (numeric_z > _STRONG_Z_SCORE or isinstance(field, DecimalStringField))
        ):
            return replace(field, has_id=False)
        return field

    fields = map_in_parallel(select_encoding, schema.fields, len(weights))
    return Schema(fields, schema.column_names)


def _needs_numeric_encoding(
    values: np.ndarray, soft_labels: np.ndarray, weights: np.ndarray, id_z: float
) -> bool:
    """Return whether the numeric effect among rare values is significant and exceeds ``id_z``."""
    codes = pd.factorize(values, use_na_sentinel=False)[0]
    is_rare_value = np.bincount(codes) < _RARE_VALUE_ROWS
    if is_rare_value.sum() < _MIN_RARE_VALUES:
        return False
    is_rare = is_rare_value[codes]
    numeric_z, _ = _compute_z_scores(values[is_rare], soft_labels[:, is_rare], weights[is_rare])
    return bool(numeric_z > np.fmax(_WEAK_Z_SCORE, id_z))


def _is_likely_id(field: Field, table: Table) -> bool:
    """Return whether the column holds only digit strings, and enough rows to test."""
    if field.dtype_family != "text" or table.n_rows < _MIN_ROWS_TO_DROP_NUMERIC:
        return False
    return has_only_digits(field.get_values(table).drop_null())


def _compute_z_scores(
    values: np.ndarray, soft_labels: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """Return the z-scores of the numeric effect and of the id effect within quantile bins.

    The second is NaN if there are at most ``N_KNOTS`` unique values, too few to overfit.
    """
    codes, uniques = pd.factorize(values, use_na_sentinel=False)
    value_weights = np.bincount(codes, weights)
    knots = fit_quantile_transform(uniques, value_weights, is_raw=False).knots
    quantile_bins = knots.searchsorted(uniques)
    # A numeric effect means that neighboring values have correlated residuals. Each value gets
    # one bounded score, so that a single frequent id cannot pass the test.
    residuals = weights * (soft_labels - np.average(soft_labels, 1, weights, keepdims=True))
    residual_sums = np.stack([np.bincount(codes, label_residuals) for label_residuals in residuals])
    scores = residual_sums / np.sqrt(value_weights)
    scores = np.tanh(scores / scores.std(axis=1, keepdims=True).clip(1e-9))
    numeric_z = _compute_intraclass_z_score(scores, quantile_bins // _KNOTS_PER_NEIGHBORHOOD)
    if len(uniques) <= N_KNOTS:
        return numeric_z, np.nan
    residuals = _compute_residuals(soft_labels, quantile_bins[codes], weights)
    return numeric_z, _compute_intraclass_z_score(residuals, codes)


def _compute_residuals(
    soft_labels: np.ndarray, groups: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the ``(n_labels, n_rows)`` weighted deviations from the group means."""
    group_weights = np.maximum(np.bincount(groups, weights), 1e-30)
    residuals = []
    for labels in soft_labels:
        group_means = np.bincount(groups, weights * labels) / group_weights
        residuals.append(weights * (labels - group_means[groups]))
    return np.stack(residuals)


def _compute_intraclass_z_score(residuals: np.ndarray, groups: np.ndarray) -> float:
    """Return the z-score of the weighted sum of residual products over pairs within a group."""
    pair_weights = 1 / (np.bincount(groups) + _GROUP_SIZE_SMOOTHING)
    statistic = variance = 0.0
    for label_residuals in residuals:
        squares = label_residuals**2
        sums, square_sums, fourth_power_sums = (
            np.bincount(groups, powers) for powers in (label_residuals, squares, squares**2)
        )
        statistic += float((sums**2 - square_sums) @ pair_weights)
        variance += float(2 * (square_sums**2 - fourth_power_sums) @ pair_weights**2)
    return statistic / np.sqrt(max(variance, 1e-30))
