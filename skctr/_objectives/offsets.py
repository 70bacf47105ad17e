"""The user's offsets: a known term of each row's linear predictor.

With the identity link or the log link, rows with offsets are equivalent to rows without them and
with other labels and weights, so a row source absorbs the offsets. With a probability they are not.
The offsets are then added to the logits, and only the target statistics use transformed rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from skctr._objectives.errors import RowError
from skctr._objectives.intercept import solve_calibration_shift
from skctr._objectives.label_columns import compute_cell_weights
from skctr._objectives.label_statistics import ClassStatistics, LabelStatistics
from skctr._objectives.label_validation import count_label_columns
from skctr._objectives.links import (
    ColumnwiseLink,
    IdentityLink,
    Link,
    LogitLink,
    LogLink,
    QuantileLink,
    SoftmaxLink,
)
from skctr._objectives.losses import Loss, MultiQuantileLoss, PinballLoss, SquaredError, TweedieLoss
from skctr._objectives.objective import Objective

_MAX_LOG_OFFSET = 100.0  # a larger one is an exposure without its logarithm
_MEAN_RANGE = 1e-9, 1 - 1e-9  # of a fraction, which may be 0 or 1 in every row


def read_offsets(
    offset: Any, loss: Loss, weights: np.ndarray, name: str = "offset"
) -> np.ndarray | None:
    """Return ``(n_rows, n_columns)`` finite offsets. A row of weight 0 may hold any value."""
    if offset is None:
        return None
    try:
        offsets = np.asarray(offset.astype(float) if hasattr(offset, "astype") else offset, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None
    offsets = np.full(len(weights), offsets) if offsets.ndim == 0 else offsets
    if offsets.ndim > 2 or len(offsets) != len(weights):
        raise ValueError(
            f"{name} has shape {offsets.shape}. Pass one offset for each of {len(weights)} rows."
        )
    offsets = np.where(weights[:, None] > 0, np.column_stack([offsets]), 0)
    limit = _MAX_LOG_OFFSET if isinstance(loss, TweedieLoss) else np.inf
    if len(invalid_cells := np.argwhere(~(np.abs(offsets) < limit))):
        row, column = invalid_cells[0].tolist()
        hint = ". Offsets must be finite. Drop the row: one with an exposure of 0 has no effect."
        if np.isfinite(offsets[row, column]):
            hint = f", outside (-{limit:g}, {limit:g}). Pass the logarithm of the exposure."
        raise RowError(f"{name} is {offsets[row, column]}", row, hint)
    return offsets


def validate_offset_columns(
    offsets: np.ndarray | None, n_outputs: int, link: Link | None = None
) -> None:
    """All outputs can share one column, except in a softmax, where it would have no effect."""
    if isinstance(link, QuantileLink) and offsets is not None and offsets.shape[1] > 1:
        raise ValueError("Quantiles with different offsets could cross. Pass one offset per row.")
    allowed_counts = {n_outputs} if isinstance(link, SoftmaxLink) else {1, n_outputs}
    if offsets is not None and offsets.shape[1] not in allowed_counts:
        raise ValueError(
            f"The offset has {offsets.shape[1]} column(s), but the model has {n_outputs} "
            "output(s). Pass one column per output. Two classes have one output, of classes_[1]."
        )


def absorb_offsets(
    loss: Loss, labels: Any, weights: np.ndarray, offsets: np.ndarray | None
) -> tuple[Any, np.ndarray, np.ndarray | None]:
    """Return labels, weights and offsets with the same loss: without offsets, if possible."""
    is_identity = isinstance(loss, SquaredError | PinballLoss | MultiQuantileLoss)
    if offsets is None or not (is_identity or isinstance(loss, TweedieLoss)):
        return labels, weights, offsets
    if offsets.shape[1] > 1 and not (is_identity and labels.ndim == 2):
        raise ValueError(
            f"The offset has {offsets.shape[1]} columns. Pass one offset per row: only the outputs "
            "of a multi-output y without a log link can have one each."
        )
    validate_offset_columns(offsets, count_label_columns(labels))
    shaped = offsets if labels.ndim == 2 else offsets[:, 0]
    if isinstance(loss, TweedieLoss):
        return labels / np.exp(shaped), weights * np.exp(offsets[:, 0]) ** (2 - loss.power), None
    return labels - shaped, weights, None


def read_prediction_offsets(offset: Any, objective: Objective, n_rows: int) -> Tensor | None:
    if offset is None:
        return None
    offsets = read_offsets(offset, objective.loss, np.ones(n_rows))
    validate_offset_columns(offsets, objective.n_outputs, objective.link)
    return torch.from_numpy(offsets)


def apply_offsets(
    link: Link, predict: Callable[[Tensor | float], Tensor], offsets: Tensor | None
) -> Tensor:
    """Return predictions with ``offsets``. ``predict`` takes a term to add to the logits.

    The log link clips its logits, so it gets the offsets as a factor. ONNX export traces this.
    """
    if offsets is None:
        return predict(0.0)
    if isinstance(_get_column_link(link), IdentityLink):
        return predict(0.0) + offsets
    if isinstance(_get_column_link(link), LogLink):
        return predict(0.0) * offsets.exp()
    return predict(offsets / offsets.new_tensor(_get_gain(link)))


@dataclass(frozen=True)
class OffsetBaseline:
    """The probabilities that the offsets and a constant predict, without any feature.

    Training uses the offsets minus ``center``. The best constant logits are then those of the mean
    label, as they are without offsets.
    """

    objective: Objective
    intercept: np.ndarray  # the logits of the mean label
    center: np.ndarray  # (n_outputs,) in the unit of the offsets

    @classmethod
    def from_totals(
        cls,
        objective: Objective,
        statistics: LabelStatistics,
        totals: np.ndarray,
        center: np.ndarray | float,
    ) -> Self:
        """``totals`` are sums of ``statistics``, which may be those of an earlier objective."""
        if isinstance(_get_column_link(objective.link), IdentityLink | LogLink):
            raise ValueError(f"offset is not supported with the loss {objective.loss!r}.")
        mean = statistics.compute_mean(np.maximum(totals, statistics.event_increments / 2))
        intercept = objective.link.to_logits(torch.from_numpy(mean.clip(*_MEAN_RANGE))[None])
        return cls(objective, intercept[0].numpy(), np.full(objective.n_outputs, center))

    @classmethod
    def fit(
        cls, objective: Objective, y: np.ndarray, weights: np.ndarray, offsets: np.ndarray
    ) -> Self:
        totals = objective.statistics.compute_totals(y, weights)
        uncentered = cls.from_totals(objective, objective.statistics, totals, 0.0)
        weights = compute_cell_weights(y, weights)
        arrays = uncentered.intercept + uncentered.to_logits(offsets), weights, uncentered.intercept
        shift = solve_calibration_shift(objective.link, *map(torch.from_numpy, arrays)).numpy()
        return cls(objective, uncentered.intercept, -shift * _get_gain(objective.link))

    def to_logits(self, offsets: np.ndarray | float) -> np.ndarray:
        """Return the term to add to a network's logits."""
        return (offsets - self.center) / _get_gain(self.objective.link)

    def remove_offsets(
        self, y: np.ndarray, weights: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return labels and weights whose weighted mean estimates the probability at ``center``.

        A label's weight falls as the offset makes it more probable. The ratio of the positives to
        the negatives of any set of rows is then the Mantel-Haenszel estimate of its odds.
        """
        mean, expected = (
            self.objective.link.to_predictions(torch.from_numpy(self.intercept + logits)).numpy()
            for logits in (np.zeros((1, 1)), self.to_logits(offsets))
        )
        if isinstance(self.objective.statistics, ClassStatistics):
            ratios = mean / expected
            normalizers = np.average(ratios, axis=1, weights=1 - mean[0])
            return y, weights * ratios[np.arange(len(y)), y] / normalizers
        # Several labels share their largest weight, to which the others are padded with the mean.
        labels = y.reshape(expected.shape)
        factors = labels * (1 - expected) / (1 - mean) + (1 - labels) * expected / mean
        factors = np.nanmax(factors, axis=1, keepdims=True)
        labels = (mean + (labels - expected) / factors).clip(0, 1)
        return labels.astype(np.float32).reshape(y.shape), weights * factors[:, 0]


def _get_column_link(link: Link) -> Link:
    return link.links[0] if isinstance(link, ColumnwiseLink) else link


def _get_gain(link: Link) -> np.ndarray | float:
    """Return the change in the log-odds per unit of a logit."""
    if isinstance(link, ColumnwiseLink):
        return np.array([_get_gain(column) for column in link.links])
    return link.gain if isinstance(link, LogitLink) else 1.0
