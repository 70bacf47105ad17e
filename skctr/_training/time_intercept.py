"""The time-varying intercept during training: it takes what the features leave unexplained."""

from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
import torch

from skctr._data.factorization import FactorizedData
from skctr._data.schema import Schema
from skctr._features.time_covariates import CovariateKernels, compute_covariate_kernels
from skctr._inference.time_intercept import InterceptSeries, TimeIntercept
from skctr._objectives.links import Link
from skctr._objectives.objective import Objective
from skctr._training.intercept_series import (
    ScoredRows,
    estimate_series,
    make_bin_matrix,
    merge_series,
    select_bin_width,
)
from skctr._training.structural_model import StructuralModel

_FORECAST_HORIZONS = 2.0 ** np.arange(-7, 3)  # the knots after the series, relative to its span


@dataclass(frozen=True)
class InterceptDesign:
    """The time bins of some rows. ``unit`` is a day for timestamps, and otherwise 1."""

    starts: np.ndarray
    times: np.ndarray  # each bin's mean
    unit: float
    covariate_kernels: CovariateKernels

    @classmethod
    def from_rows(
        cls, data: FactorizedData, schema: Schema, unit: float, uses_covariates: bool
    ) -> Self | None:
        data = data.take(np.flatnonzero(np.isfinite(data.times)))
        if not len(data):
            return None
        width = select_bin_width(data.times, len(data), unit)
        cells, bins = np.unique(data.times // width, return_inverse=True)
        bin_means, _ = make_bin_matrix(bins, np.maximum(data.weights, 1e-30), len(cells))
        kernels = CovariateKernels([], [])
        if uses_covariates:
            kernels = compute_covariate_kernels(data, schema, bin_means, is_timestamp=unit > 1)
        return cls(cells * width, cells * width + bin_means @ (data.times % width), unit, kernels)

    def assign(self, times: np.ndarray) -> np.ndarray:
        """Rows without a time get the index after the last bin."""
        return np.where(
            np.isnan(times), len(self.starts), self.starts[1:].searchsorted(times, "right")
        )


class InterceptTracker:
    """Holds the offsets that training adds to each time bin's logits, and their smooth part.

    The model stores each bin's time and estimate, so bins below ``min_frequency`` are ignored.
    """

    def __init__(
        self,
        design: InterceptDesign,
        objective: Objective,
        batch_size: int,
        min_frequency: int,
        device: torch.device,
    ) -> None:
        self.design, self.objective = design, objective
        self.batch_size, self.min_frequency = batch_size, min_frequency
        shape = len(design.times) + 1, objective.n_outputs  # rows without a time have no offset
        self.offsets = torch.zeros(shape, dtype=torch.float32, device=device)
        self.intercept: TimeIntercept | None = None

    def estimate_series(self, rows: ScoredRows) -> InterceptSeries:
        """``rows.weights`` are those of the loss, in which a full batch has a weight of 1."""
        is_frequent = np.bincount(rows.time_bins)[rows.time_bins] >= self.min_frequency
        rows = rows._replace(weights=rows.weights * is_frequent * self.batch_size)
        offsets = self.offsets[:-1].cpu().numpy()
        quantile_offset = self.intercept.offset if self.intercept else 0.0
        return estimate_series(self.objective, rows, self.design.times, offsets, quantile_offset)

    def set_intercept(self, intercept: TimeIntercept) -> None:
        self.intercept = intercept
        self.offsets[:-1] = torch.from_numpy(intercept.evaluate(self.design.times))

    def track(self, rows: ScoredRows) -> None:
        """Refit on recent training rows. The mean of the series is left to the module's bias.

        The offsets include each bin's shock, so that the network does not fit that noise.
        """
        series = self.estimate_series(rows)
        if series.weights.any():
            intercept, shocks = self.forecast(series, rows.mean_logits, None)
            mean = np.average(series.values, axis=0, weights=series.weights)
            self.set_intercept(intercept.with_offset(-mean))
            bins = torch.from_numpy(np.flatnonzero(series.weights))
            self.offsets[bins] += torch.from_numpy(shocks).to(self.offsets)

    def remove_mean_error(self, rows: ScoredRows) -> None:
        """Shift the offsets until the mean error of ``rows`` is worth at most one batch's gradient.

        If the network and the forecast both corrected it, each would cancel the other's overshoot,
        and they would drift apart without bound.
        """
        assert self.intercept is not None
        series = self.estimate_series(rows)
        errors = series.values + self.intercept.offset - self.offsets[:-1].cpu().numpy()
        shift = series.weights @ errors / (series.weights.sum() + self.batch_size)
        self.offsets[:-1] += torch.from_numpy(shift).to(self.offsets)

    def forecast(
        self, series: InterceptSeries, mean_logits: np.ndarray, previous: InterceptSeries | None
    ) -> tuple[TimeIntercept, np.ndarray]:
        """Return the intercept function, and the shock that each bin with rows adds to it.

        ``mean_logits`` are those of the rows of ``series``, including their intercept.
        """
        unit, bins = self.design.unit, np.flatnonzero(series.weights)
        kernels = [kernel[np.ix_(bins, bins)] for kernel in chain(*self.design.covariate_kernels)]
        series = series._replace(
            times=series.times[bins], values=series.values[bins], weights=series.weights[bins]
        )
        if previous:  # an update, whose design has no covariates
            series = merge_series(previous, series, unit)
        times, scales = series.times, series.row_stds
        shock_groups = np.unique(times // unit if unit > 1 else times, return_inverse=True)[1]
        model = StructuralModel(
            times, series.values / scales, 1 / series.weights, shock_groups, kernels
        )
        horizons = (np.ptp(times) or unit) * _FORECAST_HORIZONS
        knots = np.unique(np.append(times, times[-1] + horizons))
        shift = _marginalize_shocks(self.objective.link, mean_logits, model.typical_shocks * scales)
        series = series._replace(values=series.values - model.covariate_effects * scales)
        intercept = TimeIntercept(knots, model.predict(knots) * scales + shift, 0 * scales, series)
        return intercept, model.shocks * scales - shift


def _marginalize_shocks(link: Link, logits: np.ndarray, shocks: np.ndarray) -> np.ndarray:
    """Return the shift of ``logits`` that gives their mean prediction over unknown future shocks.

    Shocks of mean 0 raise the mean of a count, and move a probability toward one half.
    """
    predictions = link.to_predictions(torch.from_numpy(logits + np.vstack([shocks, -shocks])))
    unshocked = link.to_predictions(torch.from_numpy(logits[None]))
    shift = link.to_logits(predictions.mean(0, keepdim=True)) - link.to_logits(unshocked)
    return shift[0].numpy()
