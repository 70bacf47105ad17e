"""The ``score`` of an estimator, on the user's labels and the output of ``predict``."""

from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, d2_pinball_score, r2_score

from skctr._objectives.label_columns import validate_label_names
from skctr._objectives.losses import MultiQuantileLoss
from skctr._objectives.multi_output import MultiOutputEncoder
from skctr._objectives.multilabel import MultilabelEncoder
from skctr._objectives.objective import Objective
from skctr._objectives.regression_labels import RegressionEncoder
from skctr._objectives.sample_weights import read_weights


def compute_score(objective: Objective, y: Any, predictions: np.ndarray, weights: Any) -> float:
    encoder = objective.label_encoder
    if isinstance(objective.loss, MultiQuantileLoss):
        scores = [
            d2_pinball_score(y, column, sample_weight=weights, alpha=quantile)
            for column, quantile in zip(predictions.T, objective.loss.quantiles, strict=True)
        ]
        return float(np.mean(scores))
    if isinstance(encoder, MultiOutputEncoder):
        weights = read_weights(weights, len(predictions))
        labels = MultiOutputEncoder([RegressionEncoder()]).read(y, weights)  # any real value
        validate_label_names(labels, encoder.label_names, "y")
        scores = [
            r2_score(actual[rows], predicted[rows], sample_weight=weights[rows])
            for actual, predicted in zip(labels.to_numpy().T, predictions.T, strict=True)
            if (rows := ~np.isnan(actual)).sum() > 1
        ]
        return float(np.mean(scores))
    if isinstance(encoder, MultilabelEncoder):
        labels, weights = encoder.read_weighted(y, read_weights(weights, len(predictions)))
        is_wrong = encoder.encode(labels) == 1 - predictions
        return float(np.average(~is_wrong.any(axis=1), weights=weights))
    metric = r2_score if objective.is_regression else accuracy_score
    return float(metric(y, predictions, sample_weight=weights))
