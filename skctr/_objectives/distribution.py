"""The weighted empirical distribution of a regression target."""

from typing import NamedTuple, Self

import numpy as np


class Distribution(NamedTuple):
    values: np.ndarray  # unique, in ascending order
    weights: np.ndarray

    @classmethod
    def from_samples(cls, values: np.ndarray, weights: np.ndarray) -> Self:
        unique_values, codes = np.unique(values[weights > 0], return_inverse=True)
        return cls(unique_values, np.bincount(codes, weights[weights > 0]))

    @property
    def probabilities(self) -> np.ndarray:
        return self.weights / self.weights.sum()

    @property
    def mean(self) -> float:
        return float(self.probabilities @ self.values)

    @property
    def std(self) -> float:
        """The standard deviation. ``hypot`` avoids overflow and underflow in the squares."""
        deviations = (self.values - self.mean) * self.probabilities**0.5
        return float(np.hypot.reduce(np.append(0, deviations)))

    def compute_quantile(self, quantile: float) -> float:
        return float(self.values[self.probabilities.cumsum()[:-1].searchsorted(quantile)])

    def compress(self, n_bins: int, n_tail_values: int = 0) -> Distribution:
        """Replace the values in each of ``n_bins`` equal-weight bins by their mean.

        Values heavier than one bin, and ``n_tail_values`` at each end, stay exact.
        """
        probabilities = self.probabilities
        is_exact = probabilities * n_bins >= 1
        is_exact[:n_tail_values] = is_exact[max(0, len(is_exact) - n_tail_values) :] = True
        bins = ((probabilities.cumsum() - probabilities / 2) * n_bins).astype(int)
        starts = np.flatnonzero(np.append(True, (np.diff(bins) > 0) | is_exact[1:] | is_exact[:-1]))
        means = np.add.reduceat(self.values * probabilities, starts)
        means /= np.add.reduceat(probabilities, starts)
        means = np.where(is_exact[starts], self.values[starts], means)
        return Distribution(means, np.add.reduceat(self.weights, starts))

    def compute_ranks(self, values: np.ndarray) -> np.ndarray:
        """Return ranks in [0, 1], proportional to the weight strictly below each value."""
        weights_below = self.weights.cumsum() - self.weights
        return np.interp(values, self.values, weights_below / (weights_below[-1] or 1))
