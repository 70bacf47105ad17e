"""A loss together with its fitted label encoder, its link and its metrics."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from skctr._objectives.class_labels import ClassEncoder
from skctr._objectives.label_columns import compute_cell_weights
from skctr._objectives.label_encoder import LabelEncoder
from skctr._objectives.links import ColumnwiseLink, Link, QuantileLink, RegressionLink
from skctr._objectives.losses import Loss, LossScales, MultiQuantileLoss, PinballLoss
from skctr._objectives.metrics import select_metrics
from skctr._objectives.multi_output import MultiOutputEncoder, list_column_encoders
from skctr._objectives.regression_labels import RegressionEncoder


def make_label_encoder(loss: Loss, n_label_columns: int) -> LabelEncoder:
    """Return an unfitted encoder. A regression loss applies to each column of the target."""
    encoder = loss.make_label_encoder()
    if n_label_columns > 1 and isinstance(encoder, RegressionEncoder):
        return MultiOutputEncoder([encoder])
    return encoder


class Objective:
    """``loss`` and ``label_encoder`` are saved with the model, and determine the other parts."""

    link: Link
    quantiles: np.ndarray | None = None  # of each output, unless the outputs are means

    def __init__(self, loss: Loss, label_encoder: LabelEncoder) -> None:
        self.loss = loss
        self.label_encoder = label_encoder
        self.statistics = label_encoder.make_statistics()
        self.metrics = select_metrics(label_encoder)
        self.n_outputs = label_encoder.n_outputs
        self.is_regression = bool(list_column_encoders(label_encoder))
        if isinstance(loss, PinballLoss):
            self.quantiles = np.full(self.n_outputs, loss.quantile)
        elif isinstance(loss, MultiQuantileLoss):
            self.quantiles = np.array(loss.quantiles)
        self._columns: list[Objective] = []
        if isinstance(label_encoder, MultiOutputEncoder):
            self._columns = [Objective(loss, column) for column in label_encoder.columns]
            self.link = ColumnwiseLink([cast(RegressionLink, c.link) for c in self._columns])
            self._scales = LossScales(reporting=1 / self.n_outputs)  # the outputs share no unit
        else:
            self.link = loss.make_link(label_encoder)
            self._scales = loss.compute_scales(label_encoder)

    @property
    def reporting_scale(self) -> float:
        """The factor from :meth:`compute_loss` to the loss that users see."""
        return self._scales.reporting / self._scales.training

    @property
    def history_columns(self) -> list[str]:
        names = ["loss", *self.metrics]
        return ["epoch", *names, *(f"val_{name}" for name in names)]

    def resolve_output(self, output: Any) -> tuple[int, int]:
        """Return the index of the logit that a user's ``output`` names, and its sign."""
        encoder = self.label_encoder
        if output is None and encoder.n_outputs == 1:
            return 0, 1
        names = encoder.output_names
        if not names:
            raise ValueError(
                f"output={output!r} is for a model with several outputs. Leave it at None."
            )
        has_classes = isinstance(encoder, ClassEncoder)
        if not has_classes and output not in names:
            names = list(range(len(names)))
        if output not in names:
            raise ValueError(f"output={output!r} must be one of {encoder.output_names[:20]}.")
        index = names.index(output)
        return (0, 2 * index - 1) if has_classes and encoder.n_outputs == 1 else (index, 1)

    def compute_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the ``(n_rows,)`` training losses of ``(n_rows, n_outputs)`` logits."""
        if self._columns:
            columns = zip(self._columns, logits.split(1, 1), y.nan_to_num().T, strict=True)
            losses = torch.stack([column.compute_loss(*pair) for column, *pair in columns], 1)
            return losses.masked_fill(y.isnan(), 0).sum(1)
        losses = self.loss(self.link.to_linear_predictor(logits), y)
        return losses if self._scales.training == 1 else losses * self._scales.training

    def compute_mean_loss(self, logits: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
        """Return the loss that users see: the weighted mean over the observed labels."""
        losses = self.compute_loss(torch.from_numpy(logits), torch.from_numpy(y)).numpy()
        observed_weight = compute_cell_weights(y, weights).mean(axis=1).sum(dtype=float)
        return float((losses * weights).sum() / observed_weight) * self.reporting_scale

    def predict(self, logits: Tensor) -> Tensor:
        """Return probabilities, or predictions in the unit of the user's target."""
        return self.label_encoder.decode(self.link.to_predictions(logits))

    def average_logits(self, member_logits: list[Tensor]) -> Tensor:
        """Return the logits of the mean prediction. The mean logit underpredicts a rare class."""
        if len(member_logits) == 1 and not isinstance(self.link, QuantileLink):  # which sorts
            return member_logits[0]
        predictions = [self.link.to_predictions(logits) for logits in member_logits]
        return self.link.to_logits(torch.stack(predictions).mean(0))
