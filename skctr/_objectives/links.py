"""Link functions, between a network's logits and predictions of the encoded label."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

MAX_LOGIT = 30.0  # keeps every probability strictly between 0 and 1


class Link(ABC):
    """Logits are ``(n_rows, n_outputs)``. ONNX export traces both directions."""

    is_monotonic: ClassVar[bool] = True  # whether a prediction depends on its own logit alone

    @abstractmethod
    def to_predictions(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def to_logits(self, predictions: Tensor) -> Tensor: ...

    def to_linear_predictor(self, logits: Tensor) -> Tensor:
        """Return the input of the loss, which is an affine function of the logits."""
        return logits

    def compute_derivative(self, predictions: Tensor) -> Tensor:
        """Return the derivative of each prediction with respect to its logit."""
        return predictions * (1 - predictions)


class BinaryLink(Link):
    """From the logit of the positive class to the probabilities of both classes."""

    def to_predictions(self, logits: Tensor) -> Tensor:
        # torch vectorizes a softmax along the last axis, which must be the long one.
        return functional.pad(logits.clamp(-MAX_LOGIT, MAX_LOGIT).T, (0, 0, 1, 0)).softmax(0).T

    def to_logits(self, predictions: Tensor) -> Tensor:
        log_probabilities = predictions.log()
        return log_probabilities[:, 1:] - log_probabilities[:, :1]


class SoftmaxLink(Link):
    is_monotonic = False

    def to_predictions(self, logits: Tensor) -> Tensor:
        return (logits - logits.amax(1, keepdim=True)).clamp(min=-MAX_LOGIT).softmax(1)

    def to_logits(self, predictions: Tensor) -> Tensor:
        return predictions.log()


class SigmoidLink(Link):
    """An independent probability for each label."""

    def to_predictions(self, logits: Tensor) -> Tensor:
        return _compute_sigmoid(logits)

    def to_logits(self, predictions: Tensor) -> Tensor:
        return (predictions / (1 - predictions)).log()


class RegressionLink(Link):
    """A link for which a logit of 0 is the best constant prediction."""

    @abstractmethod
    def linearize(self, predictions: np.ndarray) -> np.ndarray:
        """Convert predictions in the user's unit to the scale on which effects are additive."""


class IdentityLink(RegressionLink):
    def to_predictions(self, logits: Tensor) -> Tensor:
        return logits

    def to_logits(self, predictions: Tensor) -> Tensor:
        return predictions

    def compute_derivative(self, predictions: Tensor) -> Tensor:
        return torch.ones_like(predictions)

    def linearize(self, predictions: np.ndarray) -> np.ndarray:
        return predictions


@dataclass(frozen=True)
class QuantileLink(IdentityLink):
    """``predictions = sort(logits + centers)``, so that quantiles cannot cross.

    The loss takes them unsorted. Sorting never raises the sum of the pinball losses, and keeps
    monotonic constraints (Chernozhukov et al. 2010, arXiv:0704.3649).
    """

    centers: list[float]
    ranks: list[int]  # of each output's quantile

    def to_predictions(self, logits: Tensor) -> Tensor:
        return self.to_linear_predictor(logits).sort(1).values[:, self.ranks]

    def to_logits(self, predictions: Tensor) -> Tensor:
        return predictions - predictions.new_tensor(self.centers)

    def to_linear_predictor(self, logits: Tensor) -> Tensor:
        # Scalars, unlike a new tensor, need no copy to the device in each training step.
        pairs = zip(logits.unbind(1), self.centers, strict=True)
        return torch.stack([column + center for column, center in pairs], 1)


@dataclass(frozen=True)
class LogLink(RegressionLink):
    """``prediction = exp(gain * logit)``. A ``gain`` below 1 suits a target that varies little."""

    gain: float

    def to_predictions(self, logits: Tensor) -> Tensor:
        return self.to_linear_predictor(logits).exp()

    def to_logits(self, predictions: Tensor) -> Tensor:
        return predictions.log() / self.gain

    def to_linear_predictor(self, logits: Tensor) -> Tensor:
        return (logits * self.gain).clamp(-MAX_LOGIT, MAX_LOGIT)

    def compute_derivative(self, predictions: Tensor) -> Tensor:
        return predictions * self.gain

    def linearize(self, predictions: np.ndarray) -> np.ndarray:
        return np.log(predictions)


@dataclass(frozen=True)
class LogitLink(RegressionLink):
    """``prediction = sigmoid(gain * logit + center)``."""

    gain: float
    center: float

    def to_predictions(self, logits: Tensor) -> Tensor:
        return _compute_sigmoid(self.to_linear_predictor(logits))

    def to_logits(self, predictions: Tensor) -> Tensor:
        predictions = predictions.clamp(1e-15, 1 - 1e-15)
        return ((predictions / (1 - predictions)).log() - self.center) / self.gain

    def to_linear_predictor(self, logits: Tensor) -> Tensor:
        return logits * self.gain + self.center

    def compute_derivative(self, predictions: Tensor) -> Tensor:
        return predictions * (1 - predictions) * self.gain

    def linearize(self, predictions: np.ndarray) -> np.ndarray:
        return np.log(predictions / (1 - predictions))


@dataclass(frozen=True)
class ColumnwiseLink(RegressionLink):
    """A link for each output. All are of one type."""

    links: list[RegressionLink]

    def to_predictions(self, logits: Tensor) -> Tensor:
        return _map_columns((link.to_predictions for link in self.links), logits)

    def to_logits(self, predictions: Tensor) -> Tensor:
        return _map_columns((link.to_logits for link in self.links), predictions)

    def to_linear_predictor(self, logits: Tensor) -> Tensor:
        return _map_columns((link.to_linear_predictor for link in self.links), logits)

    def compute_derivative(self, predictions: Tensor) -> Tensor:
        return _map_columns((link.compute_derivative for link in self.links), predictions)

    def linearize(self, predictions: np.ndarray) -> np.ndarray:
        return self.links[0].linearize(predictions)


def _map_columns(functions: Iterable[Callable[[Tensor], Tensor]], values: Tensor) -> Tensor:
    pairs = zip(functions, values.unbind(1), strict=True)
    return torch.stack([function(column) for function, column in pairs], 1)


def _compute_sigmoid(log_odds: Tensor) -> Tensor:
    return 1 / (1 + (-log_odds).clamp(-MAX_LOGIT, MAX_LOGIT).exp())
