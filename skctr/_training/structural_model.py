"""A structural time series model of the intercept, fitted as a Gaussian process.

    value = constant + damped trend + mean-reverting drift + random walk
            + covariate effects + shock + sampling noise

The variance of each component maximizes the marginal likelihood. That is the likelihood of a
rolling-origin backtest, in which every bin is forecast from the bins before it. The steps of the
random walk and the shocks have Student's t priors, so a level shift is followed, and a single
outlier is not.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_N_ITERATIONS = 8
_REVERSION_TIME = 0.1  # of the drift, relative to the span of the series
_DEGREES_OF_FREEDOM = 3.0  # of Student's t
# Each variance has a prior of this many observations, whose sum of squares is this fraction of the
# total variance. A component therefore needs evidence, above all the trend, which has one effect.
_PRIOR_WEIGHT, _PRIOR_SQUARES = 0.3, 0.01
_WALK, _SHOCK = 0, 1


class StructuralModel:
    """The posterior mean of every component, given ``(n_bins, n_outputs)`` values.

    ``times`` are ascending. All outputs share the variances, including ``noise_variances``. Bins
    with one code in ``shock_groups`` share their shock, whose variance is higher in a group of
    fewer rows: an incomplete bin averages over fewer days.
    """

    def __init__(
        self,
        times: np.ndarray,
        values: np.ndarray,
        noise_variances: np.ndarray,
        shock_groups: np.ndarray,
        covariate_kernels: Sequence[np.ndarray] = (),
    ) -> None:
        self._start, self._span = times[0], (times[-1] - times[0]) or 1.0
        self._times = (times - self._start) / self._span
        self._mean = np.average(values, axis=0, weights=1 / noise_variances)
        time_kernels = self._compute_time_kernels(self._times)
        kernels = np.array([*time_kernels, *covariate_kernels])
        steps = np.tri(len(times))[:, 1:] * np.sqrt(np.diff(self._times))
        group_weights = np.bincount(shock_groups, 1 / noise_variances)
        shock_stds = np.sqrt(np.median(group_weights) / group_weights)
        shocks = np.diag(shock_stds)[shock_groups]
        components = np.repeat([_WALK, _SHOCK], [steps.shape[1], shocks.shape[1]])

        basis = np.hstack([steps, shocks])
        arguments = values - self._mean, noise_variances, kernels, basis, components
        dual, variances, coefficients, scales = (
            result.numpy() for result in _fit_variances(*map(torch.from_numpy, arguments))
        )
        n_time_kernels = len(time_kernels)
        self._dual, self._time_variances = dual, variances[:n_time_kernels]
        self._walk = np.einsum("bs,so->bo", steps, coefficients[components == _WALK])
        shock_effects = coefficients[components == _SHOCK] * shock_stds[:, None]
        self.shocks = shock_effects[shock_groups]
        self.typical_shocks = shock_effects / np.sqrt(scales[components == _SHOCK, None].clip(1))
        self.covariate_effects = _sum_effects(
            variances[n_time_kernels:], kernels[n_time_kernels:], dual
        )
        # The constant is the rest, so that the components sum to the values.
        residuals = values - self.predict(times) - self.shocks - self.covariate_effects
        self._mean = self._mean + np.average(residuals, axis=0, weights=1 / noise_variances)

    def predict(self, times: np.ndarray) -> np.ndarray:
        """Return the components that persist: all but the shocks and the covariate effects."""
        times = (times - self._start) / self._span
        effects = _sum_effects(self._time_variances, self._compute_time_kernels(times), self._dual)
        previous_bins = np.maximum(self._times.searchsorted(times, "right") - 1, 0)
        return self._mean + effects + self._walk[previous_bins]

    def _compute_time_kernels(self, times: np.ndarray) -> np.ndarray:
        """The trend's slope decays after the series, so that it adds at most one more span."""
        trend = np.minimum(times, 1) - np.expm1(-np.maximum(times - 1, 0))
        drift = np.exp(-np.abs(times[:, None] - self._times) / _REVERSION_TIME)
        return np.array([np.outer(trend - 0.5, self._times - 0.5), drift])


def _sum_effects(variances: np.ndarray, kernels: np.ndarray, dual: np.ndarray) -> np.ndarray:
    return np.einsum("tb,bo->to", np.einsum("k,ktb->tb", variances, kernels), dual)


def _fit_variances(
    values: Tensor, noise_variances: Tensor, kernels: Tensor, basis: Tensor, components: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Iterate MacKay's update: a variance is its effects' sum of squares per degree of freedom.

    The effects of ``kernels`` are Gaussian. Each column of ``basis`` has a Student's t coefficient,
    whose variance is that of its entry in ``components`` times a scale of its own. This uses torch,
    which keeps to the member's threads. NumPy's BLAS would compete with the other members.

    Returns the dual coefficients, the kernels' variances, and the columns' coefficients and scales.
    """
    total_variance = values.square().mean() + noise_variances.quantile(0.5)
    prior = _PRIOR_SQUARES * total_variance
    flat_kernels = kernels.flatten(1)
    variances = (total_variance / 3).expand(len(kernels))
    component_variances = (total_variance / 3).expand(2)
    scales = values.new_ones(len(components))
    fixed_covariance = noise_variances.diag() + 100 * total_variance  # the constant's flat prior
    for iteration in range(_N_ITERATIONS + 1):
        column_variances = component_variances[components] * scales
        covariance = torch.tensordot(variances, kernels, 1) + (basis * column_variances) @ basis.T
        precision = torch.linalg.inv(covariance + fixed_covariance)
        dual = precision @ values
        if iteration == _N_ITERATIONS:
            break
        squares = variances**2 * (flat_kernels @ (dual @ dual.T).ravel()) / values.shape[1]
        degrees = variances * (flat_kernels @ precision.ravel())
        variances = (squares + prior) / (degrees + _PRIOR_WEIGHT)

        squares = column_variances * (basis.T @ dual).square().mean(1)
        degrees = column_variances * (basis * (precision @ basis)).sum(0)
        component_squares = component_variances * components.bincount(squares, 2)
        component_degrees = components.bincount(degrees, 2)
        component_variances = (component_squares + prior) / (component_degrees + _PRIOR_WEIGHT)
        scales = (_DEGREES_OF_FREEDOM + scales * squares) / (_DEGREES_OF_FREEDOM + degrees)
    return dual, variances, column_variances[:, None] * (basis.T @ dual), scales
