"""Cross-fitted target encoding. scikit-learn's ``TargetEncoder`` accepts no ``sample_weight``."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.model_selection import KFold
from sklearn.utils import check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from skctr._objectives.sample_weights import (
    estimate_weight_unit,
    read_weights,
    validate_nonzero_weights,
)

_N_FOLDS = 10
_SMOOTHING = 20.0  # the prior's weight, in samples
_MAX_CLASSES = 1000  # as in the estimators
# Integer labels may be classes or counts, and the encoder does not know the estimator. Counts have
# a tail of rare values, so integers are classes if they are few, or if none is rare.
_FEW_INTEGERS = 10
_MAX_INTEGER_CLASSES = 100
_MIN_CLASS_ROWS = 10


class CrossFitted(TransformerMixin, BaseEstimator):
    """Replaces each id with its weighted, smoothed mean of each target column.

    In pickles of version 0.2, ``encoder_`` is the ``TargetEncoder`` of category_encoders.
    """

    __metadata_request__fit: ClassVar = {"sample_weight": True}
    target_names_: tuple[Any, ...] = (None,)  # the default for those pickles

    def fit(self, X: pd.DataFrame, y: Any, sample_weight: Any = None) -> Self:
        self.fit_transform(X, y, sample_weight)
        return self

    def fit_transform(self, X: pd.DataFrame, y: Any, sample_weight: Any = None) -> pd.DataFrame:
        """Encode each row with the labels of the other folds."""
        if y is None:
            raise ValueError('sparse_encoder="target" requires y. Pass the labels to fit.')
        validate_data(self, X, skip_check_array=True)
        check_consistent_length(X, y)
        weights = read_weights(sample_weight, len(X))
        validate_nonzero_weights(weights)
        rows = np.flatnonzero(weights)  # the others affect neither the folds nor the classes
        counts = weights[rows] / estimate_weight_unit(weights)
        targets, self.target_names_ = _make_targets(y, rows)
        folds = list(KFold(min(_N_FOLDS, len(rows)), shuffle=True, random_state=0).split(rows))

        ids, means, blocks = [], [], []
        for _, column in X.items():
            codes, uniques = pd.factorize(column.to_numpy()[rows], use_na_sentinel=False)
            ids.append(uniques)
            means.append(_compute_means(codes, len(uniques), targets, counts))
            block = means[-1][_get_codes(uniques, column)]
            for train, test in folds:
                fold_means = _compute_means(
                    codes[train], len(uniques), targets[train], counts[train]
                )
                block[rows[test]] = fold_means[codes[test]]
            blocks.append(block)
        self.encoder_ = _TargetMeans(ids, means)
        return self._to_frame(np.hstack(blocks), X)

    def transform(self, X: pd.DataFrame) -> pd.DataFrame:
        check_is_fitted(self, "encoder_")
        return self._to_frame(np.asarray(self.encoder_.transform(X)), X)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the input names, as ``<name>_<class>`` if there are several target columns."""
        if input_features is None:
            default_names = [f"x{index}" for index in range(self.n_features_in_)]
            input_features = getattr(self, "feature_names_in_", default_names)
        if len(self.target_names_) == 1:
            return np.fromiter(input_features, object)
        names = (
            _add_suffix(name, target) for name in input_features for target in self.target_names_
        )
        return np.fromiter(names, object)

    def _to_frame(self, values: np.ndarray, X: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame(values, X.index, list(self.get_feature_names_out(X.columns)))


@dataclass(frozen=True, eq=False)
class _TargetMeans:
    """By column: its ids, and the result of ``_compute_means``."""

    ids: list[np.ndarray]
    means: list[np.ndarray]

    def transform(self, X: pd.DataFrame) -> np.ndarray:
        columns = zip(X.items(), self.ids, self.means, strict=True)
        return np.hstack([means[_get_codes(ids, column)] for (_, column), ids, means in columns])


def _get_codes(ids: np.ndarray, column: pd.Series) -> np.ndarray:
    """Return each row's index in ``ids``, or -1 for an unseen id."""
    values = pd.Index(column.to_numpy(object, na_value=np.nan), dtype=object)
    return pd.Index(ids, dtype=object).get_indexer(values)


def _compute_means(
    codes: np.ndarray, n_ids: int, targets: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Return the ``(n_ids + 1, n_targets)`` smoothed means. The last row is the prior."""
    sums = np.column_stack([np.bincount(codes, counts * target, n_ids + 1) for target in targets.T])
    prior = sums.sum(axis=0) / counts.sum()
    totals = np.bincount(codes, counts, n_ids + 1)
    return (sums + _SMOOTHING * prior) / (totals[:, None] + _SMOOTHING)


def _make_targets(y: Any, rows: np.ndarray) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Return the ``(len(rows), n_targets)`` values to average, and the name of each column."""
    labels = np.asarray(y).reshape(len(y), -1)[rows]
    if labels.shape[1] > 1:
        names = tuple(y.columns if isinstance(y, pd.DataFrame) else range(labels.shape[1]))
        return check_array(labels, dtype=float, input_name="y"), names
    column = pd.Series(labels[:, 0]).infer_objects()
    codes, classes = pd.factorize(column, sort=True)
    if column.dtype.kind in "biuf":
        values = check_array(column.to_frame(), dtype=float, input_name="y")
        if not _are_class_codes(classes.to_numpy(float), np.bincount(codes)):
            return values, (None,)
    if len(classes) > _MAX_CLASSES:
        raise ValueError(
            f'y has {len(classes):,} classes, but sparse_encoder="target" encodes at most '
            f"{_MAX_CLASSES:,}. If the labels are numbers, convert them to a numeric dtype."
        )
    first_class = 1 if len(classes) == 2 else 0
    return codes[:, None] == np.arange(first_class, len(classes)), tuple(classes[first_class:])


def _are_class_codes(values: np.ndarray, row_counts: np.ndarray) -> bool:
    """Whether the distinct numeric labels are more than two classes, which no mean separates."""
    if not 2 < len(values) <= _MAX_INTEGER_CLASSES or (values % 1).any():
        return False
    return len(values) <= _FEW_INTEGERS or bool(row_counts.min() >= _MIN_CLASS_ROWS)


def _add_suffix(name: Any, suffix: Any) -> Any:
    return (*name[:-1], f"{name[-1]}_{suffix}") if isinstance(name, tuple) else f"{name}_{suffix}"
