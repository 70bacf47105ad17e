"""Time column detection, time bins and out-of-time prediction."""

import copy

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from tables import (
    assert_probabilities,
    assert_same,
    compute_auc,
    compute_holdout_loss,
    compute_log_loss,
    make_shop_table,
    make_small_dcn,
    sample_labels,
)

from skctr._data.time_column import TimeBins, sample_cutoffs

DAY = np.arange(60).repeat(120)  # the day index of each row
N_TRAIN = 50 * 120  # the first 50 days


def make_daily_data(daily_intercepts):
    rng = np.random.default_rng(0)
    timestamps = pd.Timestamp("2026-01-01") + pd.to_timedelta(DAY + rng.random(len(DAY)), unit="D")
    X = pd.DataFrame({"event_time": timestamps, "z": rng.normal(size=len(DAY))})
    return X, sample_labels(X["z"] - 1.5 + daily_intercepts[DAY], rng)


def make_ad_day_data():
    """Each (ad, day) pair has an independent effect, so earlier days cannot predict it."""
    X, _ = make_daily_data(np.zeros(60))
    rng = np.random.default_rng(1)
    ads = rng.integers(8, size=len(DAY))
    ad_days = DAY * 8 + ads
    X = X.assign(ad=ads.astype(str), ad_day=ad_days.astype(str))
    return X, sample_labels(X["z"] + rng.normal(0, 2, 480)[ad_days], rng)


def get_time_columns(model):
    return model.fields_.query("views.str.endswith('clock')")["column"].tolist()


def test_time_bins_are_balanced_and_cutoff_lags_are_bounded():
    times = np.arange(3201.0)
    time_bins = TimeBins.from_quantiles(times)
    assert time_bins.end == 3200
    bin_indices = time_bins.assign(times)
    assert np.ptp(np.bincount(bin_indices)) <= 1
    lags = bin_indices - sample_cutoffs(bin_indices, np.random.default_rng(0))
    assert (lags.min(), lags.max()) == (0, 7)


def test_time_column_is_selected_by_detection_name_or_index():
    X, y = make_daily_data(np.zeros(60))
    X = X.assign(signup=X["event_time"].dt.floor("7D"), day=DAY, word="a")[::12]
    y = y[::12]
    cases = [("auto", ["event_time"]), ("day", ["day"]), (2, ["signup"]), (None, [])]
    for time_column, expected in cases:
        model = make_small_dcn(time_column=time_column, max_epochs=1, early_stopping=False).fit(
            X, y
        )
        assert get_time_columns(model) == expected
    with pytest.raises(ValueError, match=r"time_column='word' is read as text.*to_datetime"):
        make_small_dcn(time_column="word").fit(X, y)


@pytest.mark.parametrize("method", ["fit", "partial_fit", "fit_dataset"])
def test_outliers_move_neither_the_end_nor_the_time_decay(method, small_chunks, monkeypatch):
    monkeypatch.setattr("skctr._data.sources.dataset.CHUNK_CELLS", 7000)
    X, y = make_daily_data(np.zeros(60))
    X, y = X.assign(event_time=X["event_time"].dt.floor("D").dt.as_unit("s"))[::8], y[::8]
    start, end, update_end = X["event_time"].iloc[[0, 749, -1]].astype("int64")
    outliers = ["9999-12-31", "1970-01-01", "2027-02-20", "1900-01-01", "2062-01-05"]
    is_outlier = np.arange(len(X)) % 40 == 5
    X.loc[is_outlier, "event_time"] = np.resize(np.array(outliers, "M8[s]"), is_outlier.sum())
    X["birth"] = (np.arange(len(X)) * 7919 % 900 * 1_000_000).astype("M8[s]")

    def get_times(model):
        decay = model._model.members[0].encoder.target_encoder.time_decay
        return decay.start, model._model.time_column.end, decay.now

    model = make_small_dcn(max_epochs=1, early_stopping=False)
    if method == "fit_dataset":
        model.fit_dataset(ds.dataset(pa.table(X[:750].assign(y=y[:750]))), "y")
    else:
        getattr(model, method)(X[:750], y[:750])
    assert get_times(model) == (start, end, end)
    model = copy.deepcopy(model).partial_fit(X[is_outlier], y[is_outlier])
    assert get_times(model) == (start, end, end)
    assert get_times(model.partial_fit(X[750:], y[750:])) == (start, end, update_end)
    assert_probabilities(model.predict_proba(X))


@pytest.mark.parametrize(
    "order",
    [slice(N_TRAIN), np.random.default_rng(0).permutation(N_TRAIN)],
    ids=["sorted", "shuffled"],
)
def test_outlier_last_day_does_not_bias_out_of_time_predictions(order, larger_batches):
    X, y = make_daily_data(np.where(np.arange(60) == 49, 2.5, 0))
    model = make_small_dcn().fit(X.iloc[order], y[order])
    base_rate = y[DAY < 49].mean()
    assert model.predict_proba(X[N_TRAIN:])[:, 1].mean() == pytest.approx(base_rate, abs=0.03)
    assert model.predict_proba(X[DAY == 49])[:, 1].mean() > 0.45


@pytest.mark.parametrize(
    "scenario", ["timestamp", "day_index", "row_order", "fit_dataset", "last_split"]
)
def test_predictions_track_persistent_intercept_shift(
    scenario, small_chunks, larger_batches, monkeypatch
):
    monkeypatch.setattr("skctr._data.sources.dataset.CHUNK_CELLS", 40_000)
    X, y = make_daily_data(np.where(np.arange(60) >= 38, 1.5, 0))
    model = make_small_dcn(out_of_time_only=True)
    order = np.random.default_rng(0).permutation(N_TRAIN)
    if scenario == "day_index":
        X = X.assign(event_time=DAY)
        model.set_params(time_column="event_time")
    elif scenario == "row_order":
        X = X[["z"]]
        model = make_small_dcn(validation_split="last")
        order = np.arange(N_TRAIN)
    elif scenario == "last_split":
        model.set_params(validation_split="last")
    if scenario == "fit_dataset":
        model.fit_dataset(ds.dataset(pa.table(X[:N_TRAIN].assign(y=y[:N_TRAIN]))), "y")
    else:
        model.fit(X.iloc[order], y[order])
    assert model.predict_proba(X[N_TRAIN:])[:, 1].mean() == pytest.approx(0.5, abs=0.06)


def test_one_model_predicts_in_time_and_out_of_time_rows():
    X, y = make_ad_day_data()
    X_past, y_past = X[:N_TRAIN], y[:N_TRAIN]
    is_test = np.arange(N_TRAIN) % 10 == 0
    model = make_small_dcn().fit(X_past[~is_test], y_past[~is_test])
    assert compute_auc(model, X_past[is_test], y_past[is_test]) > 0.8
    assert compute_log_loss(model, X[N_TRAIN:], y[N_TRAIN:]) < 1.02 * compute_holdout_loss(
        X[["z"]], y, N_TRAIN
    )

    # A batch of in-time, out-of-time and undated rows matches row-by-row prediction.
    X = X.assign(event_time=X["event_time"].mask(X.index % 7 == 0))[::60]
    assert_same(
        model.predict_proba(X),
        np.vstack([model.predict_proba(X[i : i + 1]) for i in range(len(X))]),
    )


def test_out_of_time_validation_set_applies_only_to_out_of_time_member(larger_batches):
    X, y = make_daily_data(np.zeros(60))
    X_val, y_val = X[N_TRAIN:], y[N_TRAIN:]
    model = make_small_dcn(max_epochs=2).fit(X[:N_TRAIN], y[:N_TRAIN], X_val=X_val, y_val=y_val)
    out_of_time_loss, in_time_loss = model.history_.groupby("member")["val_loss"].min()
    assert out_of_time_loss == pytest.approx(compute_log_loss(model, X_val, y_val), rel=1e-5)
    assert in_time_loss != pytest.approx(out_of_time_loss, rel=1e-3)


def test_daily_partial_fit_tracks_shift_and_preserves_in_time_predictions(larger_batches):
    X, y = make_daily_data(np.where(np.arange(60) >= 40, 1.5, 0))
    initial_model = make_small_dcn().fit(X[DAY < 40], y[DAY < 40])
    model = copy.deepcopy(initial_model)
    for day in range(40, 55):
        model.partial_fit(X[day == DAY], y[day == DAY])
    X_test, y_test = X[DAY >= 55], y[DAY >= 55]
    assert compute_log_loss(model, X_test, y_test) < 0.9 * compute_log_loss(
        initial_model, X_test, y_test
    )
    assert_same(model.predict_proba(X[DAY < 40]), initial_model.predict_proba(X[DAY < 40]))


@pytest.mark.parametrize("n_days", [1, 3, 40])
def test_fit_and_partial_fit_accept_any_number_of_dates(n_days):
    X, y = make_shop_table(400)
    X["tags"] = [[shop % 3, 9] for shop in X["shop"]]
    X["day"] = pd.Timestamp("2026") + pd.to_timedelta(X.index % n_days, unit="D")
    model = make_small_dcn(max_epochs=1).fit(X.assign(day=X["day"].mask(X.index < 9)), y)
    # Odd rows are out-of-time.
    X_mixed = X.assign(day=X["day"] + pd.to_timedelta(X.index % 2 * 99, unit="D"))
    model.partial_fit(X_mixed, y).partial_fit(X[:1].assign(day=pd.NaT), y[:1])
    probabilities = model.predict_proba(X_mixed)
    assert_probabilities(probabilities)
    assert_same(probabilities[1::2], model.predict_proba(X_mixed[1::2]))


def test_time_derived_field_keeps_embeddings_bounded():
    X, y = make_daily_data(np.zeros(60))
    X = X.assign(holiday=DAY % 9 == 0)
    model = make_small_dcn(batch_size=2048).fit(X[:N_TRAIN], y[:N_TRAIN])
    assert model.net_.module_.embedding.table.abs().max() < 2
