"""The interface of label encoders, which convert the user's ``y`` to a loss's input."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from torch import Tensor

from skctr._objectives.label_statistics import LabelStatistics

type WeightedLabels = tuple[Any, np.ndarray]


class LabelEncoder(ABC):
    """An immutable dataclass whose attributes are saved with the model.

    ``labels`` are the output of :meth:`read`, and ``y`` is the output of :meth:`encode`. A ``name``
    is that of the user's argument, for error messages.
    """

    @property
    @abstractmethod
    def n_outputs(self) -> int:
        """The number of logits per row, or 0 before :meth:`fit`."""

    @property
    def output_names(self) -> list[Any]:
        """The name of each column of the predictions, unless they are a single target's."""
        return []

    @abstractmethod
    def read(self, y: Any, weights: np.ndarray, name: str = "y") -> Any:
        """Validate the user's target. An error names the first invalid row."""

    def read_weighted(self, y: Any, weights: np.ndarray, name: str = "y") -> WeightedLabels:
        """Also return the weights, which become 0 for a row whose labels are all missing."""
        labels = self.read(y, weights, name)
        return labels, weights * labels.notna().to_numpy().any(1) if labels.ndim == 2 else weights

    @abstractmethod
    def summarize(self, chunks: list[WeightedLabels]) -> WeightedLabels:
        """Return a bounded summary on which :meth:`fit` gives the result of all ``chunks``."""

    @abstractmethod
    def fit(self, labels: Any, weights: np.ndarray, n_rows: float) -> Self:
        """Return a fitted copy. ``n_rows`` is the size of the table that ``labels`` summarize."""

    def update(self, labels: Any, weights: np.ndarray, previous_weight: float) -> Self:
        """Return the encoder to use from this ``partial_fit`` call on."""
        return self

    @abstractmethod
    def encode(self, labels: Any, name: str = "y") -> np.ndarray: ...

    def decode(self, y: Tensor) -> Tensor:
        """Convert encoded labels or predictions to the unit of the user's target."""
        return y

    @abstractmethod
    def make_statistics(self) -> LabelStatistics: ...


class ClassificationEncoder(LabelEncoder):
    classes: np.ndarray

    @abstractmethod
    def select_classes(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the most probable classes, as indices into the last axis of ``classes``."""
