"""Refitting of a quantile transform whose knots the rows of later updates contradict.

A field's histogram has the weight of the values below the knots, between each two, and above them,
and last that of the missing values. It holds no values. Values that equal a knot are left out, as
they need no further knot.
"""

import numpy as np

from skctr._features.quantile_transform import (
    N_KNOTS,
    QuantileTransform,
    anonymize_knots,
    fit_quantile_transform,
)

_N_BINS = N_KNOTS + 1
# Relative to an equal part of the weight. Merging the two lightest neighbors gives at most 2.
_MAX_BIN_WEIGHT = 3.0


def initialize_histogram(
    transform: QuantileTransform, values: np.ndarray, previous_weight: float, is_raw: bool
) -> np.ndarray:
    """Estimate the histogram of the fitted rows. ``values`` show how many of them equal a knot."""
    edges, histogram = _get_edges(transform, is_raw), np.zeros(_N_BINS + 1)
    n_binned = np.count_nonzero(np.isfinite(values) & ~np.isin(values, edges))
    weight = previous_weight * (n_binned + 1) / (len(values) + 1)
    histogram[1 : len(edges)] = weight / (1 if is_raw else N_KNOTS - 1)
    return histogram


def update_transform(
    transform: QuantileTransform,
    histogram: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    is_raw: bool,
    min_frequency: int,
) -> tuple[QuantileTransform, np.ndarray]:
    """Add ``values`` to the histogram, and add knots where a fit on all rows would have them.

    ``transform`` itself is returned if it needs no change.
    """
    edges = _get_edges(transform, is_raw)
    bins = edges.searchsorted(values)
    is_binned = np.isfinite(values) & (edges.take(bins, mode="clip") != values)
    histogram = histogram + np.bincount(bins, weights * is_binned, _N_BINS + 1)
    histogram[-1] += weights @ np.isnan(values)

    equal_weight = histogram[:-1].sum() / (N_KNOTS - 1)
    if histogram[-1] > equal_weight and not is_raw and transform.missing_position >= 0:
        transform = transform._replace(missing_position=-1.0)
    limits = np.full(_N_BINS, equal_weight)
    limits[1 : len(edges)] = np.inf if is_raw else _MAX_BIN_WEIGHT * equal_weight
    is_overloaded = is_binned & (histogram[:-1] > limits)[bins]
    if not is_overloaded.any():
        return transform, histogram

    new_knots = _propose_knots(edges, values[is_overloaded], weights[is_overloaded], min_frequency)
    if is_raw:
        transform = _extend_standardization(transform, new_knots)
        knots, bin_weights = _split_bins(edges, histogram, _get_edges(transform, is_raw))
        bin_weights = np.array([bin_weights[0], bin_weights[1:-1].sum(), bin_weights[-1]])
    else:
        knots, bin_weights = _merge_lightest_bins(*_split_bins(edges, histogram, new_knots))
        transform = _replace_knots(transform, knots)
    return transform, np.r_[bin_weights, np.zeros(_N_BINS - len(bin_weights)), histogram[-1]]


def _get_edges(transform: QuantileTransform, is_raw: bool) -> np.ndarray:
    knots = transform.knots
    return knots[[0, -1]] if is_raw and len(knots) > 2 else knots


def _propose_knots(
    edges: np.ndarray, values: np.ndarray, weights: np.ndarray, min_frequency: int
) -> np.ndarray:
    """Return quantiles of ``values``, none of which occurs in fewer than ``min_frequency`` rows."""
    transform = fit_quantile_transform(values, weights, is_raw=False)
    if min_frequency == 1:
        return transform.knots
    if len(values) >= min_frequency:
        return anonymize_knots(transform, values, min_frequency).knots
    # Too few values to average, so the knots come from a grid. It is irrational, to miss them.
    bins = edges.searchsorted(transform.knots)
    lower, upper = edges.take(bins - 1, mode="clip"), edges.take(bins, mode="clip")
    offsets = transform.knots - lower
    rounded = np.sign(offsets) * 2 ** (np.ceil(np.log2(np.abs(offsets) + 1e-300) - 0.5) + 0.5)
    return lower + np.where(lower < upper, (upper - lower) / 2**0.5, rounded)


def _split_bins(
    edges: np.ndarray, histogram: np.ndarray, new_knots: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the union of the knots, with each bin's weight divided equally among its parts."""
    knots = np.union1d(edges, new_knots)
    parents = np.append(edges.searchsorted(knots), len(edges))
    has_weight = np.ones(len(parents))
    has_weight[[0, -1]] = knots[[0, -1]] == edges[[0, -1]]  # new outer knots enclose the values
    return knots, histogram[parents] * has_weight / np.bincount(parents, has_weight)[parents]


def _merge_lightest_bins(knots: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Remove inner knots until ``N_KNOTS`` remain. Knot ``i`` is the upper edge of bin ``i``."""
    while len(knots) > N_KNOTS:
        index = 1 + np.argmin(weights[1:-2] + weights[2:-1])
        weights[index + 1] += weights[index]
        knots, weights = np.delete(knots, index), np.delete(weights, index)
    return knots, weights


def _replace_knots(transform: QuantileTransform, knots: np.ndarray) -> QuantileTransform:
    positions, missing_position = np.linspace(0, N_KNOTS - 1, len(knots)), -1.0
    if transform.missing_position >= 0:
        imputed_value = np.interp(transform.missing_position, transform.positions, transform.knots)
        missing_position = float(np.interp(imputed_value, knots, positions))
    return QuantileTransform(knots, positions, missing_position)


def _extend_standardization(transform: QuantileTransform, values: np.ndarray) -> QuantileTransform:
    """Keep the output on the old range, and continue it logarithmically until it covers ``values``.

    Each added segment is twice as wide as its neighbor, and adds 1 to the output.
    """
    knots, positions = transform.knots.tolist(), transform.positions.tolist()
    if len(knots) == 1:
        all_values = np.append(knots, values)
        standardized = fit_quantile_transform(all_values, np.ones(len(all_values)), is_raw=True)
        shift = positions[0] - np.interp(knots[0], standardized.knots, standardized.positions)
        return standardized._replace(positions=standardized.positions + shift)
    while knots[-1] < values.max():
        knots.append(knots[-1] + 2 * (knots[-1] - knots[-2]) / (positions[-1] - positions[-2]))
        positions.append(positions[-1] + 1)
    while knots[0] > values.min():
        knots.insert(0, knots[0] - 2 * (knots[1] - knots[0]) / (positions[1] - positions[0]))
        positions.insert(0, positions[0] - 1)
    return transform._replace(knots=np.array(knots), positions=np.array(positions))
