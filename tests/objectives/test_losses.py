"""Losses, label statistics and intercepts, compared with scikit-learn's metrics and naive loops."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics

from skctr import DCNRegressor
from skctr._objectives.class_labels import ClassEncoder
from skctr._objectives.distribution import Distribution
from skctr._objectives.intercept import compute_intercept, solve_calibration_shift
from skctr._objectives.losses import LogLoss
from skctr._objectives.objective import Objective

RNG = np.random.default_rng(0)
POSITIVE, WEIGHTS = RNG.gamma(0.7, 300, 400), RNG.random(400)
ZERO_INFLATED = POSITIVE * (RNG.random(400) < 0.3)


def compute_binomial_deviance(y, predictions, sample_weight):
    terms = [
        sum(a * np.log(a / b) for a, b in ((fraction, p), (1 - fraction, 1 - p)) if a)
        for fraction, p in zip(y, predictions, strict=True)
    ]
    return 2 * np.average(terms, weights=sample_weight)


REGRESSION_CASES = {
    "squared": ({}, POSITIVE - 200, metrics.mean_squared_error),
    "absolute": ({"loss": "absolute_error"}, POSITIVE - 200, metrics.mean_absolute_error),
    "quantile": (
        {"loss": "quantile", "quantile": 0.9},
        ZERO_INFLATED,
        partial(metrics.mean_pinball_loss, alpha=0.9),
    ),
    "poisson": ({"loss": "poisson"}, ZERO_INFLATED, metrics.mean_poisson_deviance),
    "low-variance poisson": ({"loss": "poisson"}, POSITIVE + 5000, metrics.mean_poisson_deviance),
    "gamma": ({"loss": "gamma"}, POSITIVE, metrics.mean_gamma_deviance),
    **{
        f"tweedie {power}": (
            {"loss": "tweedie", "power": power},
            labels,
            partial(metrics.mean_tweedie_deviance, power=power),
        )
        for power, labels in ((1.3, ZERO_INFLATED), (2.5, POSITIVE))
    },
    "binomial": (
        {"loss": "log_loss"},
        np.minimum(ZERO_INFLATED / 500, 1),
        compute_binomial_deviance,
    ),
}
parametrize_regression = pytest.mark.parametrize(
    ("params", "labels", "metric"), REGRESSION_CASES.values(), ids=REGRESSION_CASES
)


def fit_objective(params, labels, weights):
    loss = DCNRegressor(**params)._make_loss(n_label_columns=1)
    return Objective(loss, loss.make_label_encoder().fit(labels, weights, len(labels)))


@parametrize_regression
def test_regression_loss_matches_reference_and_is_minimal_at_zero_logit(params, labels, metric):
    objective = fit_objective(params, labels, WEIGHTS)
    logits = torch.tensor(RNG.normal(size=(400, 1)))
    y = torch.from_numpy(objective.label_encoder.encode(labels))

    def compute_mean_loss(logits):
        losses = objective.compute_loss(logits, y)
        return np.average(losses, weights=WEIGHTS) * objective.reporting_scale

    expected = metric(labels, objective.predict(logits)[:, 0].numpy(), sample_weight=WEIGHTS)
    assert compute_mean_loss(logits) == pytest.approx(expected, rel=1e-5)
    zeros = torch.zeros_like(logits)
    assert compute_mean_loss(zeros) < min(compute_mean_loss(zeros + step) for step in (-0.02, 0.02))
    link = objective.link
    predictions = link.to_predictions(logits)
    np.testing.assert_allclose(link.to_logits(predictions), logits, atol=1e-9)
    finite_differences = (link.to_predictions(logits + 1e-6) - predictions) / 1e-6
    np.testing.assert_allclose(link.compute_derivative(predictions), finite_differences, rtol=1e-4)


@parametrize_regression
def test_regression_statistics_are_monotonic_fractions_with_zero_intercept(params, labels, metric):
    objective = fit_objective(params, labels, WEIGHTS)
    y = objective.label_encoder.encode(labels)
    fractions = objective.statistics.compute(y).toarray()
    np.testing.assert_allclose(fractions.sum(axis=1), 1)
    assert fractions.min() >= 0
    assert (np.diff(fractions[labels.argsort(), 1:], axis=0) >= 0).all()
    totals = objective.statistics.compute_totals(y, WEIGHTS)
    assert compute_intercept(objective, totals) == pytest.approx([0], abs=1e-5)


@parametrize_regression
def test_encoder_fitted_on_merged_summaries_matches_full_fit(params, labels, metric):
    labels, weights = np.tile(labels, 50) * (1 - RNG.random(20_000) / 100), np.ones(20_000)
    expected = fit_objective(params, labels, weights).label_encoder
    summaries = [expected.summarize([(labels[i::2], weights[i::2])]) for i in range(2)]
    summary_labels, summary_weights = expected.summarize(summaries)
    assert len(summary_labels) < 6000
    actual = fit_objective(params, summary_labels, summary_weights).label_encoder
    for name in ("origin", "scale", "std", "upper_bound"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), rel=0.01)


def test_distribution_matches_repeated_samples_without_overflow():
    values, counts = RNG.integers(20, size=50) * 1e200, RNG.integers(1, 4, 50)
    distribution = Distribution.from_samples(values, counts)
    samples = np.sort(values.repeat(counts)) / 1e200
    assert distribution.mean / 1e200 == pytest.approx(samples.mean())
    assert distribution.std / 1e200 == pytest.approx(samples.std())
    quantile = samples[int(0.333 * len(samples))]
    assert distribution.compute_quantile(0.333) / 1e200 == pytest.approx(quantile)
    ranks = [sum(samples < value / 1e200 - 0.5) / sum(samples < samples[-1]) for value in values]
    np.testing.assert_allclose(distribution.compute_ranks(values), ranks)
    assert distribution.compress(4).mean == pytest.approx(distribution.mean)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_log_loss_auc_and_calibration_match_naive_loop(n_classes):
    rng, classes = np.random.default_rng(0), np.arange(n_classes)
    objective = Objective(LogLoss(), ClassEncoder(classes))
    logits, y = torch.tensor(rng.normal(size=(50, objective.n_outputs))), np.arange(50) % n_classes
    odds = [[1.0] * (n_classes == 2) + [math.exp(value) for value in row] for row in logits]
    expected = np.array([[value / sum(row) for value in row] for row in odds])
    link, weights = objective.link, rng.random(50)

    np.testing.assert_allclose(objective.predict(logits), expected)
    np.testing.assert_allclose(objective.predict(link.to_logits(torch.tensor(expected))), expected)
    losses = objective.compute_loss(logits, torch.from_numpy(y))
    np.testing.assert_allclose(losses, [-math.log(expected[i, c]) for i, c in enumerate(y)])
    aucs = [metrics.roc_auc_score(y == c, expected[:, c], sample_weight=weights) for c in classes]
    assert objective.metrics["auc"](y, expected, weights) == pytest.approx(np.mean(aucs))

    totals = objective.statistics.compute_totals(y, weights * (1 + 5 * y))
    assert totals == pytest.approx([weights[y == c].sum() * (1 + 5 * c) for c in classes])
    intercept = torch.from_numpy(compute_intercept(objective, totals))
    shift = solve_calibration_shift(link, logits, torch.from_numpy(weights), intercept)
    mean = np.average(objective.predict(logits + shift), axis=0, weights=weights)
    np.testing.assert_allclose(mean, totals / totals.sum(), rtol=2e-3)
