"""A permutation test for groups whose labels are less dispersed than those of independent rows.

The statistic is the sum of residual products over the pairs of rows within a group. An effect that
a group's rows have in common makes it positive. Only labels that compete, as when one candidate
of a request is chosen, make it negative.
"""

import numpy as np
from scipy.optimize import isotonic_regression

CRITICAL_Z_SCORE = -4.5  # p = 3e-6, since a table gets hundreds of tests
_MIN_VARIANCE_RATIO = 0.1  # discrete labels can give several groups equal means by chance


class Grouping:
    """Rows in groups, given as non-negative ``codes``, and the groups in strata of similar size.

    Labels are compared only within a stratum, because with one positive per request the mean label
    depends on the group size.
    """

    def __init__(self, codes: np.ndarray) -> None:
        self.codes = codes
        self.sizes = np.bincount(codes)
        n_groups = np.bincount(self.sizes)  # by size
        sizes = np.arange(len(n_groups), dtype=float)
        size_strata = np.ceil(2 * np.log2(np.maximum(sizes, 1))).astype(int)  # 2 per doubling
        self.strata = size_strata[self.sizes]
        self._n_rows = np.maximum(np.bincount(size_strata, n_groups * sizes), 2)
        n_pairs = n_groups * sizes * (sizes - 1)  # ordered pairs
        self._n_pairs = np.bincount(size_strata, n_pairs)
        self._n_triples = np.bincount(size_strata, n_pairs * (sizes - 2))
        self._pair_fractions = self._n_pairs / (self._n_rows * (self._n_rows - 1))

    def compute_z_score(self, signals: np.ndarray, predictions: np.ndarray | None = None) -> float:
        """Return the lowest z-score over ``(n_signals, n_rows)`` labels and maximum group sizes.

        The maximum size varies because the effects of frequent ids would hide the dependence in
        small groups. The statistic of ``predictions``, of the same shape, is subtracted.
        """
        if not self._n_pairs.any():
            return 0.0
        statistics, means, variances = self._compute_statistics(signals)
        statistics += self._compute_size_effects(means)
        if predictions is not None:
            statistics -= self._compute_statistics(predictions)[0]
        # The locally most powerful weights, for a correlation of -1 / (group size - 1).
        is_informative = (variances > 1e-12) & (self._n_pairs > 0)
        weights = is_informative * self._n_rows / np.maximum(self._n_pairs, 1)
        totals = (weights * statistics / np.maximum(variances, 1e-12)).cumsum(axis=1)
        # The null cumulants. The third omits a term in the labels' skewness, which is conservative.
        corrections = 1 - self._pair_fractions  # for the estimated mean
        second = (2 * self._n_pairs * corrections * weights**2).cumsum(axis=1).clip(1e-6)
        third = (8 * self._n_triples * corrections * weights**3).cumsum(axis=1)
        return float(_correct_skewness(totals / second**0.5, third / second**1.5).min())

    def compute_co_occurrence(self, signals: np.ndarray) -> np.ndarray:
        """Return, per group, how often two rows both have an event, relative to independent rows.

        It is estimated per stratum, and is the minimum over the 0/1 ``signals``. For groups of
        ``m`` requests with one event each it is about ``1 - 1/m``, also on a sample of the rows.
        """
        totals, squares = self._sum_moments(signals)
        observed = self._sum_by_stratum(totals**2 - squares)
        all_pairs = self._sum_by_stratum(totals) ** 2 - self._sum_by_stratum(squares)
        expected = all_pairs * self._pair_fractions
        ratios = np.divide(
            observed, expected, out=np.full_like(observed, np.nan), where=expected > 0
        )
        return np.nan_to_num(np.fmin.reduce(ratios))[self.strata]

    def _compute_statistics(self, signals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the centered statistic, and the labels' mean and variance, by stratum."""
        totals, squares = self._sum_moments(signals)
        means = self._sum_by_stratum(totals) / self._n_rows
        squared_errors = self._sum_by_stratum(squares) - self._n_rows * means**2
        residual_sums = totals - self.sizes * means[:, self.strata]
        pair_sums = self._sum_by_stratum(residual_sums**2) - squared_errors
        statistics = pair_sums + self._pair_fractions * squared_errors
        return statistics, means, squared_errors / self._n_rows

    def _compute_size_effects(self, means: np.ndarray) -> np.ndarray:
        """Return the part of the statistic that is due to means that increase with the group size.

        Competition only lowers the mean of a large group. If events add rows, as repeat purchases
        do, then the size depends on the labels, and conditioning on it would fake a dependence.
        """
        has_pairs, deviations = self._n_pairs > 0, np.zeros_like(means)
        for deviation, values in zip(deviations, means[:, has_pairs], strict=True):
            fitted = isotonic_regression(values, weights=self._n_rows[has_pairs], increasing=False)
            deviation[has_pairs] = values - fitted.x
        return self._n_pairs * deviations**2

    def _sum_moments(self, signals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sums of ``signals`` and of their squares, both ``(n_signals, n_groups)``."""
        return _sum_by_code(self.codes, signals), _sum_by_code(self.codes, signals**2)

    def _sum_by_stratum(self, values: np.ndarray) -> np.ndarray:
        return _sum_by_code(self.strata, values)


def _correct_skewness(z_scores: np.ndarray, skewness: np.ndarray) -> np.ndarray:
    """Return the normal z-scores with the lower tail probabilities of a scaled chi-squared.

    This is the signed root of its deviance. A positive z-score becomes 0.
    """
    skewness = np.maximum(skewness, 1e-4)
    ratios = np.clip(1 + z_scores * skewness / 2, _MIN_VARIANCE_RATIO, 1)
    return -np.sqrt(8 * np.abs(ratios - 1 - np.log(ratios))) / skewness


def _sum_by_code(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sum the last axis of 1-D or 2-D ``values`` by ``codes``."""
    if values.ndim == 1:
        return np.bincount(codes, values)
    return np.stack([np.bincount(codes, row) for row in values])
