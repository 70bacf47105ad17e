"""The forecasts of the structural time series model."""

import numpy as np
import pytest
import torch

from skctr._training import structural_model
from skctr._training.structural_model import StructuralModel

TIMES = np.arange(32.0)
NOISE = np.random.default_rng(0).normal(0, 0.05, 32)


def fit_model(values, covariates=()):
    kernels = [np.outer(column, column) for column in covariates]
    return StructuralModel(
        TIMES, (values + NOISE)[:, None], np.full(32, 0.05**2), np.arange(32), kernels
    )


def forecast(model, horizon):
    return model.predict(TIMES[-1:] + horizon).item()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        pytest.param(np.r_[np.zeros(31), 3], 0, id="outlier in the last bin"),
        pytest.param(np.r_[np.zeros(27), np.ones(5)], 1, id="recent shift"),
        pytest.param(np.r_[np.zeros(16), np.ones(16)], 1, id="long shift"),
        pytest.param(np.r_[np.zeros(8), np.ones(8), np.zeros(16)], 0.1, id="reverted shift"),
        pytest.param(np.resize([-1.0, 1.0, 0.0], 32), 0, id="independent shocks"),
    ],
)
def test_forecast_follows_only_persistent_shifts(values, expected):
    assert forecast(fit_model(values), 2) == pytest.approx(expected, abs=0.2)


def test_trend_continues_in_the_near_future_and_is_bounded_in_the_far_future():
    model = fit_model(0.1 * TIMES)
    assert forecast(model, 4) == pytest.approx(3.5, abs=0.1)
    assert 3.5 < forecast(model, 1e6) < 2 * 3.1 + 0.2


def test_mean_reverting_history_makes_a_distant_forecast_revert():
    model = fit_model(np.cos(2 * np.pi * (TIMES - 31) / 10))  # it ends at a peak
    assert forecast(model, 0.5) > 0.7
    assert abs(forecast(model, 30)) < 0.4


def test_covariate_effect_is_kept_out_of_the_forecast():
    is_promotion = np.isin(TIMES, [5, 6, 7, 17, 18, 19, 28, 29, 30, 31]).astype(float)
    model = fit_model(2 * is_promotion, [is_promotion - is_promotion.mean()])
    assert np.ptp(model.covariate_effects) == pytest.approx(2, abs=0.1)
    assert forecast(model, 2) == pytest.approx(2 * is_promotion.mean(), abs=0.1)


def test_variances_maximize_the_rolling_origin_likelihood(monkeypatch):
    monkeypatch.setattr(structural_model, "_N_ITERATIONS", 200)
    monkeypatch.setattr(structural_model, "_PRIOR_WEIGHT", 1e-6)
    values = np.sin(TIMES / 3) + NOISE
    kernel, noise = np.exp(-np.abs(TIMES[:, None] - TIMES) / 5), np.full(32, 0.01)
    arguments = values[:, None], noise, kernel[None], np.empty((32, 0)), np.empty(0, int)
    variance = structural_model._fit_variances(*map(torch.from_numpy, arguments))[1].item()

    def compute_backtest_likelihood(variance):
        covariance, total = variance * kernel + np.diag(noise) + 1e4, 0
        for t in range(1, 32):
            coefficients = np.linalg.solve(covariance[:t, :t], covariance[:t, t])
            error_variance = covariance[t, t] - coefficients @ covariance[:t, t]
            total -= (
                np.log(error_variance)
                + (values[t] - coefficients @ values[:t]) ** 2 / error_variance
            )
        return total

    candidates = variance * np.array([0.9, 1, 1.1])
    assert np.argmax([compute_backtest_likelihood(candidate) for candidate in candidates]) == 1
