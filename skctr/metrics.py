"""Click prediction and ranking metrics, and scorers for hyperparameter search.

A metric that is undefined for its input returns NaN, with an ``UndefinedMetricWarning``.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import xlogy
from sklearn import config_context
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.metrics import make_scorer
from sklearn.utils import check_array

from skctr._objectives.auc import compute_group_aucs
from skctr._objectives.label_validation import read_class_labels
from skctr._objectives.ranking_metrics import (
    compute_average_precisions,
    compute_ndcgs,
    compute_recalls,
)
from skctr._objectives.sample_weights import estimate_weight_unit, read_weights
from skctr._rules import accept_integer

__all__ = [
    "calibration_ratio",
    "calibration_scorer",
    "group_auc",
    "group_auc_scorer",
    "group_average_precision",
    "group_average_precision_scorer",
    "group_ndcg",
    "group_ndcg_scorer",
    "group_recall",
    "group_recall_scorer",
    "make_group_scorer",
    "normalized_entropy",
    "normalized_entropy_scorer",
]


def normalized_entropy(y_true: Any, y_proba: Any, *, sample_weight: Any = None) -> float:
    """The log loss divided by the log loss of predicting the base rate. Lower is better.

    ``y_true`` is binary. ``y_proba`` is the probability of the greater label, or both columns of
    ``predict_proba``.

    Examples
    --------
    >>> round(normalized_entropy([0, 0, 0, 1], [0.25, 0.25, 0.25, 0.25]), 6)
    1.0
    """
    is_positive, probabilities, weights = _validate_inputs(y_true, y_proba, sample_weight)
    base_rate = np.average(is_positive, weights=weights) if weights.any() else 0
    if base_rate in (0, 1):
        return _warn_undefined("normalized_entropy", "y_true lacks a class with nonzero weight")
    likelihoods = np.where(is_positive, probabilities, 1 - probabilities)
    log_loss = -np.average(np.log(np.maximum(likelihoods, np.finfo(float).eps)), weights=weights)
    base_entropy = -(xlogy(base_rate, base_rate) + xlogy(1 - base_rate, 1 - base_rate))
    return float(log_loss / base_entropy)


def calibration_ratio(
    y_true: Any, y_proba: Any, *, sample_weight: Any = None, pos_label: Any = None
) -> float:
    """Predicted clicks divided by observed clicks. 1 is best.

    The arguments are those of :func:`normalized_entropy`. ``pos_label`` is the label that
    ``y_proba``, or its last column, predicts. Without it, the ratio is undefined if ``y_true`` has
    one class and is not boolean, since a 1 is positive among 0 and 1, but negative among 1 and 2.

    Examples
    --------
    >>> calibration_ratio([0, 0, 0, 1], [0.5, 0.5, 0.5, 0.5])
    2.0
    """
    is_positive, probabilities, weights = _validate_inputs(
        y_true, y_proba, sample_weight, pos_label=pos_label
    )
    observed = weights @ is_positive
    if not observed:
        reason = "y_true has no positive with nonzero weight, or has one class and no pos_label"
        return _warn_undefined("calibration_ratio", reason)
    return float(weights @ probabilities / observed)


def group_auc(y_true: Any, y_score: Any, groups: Any = None, *, sample_weight: Any = None) -> float:
    """The impression-weighted mean of per-group AUCs (GAUC). Single-class groups are skipped.

    ``groups`` is the group id of every sample, usually the user id. ``sample_weight`` counts
    impressions, both within a group's AUC and in the group's weight.

    Examples
    --------
    >>> group_auc([0, 1, 0, 1, 1], [0.1, 0.2, 0.9, 0.8, 0.5], ["a", "a", "b", "b", "c"])
    0.5
    """
    is_positive, scores, weights = _validate_inputs(
        y_true, y_score, sample_weight, is_probability=False
    )
    group_codes = _factorize_groups(groups, len(scores))
    aucs = compute_group_aucs(is_positive, scores, weights, group_codes)
    is_defined = ~np.isnan(aucs)
    if not is_defined.any():
        return _warn_undefined("group_auc", "no group contains both classes")
    group_weights = np.bincount(group_codes, weights)
    return float(np.average(aucs[is_defined], weights=group_weights[is_defined]))


def group_ndcg(
    y_true: Any, y_score: Any, groups: Any = None, *, k: Any = None, sample_weight: Any = None
) -> float:
    """The mean normalized discounted cumulative gain of each group's top ``k`` rows, or of all.

    ``y_true`` is binary, or a non-negative grade whose gain is ``2**y_true - 1``. As in
    ``sklearn.metrics.ndcg_score``, tied rows share their mean gain, and a group without a positive
    grade scores 0. A group is weighted by its mean ``sample_weight``, and rows of weight 0 are
    dropped.

    Examples
    --------
    >>> round(group_ndcg([0, 1, 2, 0], [0.9, 0.1, 0.8, 0.2], ["a", "a", "b", "b"]), 3)
    0.815
    """
    grades = _read_grades(y_true, len(y_score))
    return _average_groups(compute_ndcgs, "group_ndcg", grades, y_score, groups, k, sample_weight)


def group_recall(
    y_true: Any, y_score: Any, groups: Any = None, *, k: Any = None, sample_weight: Any = None
) -> float:
    """The mean fraction of a group's relevant rows that are in its top ``k``.

    The arguments are those of :func:`group_ndcg`. The relevant rows are those with the greater of
    two labels, or with a positive grade among more. Groups without one are skipped. Rows that tie
    across rank ``k`` count in proportion.

    Examples
    --------
    >>> group_recall([1, 0, 1, 1], [0.9, 0.5, 0.1, 0.3], ["a", "a", "a", "b"], k=2)
    0.75
    """
    relevance, name = _read_relevance(y_true, len(y_score)), "group_recall"
    return _average_groups(compute_recalls, name, relevance, y_score, groups, k, sample_weight)


def group_average_precision(
    y_true: Any, y_score: Any, groups: Any = None, *, k: Any = None, sample_weight: Any = None
) -> float:
    """The mean average precision (MAP) of each group's top ``k`` rows, or of all.

    The arguments are those of :func:`group_recall`. A group's precisions at its relevant rows are
    summed, and divided by the lesser of ``k`` and its number of relevant rows. As in
    ``sklearn.metrics.average_precision_score``, tied rows share the precision at their last rank.

    Examples
    --------
    >>> group_average_precision([0, 1, 1, 0], [0.9, 0.1, 0.8, 0.2], ["a", "a", "b", "b"])
    0.75
    """
    relevance, name = _read_relevance(y_true, len(y_score)), "group_average_precision"
    return _average_groups(
        compute_average_precisions, name, relevance, y_score, groups, k, sample_weight
    )


def make_group_scorer(metric: Callable[..., float], **kwargs: Any) -> Any:
    """Return a scorer for a search or for ``scoring=``: ``make_group_scorer(group_ndcg, k=10)``.

    It ranks by ``predict_proba``, or by a regressor's ``predict``, and requests ``groups`` and
    ``sample_weight`` from metadata routing.
    """
    scorer = make_scorer(metric, response_method=("predict_proba", "predict"), **kwargs)
    return _request_metadata(scorer, groups=True)


def _average_groups(
    compute_values: Callable[[np.ndarray, np.ndarray, np.ndarray, int], np.ndarray],
    metric_name: str,
    grades: np.ndarray,
    y_score: Any,
    groups: Any,
    k: Any,
    sample_weight: Any,
) -> float:
    if k is not None and not accept_integer(1).accepts(k):
        raise ValueError(f"k must be a positive integer, or None for all rows, not {k!r}.")
    scores = _read_scores(y_score)
    if scores.ndim == 2 and scores.shape[1] > 2:
        raise ValueError(
            f"y_score has shape {scores.shape}, but a ranking needs one score per row. Pass one "
            "column, or the expected grade."
        )
    scores = scores[:, -1] if scores.ndim == 2 else scores
    codes, weights = (
        _factorize_groups(groups, len(scores)),
        read_weights(sample_weight, len(scores)),
    )
    if not weights.any():
        return _warn_undefined(metric_name, "every sample_weight is 0", stacklevel=4)
    if not weights.all():
        grades, scores, codes, weights = (a[weights > 0] for a in (grades, scores, codes, weights))
        codes = pd.factorize(codes)[0]
    sizes = np.bincount(codes)
    values = compute_values(grades, scores, codes, int(min(k or len(codes), sizes.max())))
    if not (is_defined := ~np.isnan(values)).any():
        return _warn_undefined(metric_name, "no group has a relevant row", stacklevel=4)
    group_weights = np.bincount(codes, weights / weights.max()) / sizes
    return float(np.average(values[is_defined], weights=group_weights[is_defined]))


def _read_grades(y_true: Any, n_rows: int) -> np.ndarray:
    """Two labels that are not grades, such as -1 and 1, or strings, become 0 and 1."""
    labels = np.asarray(y_true)
    if labels.dtype.kind in "biuf" and labels.shape in ((n_rows,), (n_rows, 1)):
        grades = labels.astype(np.float64).ravel()
        if np.isfinite(grades).all() and (grades >= 0).all():
            return grades
    labels = read_class_labels(y_true, n_rows, "y_true")
    classes = np.sort(pd.unique(labels)).tolist()
    if len(classes) > 2:
        raise ValueError(
            f"y_true must be two labels or non-negative grades, but holds {classes[:5]}. Map it "
            "to 0 for an irrelevant row, and to 1, 2, ... for better ones."
        )
    return (labels == _infer_positive_label(classes)).astype(np.float64)


def _read_relevance(y_true: Any, n_rows: int) -> np.ndarray:
    grades = _read_grades(y_true, n_rows)
    return grades > (grades.min() if len(pd.unique(grades)) == 2 else 0)


def _read_scores(y_score: Any) -> np.ndarray:
    return check_array(y_score, ensure_2d=False, dtype=np.float64, input_name="the predictions")


def _factorize_groups(groups: Any, n_rows: int) -> np.ndarray:
    if groups is None:
        raise ValueError(
            "A group metric requires groups. In a hyperparameter search, call sklearn.set_config("
            "enable_metadata_routing=True) and pass groups= to fit."
        )
    codes, _ = pd.factorize(groups if isinstance(groups, pd.Series) else np.asarray(groups))
    if len(codes) != n_rows or codes.min() < 0:
        raise ValueError(
            f"groups must have a group id for each of {n_rows} samples, but has {len(codes)} "
            f"entries, {(codes < 0).sum()} of them missing. Drop the samples without a group id."
        )
    return codes


def _warn_undefined(metric_name: str, reason: str, stacklevel: int = 3) -> float:
    """Warn and return NaN instead of raising, so that a report over many segments completes."""
    message = f"{metric_name} is undefined because {reason}. Returning NaN."
    warnings.warn(message, UndefinedMetricWarning, stacklevel=stacklevel)
    return np.nan


def _calibration_error(y_true: Any, y_proba: Any, *, sample_weight: Any = None) -> float:
    """``|calibration_ratio - 1|``. Pickled searches refer to this function by name."""
    return abs(calibration_ratio(y_true, y_proba, sample_weight=sample_weight) - 1)


def _validate_inputs(
    y_true: Any,
    y_score: Any,
    sample_weight: Any,
    *,
    is_probability: bool = True,
    pos_label: Any = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the positive-class mask, scores and rescaled weights, each ``(n_samples,)``."""
    scores = _read_scores(y_score)
    labels = read_class_labels(y_true, len(scores), "y_true")
    classes = np.sort(pd.unique(labels))
    if len(classes) > 2 or (scores.ndim == 2 and scores.shape[1] > 2):
        raise ValueError(
            f"This metric requires two classes, but y_true has {len(classes)} and the predictions "
            f"have shape {scores.shape}. Score each class one-vs-rest."
        )
    if pos_label is None:
        pos_label = _infer_positive_label(classes.tolist())
    elif len(classes) == 2:
        allowed = (classes[1:] if scores.shape[1:] == (2,) else classes).tolist()
        if pos_label not in allowed:
            raise ValueError(
                f"pos_label={pos_label!r} must be among {allowed}, the labels of y_true that "
                f"y_proba of shape {scores.shape} can predict. Pass one of them, and its column."
            )
    scores = scores[:, -1] if scores.ndim == 2 else scores
    if is_probability and (scores.min() < 0 or scores.max() > 1):
        raise ValueError(
            f"y_proba must be in [0, 1], but ranges from {scores.min()} to {scores.max()}. "
            "Use predict_proba."
        )
    weights = read_weights(sample_weight, len(scores))
    if weights.any():
        weights = weights / estimate_weight_unit(weights)
    return labels == pos_label, scores, weights


def _infer_positive_label(classes: list[Any]) -> Any:
    """Return the greater label, or None if that depends on a label that is absent."""
    return classes[-1] if len(classes) == 2 or classes[-1] is True else None


def _request_metadata(scorer: Any, **requests: bool) -> Any:
    with config_context(enable_metadata_routing=True):
        return scorer.set_score_request(sample_weight=True, **requests)


def _make_error_scorer(metric: Callable[..., float]) -> Any:
    scorer = make_scorer(metric, response_method="predict_proba", greater_is_better=False)
    return _request_metadata(scorer)


normalized_entropy_scorer = _make_error_scorer(normalized_entropy)
"""The negative of :func:`normalized_entropy`."""

calibration_scorer = _make_error_scorer(_calibration_error)
"""The negative absolute difference between :func:`calibration_ratio` and 1."""

group_auc_scorer = make_group_scorer(group_auc)
""":func:`group_auc`, with ``groups`` from metadata routing."""

group_ndcg_scorer = make_group_scorer(group_ndcg)
""":func:`group_ndcg` of all rows."""

group_recall_scorer = make_group_scorer(group_recall, k=10)
""":func:`group_recall` with ``k=10``, since the recall of all rows is always 1."""

group_average_precision_scorer = make_group_scorer(group_average_precision)
""":func:`group_average_precision` of all rows."""
