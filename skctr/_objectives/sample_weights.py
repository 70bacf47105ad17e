"""Validation of sample weights, and their conversion to sample counts."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from skctr._objectives.errors import RowError


def read_weights(weights: Any, n_rows: int, name: str = "sample_weight") -> np.ndarray:
    """Return one finite, non-negative weight per row. ``name`` is used in error messages."""
    weights = np.ones(n_rows) if weights is None else np.asarray(weights, np.float64)
    weights = np.full(n_rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (n_rows,):
        raise ValueError(
            f"{name} has shape {weights.shape}. Pass one weight for each of {n_rows} rows."
        )
    is_invalid = ~np.isfinite(weights) | (weights < 0)
    if is_invalid.any():
        row = int(is_invalid.argmax())
        hint = ". Weights must be finite and not negative; use 0 to exclude a row."
        raise RowError(f"{name} is {weights[row]}", row, hint)
    return weights


def validate_nonzero_weights(weights: np.ndarray, name: str = "The weights") -> None:
    if not weights.any():
        raise ValueError(f"{name} are all zero. Give at least one row a positive weight.")


def estimate_weight_unit(weights: np.ndarray) -> float:
    """Return the weight of one sample, which makes a fit invariant to the scale of the weights.

    Integers, and multiples of the smallest weight, are sample counts. Other weights are taken to
    average one sample per row.
    """
    positive = weights[weights > 0]
    smallest = positive.min()
    candidates = [smallest, 1.0]
    if np.isclose(1, [positive.sum(), weights.mean()]).any():  # possibly normalized counts
        ratios = [Fraction(w / smallest).limit_denominator(10**5) for w in pd.unique(positive)[:20]]
        candidates.append(smallest / min(math.lcm(*(ratio.denominator for ratio in ratios)), 10**6))
    for unit in candidates:
        counts = positive / unit
        if counts.max() < 1e9 and np.abs(counts - counts.round()).max() < 1e-6:
            return float(unit)
    return float(positive.mean())


def to_sample_counts(weights: np.ndarray, unit: float) -> np.ndarray:
    """Divide ``weights`` by ``unit``, and round away the floating-point error of integer counts."""
    counts = weights / unit
    return np.where(np.isclose(counts, counts.round(), rtol=1e-6, atol=0), counts.round(), counts)
