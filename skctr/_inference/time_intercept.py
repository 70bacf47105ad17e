"""A member's time-varying intercept, as a function of each row's time."""

from typing import NamedTuple

import numpy as np


class InterceptSeries(NamedTuple):
    """Noisy estimates of the intercept in time bins, which each update extends."""

    times: np.ndarray  # (n_bins,) ascending: the mean time of each bin's rows
    values: np.ndarray  # (n_bins, n_outputs)
    weights: np.ndarray  # (n_bins,) in rows
    sum_of_squares: np.ndarray  # (n_outputs,) of the rows' residuals within bins, in logits
    degrees_of_freedom: float

    @property
    def row_stds(self) -> np.ndarray:
        """One pseudo-row of unit variance keeps them positive for a constant or tiny sample."""
        return np.sqrt((self.sum_of_squares + 1) / (self.degrees_of_freedom + 1))


class TimeIntercept(NamedTuple):
    """A piecewise-linear function: smoothed over the series, then forecast, then constant."""

    knots: np.ndarray  # (n_knots,) ascending
    values: np.ndarray  # (n_knots, n_outputs)
    offset: np.ndarray  # (n_outputs,) of the values from the series, as a quantile has from a mean
    series: InterceptSeries

    @property
    def current_time(self) -> float:
        """The time of a row that has none."""
        return float(self.series.times[-1])

    def with_offset(self, offset: np.ndarray) -> TimeIntercept:
        return self._replace(values=self.values + (offset - self.offset), offset=offset)

    def transform(self, factor: np.ndarray, shift: np.ndarray) -> TimeIntercept:
        """Return ``factor * intercept + shift``."""
        series = self.series._replace(
            values=factor * self.series.values + shift,
            sum_of_squares=factor**2 * self.series.sum_of_squares,
        )
        return TimeIntercept(self.knots, factor * self.values + shift, factor * self.offset, series)

    def evaluate(self, times: np.ndarray) -> np.ndarray:
        """Return the ``(n_rows, n_outputs)`` offsets of the logits."""
        times = np.where(np.isnan(times), self.current_time, times)
        positions = np.interp(times, self.knots, np.arange(len(self.knots)))
        lower = np.minimum(positions.astype(int), len(self.knots) - 2)
        fractions = (positions - lower)[:, None]
        return self.values[lower] * (1 - fractions) + self.values[lower + 1] * fractions
