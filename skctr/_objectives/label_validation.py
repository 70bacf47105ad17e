"""Validation of the shape and the values of ``y``."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import type_of_target

from skctr._objectives.errors import RowError

MAX_CLASSES = 1000
REGRESSOR_HINT = "For a continuous target, counts or rates, use DCNRegressor or XDeepFMRegressor."


def get_shape(y: Any) -> tuple[int, ...]:
    return y.shape if hasattr(y, "shape") else np.asarray(y).shape


def count_label_columns(y: Any) -> int:
    shape = get_shape(y)
    return shape[1] if len(shape) == 2 else 1


def validate_length(n_labels: int, n_rows: int, name: str) -> None:
    if n_labels != n_rows:
        raise ValueError(f"{name} has {n_labels} labels for {n_rows} rows. Pass one for each row.")


def read_label_column(y: Any, n_rows: int, name: str) -> np.ndarray:
    if y is None:
        raise ValueError(f"Fitting requires {name} to be passed, but the target {name} is None.")
    try:
        y = column_or_1d(y.to_numpy() if isinstance(y, pd.Series) else np.asarray(y), warn=True)
    except ValueError as error:  # scikit-learn's messages name y, or no argument
        raise ValueError(f"Pass {name} as one label for each row: {error}") from None
    validate_length(len(y), n_rows, name)
    return y


def read_class_labels(y: Any, n_rows: int, name: str = "y") -> np.ndarray:
    y = read_label_column(y, n_rows, name)
    is_missing = pd.isna(y) | np.isinf(y) if y.dtype.kind == "f" else pd.isna(y)
    if is_missing.any():
        row = int(is_missing.argmax())
        hint = f" (NaN or infinity: {y[row]}). Drop the rows that have no label."
        raise RowError(f"{name} is missing", row, hint)
    return y


def find_classes(labels: np.ndarray, n_rows: float) -> np.ndarray:
    """Return the sorted classes, or raise a ValueError if ``labels`` cannot be class labels."""
    classes = pd.unique(labels).astype(labels.dtype)
    if classes.dtype == object and len({isinstance(label, str) for label in classes}) > 1:
        raise ValueError(
            f"The labels mix strings and numbers: {classes[:5]}. Convert them to one type."
        )
    if classes.dtype == object and not isinstance(classes[0], str):
        classes = np.array(classes.tolist())
    if len(classes) > MAX_CLASSES or len(classes) > max(20, n_rows / 2):
        raise ValueError(
            f"The target has {len(classes):,} classes in {n_rows:,.0f} rows, such as {classes[0]}, "
            f"and looks continuous or like an id. The limit is {MAX_CLASSES:,} classes, and half "
            f"the rows. Check that y is the label column. {REGRESSOR_HINT}"
        )
    target_type = type_of_target(classes.repeat(2))
    if target_type not in ("binary", "multiclass"):
        raise ValueError(
            f"Unknown label type: {target_type}. The target holds values such as {classes[:3]}, "
            f"but a classifier needs classes. {REGRESSOR_HINT}"
        )
    return np.sort(classes)
