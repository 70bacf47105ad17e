"""The additive statistics of encoded labels, for target encoding, splits and the intercept."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse

from skctr._hashing import mix_bits
from skctr._objectives.distribution import Distribution
from skctr._objectives.links import Link

MAX_SIGNALS = 8
_N_MULTILABEL_CODES = 251  # a prime, so that a change of any one label changes the code
_MISSING_LABEL_CODE = 101
_N_RANK_BINS, _N_HASH_BUCKETS = 32, 16


class LabelStatistics(ABC):
    """Maps each label to non-negative statistics that sum to 1.

    The statistics are either class indicators, or ``n_measures`` values in [0, 1], each divided by
    ``n_measures``, after a first column with the remainder. ``totals`` are their weighted sums.
    """

    @property
    def n_measures(self) -> int:
        return 0

    @property
    @abstractmethod
    def event_increments(self) -> np.ndarray:
        """What one event adds to each statistic, which sets the variance of its total."""

    @abstractmethod
    def compute(self, y: np.ndarray) -> sparse.csr_array:
        """Return ``(n_rows, n_statistics)``, with the same number of entries in every row."""

    def make_projection(self) -> np.ndarray:
        """Return the matrix from a row's statistics to those that are not redundant."""
        n_statistics = len(self.event_increments)
        return np.eye(n_statistics)[:, 1 if self.n_measures or n_statistics == 2 else 0 :]

    def compute_totals(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights @ self.compute(y)

    @abstractmethod
    def compute_mean(self, totals: np.ndarray) -> np.ndarray:
        """Return the mean label, in the shape of one row of predictions."""

    def expand_labels(self, y: np.ndarray) -> np.ndarray:
        """Return the labels in the shape of the predictions."""
        return y if y.ndim == 2 else y[:, None]

    @abstractmethod
    def compute_event_rate(self, mean: np.ndarray, link: Link) -> np.ndarray | float:
        """Return the events per row. ``n`` events estimate a logit with a variance of ``1 / n``."""

    def count_events(self, totals: np.ndarray, link: Link) -> np.ndarray | float:
        return totals.sum() * self.compute_event_rate(self.compute_mean(totals), link)

    @abstractmethod
    def compute_signals(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return ``(n_signals, n_rows)`` targets in [0, 1] to screen features on, best first."""

    @abstractmethod
    def compute_codes(self, y: np.ndarray) -> np.ndarray:
        """Return small integers that are equal for equal labels, and rarely for others."""

    def compute_bins(self, y: np.ndarray) -> np.ndarray:
        """Return small integers that form long runs if the rows are sorted by their label."""
        return self.compute_codes(y)


@dataclass(frozen=True)
class ClassStatistics(LabelStatistics):
    n_classes: int

    @property
    def event_increments(self) -> np.ndarray:
        return np.ones(self.n_classes)

    def compute(self, y: np.ndarray) -> sparse.csr_array:
        entries = np.ones(len(y)), y, np.arange(len(y) + 1)
        return sparse.csr_array(entries, shape=(len(y), self.n_classes))

    def compute_mean(self, totals: np.ndarray) -> np.ndarray:
        return totals / totals.sum()

    def expand_labels(self, y: np.ndarray) -> np.ndarray:
        return y[:, None] == np.arange(self.n_classes)

    def compute_event_rate(self, mean: np.ndarray, link: Link) -> float:
        return float(mean.min())

    def count_events(self, totals: np.ndarray, link: Link) -> float:
        return float(totals.sum() - totals.max())

    def compute_signals(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Indicators of the most frequent classes. A binary target needs only one."""
        n_signals = 1 if self.n_classes == 2 else MAX_SIGNALS
        by_frequency = np.argsort(-self.compute_totals(y, weights), kind="stable")
        return (y == by_frequency[:n_signals, None]).astype(float)

    def compute_codes(self, y: np.ndarray) -> np.ndarray:
        return y


@dataclass(frozen=True)
class MultilabelStatistics(LabelStatistics):
    """Each label is a measure. Only rows of a validation set can have a missing label."""

    n_labels: int

    @property
    def n_measures(self) -> int:
        return self.n_labels

    @property
    def event_increments(self) -> np.ndarray:
        return np.append(1, np.full(self.n_labels, 1 / self.n_labels))

    def compute(self, y: np.ndarray) -> sparse.csr_array:
        return _stack_measures(np.nan_to_num(y).astype(float))

    def compute_mean(self, totals: np.ndarray) -> np.ndarray:
        positives = totals[1:] * self.n_labels
        return positives / np.maximum(totals.sum(), positives * (1 + 1e-6))

    def compute_event_rate(self, mean: np.ndarray, link: Link) -> np.ndarray:
        return np.minimum(mean, 1 - mean)

    def compute_signals(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The most balanced labels."""
        imbalance = np.abs(np.average(y, axis=0, weights=weights) - 0.5)
        return y.T[imbalance.argsort(kind="stable")[:MAX_SIGNALS]].astype(float)

    def compute_codes(self, y: np.ndarray) -> np.ndarray:
        powers = np.array([pow(2, label, _N_MULTILABEL_CODES) for label in range(self.n_labels)])
        codes = np.nan_to_num(y, nan=_MISSING_LABEL_CODE).astype(np.int8)
        return codes @ powers % _N_MULTILABEL_CODES

    def compute_bins(self, y: np.ndarray) -> np.ndarray:
        return select_most_sorted(labels[~np.isnan(labels)].astype(np.int8) for labels in y.T)


@dataclass(frozen=True, eq=False)
class RegressionStatistics(LabelStatistics):
    """The two measures are ``y`` between its bounds, and its rank, which is robust to outliers."""

    mean: float
    std: float
    lower_bound: float
    upper_bound: float
    distribution: Distribution

    @property
    def n_measures(self) -> int:
        return 2

    @property
    def event_increments(self) -> np.ndarray:
        """The first measure's variance is relative to a Bernoulli variable of the same mean."""
        bernoulli_variance = (self.mean - self.lower_bound) * (self.upper_bound - self.mean)
        dispersion = max(self.std**2 / max(bernoulli_variance, 1e-30), 1e-9)
        return np.array([1, dispersion / 2, 1 / 2])

    def compute(self, y: np.ndarray) -> sparse.csr_array:
        return _stack_measures(self.compute_measures(y))

    def compute_measures(self, y: np.ndarray) -> np.ndarray:
        fractions = (y.astype(float) - self.lower_bound) / (self.upper_bound - self.lower_bound)
        return np.column_stack([fractions.clip(0, 1), self.distribution.compute_ranks(y)])

    def compute_mean(self, totals: np.ndarray) -> np.ndarray:
        width = self.upper_bound - self.lower_bound
        return self.lower_bound + width * self.n_measures * totals[1:2] / totals.sum()

    def compute_event_rate(self, mean: np.ndarray, link: Link) -> float:
        derivative = link.compute_derivative(torch.tensor(self.mean, dtype=torch.float64)).item()
        return float(np.clip((derivative / max(self.std, 1e-30)) ** 2, 1e-6, 1))

    def compute_signals(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self.distribution.compute_ranks(y)[None]

    def compute_codes(self, y: np.ndarray) -> np.ndarray:
        """The hash separates similar values, so that their rows are not taken for duplicates."""
        bits = (y + np.float32(0)).view(np.uint32).astype(np.uint64)  # adding 0 normalizes -0.0
        buckets = mix_bits(bits) % np.uint64(_N_HASH_BUCKETS)
        return self.compute_bins(y) * _N_HASH_BUCKETS + buckets.astype(np.int64)

    def compute_bins(self, y: np.ndarray) -> np.ndarray:
        ranks = self.distribution.compute_ranks(y)
        return (ranks * _N_RANK_BINS).astype(np.int64).clip(0, _N_RANK_BINS - 1)


def select_most_sorted(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Return the column of bins with the fewest runs, relative to a random order."""

    def compute_run_ratio(bins: np.ndarray) -> float:
        n_expected_runs = len(bins) - np.square(np.bincount(bins)).sum() / max(len(bins), 1)
        return float((1 + np.count_nonzero(np.diff(bins))) / (n_expected_runs + 1e-12))

    return min(columns, key=compute_run_ratio)


def to_dense_csr(statistics: np.ndarray) -> sparse.csr_array:
    """Zeros are stored too, so that every row has the same number of entries."""
    n_rows, n_columns = statistics.shape
    columns, row_offsets = np.tile(np.arange(n_columns), n_rows), np.arange(n_rows + 1) * n_columns
    return sparse.csr_array((statistics.ravel(), columns, row_offsets), shape=statistics.shape)


def _stack_measures(measures: np.ndarray) -> sparse.csr_array:
    return to_dense_csr(np.column_stack([1 - measures.mean(axis=1), measures / measures.shape[1]]))
