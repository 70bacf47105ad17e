"""The weighted area under the ROC curve, vectorized over groups."""

import numpy as np


def compute_group_aucs(
    is_positive: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray | None = None,
) -> np.ndarray:
    """Return the AUC of each group code ``0, 1, ...``, or NaN for a group with one class.

    A tie between a positive and a negative row counts as half a correctly ordered pair.
    """
    groups = np.zeros(len(scores), np.int64) if groups is None else groups
    order, tie_starts = sort_into_ties(scores, groups)
    groups, is_positive, weights = groups[order[tie_starts]], is_positive[order], weights[order]
    positives = np.add.reduceat(weights * is_positive, tie_starts, dtype=np.float64)
    negatives = np.add.reduceat(weights * ~is_positive, tie_starts, dtype=np.float64)
    group_positives = np.bincount(groups, positives)
    group_negatives = np.bincount(groups, negatives)
    with np.errstate(invalid="ignore", divide="ignore"):
        # Normalizing within each group keeps the cumulative sum exact enough for light groups.
        fractions = np.nan_to_num(negatives / group_negatives[groups])
        group_offsets: np.ndarray = np.cumsum(group_negatives > 0) - (group_negatives > 0)
        fractions_below = fractions.cumsum() - fractions / 2 - group_offsets[groups]
        aucs = np.bincount(groups, positives * fractions_below) / group_positives
    return np.where(group_negatives > 0, aucs, np.nan)


def sort_into_ties(scores: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row order by group, then by score, and where each run of equal rows starts."""
    n_rows, order = len(scores), np.argsort(scores)
    if groups.any():
        order = order[np.sort(groups[order] * n_rows + np.arange(n_rows)) % n_rows]
    groups, scores = groups[order], scores[order]
    starts_tie = np.append(True, (scores[1:] != scores[:-1]) | (groups[1:] != groups[:-1]))
    return order, np.flatnonzero(starts_tie)
