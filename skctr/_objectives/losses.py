"""The losses. Each names the label encoder and the link that it is defined on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from skctr._objectives import links, regression_labels
from skctr._objectives.class_labels import ClassEncoder
from skctr._objectives.label_encoder import LabelEncoder
from skctr._objectives.multilabel import MultilabelEncoder
from skctr._objectives.regression_labels import MultiQuantileEncoder, RegressionEncoder

# The root-mean-square gradient of a regression loss at the best constant. It equals that of a
# balanced binary target, so that the same learning rates and penalties suit both.
_GRADIENT_SCALE = 0.5
_MIN_GAIN = 1e-3  # of a link; below it, float32 rounding error would exceed the gradient


class LossScales(NamedTuple):
    """Factors on a loss: in training, and in ``history_``, where it has the unit of the target."""

    training: float = 1.0
    reporting: float = 1.0


@dataclass(frozen=True)
class Loss(ABC):
    """A per-row loss. Its dataclass attributes are saved with the model, and must be builtins."""

    @abstractmethod
    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return ``(n_rows,)`` losses of the link's ``(n_rows, n_outputs)`` linear predictor."""

    @abstractmethod
    def make_label_encoder(self) -> LabelEncoder:
        """Return an unfitted encoder. The other methods receive it fitted."""

    @abstractmethod
    def make_link(self, encoder: Any) -> links.Link: ...

    def compute_scales(self, encoder: Any) -> LossScales:
        return LossScales()


class LogLoss(Loss):
    """Binary or multiclass cross-entropy."""

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        if outputs.shape[1] > 1:
            return functional.cross_entropy(outputs, y, reduction="none")
        return _compute_binary_cross_entropy(outputs.squeeze(1), y)

    def make_label_encoder(self) -> LabelEncoder:
        return ClassEncoder()

    def make_link(self, encoder: ClassEncoder) -> links.Link:
        return links.BinaryLink() if encoder.n_outputs == 1 else links.SoftmaxLink()


class MultilabelLogLoss(Loss):
    """Binary cross-entropy, summed over the observed labels."""

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (_compute_binary_cross_entropy(outputs, y.nan_to_num()) * ~y.isnan()).sum(1)

    def make_label_encoder(self) -> LabelEncoder:
        return MultilabelEncoder()

    def make_link(self, encoder: MultilabelEncoder) -> links.Link:
        return links.SigmoidLink()

    def compute_scales(self, encoder: MultilabelEncoder) -> LossScales:
        return LossScales(reporting=1 / encoder.n_outputs)


class SquaredError(Loss):
    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs.squeeze(1) - y).square()

    def make_label_encoder(self) -> LabelEncoder:
        return RegressionEncoder()

    def make_link(self, encoder: RegressionEncoder) -> links.Link:
        return links.IdentityLink()

    def compute_scales(self, encoder: RegressionEncoder) -> LossScales:
        return LossScales(_GRADIENT_SCALE / 2, encoder.scale * encoder.scale)


@dataclass(frozen=True)
class PinballLoss(Loss):
    quantile: float = 0.5

    reporting_factor: ClassVar[float] = 1.0

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        residuals = y - outputs.squeeze(1)
        return torch.maximum(residuals * self.quantile, residuals * (self.quantile - 1))

    def make_label_encoder(self) -> LabelEncoder:
        return regression_labels.QuantileEncoder(quantile=self.quantile)

    def make_link(self, encoder: RegressionEncoder) -> links.Link:
        return links.IdentityLink()

    def compute_scales(self, encoder: RegressionEncoder) -> LossScales:
        gradient_std = (self.quantile * (1 - self.quantile)) ** 0.5
        return LossScales(_GRADIENT_SCALE / gradient_std, encoder.scale * self.reporting_factor)


class AbsoluteError(PinballLoss):
    """Twice the pinball loss of the median."""

    reporting_factor = 2.0


@dataclass(frozen=True)
class MultiQuantileLoss(Loss):
    """The pinball losses of ``quantiles``, summed in training and averaged in ``history_``."""

    quantiles: list[float]

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        residuals = y[:, None] - outputs
        pairs = zip(self.quantiles, residuals.unbind(1), strict=True)
        return sum(((level - 0.5) * column for level, column in pairs), residuals.abs().sum(1) / 2)

    def make_label_encoder(self) -> LabelEncoder:
        central = min(sorted(self.quantiles), key=lambda level: abs(level - 0.5))
        return MultiQuantileEncoder(quantile=central, quantiles=self.quantiles)

    def make_link(self, encoder: MultiQuantileEncoder) -> links.Link:
        ranks = np.argsort(np.argsort(self.quantiles))
        return links.QuantileLink(encoder.centers.tolist(), ranks.tolist())

    def compute_scales(self, encoder: MultiQuantileEncoder) -> LossScales:
        """Each output's gradient has about the scale that it has in a fit of its own."""
        gradient_std = float(np.mean([level * (1 - level) for level in self.quantiles])) ** 0.5
        return LossScales(_GRADIENT_SCALE / gradient_std, encoder.scale / len(self.quantiles))


@dataclass(frozen=True)
class TweedieLoss(Loss):
    """Half the Tweedie deviance with a log link. ``power`` 1 is Poisson, and 2 is gamma."""

    power: float = 1.5

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        log_mean, y = outputs.squeeze(1), y.to(outputs.dtype)
        if self.power == 1:
            return log_mean.exp() - y * log_mean + (torch.xlogy(y, y) - y)
        if self.power == 2:
            return y * (-log_mean).exp() + log_mean - (y.clamp(min=1e-30).log() + 1)
        a, b = 1 - self.power, 2 - self.power
        return (b * log_mean).exp() / b - y * (a * log_mean).exp() / a + y.pow(b) / (a * b)

    def make_label_encoder(self) -> LabelEncoder:
        if self.power < 2:
            return regression_labels.NonNegativeEncoder()
        return regression_labels.PositiveEncoder()

    def make_link(self, encoder: RegressionEncoder) -> links.LogLink:
        return links.LogLink(gain=min(max(encoder.std, _MIN_GAIN), 1.0))

    def compute_scales(self, encoder: RegressionEncoder) -> LossScales:
        gradient_std = self.make_link(encoder).gain * max(encoder.std, _MIN_GAIN)
        return LossScales(_GRADIENT_SCALE / gradient_std, 2 * encoder.scale ** (2 - self.power))


class BinomialLoss(Loss):
    """Half the binomial deviance of a fraction: its cross-entropy minus its entropy."""

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        y = y.to(outputs.dtype)
        cross_entropy = _compute_binary_cross_entropy(outputs.squeeze(1), y)
        return cross_entropy + torch.xlogy(y, y) + torch.xlogy(1 - y, 1 - y)

    def make_label_encoder(self) -> LabelEncoder:
        return regression_labels.FractionEncoder()

    def make_link(self, encoder: RegressionEncoder) -> links.LogitLink:
        mean = _clip_fraction(encoder.mean)
        gain = min(max(encoder.std / (mean * (1 - mean)), _MIN_GAIN), 1.0)
        return links.LogitLink(gain, center=float(np.log(mean / (1 - mean))))

    def compute_scales(self, encoder: RegressionEncoder) -> LossScales:
        gain, mean = self.make_link(encoder).gain, _clip_fraction(encoder.mean)
        gradient_std = gain * max(encoder.std, gain * mean * (1 - mean))
        return LossScales(_GRADIENT_SCALE / gradient_std, 2.0)


def _compute_binary_cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, y.to(logits.dtype), reduction="none")


def _clip_fraction(fraction: float) -> float:
    return min(max(fraction, 1e-9), 1 - 1e-9)
