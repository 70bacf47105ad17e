"""Polynomial forward decay of target statistics."""

from dataclasses import dataclass

import numpy as np

from skctr._data.time_column import MAX_LAG_FRACTION
from skctr._features.quantile_transform import QuantileTransform

_DECAY_EXPONENT = 3
_MIN_ELAPSED_FRACTION = 1e-2  # keeps the weights positive
_MAX_HORIZON_POSITION = 6  # few knots, so that the network cannot identify single dates


@dataclass(frozen=True)
class TimeDecay:
    """Weights a row at time ``t`` by ``((t - start) / (now - start)) ** 3``.

    The weighted mean age of uniformly spaced rows is a fifth of ``now - start``. Sums are stored
    with ``span`` as the denominator, so advancing ``now`` changes one factor, not the sums.
    """

    start: float
    span: float  # the stored weight is 1 at start + span
    now: float
    totals: np.ndarray  # (2 * n_statistics,) over all rows: undecayed, then decayed
    event_increments: np.ndarray  # (n_statistics,) what one event adds to an undecayed sum

    def compute_weights(self, times: np.ndarray) -> np.ndarray:
        """Return the stored weights. Missing times count as ``start``, future times as ``now``."""
        times = np.nan_to_num(times, nan=self.start).clip(None, self.now)
        elapsed_fractions = (times - self.start) / self.span
        return elapsed_fractions.clip(_MIN_ELAPSED_FRACTION) ** _DECAY_EXPONENT

    def make_horizon_transform(self) -> QuantileTransform:
        """Return a transform from the time column to the forecast horizon, ``t - now``."""
        max_horizon = MAX_LAG_FRACTION * (self.now - self.start)
        return QuantileTransform(
            knots=self.now + np.array([0, max_horizon]),
            positions=np.array([0.0, _MAX_HORIZON_POSITION]),
            missing_position=0.0,
        )

    def compute_factors(
        self, totals: np.ndarray, now: np.ndarray | float, priors: np.ndarray
    ) -> np.ndarray:
        """Return the multipliers that convert stored sums to their values at time ``now``.

        They also rescale the global ``totals`` to the proportions of ``priors``. This removes
        drift in the base rate, so that a target encoding does not reveal the time.

        Shape: ``now`` is ``(...)``. ``totals`` and the result are ``(..., 2 * n_statistics)``.
        """
        decay_scale = 1 / self.compute_weights(np.asarray(now))
        scales = np.stack([np.ones_like(now), decay_scale], axis=-1)[..., None]
        totals = totals.reshape(*totals.shape[:-1], 2, len(priors)) * scales
        expected_totals = totals.sum(-1, keepdims=True) * priors
        smoothing = self.event_increments
        factors = scales * (expected_totals + smoothing) / (totals + smoothing)
        return factors.reshape(*factors.shape[:-2], -1).astype(np.float32)
