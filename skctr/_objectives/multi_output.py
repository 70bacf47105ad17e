"""The label encoder of a regression target with several columns."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from skctr._hashing import mix_bits
from skctr._objectives.label_columns import (
    compute_cell_weights,
    read_label_frame,
    validate_label_names,
    validate_observed,
)
from skctr._objectives.label_encoder import LabelEncoder, WeightedLabels
from skctr._objectives.paired_statistics import MultiOutputStatistics
from skctr._objectives.regression_labels import RegressionEncoder


@dataclass(frozen=True, eq=False)
class MultiOutputEncoder(LabelEncoder):
    """``y`` is ``(n_rows, n_outputs)``: each column as its own encoder scales it, or NaN."""

    columns: list[RegressionEncoder]  # before fit, one that serves as the template of all
    label_names: list[str] = field(default_factory=list)
    observed_weights: np.ndarray = field(default_factory=lambda: np.empty(0))  # of all rows so far

    @property
    def n_outputs(self) -> int:
        return len(self.label_names)

    @property
    def output_names(self) -> list[Any]:
        return self.label_names

    def read(self, y: Any, weights: np.ndarray, name: str = "y") -> pd.DataFrame:
        frame, columns = read_label_frame(y, len(weights), name), []
        for label_name, column in frame.items():
            column_weights = weights * column.notna().to_numpy()
            values = self.columns[0].read(
                column, column_weights, f"Column {label_name!r} of {name}"
            )
            columns.append(np.where(column_weights > 0, values, np.nan))
        return pd.DataFrame(np.column_stack(columns), columns=frame.columns.map(str))

    def summarize(self, chunks: list[WeightedLabels]) -> WeightedLabels:
        """Each column is summarized alone, so the result has a weight per cell."""
        labels = pd.concat([labels for labels, _ in chunks])
        weights = np.vstack([compute_cell_weights(*chunk) for chunk in chunks])
        pairs = zip(labels.to_numpy().T, weights.T, strict=True)
        values, totals = zip(*(self.columns[0].summarize([pair]) for pair in pairs), strict=True)
        # The constructor pads the shorter columns with NaN.
        summary, summary_weights = (
            pd.DataFrame(dict(enumerate(map(pd.Series, arrays)))) for arrays in (values, totals)
        )
        return summary.set_axis(labels.columns, axis=1), summary_weights.fillna(0).to_numpy()

    def fit(self, labels: pd.DataFrame, weights: np.ndarray, n_rows: float) -> Self:
        validate_observed(labels, weights)
        weights = compute_cell_weights(labels, weights)
        pairs = zip(labels.to_numpy().T, weights.T, strict=True)
        columns = [self.columns[0].fit(*pair, n_rows) for pair in pairs]
        names = labels.columns.tolist()
        return replace(self, columns=columns, label_names=names, observed_weights=weights.sum(0))

    def update(self, labels: pd.DataFrame, weights: np.ndarray, previous_weight: float) -> Self:
        validate_label_names(labels, self.label_names, "y")
        weights = compute_cell_weights(labels, weights)
        arguments = labels.to_numpy().T, weights.T, self.observed_weights
        columns = [
            column.update(*column_arguments)
            for column, *column_arguments in zip(self.columns, *arguments, strict=True)
        ]
        observed_weights = self.observed_weights + weights.sum(0)
        return replace(self, columns=columns, observed_weights=observed_weights)

    def hash_labels(self, y: np.ndarray) -> np.ndarray:
        codes = np.zeros(len(y), np.uint64)
        for column, values in zip(self.columns, y.T, strict=True):
            column_codes = column.hash_labels(np.nan_to_num(values)).astype(np.uint64)
            codes = mix_bits(codes + column_codes * ~np.isnan(values))
        return (codes >> np.uint64(32)).astype(np.int64)

    def encode(self, labels: pd.DataFrame, name: str = "y") -> np.ndarray:
        validate_label_names(labels, self.label_names, name)
        pairs = zip(self.columns, labels.to_numpy().T, strict=True)
        return np.column_stack([column.encode(values) for column, values in pairs])

    def decode(self, y: Tensor) -> Tensor:
        pairs = zip(self.columns, y.unbind(-1), strict=True)
        return torch.stack([column.decode(values) for column, values in pairs], -1)

    def make_statistics(self) -> MultiOutputStatistics:
        return MultiOutputStatistics([column.make_statistics() for column in self.columns])


def list_column_encoders(encoder: LabelEncoder) -> list[RegressionEncoder]:
    """Return the encoder of each column of a regression target. A classifier's has none."""
    if isinstance(encoder, MultiOutputEncoder):
        return encoder.columns
    return [encoder] if isinstance(encoder, RegressionEncoder) else []
