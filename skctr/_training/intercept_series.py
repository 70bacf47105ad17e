"""From the residuals of rows to estimates of the intercept in time bins."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from skctr._data.splits.holdout import MIN_TIME_BLOCKS
from skctr._features.time_covariates import WINSORIZED_FRACTION
from skctr._inference.time_intercept import InterceptSeries
from skctr._objectives.objective import Objective

_MAX_BINS, _MIN_MEAN_BIN_ROWS = 128, 16
_DAMPING_EVENTS = 2.0
_MIN_FRACTION = 1e-9  # of a bin's rows with a label


class ScoredRows(NamedTuple):
    logits: np.ndarray  # including the time-varying intercept
    y: np.ndarray
    weights: np.ndarray
    time_bins: np.ndarray  # empty without a time-varying intercept

    @property
    def mean_logits(self) -> np.ndarray:
        return np.average(self.logits.astype(np.float64), axis=0, weights=self.weights)


def select_bin_width(times: np.ndarray, n_rows: float, unit: float) -> float:
    """Return the smallest ``unit * 2**k`` that leaves few enough occupied bins.

    Bins start at multiples of their width, so that those of a longer series contain the old ones.
    Days are not divided if there are enough of them, since whole days average out the hours.
    """
    times = np.unique(times)
    max_bins = np.clip(n_rows // _MIN_MEAN_BIN_ROWS, 2, _MAX_BINS)
    width = unit * 2.0 ** np.ceil(np.log2((times[-1] - times[0]) / unit or 1))
    while (
        len(np.unique(times // width)) < len(times)
        and not (width == unit > 1 and len(np.unique(times // unit)) >= MIN_TIME_BLOCKS)
        and len(np.unique(times // (width / 2))) <= max_bins
    ):
        width /= 2
    return float(width)


def make_bin_matrix(
    bins: np.ndarray, weights: np.ndarray, n_bins: int
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the ``(n_bins, n_rows)`` matrix of weighted means, and each bin's total weight."""
    totals = np.bincount(bins, weights, n_bins)
    entries = weights / np.maximum(totals, 1e-30)[bins], (bins, np.arange(len(bins)))
    return sparse.csr_array(entries, (n_bins, len(bins))), totals


def estimate_series(
    objective: Objective,
    rows: ScoredRows,
    bin_times: np.ndarray,
    offsets: np.ndarray,
    quantile_offset: np.ndarray | float = 0.0,
) -> InterceptSeries:
    """Correct each bin's current ``offsets`` by its rows' residuals. An empty bin has weight 0.

    ``rows.weights`` must be in rows. Rows in a bin beyond ``bin_times`` have no time.
    ``quantile_offset`` is the current ``TimeIntercept.offset``.
    """
    link, statistics, n_bins = objective.link, objective.statistics, len(bin_times)
    is_used = (rows.time_bins < n_bins) & (rows.weights > 0)
    logits, y, weights, bins = (array[is_used] for array in rows)
    weights = weights.astype(np.float64)
    bin_means, bin_weights = make_bin_matrix(bins, weights, n_bins)
    predictions = link.to_predictions(torch.from_numpy(logits)).numpy()
    residuals = statistics.expand_labels(y) - predictions
    is_labeled, centers = ~np.isnan(residuals), np.zeros(residuals.shape[1])
    if objective.quantiles is not None:  # its residuals have a nonzero mean
        centers -= quantile_offset
        for output in np.flatnonzero(is_labeled.any(axis=0)):
            column = residuals[:, output]  # a bin has too few rows for a tail quantile
            limits = np.nanquantile(column, [WINSORIZED_FRACTION, 1 - WINSORIZED_FRACTION])
            centers[output] = np.nanmean(column.clip(*limits, out=column))

    # Each output uses the rows with its label. A bin with less than the mean fraction of them gets
    # a partial step, so that it is no noisier than its weight implies.
    fractions = bin_means @ is_labeled.astype(float)
    mean_fractions = (bin_weights @ fractions / max(bin_weights.sum(), 1e-30)).clip(_MIN_FRACTION)
    predicted = bin_means @ (predictions * (is_labeled + _MIN_FRACTION))
    predicted /= fractions + _MIN_FRACTION
    label_weights = bin_weights[:, None] * fractions
    fractions = np.maximum(fractions, mean_fractions)
    residuals = centers + np.nan_to_num(residuals - centers) / fractions[bins]
    mean_residuals = bin_means @ residuals

    # A step on the link scale where a bin has many events, and Newton's step where it has few,
    # which is finite and unbiased.
    is_observed = bin_weights > 0
    mean = bin_weights @ predicted / max(bin_weights.sum(), 1e-30)
    values, n_outputs = offsets.astype(np.float64), offsets.shape[1]
    if not is_observed.any():
        return InterceptSeries(bin_times, values, bin_weights, np.zeros(n_outputs), 0.0)
    event_rates = fractions[is_observed, -n_outputs:] * statistics.compute_event_rate(mean, link)
    n_events = bin_weights[is_observed, None] * event_rates
    damping = n_events / (n_events + _DAMPING_EVENTS)
    before = torch.from_numpy(predicted[is_observed])
    after = before + torch.from_numpy(mean_residuals[is_observed] * damping)
    values[is_observed] += (link.to_logits(after) - link.to_logits(before)).numpy() / damping
    for column, column_weights in zip(values.T, label_weights.T[-n_outputs:], strict=True):
        _interpolate_unlabeled_bins(column, column_weights, is_observed)

    derivatives = link.compute_derivative(torch.from_numpy(predictions)).numpy()
    cell_weights = weights[:, None] * (is_labeled + _MIN_FRACTION)
    derivative = np.average(derivatives, axis=0, weights=cell_weights)
    squares = np.square(weights) @ np.square(residuals - mean_residuals[bins]) / derivative**2
    degrees_of_freedom = bin_weights.sum() - (bin_means @ weights).sum()
    return InterceptSeries(bin_times, values, bin_weights, squares[-n_outputs:], degrees_of_freedom)


def _interpolate_unlabeled_bins(
    values: np.ndarray, label_weights: np.ndarray, has_rows: np.ndarray
) -> None:
    """Fill in the bins whose rows all lack the label, such as the days of a reporting delay.

    Weights fall with the squared distance, so a bin further from the labels averages more of them.
    """
    labeled, unlabeled = (
        np.flatnonzero(label_weights),
        np.flatnonzero(has_rows & (label_weights == 0)),
    )
    if len(labeled):
        weights = label_weights[labeled] / np.square(unlabeled[:, None] - labeled)
        values[unlabeled] = weights @ values[labeled] / weights.sum(axis=1)


def merge_series(a: InterceptSeries, b: InterceptSeries, unit: float) -> InterceptSeries:
    """Pool two series into bins whose width suits both."""
    times, values, weights = (np.concatenate(pair) for pair in zip(a[:3], b[:3], strict=True))
    times, values, weights = times[weights > 0], values[weights > 0], weights[weights > 0]
    width = select_bin_width(times, weights.sum(), unit)
    cells, bins = np.unique(times // width, return_inverse=True)
    bin_means, bin_weights = make_bin_matrix(bins, weights, len(cells))
    return InterceptSeries(
        cells * width + bin_means @ (times % width),
        bin_means @ values,
        bin_weights,
        a.sum_of_squares + b.sum_of_squares,
        a.degrees_of_freedom + b.degrees_of_freedom,
    )
