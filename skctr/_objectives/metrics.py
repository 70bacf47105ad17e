"""The metrics that ``history_`` reports beside the loss."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from skctr._objectives.auc import compute_group_aucs
from skctr._objectives.class_labels import ClassEncoder
from skctr._objectives.label_encoder import LabelEncoder
from skctr._objectives.multilabel import MultilabelEncoder

type Metric = Callable[[np.ndarray, np.ndarray, np.ndarray], float]
"""Takes the encoded labels, the link's predictions and the sample weights."""


def select_metrics(encoder: LabelEncoder) -> dict[str, Metric]:
    match encoder:
        case ClassEncoder():
            return {"auc": compute_class_auc}
        case MultilabelEncoder():
            return {"auc": compute_multilabel_auc}
    return {}


def compute_class_auc(y: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> float:
    """Return the binary AUC, or the mean one-vs-rest AUC of the classes in ``y``."""
    classes = [1] if probabilities.shape[1] == 2 else np.unique(y).tolist()
    aucs = [compute_group_aucs(y == index, probabilities[:, index], weights) for index in classes]
    return float(np.mean(aucs))


def compute_multilabel_auc(y: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> float:
    """Return the mean AUC of the labels that have both classes, each on its observed rows."""
    aucs = [
        compute_group_aucs(labels == 1, scores, weights * ~np.isnan(labels))[0]
        for labels, scores in zip(y.T, probabilities.T, strict=True)
    ]
    return pd.Series(aucs).mean()
