"""A target of several columns, in which NaN marks a label that was not observed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from skctr._objectives.label_validation import get_shape, validate_length

MAX_COLUMNS = 100


def read_label_frame(y: Any, n_rows: int, name: str) -> pd.DataFrame:
    y = y.to_pandas() if hasattr(y, "to_pandas") else y
    shape = get_shape(y)
    if len(shape) != 2 or shape[1] > MAX_COLUMNS:
        raise ValueError(
            f"{name} has shape {shape}. Pass one column for each label, up to {MAX_COLUMNS}."
        )
    validate_length(shape[0], n_rows, name)
    if isinstance(y, pd.DataFrame):
        return y
    return pd.DataFrame(y.toarray() if sparse.issparse(y) else np.asarray(y))


def validate_label_names(labels: pd.DataFrame, expected: Sequence[str], name: str) -> None:
    """Columns without names, on either side, are matched by position."""
    names, default_names = labels.columns.tolist(), [str(i) for i in range(len(expected))]
    if len(names) != len(expected) or not (names == expected or default_names in (names, expected)):
        raise ValueError(
            f"{name} has the labels {names}, but the model's are {expected}. Pass the same "
            "columns, in the same order."
        )


def validate_observed(labels: pd.DataFrame, weights: np.ndarray) -> None:
    for name in labels.columns[~compute_cell_weights(labels, weights).any(axis=0)]:
        raise ValueError(
            f"The label {name!r} is missing in every row with a positive weight. Drop that column, "
            "or include rows in which it is observed."
        )


def compute_cell_weights(labels: Any, weights: np.ndarray) -> np.ndarray:
    """Return ``(n_rows, n_columns)`` weights, which are 0 where the label is missing.

    ``weights`` has one entry per row or, in a summary of chunks, one per cell.
    """
    is_observed = np.atleast_2d(~np.isnan(np.asarray(labels)).T)
    return (weights.T * is_observed).T
