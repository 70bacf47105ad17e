"""The label encoder of multilabel targets."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from skctr._objectives.errors import RowError
from skctr._objectives.label_columns import (
    read_label_frame,
    validate_label_names,
    validate_observed,
)
from skctr._objectives.label_encoder import ClassificationEncoder, WeightedLabels
from skctr._objectives.label_statistics import MultilabelStatistics
from skctr._objectives.label_validation import REGRESSOR_HINT
from skctr._objectives.paired_statistics import PartialMultilabelStatistics

_LABEL_VALUES = 0, 1, np.nan


@dataclass(frozen=True, eq=False)
class MultilabelEncoder(ClassificationEncoder):
    """``y`` is a ``(n_rows, n_labels)`` matrix of 0, 1 and NaN, and each label has one logit."""

    label_names: list[str] = field(default_factory=list)
    # (3, n_labels): the weight of the rows so far with each of _LABEL_VALUES
    value_weights: np.ndarray = field(default_factory=lambda: np.zeros((3, 1)))

    @property
    def n_outputs(self) -> int:
        return len(self.label_names)

    @property
    def output_names(self) -> list[Any]:
        return self.label_names

    @property
    def classes(self) -> np.ndarray:  # type: ignore[override]
        return np.tile([0, 1], (self.n_outputs, 1))

    def read(self, y: Any, weights: np.ndarray, name: str = "y") -> pd.DataFrame:
        y = read_label_frame(y, len(weights), name)
        is_one, is_zero = (y.isin([value]).to_numpy(bool) for value in (1, 0))
        invalid_cells = np.argwhere(~(is_one | is_zero | y.isna().to_numpy()))
        if len(invalid_cells):
            row, column = invalid_cells[0].tolist()
            raise RowError(
                f"Column {y.columns[column]!r} of {name} holds {y.iat[row, column]}",
                row,
                ", but each label of a multilabel target must be 0, 1 or missing. "
                f"{REGRESSOR_HINT}",
            )
        labels = np.where(is_one | is_zero, is_one, np.float32(np.nan))
        return pd.DataFrame(labels, columns=y.columns.map(str))

    def summarize(self, chunks: list[WeightedLabels]) -> WeightedLabels:
        """The result has a row for each value, and a weight per cell."""
        names = chunks[0][0].columns
        labels = pd.DataFrame(np.tile(_LABEL_VALUES, (len(names), 1)).T, columns=names)
        return labels, np.sum([_sum_weights_by_value(*chunk) for chunk in chunks], axis=0)

    def fit(self, labels: pd.DataFrame, weights: np.ndarray, n_rows: float) -> Self:
        validate_observed(labels, weights)
        value_weights = _sum_weights_by_value(labels, weights)
        return replace(self, label_names=labels.columns.tolist(), value_weights=value_weights)

    def update(self, labels: pd.DataFrame, weights: np.ndarray, previous_weight: float) -> Self:
        validate_label_names(labels, self.label_names, "y")
        value_weights = self.value_weights + _sum_weights_by_value(labels, weights)
        return replace(self, value_weights=value_weights)

    def encode(self, labels: pd.DataFrame, name: str = "y") -> np.ndarray:
        validate_label_names(labels, self.label_names, name)
        return np.array(labels, np.float32, order="C")

    def select_classes(self, probabilities: np.ndarray) -> np.ndarray:
        return (probabilities > 0.5).astype(int)

    def make_statistics(self) -> MultilabelStatistics:
        """Paired statistics need twice the memory, so only a missing label selects them."""
        if self.value_weights[2].any():
            return PartialMultilabelStatistics(self.n_outputs, self.value_weights[:2] + 1e-30)
        return MultilabelStatistics(self.n_outputs)


def _sum_weights_by_value(labels: pd.DataFrame, weights: np.ndarray) -> np.ndarray:
    """``weights`` has one entry per row, or one per cell."""
    columns = labels.to_numpy().T
    masks = columns == 0, columns == 1, np.isnan(columns)
    return np.array([(mask * weights.T).sum(axis=1) for mask in masks])
