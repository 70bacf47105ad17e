"""NDCG, recall and average precision at ``k``, vectorized over the group codes ``0, 1, ...``."""

from typing import NamedTuple

import numpy as np

from skctr._objectives.auc import sort_into_ties


class _Ties(NamedTuple):
    """Runs of equal scores within groups, best first. A run has the ranks ``[start, stop)``."""

    groups: np.ndarray
    starts: np.ndarray
    stops: np.ndarray  # at most k
    gains: np.ndarray  # the mean gain of the run's rows: the expected gain at each of its ranks

    @property
    def total_gains(self) -> np.ndarray:
        return self.gains * (self.stops - self.starts)


def compute_ndcgs(grades: np.ndarray, scores: np.ndarray, groups: np.ndarray, k: int) -> np.ndarray:
    """A group without a positive grade scores 0, as in scikit-learn."""
    max_grades = np.zeros(groups.max() + 1)
    np.maximum.at(max_grades, groups, grades)
    # The gain 2**grade - 1, divided by a factor per group so that it cannot overflow.
    gains = np.exp2(grades - max_grades[groups]) * -np.expm1(-np.log(2) * grades)
    discount_sums = np.append(0, np.cumsum(1 / np.log2(2 + np.arange(k))))
    dcgs, ideal_dcgs = (
        np.bincount(t.groups, t.gains * (discount_sums[t.stops] - discount_sums[t.starts]))
        for t in (_rank(gains, scores, groups, k), _rank(gains, gains, groups, k))
    )
    return dcgs / np.where(ideal_dcgs > 0, ideal_dcgs, 1)


def compute_recalls(
    is_relevant: np.ndarray, scores: np.ndarray, groups: np.ndarray, k: int
) -> np.ndarray:
    """A group without a relevant row scores NaN."""
    ties = _rank(is_relevant, scores, groups, k)
    with np.errstate(invalid="ignore"):
        return np.bincount(ties.groups, ties.total_gains) / np.bincount(groups, is_relevant)


def compute_average_precisions(
    is_relevant: np.ndarray, scores: np.ndarray, groups: np.ndarray, k: int
) -> np.ndarray:
    """Tied rows share the precision at their last rank. Without a relevant row, it is NaN."""
    ties = _rank(is_relevant, scores, groups, k)
    hits = ties.total_gains
    group_hits = np.bincount(ties.groups, hits)
    precisions = (hits.cumsum() - (group_hits.cumsum() - group_hits)[ties.groups]) / ties.stops
    max_hits = np.minimum(np.bincount(groups, is_relevant), k)
    with np.errstate(invalid="ignore"):
        return np.bincount(ties.groups, hits * precisions) / max_hits


def _rank(gains: np.ndarray, scores: np.ndarray, groups: np.ndarray, k: int) -> _Ties:
    """Return the ties that begin within the top ``k`` of their group."""
    order, first_rows = sort_into_ties(-scores, groups)
    tie_groups, group_sizes = groups[order[first_rows]], np.bincount(groups)
    starts = first_rows - (group_sizes.cumsum() - group_sizes)[tie_groups]
    sizes = np.diff(first_rows, append=len(order))
    mean_gains = np.add.reduceat(gains[order], first_rows, dtype=np.float64) / sizes
    ties = tie_groups, starts, np.minimum(starts + sizes, k), mean_gains
    return _Ties(*(array[starts < k] for array in ties))
