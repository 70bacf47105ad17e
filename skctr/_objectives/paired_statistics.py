"""The statistics of several label columns, of which any can be missing in a row."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from skctr._objectives.label_statistics import (
    MAX_SIGNALS,
    LabelStatistics,
    MultilabelStatistics,
    RegressionStatistics,
    select_most_sorted,
    to_dense_csr,
)
from skctr._objectives.links import ColumnwiseLink, Link

_N_CODES = 521  # a prime above the codes of one column, so that a change of any one changes it


class PairedStatistics(LabelStatistics):
    """The statistics are the missing fraction of a row, its measures, and 1 minus each measure.

    A missing label adds to neither statistic of its pair, so their sum is the observed weight.
    """

    @abstractmethod
    def compute_measures(self, y: np.ndarray) -> np.ndarray:
        """Return ``(n_rows, n_measures)`` values in [0, 1], or NaN for a missing label."""

    @property
    @abstractmethod
    def measure_means(self) -> np.ndarray: ...

    def compute(self, y: np.ndarray) -> sparse.csr_array:
        measures = self.compute_measures(y)
        pairs = np.nan_to_num(np.hstack([measures, 1 - measures]) / self.n_measures)
        return to_dense_csr(np.column_stack([np.isnan(measures).mean(axis=1), pairs]))

    def make_projection(self) -> np.ndarray:
        """A missing measure becomes its mean, so that it has no residual to explain."""
        means = self.measure_means
        deviations = np.vstack([np.zeros_like(means), np.diag(1 - means), np.diag(-means)])
        return deviations + means / self.n_measures

    def _impute_measures(self, y: np.ndarray) -> np.ndarray:
        measures = self.compute_measures(y)
        return np.where(np.isnan(measures), self.measure_means, measures)

    def _split_totals(self, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the weight of each measure, over the rows that observe it."""
        sums, complements = totals[1:].reshape(2, -1)
        return sums / (sums + complements), (sums + complements) * self.n_measures


@dataclass(frozen=True, eq=False)
class PartialMultilabelStatistics(PairedStatistics, MultilabelStatistics):
    label_weights: np.ndarray  # (2, n_labels) of the negative and the positive rows

    @property
    def measure_means(self) -> np.ndarray:
        return self.label_weights[1] / self.label_weights.sum(axis=0)

    @property
    def event_increments(self) -> np.ndarray:
        return np.append(1, np.full(2 * self.n_labels, 1 / self.n_labels))

    def compute_measures(self, y: np.ndarray) -> np.ndarray:
        return y.astype(float)

    def compute_mean(self, totals: np.ndarray) -> np.ndarray:
        return self._split_totals(totals)[0]

    def count_events(self, totals: np.ndarray, link: Link) -> np.ndarray:
        return totals[1:].reshape(2, -1).min(axis=0) * self.n_labels

    def compute_signals(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The labels with the most events."""
        order = np.argsort(-self.label_weights.min(axis=0), kind="stable")
        return self._impute_measures(y).T[order[:MAX_SIGNALS]]


@dataclass(frozen=True, eq=False)
class MultiOutputStatistics(PairedStatistics):
    """Each output has the two measures of a single regression target."""

    columns: list[RegressionStatistics]

    @property
    def n_measures(self) -> int:
        return 2 * len(self.columns)

    @cached_property
    def measure_means(self) -> np.ndarray:
        return np.concatenate(
            [
                column.distribution.probabilities
                @ column.compute_measures(column.distribution.values)
                for column in self.columns
            ]
        )

    @property
    def event_increments(self) -> np.ndarray:
        increments = np.concatenate([column.event_increments[1:] for column in self.columns])
        return np.append(1, np.tile(increments / len(self.columns), 2))

    def compute_measures(self, y: np.ndarray) -> np.ndarray:
        measures = np.hstack([column.compute_measures(y) for column, y in self._zip_columns(y)])
        return np.where(np.isnan(y).repeat(2, axis=1), np.nan, measures)

    def compute_mean(self, totals: np.ndarray) -> np.ndarray:
        lower, upper = np.array([(c.lower_bound, c.upper_bound) for c in self.columns]).T
        return lower + (upper - lower) * self._split_totals(totals)[0][::2]

    def compute_event_rate(self, mean: np.ndarray, link: Link) -> np.ndarray:
        assert isinstance(link, ColumnwiseLink)
        pairs = zip(self.columns, link.links, strict=True)
        return np.array([column.compute_event_rate(mean, link) for column, link in pairs])

    def count_events(self, totals: np.ndarray, link: Link) -> np.ndarray:
        event_rates = self.compute_event_rate(self.compute_mean(totals), link)
        return self._split_totals(totals)[1][::2] * event_rates

    def compute_signals(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The ranks of the most often observed outputs."""
        order = np.argsort(np.isnan(y).sum(axis=0), kind="stable")
        return self._impute_measures(y).T[1::2][order[:MAX_SIGNALS]]

    def compute_codes(self, y: np.ndarray) -> np.ndarray:
        codes = np.zeros(len(y), np.int64)
        for column, values in self._zip_columns(y):
            column_codes = column.compute_codes(np.nan_to_num(values))
            codes = (3 * codes + np.where(np.isnan(values), -1, column_codes)) % _N_CODES
        return codes

    def compute_bins(self, y: np.ndarray) -> np.ndarray:
        return select_most_sorted(
            column.compute_bins(values[~np.isnan(values)])
            for column, values in self._zip_columns(y)
        )

    def _zip_columns(self, y: np.ndarray) -> zip[tuple[RegressionStatistics, np.ndarray]]:
        return zip(self.columns, y.T, strict=True)
