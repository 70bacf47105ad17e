"""The label encoders of regression targets. They differ in their support and their scaling."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from skctr._hashing import mix_bits
from skctr._objectives.distribution import Distribution
from skctr._objectives.errors import RowError
from skctr._objectives.label_encoder import LabelEncoder, WeightedLabels
from skctr._objectives.label_statistics import RegressionStatistics
from skctr._objectives.label_validation import read_label_column

_N_KNOTS = 64
_N_SUMMARY_BINS, _N_SUMMARY_TAIL_VALUES = 4096, 512
_MAX_ENCODED_VALUE = 1e9
_MAX_DRIFT = 2.0  # partial_fit refits once the labels' spread has changed by this factor
_SPREAD_QUANTILE = 0.95  # of the deviations; the bins above it may hold outliers
_HASHED_STEPS = 1024  # per factor of e; coarser than the rounding error of y
_ROBUST_QUANTILE, _ROBUST_LIMIT = 0.99, 8.0


@dataclass(frozen=True, eq=False)
class RegressionEncoder(LabelEncoder):
    """``y = (label - origin) / scale``, which makes a fit invariant to the unit of the target.

    This class standardizes. All attributes after ``scale`` describe ``y``, not the labels.
    """

    origin: float = 0.0
    scale: float = 1.0
    mean: float = 0.0
    std: float = 0.0
    lower_bound: float = 0.0  # target encoding clips y to these bounds
    upper_bound: float = 1.0
    knots: np.ndarray = field(default_factory=lambda: np.empty(0))  # a compressed distribution
    knot_weights: np.ndarray = field(default_factory=lambda: np.empty(0))
    # The same with the updates since. The knots themselves must stay, as they define the ranks.
    running_knots: np.ndarray = field(default_factory=lambda: np.empty(0))
    running_weights: np.ndarray = field(default_factory=lambda: np.empty(0))

    support: ClassVar = pd.Interval(-np.inf, np.inf, "neither")
    support_hint: ClassVar = ""

    @property
    def n_outputs(self) -> int:
        return 1 if len(self.knots) else 0

    def read(self, y: Any, weights: np.ndarray, name: str = "y") -> np.ndarray:
        """A row of weight 0 may hold any value, as a rate with zero exposure does."""
        column = read_label_column(y, len(weights), name)
        if column.dtype.kind in "mM":
            raise ValueError(
                f"{name} holds {column.dtype}. Convert it to numbers first, for example with "
                ".dt.total_seconds()."
            )
        labels = pd.Series(pd.to_numeric(column, errors="coerce")).to_numpy(float, na_value=np.nan)
        support = self.support
        is_valid = (labels > support.left) | ((labels == support.left) & support.closed_left)
        is_valid &= np.isfinite(labels) & (labels <= support.right)
        invalid_rows = np.flatnonzero(~is_valid & (weights > 0))
        if len(invalid_rows):
            row = int(invalid_rows[0])
            problem = f"is outside {support}. {self.support_hint}"
            if not np.isfinite(labels[row]):
                problem = (
                    "is NaN, infinity or not a number. Drop the rows that have no target, or give "
                    "them a weight of 0."
                )
            value = column[row : row + 1].tolist()[0]
            raise RowError(f"{name} holds {value!r}", row, f", which {problem}")
        return np.where(is_valid, labels, 0)

    def summarize(self, chunks: list[WeightedLabels]) -> WeightedLabels:
        distribution = Distribution.from_samples(*map(np.concatenate, zip(*chunks, strict=True)))
        if not len(distribution.values):
            return distribution
        return distribution.compress(_N_SUMMARY_BINS, _N_SUMMARY_TAIL_VALUES)

    def fit(self, labels: np.ndarray, weights: np.ndarray, n_rows: float) -> Self:
        distribution = Distribution.from_samples(labels, weights)
        origin, scale = self._estimate_scaling(distribution)
        scaled = replace(self, origin=origin, scale=scale or abs(origin) * 1e-9 or 1e-30)
        y = Distribution.from_samples(
            scaled.encode(distribution.values).astype(float), distribution.probabilities
        )
        lower_bound, upper_bound = self._estimate_bounds(y)
        upper_bound = max(upper_bound, lower_bound + 1)
        clipped = Distribution.from_samples(y.values.clip(lower_bound, upper_bound), y.weights)
        knots, knot_weights = y.compress(_N_KNOTS)
        return replace(
            scaled,
            mean=clipped.mean,
            std=clipped.std,
            lower_bound=float(lower_bound),
            upper_bound=float(upper_bound),
            knots=knots,
            knot_weights=knot_weights,
            running_knots=knots,
            running_weights=knot_weights,
        )

    def update(self, labels: np.ndarray, weights: np.ndarray, previous_weight: float) -> Self:
        """Refit on all labels so far if their spread, or their number of knots, has drifted.

        Otherwise the result shares ``knots`` with ``self``.
        """
        previous = Distribution(self.running_knots, self.running_weights)
        labels = np.append(self.origin + self.scale * previous.values, labels)
        weights = np.append(previous.probabilities * previous_weight, weights)
        y = np.append(previous.values, self.encode(labels[len(previous.values) :]))
        merged = Distribution.from_samples(y, weights)
        running = merged.compress(_N_KNOTS)
        fitted = Distribution(self.knots, self.knot_weights)
        center = fitted.compute_quantile(0.5)
        spreads = _compute_spread(fitted, center), _compute_spread(running, center)
        has_drifted = max(spreads) > _MAX_DRIFT * min(spreads)
        if has_drifted or len(running.values) >= _MAX_DRIFT * len(fitted.values):
            return self.fit(labels, weights, len(labels))
        return replace(self, running_knots=running.values, running_weights=running.probabilities)

    def hash_labels(self, y: np.ndarray) -> np.ndarray:
        """Return codes of the labels that ``y`` encodes, which a refit does not change."""
        labels = self.origin + self.scale * y.astype(float)
        is_zero = np.abs(labels) <= abs(self.origin) * float(np.finfo(np.float32).eps)
        steps = np.log(np.where(is_zero, 1e-300, np.abs(labels))) * _HASHED_STEPS
        codes = (2 * steps.round().astype(np.int64) + (~is_zero & (labels < 0))).view(np.uint64)
        return (mix_bits(codes) >> np.uint64(32)).astype(np.int64)

    def encode(self, labels: np.ndarray, name: str = "y") -> np.ndarray:
        limit = _MAX_ENCODED_VALUE * self.scale
        centered = (np.asarray(labels, float) - self.origin).clip(-limit, limit)
        return (centered / self.scale).astype(np.float32)

    def decode(self, y: Tensor) -> Tensor:
        y = y if y.dtype == torch.float64 else y.cpu().double()
        # Python scalars would be exported to ONNX as float32.
        return y * y.new_tensor(self.scale) + y.new_tensor(self.origin)

    def make_statistics(self) -> RegressionStatistics:
        distribution = Distribution(self.knots, self.knot_weights)
        return RegressionStatistics(
            self.mean, self.std, self.lower_bound, self.upper_bound, distribution
        )

    def _estimate_scaling(self, labels: Distribution) -> tuple[float, float]:
        """Return ``origin`` and ``scale``. The scale of a constant target is 0."""
        return labels.mean, labels.std

    def _estimate_bounds(self, y: Distribution) -> tuple[float, float]:
        return np.floor(y.values[0]), np.ceil(y.values[-1])


def _compute_spread(y: Distribution, center: float) -> float:
    """Return the mean absolute deviation from ``center``, winsorized among the nonzero ones."""
    deviations = np.abs(y.values - center)
    if not deviations.any():
        return 0.0
    nonzero = Distribution.from_samples(deviations, y.weights * (deviations > 0))
    return float(y.probabilities @ deviations.clip(0, nonzero.compute_quantile(_SPREAD_QUANTILE)))


@dataclass(frozen=True, eq=False)
class QuantileEncoder(RegressionEncoder):
    """Centers on ``quantile``. The scale and the bounds are robust to outliers."""

    quantile: float = 0.5

    def _estimate_scaling(self, labels: Distribution) -> tuple[float, float]:
        origin = labels.compute_quantile(self.quantile)
        distances = np.abs(labels.values - origin)
        if not distances.any():
            return origin, 0.0
        nonzero = Distribution.from_samples(distances, labels.weights * (distances > 0))
        winsorized = nonzero.values.clip(0, nonzero.compute_quantile(_ROBUST_QUANTILE))
        return origin, float(nonzero.probabilities @ winsorized)

    def _estimate_bounds(self, y: Distribution) -> tuple[float, float]:
        lower_bound, upper_bound = super()._estimate_bounds(y)
        return max(lower_bound, -_ROBUST_LIMIT), min(upper_bound, _ROBUST_LIMIT)


@dataclass(frozen=True, eq=False)
class MultiQuantileEncoder(QuantileEncoder):
    """One logit for each of ``quantiles``. They share one scaling, centered on ``quantile``."""

    quantiles: list[float] = field(default_factory=list)
    centers: np.ndarray = field(default_factory=lambda: np.empty(0))  # those quantiles of y

    @property
    def n_outputs(self) -> int:
        return len(self.centers)

    @property
    def output_names(self) -> list[Any]:
        return self.quantiles

    def fit(self, labels: np.ndarray, weights: np.ndarray, n_rows: float) -> Self:
        fitted = super().fit(labels, weights, n_rows)
        distribution = Distribution.from_samples(labels, weights)
        centers = np.array([distribution.compute_quantile(level) for level in self.quantiles])
        return replace(fitted, centers=fitted.encode(centers))


class NonNegativeEncoder(RegressionEncoder):
    """Divides by the mean."""

    support = pd.Interval(0, np.inf, "left")
    support_hint = "Use loss='squared_error' for a target that can be negative."

    def _estimate_scaling(self, labels: Distribution) -> tuple[float, float]:
        return 0.0, labels.mean

    def _estimate_bounds(self, y: Distribution) -> tuple[float, float]:
        return 0.0, super()._estimate_bounds(y)[1]


class PositiveEncoder(NonNegativeEncoder):
    support = pd.Interval(0, np.inf, "neither")
    support_hint = (
        "Use loss='tweedie' with a power below 2 for a target that can be 0, and "
        "loss='squared_error' for one that can be negative."
    )


class FractionEncoder(RegressionEncoder):
    """Leaves fractions in [0, 1] unscaled."""

    support = pd.Interval(0, 1, "both")
    support_hint = (
        "Pass a fraction as y, such as clicks / impressions, and its denominator as sample_weight."
    )

    def _estimate_scaling(self, labels: Distribution) -> tuple[float, float]:
        return 0.0, 1.0

    def _estimate_bounds(self, y: Distribution) -> tuple[float, float]:
        return 0.0, 1.0
