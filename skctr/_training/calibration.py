"""Calibration of the output bias, so that the mean validation prediction equals the mean label."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skctr._objectives.intercept import estimate_quantile_shift, solve_calibration_shift
from skctr._objectives.label_columns import compute_cell_weights
from skctr._objectives.objective import Objective
from skctr._training.intercept_series import ScoredRows

# The prior standard deviation of the shift is this over the root of the event count: early
# stopping leaves the bias further off the rarer the events are.
_PRIOR_SHIFT_SCALE = 3.0


class Calibrator(NamedTuple):
    intercept: np.ndarray  # the logits of the table's mean label
    n_events: np.ndarray | float

    def compute_shift(self, objective: Objective, rows: ScoredRows) -> Tensor:
        """Return the shift of the bias, shrunk by the sampling noise of the rows.

        A quantile has no mean to match, so it is shifted until it covers its fraction of the rows.
        """
        logits, y, sample_weights, _ = rows
        if objective.quantiles is not None:
            return torch.from_numpy(estimate_quantile_shift(objective, logits, y, sample_weights))
        link, outputs = objective.link, torch.from_numpy(logits)
        weights = torch.from_numpy(compute_cell_weights(y, sample_weights)).double()
        weights = weights / weights.sum(0)
        shift = solve_calibration_shift(link, outputs, weights, torch.from_numpy(self.intercept))
        predictions = link.to_predictions(outputs + shift)
        mean_derivative = (weights * link.compute_derivative(predictions)).sum(0)
        influences = weights * (predictions - (weights * predictions).sum(0)) / mean_derivative
        noise_variance = influences.square().sum(0)[-len(shift) :].nan_to_num(torch.inf)
        n_events = torch.as_tensor(self.n_events, dtype=torch.float64)
        prior_variance = _PRIOR_SHIFT_SCALE**2 / n_events.clamp(min=1)
        return shift / (1 + noise_variance / prior_variance)
