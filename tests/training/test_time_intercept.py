"""Out-of-time predictions under trends, time-level features and updates."""

import copy
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from sklearn.metrics import root_mean_squared_error
from tables import (
    SMALL_NETWORK,
    assert_same,
    compute_log_loss,
    make_small_dcn,
    make_small_regressor,
    sample_labels,
)
from time_scenarios import make_time_scenario

from skctr._training.intercept_series import select_bin_width
from skctr.inspection import contributions

pytestmark = pytest.mark.usefixtures("larger_batches")

DAY = np.arange(67).repeat(60)  # the day index of each row
IS_TRAIN = DAY < 60


def make_daily_table(daily_effects):
    """Return the features, a target with noise of 0.5, and its mean."""
    rng = np.random.default_rng(0)
    timestamps = pd.Timestamp("2026-01-05") + pd.to_timedelta(DAY + rng.random(len(DAY)), unit="D")
    X = pd.DataFrame({"timestamp": timestamps, "x": rng.normal(size=len(DAY))})
    mean = X["x"].to_numpy() + daily_effects[DAY]
    return X, rng.normal(mean, 0.5), mean


def make_regressor(**params):
    return make_small_regressor(**{"out_of_time_only": True, "learning_rate": 0.01} | params)


def compute_test_error(model, X, mean):
    return root_mean_squared_error(mean[~IS_TRAIN], model.predict(X[~IS_TRAIN]))


@pytest.mark.parametrize("method", ["fit", "fit_dataset", "partial_fit"])
def test_trend_continues_into_the_next_week(method, monkeypatch):
    monkeypatch.setattr("skctr._data.sources.dataset.CHUNK_CELLS", 30_000)
    X, y, mean = make_daily_table(0.2 * np.arange(67))
    X["day_number"] = DAY
    model = make_regressor()
    if method == "fit":
        model.fit(X[IS_TRAIN], y[IS_TRAIN])
    elif method == "fit_dataset":
        model.fit_dataset(ds.dataset(pa.table(X.assign(y=y)[IS_TRAIN])), "y")
    else:
        model.fit(X[DAY < 45], y[DAY < 45])
        for day in range(45, 60):
            model.partial_fit(X[day == DAY], y[day == DAY])
    assert compute_test_error(model, X, mean) < 0.45  # the last day's level would give 0.89


def test_forecast_is_saved_and_attributed_to_the_time_column():
    X, y, _ = make_daily_table(0.2 * np.arange(67))
    model = make_regressor(max_epochs=3).fit(X[IS_TRAIN], y[IS_TRAIN])
    rows = pd.DataFrame({"timestamp": pd.to_datetime(["2026-03-09", "2026-03-16", None]), "x": 0.5})
    predictions, attributions = model.predict(rows), contributions(model, rows)
    assert_same(pickle.loads(pickle.dumps(model)).predict(rows), predictions)
    assert_same(attributions.sum(axis=1), predictions)
    assert np.diff(attributions["timestamp"][:2]) == pytest.approx([1.4], abs=0.35)
    assert np.ptp(attributions["x"]) < 0.1


@pytest.mark.parametrize("column_type", ["flag", "category", "number"])
def test_column_that_varies_only_with_time_affects_future_rows(column_type):
    days, rng = np.arange(67), np.random.default_rng(1)
    values = np.isin(days, [10, 11, 12, 13, 35, 36, 37, 38, 62, 63, 64]).astype(float)
    if column_type == "number":
        values = rng.random(67)[days // 2]
    X, y, mean = make_daily_table(2 * values)
    X["feature"] = {
        "flag": values > 0,
        "category": np.where(values, "sale", "none"),
        "number": values,
    }[column_type][DAY]
    model = make_regressor().fit(X[IS_TRAIN], y[IS_TRAIN])
    assert compute_test_error(model, X, mean) < 0.3 * np.std(2 * values[60:]) + 0.1


def test_training_goes_on_while_only_a_daily_flag_is_left_to_learn():
    is_sale = np.arange(67) % 9 < 2
    X, _, _ = make_daily_table(np.zeros(67))
    X["sale"] = is_sale[DAY]
    y = sample_labels(2.5 * is_sale[DAY] - 2, np.random.default_rng(1))
    model = make_small_dcn(out_of_time_only=True, batch_size=64).fit(X[IS_TRAIN], y[IS_TRAIN])
    rows = X[~IS_TRAIN & X["sale"]]
    assert model.predict_proba(rows)[:, 1].mean() == pytest.approx(0.62, abs=0.08)


def test_mean_count_includes_the_effect_of_future_shocks():
    shocks = np.resize([0.8, -0.8, -0.8, 0.8, 0.8, -0.8], 67)
    X, _, _ = make_daily_table(shocks)
    y = np.random.default_rng(1).poisson(10 * np.exp(shocks[DAY]))
    model = make_regressor(loss="poisson", max_epochs=2).fit(X[IS_TRAIN], y[IS_TRAIN])
    assert model.predict(X[~IS_TRAIN]).mean() == pytest.approx(10 * np.cosh(0.8), rel=0.1)


def test_quantile_keeps_its_coverage_under_a_trend_and_through_updates():
    X, y, _ = make_daily_table(0.03 * np.arange(67))
    model = make_regressor(loss="quantile", quantile=0.9).fit(X[DAY < 45], y[DAY < 45])
    is_next_week = (DAY >= 45) & (DAY < 52)
    assert (y <= model.predict(X))[is_next_week].mean() == pytest.approx(0.9, abs=0.06)
    for day in range(45, 60):
        model.partial_fit(X[day == DAY], y[day == DAY])
    assert (y <= model.predict(X))[~IS_TRAIN].mean() == pytest.approx(0.9, abs=0.06)


def test_unbalanced_panel_with_groups_trains_on_most_rows():
    X, y, mean = make_daily_table(np.zeros(67))
    stores = np.arange(len(X)) % 60
    X["timestamp"] = X["timestamp"].dt.floor("D")
    rows = IS_TRAIN & ((stores >= 2) | (DAY < 10))
    with pytest.raises(ValueError, match=r"validation_split='last'.*end at the same time"):
        make_regressor(validation_split="last").fit(X[rows], y[rows], groups=stores[rows])
    model = make_regressor()
    assert compute_test_error(model.fit(X[rows], y[rows], groups=stores[rows]), X, mean) < 0.2


@pytest.mark.parametrize("random_state", range(3))
def test_regressor_trains_on_the_latest_day(random_state):
    X, y, _ = make_daily_table(np.zeros(67))
    X["product"] = np.where((DAY == 59) & (X.index % 2 == 0), "new", "old")
    model = make_regressor(max_epochs=1, validation_fraction=0.7).set_params(
        random_state=random_state
    )
    embeddings = model.fit(X[IS_TRAIN], y[IS_TRAIN]).get_embeddings("product")
    oov_embedding = (
        model.net_.module_.embedding.table[2].detach().numpy()
    )  # which untrained ids get
    assert not np.allclose(embeddings.loc["new"], oov_embedding)


def test_out_of_time_only_gives_the_same_future_predictions_with_half_the_members():
    X, y, _ = make_daily_table(np.zeros(67))
    models = [
        make_regressor(max_epochs=1, n_estimators="auto", out_of_time_only=value).fit(
            X[IS_TRAIN], y[IS_TRAIN]
        )
        for value in (False, True)
    ]
    assert [model.n_estimators_ for model in models] == [2, 1]
    assert_same(*(model.predict(X[~IS_TRAIN]) for model in models))
    assert root_mean_squared_error(y[IS_TRAIN], models[1].predict(X[IS_TRAIN])) < y.std()


def test_hour_effect_is_learned_after_a_first_call_of_one_day():
    X, _, _ = make_daily_table(np.zeros(67))
    hour_effects = 1.5 * np.sin(X["timestamp"].dt.hour.to_numpy() * np.pi / 12)
    y = sample_labels(hour_effects, np.random.default_rng(1))
    losses = []
    for time_column in "auto", None:
        model = make_small_dcn(time_column=time_column, out_of_time_only=True, batch_size=32)
        model.partial_fit(X[DAY == 0], y[DAY == 0])
        for rows in np.array_split(np.flatnonzero(IS_TRAIN & (DAY > 0)), 6):
            model.partial_fit(X.iloc[rows], y[rows])
        losses.append(compute_log_loss(model, X[~IS_TRAIN], y[~IS_TRAIN]))
    assert losses[0] < 1.03 * losses[1]


def test_network_and_intercept_do_not_drift_apart_in_daily_updates():
    X, _, _ = make_daily_table(np.zeros(67))
    y = np.random.default_rng(1).normal(-2 * DAY.clip(max=3), 0.5)  # a trend that ends
    model = make_regressor(batch_size=16)
    for day in range(25):
        model.partial_fit(X[day == DAY], y[day == DAY])
    assert model.predict(X[DAY == 31]).mean() == pytest.approx(-6, abs=0.6)


def test_shift_that_comes_with_new_ids_is_followed_without_divergence():
    X, y, _ = make_daily_table(np.zeros(67))
    X["ad"] = np.where(DAY < 50, "old", DAY.astype(str).astype(object) + "th")
    model = make_regressor(max_epochs=2).fit(X[DAY < 50], y[DAY < 50])
    rows = X[~IS_TRAIN].assign(ad="old")
    initial_mean = model.predict(rows).mean()
    for day in range(50, 58):
        model.partial_fit(X[day == DAY], y[day == DAY] + 3)
    assert 0 < model.predict(rows).mean() - initial_mean < 3.5


def test_update_of_tiny_weights_does_not_move_the_forecast():
    X, y, _ = make_daily_table(np.zeros(67))
    model = make_regressor(max_epochs=2).fit(X[DAY < 50], y[DAY < 50])
    rows = IS_TRAIN & (DAY >= 50)
    updated = copy.deepcopy(model).partial_fit(
        X[rows], y[rows] + 5, sample_weight=np.full(600, 1e-6)
    )
    assert np.mean(updated.predict(X[~IS_TRAIN]) - model.predict(X[~IS_TRAIN])) == pytest.approx(
        0, abs=0.1
    )


def test_bin_width_is_the_smallest_power_of_two_with_few_enough_bins():
    rng = np.random.default_rng(0)
    for n_rows in 40, 700, 5000:
        times = np.r_[rng.uniform(0, 300, n_rows), rng.uniform(5000, 5100, 20)]  # with a long pause
        limit = min(len(times) // 16, 128)
        widths = [2.0**k for k in range(-10, 20) if len(set(times // 2.0**k)) <= limit]
        assert select_bin_width(times, len(times), unit=1) == widths[0]


@pytest.mark.parametrize("seed", range(3))
def test_random_log_scores_near_the_reference_model(seed):
    scenario = make_time_scenario(seed, n_rows=3000)
    assert (
        scenario.score_skctr(**SMALL_NETWORK, learning_rate=0.01) < 1.1 * scenario.score_reference()
    )
