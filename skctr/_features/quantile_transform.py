"""Quantile transforms, which map numbers to fractional knot indices."""

from typing import NamedTuple

import numpy as np

N_KNOTS = 48  # per piecewise-linear embedding
_MAX_MAGNITUDE = 1e150  # its square is finite in float64


class QuantileTransform(NamedTuple):
    """Linear interpolation from ``knots`` to ``positions``, constant outside the knots' range."""

    knots: np.ndarray
    positions: np.ndarray
    missing_position: float  # the output for NaN


# For a column without finite values. partial_fit refits it once there are some.
CONSTANT_TRANSFORM = QuantileTransform(np.zeros(1), np.zeros(1), 0.0)
# For a column that the network must not use. The infinite knot prevents refitting.
MASKED_TRANSFORM = QuantileTransform(np.full(1, np.inf), np.zeros(1), 0.0)


def fit_quantile_transform(
    values: np.ndarray, weights: np.ndarray, is_raw: bool
) -> QuantileTransform:
    """Fit up to ``N_KNOTS`` knots at weighted quantiles, mapped evenly to [0, ``N_KNOTS`` - 1].

    With ``is_raw``, the transform instead clips to the observed range and standardizes.
    """
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return CONSTANT_TRANSFORM
    clipped = values[is_finite].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    uniques, inverse = np.unique(clipped, return_inverse=True)
    unique_weights = np.bincount(inverse, weights[is_finite])
    if is_raw:
        mean = np.average(uniques, weights=unique_weights)
        std = np.average((uniques - mean) ** 2, weights=unique_weights) ** 0.5 or 1.0
        bounds = np.unique(uniques[[0, -1]])
        return QuantileTransform(bounds, (bounds - mean) / std, 0.0)
    knots = uniques if len(uniques) <= N_KNOTS else _select_knots(uniques, unique_weights)
    positions = np.linspace(0, N_KNOTS - 1, len(knots))
    if np.isnan(values).any():
        return QuantileTransform(knots, positions, -1.0)  # selects the missing-value embedding
    # That embedding would be untrained, so missing values are imputed with the median.
    median = uniques[unique_weights.cumsum().searchsorted(unique_weights.sum() / 2)]
    return QuantileTransform(knots, positions, float(np.interp(median, knots, positions)))


def _select_knots(uniques: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return up to ``N_KNOTS`` of the sorted ``uniques``, at evenly spaced weighted quantiles."""
    # Cap the weights, so that a frequent value such as 0 does not absorb most of the quantiles.
    for _ in range(10):
        weights = np.minimum(weights, weights.sum() / N_KNOTS)
    midranks = weights.cumsum() - weights / 2
    knot_ranks = np.linspace(midranks[0], midranks[-1], N_KNOTS)
    indices = np.interp(knot_ranks, midranks, np.arange(len(weights)))
    return np.unique(uniques[indices.round().astype(int)])


def anonymize_knots(
    transform: QuantileTransform, values: np.ndarray, min_rows: int
) -> QuantileTransform:
    """Return a transform whose knots reveal no value that occurs in fewer than ``min_rows`` rows.

    Such a knot is replaced by a weighted mean of ``min_rows`` adjacent values (microaggregation).
    """
    values = np.sort(values[np.isfinite(values)].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE))
    if len(values) < min_rows:
        return CONSTANT_TRANSFORM
    knots = transform.knots.copy()
    first_indices = values.searchsorted(knots)
    row_counts = values.searchsorted(knots, side="right") - first_indices
    # Irrational weights keep the mean of evenly spaced values from being one of them.
    window_weights = np.sqrt(np.arange(min_rows) + 2)
    for i in np.flatnonzero(row_counts < min_rows):
        start = np.clip(first_indices[i] - min_rows // 2, 0, len(values) - min_rows)
        window = values[start : start + min_rows]
        knots[i] = window[0] + np.average(window - window[0], weights=window_weights)
    knots, unique_indices = np.unique(knots, return_index=True)
    positions = np.sort(transform.positions[unique_indices])
    return QuantileTransform(knots, positions, transform.missing_position)


def apply_transforms(transforms: list[QuantileTransform], numbers: np.ndarray) -> np.ndarray:
    """Map ``(n_fields, n_rows)`` numbers to ``(n_rows, n_fields)`` float32 positions."""
    positions = np.empty(numbers.shape, np.float32)
    for output, values, transform in zip(positions, numbers, transforms, strict=True):
        output[:] = np.interp(values, transform.knots, transform.positions)
    fill_values = np.array([transform.missing_position for transform in transforms], np.float32)
    return np.ascontiguousarray(np.where(np.isnan(numbers), fill_values[:, None], positions).T)
