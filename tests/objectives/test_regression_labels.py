"""The regressors on raw targets: each loss, target scaling and label validation."""

import itertools
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from scipy.special import expit
from sklearn.metrics import mean_poisson_deviance, mean_squared_error, r2_score
from skorch.callbacks import EpochScoring
from tables import make_small_dcn, make_small_regressor, make_store_table

N_ROWS = 3000
ONE_EPOCH = {"max_epochs": 1, "early_stopping": False, "batch_size": 256}


def sample_target(loss, effects, rng):
    """Return the target, its sample weights and the prediction that minimizes ``loss``."""
    means, ones = np.exp(effects), np.ones(len(effects))
    exposure, impressions = rng.random(len(ones)) ** 3 + 1e-6, rng.integers(1, 50, len(ones))
    return {
        "squared_error": (1e9 + effects + rng.normal(0, 0.5, len(ones)), ones, 1e9 + effects),
        "absolute_error": (effects + rng.standard_cauchy(len(ones)) / 3, ones, effects),
        "poisson": (rng.poisson(3 * means * exposure) / exposure, exposure, 3 * means),
        "gamma": (rng.gamma(2, means / 2) * 1e-8, ones, means * 1e-8),
        "tweedie": (rng.gamma(rng.poisson(means / 2), 1e4), ones, means * 5e3),
        "log_loss": (
            rng.binomial(impressions, expit(effects - 3)) / impressions,
            impressions,
            expit(effects - 3),
        ),
    }[loss]


@pytest.mark.parametrize(
    "loss", ["squared_error", "absolute_error", "poisson", "gamma", "tweedie", "log_loss"]
)
def test_each_loss_recovers_its_optimal_prediction(loss, larger_batches):
    X, effects, rng = make_store_table(2 * N_ROWS)
    y, weights, optimum = sample_target(loss, effects, rng)
    predicted = (
        make_small_regressor(loss=loss)
        .fit(X[:N_ROWS], y[:N_ROWS], weights[:N_ROWS])
        .predict(X[N_ROWS:])
    )
    assert r2_score(optimum[N_ROWS:], predicted) > 0.8
    if loss != "absolute_error":
        assert (
            abs(predicted.mean() - np.average(y[:N_ROWS], weights=weights[:N_ROWS]))
            < 0.15 * optimum.std()
        )


def test_quantile_coverage_holds_under_heteroscedasticity(larger_batches):
    X, effects, rng = make_store_table(3 * N_ROWS)
    y = rng.exponential(np.exp(effects))
    model = make_small_regressor(loss="quantile", quantile=0.9).fit(
        X[: 2 * N_ROWS], y[: 2 * N_ROWS]
    )
    is_covered, has_high_variance = (
        y[2 * N_ROWS :] <= model.predict(X[2 * N_ROWS :]),
        effects[2 * N_ROWS :] > 0,
    )
    assert is_covered.mean() == pytest.approx(0.9, abs=0.02)
    assert is_covered[has_high_variance].mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("loss", ["squared_error", "quantile", "tweedie"])
def test_fit_is_invariant_to_scale_of_target_and_weights(loss, larger_batches):
    X, effects, rng = make_store_table(2100)
    y, weights = rng.gamma(1, np.exp(effects)), rng.integers(1, 4, 2100)
    expected, scaled_down, scaled_up = (
        make_small_regressor(loss=loss, max_epochs=1).fit(X, y * unit, weights / unit).predict(X)
        / unit
        for unit in (1, 1e-30, 1e100)
    )
    np.testing.assert_allclose(scaled_down, expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(scaled_up, expected, rtol=1e-4, atol=1e-4)


def test_integer_exposures_do_not_leak_labels_through_high_cardinality_id(larger_batches):
    X, _, rng = make_store_table(2 * N_ROWS)
    X["store"] = rng.integers(N_ROWS, size=2 * N_ROWS).astype(str)
    exposure = rng.integers(1, 99, 2 * N_ROWS)
    y = rng.poisson(exposure * rng.gamma(1, 1, 2 * N_ROWS)) / exposure
    model = make_small_regressor(loss="poisson").fit(X[:N_ROWS], y[:N_ROWS], exposure[:N_ROWS])
    losses = [
        mean_poisson_deviance(y[N_ROWS:], p, sample_weight=exposure[N_ROWS:])
        for p in (
            model.predict(X[N_ROWS:]),
            np.full(N_ROWS, np.average(y[:N_ROWS], weights=exposure[:N_ROWS])),
        )
    ]
    assert losses[0] < 1.01 * losses[1]


def test_out_of_time_predictions_follow_intercept_shift(larger_batches):
    X, effects, rng = make_store_table(6000)
    X["day"] = pd.date_range("2026", periods=6000, freq="15min")
    means = 10 * np.exp(effects) * np.where(X.index >= 3500, 2, 1)
    model = make_small_regressor(loss="poisson").fit(X[:5000], rng.poisson(means[:5000]))
    assert r2_score(means[5000:], model.predict(X[5000:])) > 0.9
    assert r2_score(means[:5000], model.predict(X[:5000])) > 0.9


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_partial_fit_can_start_with_one_row(loss):
    X, effects, rng = make_store_table(2 * N_ROWS)
    y = rng.poisson(np.exp(effects)) * 1000.0 * (X.index > 2)
    model, boundaries = make_small_regressor(loss=loss), [0, 1, 2, 5, 20, *range(100, 5001, 350)]
    for start, stop in itertools.pairwise(boundaries):
        model.partial_fit(X[start:stop], y[start:stop])
    model = pickle.loads(pickle.dumps(model))
    assert r2_score(1000 * np.exp(effects[5000:]), model.predict(X[5000:])) > 0.75


def test_fit_dataset_uses_exposure_and_groups_and_reports_invalid_row(
    small_chunks, monkeypatch, larger_batches
):
    monkeypatch.setattr("skctr._data.sources.dataset.CHUNK_CELLS", 30_000)
    X, effects, rng = make_store_table(2 * N_ROWS)
    y, exposure, optimum = sample_target("poisson", effects, rng)
    rows = X.assign(y=y, exposure=exposure, visit=X.index // 3)[:N_ROWS].sort_values("y")
    model = make_small_regressor(loss="poisson")
    model.fit_dataset(ds.dataset(pa.table(rows)), "y", weight="exposure", groups="visit")
    assert r2_score(optimum[N_ROWS:], model.predict(X[N_ROWS:].assign(visit=-1))) > 0.8
    rows.iloc[1234, rows.columns.get_loc("y")] = -1
    with pytest.raises(ValueError, match=r"'y' holds -1\.0 in row 1234"):
        model.fit_dataset(ds.dataset(pa.table(rows)), "y")


def test_history_and_callbacks_use_unit_of_target():
    X, effects, _ = make_store_table(900)
    y, scoring = 500 + 70 * effects, EpochScoring("r2", lower_is_better=False)
    model = make_small_regressor(max_epochs=3, early_stopping=False, callbacks=[scoring])
    predicted = model.fit(X[:600], y[:600], X_val=X[600:], y_val=y[600:]).predict(X[600:])
    assert list(model.history_) == ["epoch", "loss", "val_loss"]
    final_scores = model.history_["val_loss"].iloc[-1], model.net_.history[-1, "r2"]
    expected = mean_squared_error(y[600:], predicted), r2_score(y[600:], predicted)
    assert final_scores == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("loss", ["squared_error", "quantile", "poisson", "log_loss"])
@pytest.mark.parametrize("value", [0.0, 0.3])
def test_constant_target_is_predicted(loss, value):
    X = make_store_table(60)[0]
    model = make_small_regressor(loss=loss, max_epochs=2).fit(X, np.full(60, value))
    np.testing.assert_allclose(model.predict(X), value, atol=1e-3)


def test_fit_ignores_target_dtype_and_labels_of_zero_weight_rows():
    X, y, weights = make_store_table(200)[0], np.arange(200) % 7, np.arange(200) % 5
    fit = make_small_regressor(loss="poisson", **ONE_EPOCH).fit
    expected = fit(X, y, weights).predict(X)
    with_missing = pd.Series(y, dtype="Int64").mask(weights == 0)
    for labels in (
        with_missing,
        np.where(weights, y, np.inf),
        [Decimal(int(v)) for v in y],
        y.astype(str),
    ):
        np.testing.assert_allclose(fit(X, labels, weights).predict(X), expected)


@pytest.mark.parametrize(
    ("params", "value", "message"),
    [
        ({"loss": "poisson"}, -1.0, r"-1.0 in row 7, which is outside \[0.*squared_error"),
        ({"loss": "gamma"}, 0.0, r"0.0 in row 7, which is outside \(0.*tweedie"),
        ({"loss": "tweedie", "power": 2}, 0.0, "0.0 in row 7"),
        ({"loss": "log_loss"}, 3.0, "3.0 in row 7.*sample_weight"),
        ({}, np.nan, "nan in row 7.*Drop"),
        ({}, "12,50", "'12,50' in row 7"),
    ],
)
def test_target_outside_support_raises_with_row_index(params, value, message):
    X, y = make_store_table(20)[0], pd.Series([0.5] * 7 + [value] + [0.25] * 12)
    with pytest.raises(ValueError, match=f"^y holds {message}"):
        make_small_regressor(**params).fit(X, y)
    with pytest.raises(ValueError, match=f"^y_val holds {message}"):
        make_small_regressor(**params).fit(X[:7], y[:7], X_val=X, y_val=y)


def test_classifier_error_on_continuous_target_suggests_regressor():
    X, effects, _ = make_store_table(300)
    for y in (effects, effects.round() + 0.5, np.arange(300), np.c_[effects, effects]):
        with pytest.raises(ValueError, match="DCNRegressor"):
            make_small_dcn().fit(X, y)
