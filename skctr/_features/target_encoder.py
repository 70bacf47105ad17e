"""Target encoding: from an id's label statistics to its smoothed log-odds and its count."""

from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import numpy as np
from scipy import sparse

from skctr._data.factorization import FactorizedData
from skctr._features.time_decay import TimeDecay
from skctr._hashing import make_salts

N_KNOTS = 12  # of the piecewise-linear embedding of each encoding
STEPS_PER_KNOT = 23  # so that a position among the knots fits in one byte
MAX_STATISTICS = 8
PRIOR_WEIGHT = 3
_MAX_POSITION = (N_KNOTS - 1) * STEPS_PER_KNOT
_LOG_ODDS_SCALE = 1.5  # most knots lie within this distance of the prior, as most ids do


def assign_statistic_columns(totals: np.ndarray, n_measures: int) -> np.ndarray:
    """Map each label statistic to one of at most ``MAX_STATISTICS`` columns.

    The rarest classes share the last column. The rarest measures are added to the remainder. The
    complements of paired statistics get columns of their own, beyond the limit.
    """
    if _is_paired(len(totals), n_measures):
        return pair_columns(assign_statistic_columns(totals[: 1 + n_measures], n_measures))
    if len(totals) <= MAX_STATISTICS:
        return np.arange(len(totals))
    if not n_measures:
        return np.minimum(np.argsort(np.argsort(-totals, kind="stable")), MAX_STATISTICS - 1)
    columns = np.append(0, 1 + np.argsort(np.argsort(-totals[1:], kind="stable")))
    return np.where(columns < MAX_STATISTICS, columns, 0)


def pair_columns(columns: np.ndarray) -> np.ndarray:
    """Append the columns of the complements. One of a measure in the remainder joins it there."""
    return np.append(columns, np.where(columns[1:] > 0, columns[1:] + columns.max(), 0))


def compute_priors(
    columns: np.ndarray, totals: np.ndarray, event_increments: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's smoothed fraction of ``totals``, and its increment per event."""
    increments = event_increments[np.unique(columns, return_index=True)[1]]
    totals = np.bincount(columns, totals) + increments / 2
    return totals / totals.sum(), increments


def _is_paired(n_statistics: int, n_measures: int) -> bool:
    return n_measures > 0 and n_statistics == 1 + 2 * n_measures


def compute_log_odds(positives: np.ndarray, totals: np.ndarray, prior: float) -> np.ndarray:
    """Return the log-odds ratio to ``prior`` of a rate that is smoothed toward ``prior``."""
    negatives = totals - positives
    return np.log((positives / prior + PRIOR_WEIGHT) / (negatives / (1 - prior) + PRIOR_WEIGHT))


@dataclass(frozen=True, eq=False)
class TargetEncoder:
    """Defines the columns of the target statistics, and the encodings computed from them.

    With ``time_decay``, every column and every encoding has a second, time-decayed version.
    """

    statistic_columns: np.ndarray  # the column of each label statistic
    priors: np.ndarray  # each column's fraction of the whole table
    n_measures: int  # as in LabelStatistics
    crosses: list[tuple[int, ...]]  # of id fields
    time_decay: TimeDecay | None = None
    leaking_fields: tuple[int, ...] = ()  # id fields that are always encoded as an unseen id

    @property
    def n_columns(self) -> int:
        return len(self.priors) * (2 if self.time_decay else 1)

    @property
    def n_encodings(self) -> int:
        return (len(self.list_rates(self.priors)) + 1) * (2 if self.time_decay else 1)

    @cached_property
    def unseen_positions(self) -> np.ndarray:
        return self.compute_positions(np.zeros((1, self.n_columns)))[0]

    @cached_property
    def cross_salts(self) -> np.ndarray:
        return ~make_salts(np.arange(len(self.crosses)))

    def compute_entries(
        self, data: FactorizedData, statistics: sparse.csr_array
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns that each row adds to, and the values: ``(n_rows, n_entries)``."""
        columns = self.statistic_columns[statistics.indices]
        columns = columns.reshape(len(data), -1 if len(data) else 1)
        values = data.weights[:, None] * statistics.data.reshape(columns.shape)
        if self.time_decay is None:
            return columns, values
        decayed = values * self.time_decay.compute_weights(data.times)[:, None]
        return np.hstack([columns, columns + len(self.priors)]), np.hstack([values, decayed])

    def sum_by_group(
        self, data: FactorizedData, statistics: sparse.csr_array, groups: np.ndarray, n_groups: int
    ) -> np.ndarray:
        """Return the ``(n_groups, n_columns)`` target statistics of the rows in each group."""
        columns, values = self.compute_entries(data, statistics)
        cells = (groups[:, None] * np.int64(self.n_columns) + columns).ravel()
        return np.bincount(cells, values.ravel(), n_groups * self.n_columns).reshape(n_groups, -1)

    def hash_cross(self, data: FactorizedData, cross: int) -> np.ndarray:
        """Return each row's key in one cross: the sum of its fields' keys and the cross's salt."""
        keys = (data.uniques[field].keys.take(data.codes[field]) for field in self.crosses[cross])
        return sum(keys, self.cross_salts[cross])

    def hash_crosses(self, vocabulary_keys: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Return ``(n_crosses, n_rows)`` keys of ``(n_id_fields, n_rows)`` vocabulary indices."""
        fields, is_used = self._padded_crosses
        keys = vocabulary_keys.take(ids[fields])
        keys *= is_used
        return keys.sum(axis=0) + self.cross_salts[:, None]

    def apply_time_decay(self, statistics: np.ndarray) -> np.ndarray:
        """Rescale stored statistics to the end of the rows seen so far."""
        decay = self.time_decay
        if decay is None:
            return statistics
        return statistics * decay.compute_factors(decay.totals, decay.now, self.priors)

    def compute_positions(self, statistics: np.ndarray) -> np.ndarray:
        """Convert ``(..., n_columns)`` statistics to ``(..., n_encodings)`` one-byte positions."""
        columns, n_priors = np.moveaxis(statistics, -1, 0), len(self.priors)
        positions = np.empty((*statistics.shape[:-1], self.n_encodings), np.uint8)
        outputs = (positions[..., index] for index in range(self.n_encodings))
        for start in range(0, len(columns), n_priors):
            sums = columns[start : start + n_priors]
            for positives, totals, prior in self.list_rates(sums):
                ratio = compute_log_odds(positives, totals, prior)
                squashed = 0.5 + 0.6 * ratio / (_LOG_ODDS_SCALE + np.abs(ratio))
                next(outputs)[...] = (squashed * _MAX_POSITION).clip(0, _MAX_POSITION)
            counts = sum(sums[1:], sums[0])
            next(outputs)[...] = (np.log2(1 + counts) * STEPS_PER_KNOT).clip(0, _MAX_POSITION)
        return positions

    def list_rates(self, sums: np.ndarray) -> list[tuple[np.ndarray, np.ndarray, float]]:
        """Return the positives, the total and the prior of each encoding of ``(n_priors, ...)``.

        The first column is redundant if it is a remainder, or one of two classes.
        """
        priors, n_measures = self.priors.tolist(), self.n_measures
        if _is_paired(len(self.statistic_columns), n_measures):
            pairs = enumerate(range(len(priors) // 2 + 1, len(priors)), start=1)
            return [
                (
                    sums[column] * n_measures,
                    (sums[column] + sums[complement]) * n_measures,
                    priors[column] / (priors[column] + priors[complement]),
                )
                for column, complement in pairs
            ]
        totals = sum(sums[1:], sums[0])
        if n_measures:
            return [
                (np.minimum(positives * n_measures, totals), totals, prior * n_measures)
                for positives, prior in zip(sums[1:], priors[1:], strict=True)
            ]
        columns = range(1 if len(priors) == 2 else 0, len(priors))
        return [(sums[column], totals, priors[column]) for column in columns]

    @cached_property
    def _padded_crosses(self) -> tuple[np.ndarray, np.ndarray]:
        """The ``(max_order, n_crosses)`` fields, and a factor of 0 for the padding."""
        fields = np.array(list(zip_longest(*self.crosses, fillvalue=-1)))
        return fields, (fields >= 0).astype(np.uint64)[..., None]
