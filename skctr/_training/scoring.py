"""``scoring=``: a scikit-learn scorer, applied to the logits of the validation rows."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer, get_scorer_names

from skctr import metrics
from skctr._objectives.label_encoder import ClassificationEncoder
from skctr._objectives.losses import MultiQuantileLoss
from skctr._objectives.objective import Objective
from skctr._objectives.scores import compute_score
from skctr._training.intercept_series import ScoredRows

_GROUP_SCORERS = {
    "group_auc": metrics.group_auc_scorer,
    "group_ndcg": metrics.group_ndcg_scorer,
    "group_recall": metrics.group_recall_scorer,
    "group_average_precision": metrics.group_average_precision_scorer,
}


@dataclass(frozen=True)
class Scorer:
    """The user's ``scoring``, for which greater is better."""

    function: Callable[..., float]
    metadata_names: frozenset[str]  # the keyword arguments that it accepts
    name: str | None = None  # if it was selected by one

    @classmethod
    def from_parameter(cls, scoring: Any) -> Self | None:
        """Return None for "loss"."""
        if scoring == "loss":
            return None
        if isinstance(scoring, str) and scoring not in [*_GROUP_SCORERS, *get_scorer_names()]:
            raise ValueError(
                f"scoring={scoring!r} is not a metric. Pass 'loss', one of {list(_GROUP_SCORERS)} "
                "or of sklearn.metrics.get_scorer_names(), or a scorer."
            )
        function = _call_score_method if scoring is None else scoring
        if isinstance(scoring, str):
            function = _GROUP_SCORERS.get(scoring) or get_scorer(scoring)
        if hasattr(function, "get_metadata_routing"):
            names = frozenset(function.get_metadata_routing().score.requests)
            return cls(function, names, scoring if isinstance(scoring, str) else None)
        parameters = inspect.signature(function).parameters
        if "y_true" in list(parameters)[:1]:
            raise ValueError(
                f"scoring={scoring!r} is a metric, not a scorer of (estimator, X, y). Pass its "
                "name, or wrap it with sklearn.metrics.make_scorer."
            )
        return cls(function, frozenset(parameters))

    @property
    def needs_groups(self) -> bool:
        return "groups" in self.metadata_names

    def __call__(
        self, objective: Objective, scored: ScoredRows, groups: np.ndarray | None
    ) -> float:
        logits, y, weights = scored.logits, scored.y, scored.weights
        rows = np.flatnonzero(weights)
        if self.name and (isinstance(objective.loss, MultiQuantileLoss) or np.isnan(y[rows]).any()):
            raise ValueError(
                f"scoring={self.name!r} accepts neither missing labels nor a list of quantiles. "
                "Pass 'loss', None, or a scorer that does."
            )
        metadata = {"groups": groups[rows]} if groups is not None else {}
        if np.ptp(weights[rows]):
            if "sample_weight" not in self.metadata_names:
                raise ValueError(
                    f"scoring={self.function!r} has no sample_weight parameter, but the validation "
                    "rows have unequal weights. Add that parameter to it."
                )
            metadata["sample_weight"] = weights[rows].astype(np.float64)
        estimator_type = _CachedRegressor if objective.is_regression else _CachedClassifier
        estimator = estimator_type(objective, torch.from_numpy(logits))
        with config_context(enable_metadata_routing=True):
            X, labels = pd.DataFrame(index=rows), estimator.decode_labels(y[rows])
            score = float(self.function(estimator, X, labels, **metadata))
        if math.isnan(score):
            raise ValueError(
                f"scoring={self.function!r} is NaN on the {len(rows):,} validation rows. Pass a "
                "larger validation_fraction, a validation set, or scoring='loss'."
            )
        return score


def _call_score_method(estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    return compute_score(estimator.objective, y, estimator.predict(X), sample_weight)


@dataclass(eq=False)
class _CachedEstimator(BaseEstimator):
    """The estimator that a scorer receives. Its ``X`` has no columns, and indexes ``logits``."""

    objective: Objective
    logits: torch.Tensor

    def _predict_outputs(self, X: pd.DataFrame) -> np.ndarray:
        return self.objective.predict(self.logits[torch.tensor(X.index.to_numpy())]).numpy()


class _CachedClassifier(ClassifierMixin, _CachedEstimator):
    @property
    def classes_(self) -> np.ndarray:
        return self._label_encoder.classes

    def predict_proba(self, X: pd.DataFrame) -> np.ndarray:
        return self._predict_outputs(X)

    def predict(self, X: pd.DataFrame) -> np.ndarray:
        return self.decode_labels(self._label_encoder.select_classes(self.predict_proba(X)))

    def decision_function(self, X: pd.DataFrame) -> np.ndarray:
        return _squeeze_column(self.logits.numpy()[X.index])

    def decode_labels(self, y: np.ndarray) -> np.ndarray:
        return y if np.isnan(y).any() else self.classes_.take(y.astype(np.intp))

    @property
    def _label_encoder(self) -> ClassificationEncoder:
        return cast(ClassificationEncoder, self.objective.label_encoder)


class _CachedRegressor(RegressorMixin, _CachedEstimator):
    def predict(self, X: pd.DataFrame) -> np.ndarray:
        predictions = self._predict_outputs(X)
        return predictions if self.objective.label_encoder.output_names else predictions[:, 0]

    def decode_labels(self, y: np.ndarray) -> np.ndarray:
        """A label of 0 is restored exactly, as float32 rounding could make it negative."""
        labels, origins = (
            self.objective.label_encoder.decode(torch.from_numpy(values).double()).numpy()
            for values in (y, np.zeros_like(y))
        )
        return np.where(np.abs(labels) <= np.abs(origins) * np.finfo(np.float32).eps, 0, labels)


def _squeeze_column(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1] == 1 else values
