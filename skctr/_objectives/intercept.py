"""Estimates of the intercept: the constant logits that fit a set of rows."""

import numpy as np
import torch
from torch import Tensor

from skctr._objectives.distribution import Distribution
from skctr._objectives.label_columns import compute_cell_weights
from skctr._objectives.links import Link
from skctr._objectives.multi_output import list_column_encoders
from skctr._objectives.objective import Objective

_MAX_ITERATIONS, _TOLERANCE = 100, 1e-3


def compute_intercept(objective: Objective, totals: np.ndarray) -> np.ndarray:
    """Return the logits of the best constant prediction for the label statistics ``totals``."""
    columns = list_column_encoders(objective.label_encoder)
    mean = objective.statistics.compute_mean(totals)
    if objective.quantiles is None:
        logits = objective.link.to_logits(torch.from_numpy(mean)[None])[0].numpy()
    else:  # totals determine no quantile: assume a location shift
        logits = np.zeros(objective.n_outputs) + mean - [column.mean for column in columns]
    return np.where([column.std > 0 for column in columns], logits, 0) if columns else logits


def compute_quantile_residuals(
    objective: Objective, logits: np.ndarray, y: np.ndarray
) -> np.ndarray:
    """Return each label's excess over its output, or NaN for a missing label."""
    outputs = objective.link.to_linear_predictor(torch.from_numpy(logits)).numpy()
    return objective.statistics.expand_labels(y) - outputs


def estimate_quantile_shift(
    objective: Objective, logits: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the shift of ``logits`` after which each covers its quantile's fraction of ``y``."""
    assert objective.quantiles is not None
    residuals = compute_quantile_residuals(objective, logits, y)
    columns = objective.quantiles, residuals.T, compute_cell_weights(residuals, weights).T
    return np.array(
        [
            Distribution.from_samples(values, weights).compute_quantile(quantile)
            if weights.any()
            else 0.0
            for quantile, values, weights in zip(*columns, strict=True)
        ]
    )


def solve_calibration_shift(
    link: Link, logits: Tensor, weights: Tensor, intercept: Tensor
) -> Tensor:
    """Return the shift of ``logits`` after which their mean prediction is that of ``intercept``.

    ``weights`` has one entry per row, or per row and label. A label of no weight is not shifted.
    """
    weights = weights.reshape(len(logits), -1)
    shift = torch.zeros_like(intercept)
    for _ in range(_MAX_ITERATIONS):
        mean = (weights * link.to_predictions(logits + shift)).sum(0) / weights.sum(0)
        step = (intercept - link.to_logits(mean[None])[0]).nan_to_num()
        shift += step
        if step.abs().max() < _TOLERANCE:
            break
    return shift
