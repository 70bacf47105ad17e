"""EventFeatures beside a naive loop, on every kind of input, and inside scikit-learn."""

import pickle
import tracemalloc

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import skops.io
from pandas.testing import assert_frame_equal
from scipy import sparse
from sklearn import clone, config_context
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import Pipeline, make_pipeline
from tables import assert_same, compute_auc, make_small_dcn

from skctr._data.columns import STRING
from skctr._events.reader import hash_ids
from skctr._events.timeline import sort_points
from skctr.inspection import contributions
from skctr.preprocessing import EventFeatures

START = pd.Timestamp("2026-03-20")
WINDOWS = 3600, 30 * 86_400
CENTURY = 100 * 365.25 * 86_400
HISTORY_LENGTH = 3
N_COLUMNS = 4


def make_log(n_rows=60, seed=0, missing_fraction=0.1):
    """Return unordered rows with ties, duplicates, and lags that are exactly one window."""
    rng = np.random.default_rng(seed)
    seconds = rng.choice([0, 1, *WINDOWS], (n_rows, 3)).sum(axis=1)
    X = pd.DataFrame(
        {
            "user": rng.integers(rng.integers(2, 6), size=n_rows).astype(str),
            "item": rng.integers(rng.integers(2, 9), size=n_rows).astype(str),
            "brand": rng.choice(["a", "b"], n_rows),
            "time": START + pd.to_timedelta(seconds, "s"),
        }
    )
    return X.mask(rng.random(X.shape) < missing_fraction)


def make_transformer(**params):
    defaults = {"user_column": "user", "item_columns": ["item", "brand"]}
    return EventFeatures(**defaults | {"history_length": HISTORY_LENGTH} | params)


def list_rows(X):
    X = X.assign(time=(X["time"] - START).dt.total_seconds())
    return [[None if pd.isna(cell) else cell for cell in row] for row in X.to_numpy()]


def summarize_naively(event_times, time):
    lags = [time - event_time for event_time in event_times if event_time < time]
    counts = [sum(lag <= window for lag in lags) for window in WINDOWS]
    return [*counts, min(lags, default=CENTURY), max(lags, default=0)]


def compute_naive_features(X, X_known):
    """Return the numeric features and the histories of ``X``, given the events of both tables."""
    known = [row for row in list_rows(X) + list_rows(X_known) if row[-1] is not None]
    items = ["a", "b", *map(str, range(9))]
    item_keys = dict(zip(items, hash_ids(pa.array(items, STRING)), strict=True))
    features, histories = [], []
    for user, *items, time in list_rows(X):
        groups, row_histories = [([user], {row[-1] for row in known if row[0] == user})], []
        for index, item in enumerate(items, start=1):
            events = {(row[0], row[index], row[-1]) for row in known}
            groups.append(([item], [t for _, i, t in events if i == item]))
            groups.append(([user, item], [t for u, i, t in events if (u, i) == (user, item)]))
            earlier = [
                (t, item_keys[i], i)
                for u, i, t in events
                if None not in (u, i, time) and u == user and t < time
            ]
            row_histories.append([i for *_, i in sorted(earlier)[-HISTORY_LENGTH:]])
        features.append(
            [
                [np.nan] * 4 if None in (*ids, time) else summarize_naively(times, time)
                for ids, times in groups
            ]
        )
        histories.append(row_histories)
    return np.log1p(features).reshape(len(X), -1), histories


def split_features(output):
    histories = [[list(map(str, cell)) for cell in row] for row in output.iloc[:, -2:].to_numpy()]
    return output.iloc[:, N_COLUMNS:-2].to_numpy(), histories


def assert_features(output, expected):
    features, histories = split_features(output)
    np.testing.assert_allclose(features, expected[0], rtol=2e-7)
    assert histories == expected[1]


@pytest.mark.parametrize("seed", range(4))
def test_features_equal_a_naive_loop_and_ignore_later_rows(seed, monkeypatch):
    monkeypatch.setattr("skctr._events.timeline._BLOCK_SIZE", 16)
    rng, X = np.random.default_rng(seed), make_log(80, seed)
    expected = compute_naive_features(X, X)
    assert_features(make_transformer().fit_transform(X), expected)
    assert_features(make_transformer().fit(X).transform(X), expected)

    cutoff = X["time"].dropna().sample(random_state=seed).item()
    rows = rng.permutation(np.flatnonzero(X["time"] <= cutoff))
    output = make_transformer().fit_transform(X.iloc[rows])
    assert_features(output, (expected[0][rows], [expected[1][row] for row in rows]))

    # Overlapping and retried calls of decreasing size, which leave several runs in each timeline.
    calls = [X.sample(size, random_state=rng) for size in (50, 10, 10, 2)]
    transformer, X_new = make_transformer(), X.sample(30, replace=True, random_state=rng)
    for call in [*calls, calls[1], X[:0]]:
        transformer.partial_fit(call)
    transformer.transform(X)  # must store nothing
    assert_features(transformer.transform(X_new), compute_naive_features(X_new, pd.concat(calls)))
    assert_features(transformer.transform(X[:1]), compute_naive_features(X[:1], pd.concat(calls)))


def test_keys_with_equal_high_bits_are_sorted():
    keys = np.random.default_rng(0).integers(4, size=100).astype(np.uint64) << 3
    points, order = sort_points(keys, np.arange(100.0))
    assert order.tolist() == keys.argsort(kind="stable").tolist() == points.imag.tolist()


def to_epoch(X, unit):
    return X.assign(time=(X["time"] - pd.Timestamp(0)) / pd.Timedelta(1, unit))


def to_numeric_ids(X, dtype):
    return X.assign(**{name: pd.to_numeric(X[name]).astype(dtype) for name in ("user", "item")})


CONVERSIONS = {
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "integer_ids": lambda X: to_numeric_ids(X, "Int32"),
    "float_ids": lambda X: to_numeric_ids(X, float),
    "categories": lambda X: X.astype(dict.fromkeys(["user", "item"], "category")),
    "objects": lambda X: X.astype(object),
    "time_zone": lambda X: X.assign(time=X["time"].dt.tz_localize("UTC").dt.tz_convert("CET")),
    "nanoseconds": lambda X: X.assign(time=X["time"].dt.as_unit("ns")),
    "iso_strings": lambda X: X.assign(time=X["time"].dt.strftime("%Y-%m-%dT%H:%M:%SZ")),
}


@pytest.fixture(scope="module")
def log_and_features():
    X = make_log()
    return X, compute_naive_features(X, X)


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS.keys())
def test_container_and_dtypes_may_change_between_calls(convert, log_and_features):
    X, expected = log_and_features
    assert_features(make_transformer().fit(convert(X[:40])).transform(X), expected)
    assert_features(make_transformer().fit(X[:40]).transform(convert(X)), expected)


@pytest.mark.parametrize("unit", ["s", "ms", "us"])
def test_epoch_times_equal_timestamps(unit, log_and_features):
    X, expected = log_and_features
    assert_features(make_transformer(time_column="time").fit_transform(to_epoch(X, unit)), expected)


def test_numeric_windows_are_in_the_unit_of_the_column():
    X = np.array([[7, 0], [7, 1], [7, 3], [7, np.inf]])
    output = EventFeatures(0, time_column=-1, windows=[2]).fit_transform(X)
    np.testing.assert_allclose(np.expm1(output["x0_log_count_2"]), [0, 1, 1, np.nan], rtol=1e-6)


def test_history_keeps_64_bit_integer_ids():
    X = pd.DataFrame({"user": 1, "item": [2**62 + 1, 2**62, 5], "time": [0, 1, 2]})
    output = EventFeatures("user", "item", time_column="time", history_length=2).fit_transform(X)
    assert output["item_history"].tolist() == [[], [2**62 + 1], [2**62 + 1, 2**62]]


def test_composed_and_decomposed_accents_are_one_id():
    X = pd.DataFrame({"user": ["\u00e9", "e\u0301"], "time": [0, 1]})
    assert EventFeatures("user", time_column="time").fit_transform(X)["user_log_count_1h"][1] > 0


def test_row_of_only_missing_values_has_missing_features(log_and_features):
    X = log_and_features[0]
    row = pd.DataFrame(np.nan, [0], X.columns)
    for X_fit in (X, to_numeric_ids(X, "Int64")):
        output = make_transformer().fit(X_fit).transform(row)
        assert_features(output, (np.full((1, 20), np.nan), [[[], []]]))


def test_auto_selects_the_event_time_among_several_timestamps():
    X = make_log(200, missing_fraction=0).sort_values("time")
    X.insert(0, "signed_up", START - pd.to_timedelta(X["user"].astype(int) * 400, "D"))
    expected = make_transformer(time_column="time").fit_transform(X)
    assert_frame_equal(make_transformer().fit_transform(X), expected)


def test_output_keeps_the_input_and_follows_set_output(log_and_features):
    X = log_and_features[0].set_axis([3, 1] * 30)
    X_before, transformer = X.copy(), make_transformer()
    output = transformer.fit_transform(X)
    assert_frame_equal(output.iloc[:, :N_COLUMNS], X_before)
    assert_frame_equal(X, X_before)
    names = transformer.get_feature_names_out().tolist()
    assert output.columns.tolist() == names == transformer.get_feature_names_out(X.columns).tolist()
    assert_frame_equal(transformer.set_output(transform="pandas").transform(X), output)
    for table in (X, pl.from_pandas(X)):
        polars_output = transformer.set_output(transform="polars").transform(table)
        assert polars_output.columns == names
        assert_features(polars_output.to_pandas(), log_and_features[1])


def test_saved_state_is_plain_data(log_and_features, tmp_path):
    X, expected = log_and_features
    transformer = make_transformer().fit(X[:40])
    joblib.dump(transformer, tmp_path / "events.joblib")
    for loaded in (
        pickle.loads(pickle.dumps(transformer)),
        joblib.load(tmp_path / "events.joblib", mmap_mode="r"),
        skops.io.loads(skops.io.dumps(transformer), trusted=[EventFeatures]),
    ):
        assert_features(loaded.partial_fit(X[40:]).transform(X), expected)
    with pytest.raises(NotFittedError):
        pickle.loads(pickle.dumps(clone(transformer))).transform(X)
    attributes = transformer.__getstate__()
    attributes["_state"]["format_version"] += 1
    with pytest.raises(ValueError, match="Upgrade skctr"):
        make_transformer().__setstate__(attributes)


def make_unique_events(start, stop):
    indices = np.arange(start, stop)
    return pd.DataFrame({"user": indices % 7, "item": indices, "brand": 1, "time": indices})


def test_max_events_bounds_the_state_and_keeps_the_latest_events():
    transformer, sizes = make_transformer(time_column="time", max_events=100), []
    for start in range(0, 1000, 50):
        sizes.append(
            len(pickle.dumps(transformer.partial_fit(make_unique_events(start, start + 50))))
        )
    assert max(sizes) < 1.05 * sizes[1]
    row = make_unique_events(1000, 1001)
    expected = (
        make_transformer(time_column="time").fit(make_unique_events(910, 1000)).transform(row)
    )
    assert_frame_equal(transformer.transform(row), expected)


def test_evicted_events_count_once_if_they_are_passed_again(log_and_features):
    X, expected = log_and_features
    transformer = make_transformer(max_events=20)
    assert_features(transformer.fit_transform(X), expected)
    assert_features(transformer.partial_fit(X[:30]).transform(X), expected)


def test_one_row_allocates_no_memory_in_proportion_to_the_state():
    transformer = make_transformer(time_column="time").fit(make_unique_events(0, 30_000))
    transformer.transform(make_unique_events(0, 1))
    row = make_unique_events(30_000, 30_001)
    tracemalloc.start()
    transformer.partial_fit(row).transform(row)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 3 * 30_000  # any copy of a run takes at least 8 bytes per event


@pytest.mark.parametrize(
    ("params", "change", "message"),
    [
        ({"user_column": "customer"}, {}, "user_column contains 'customer'"),
        ({"item_columns": ["item", "user"]}, {}, "repeat a column"),
        ({"windows": ["soon"]}, {}, "windows contains 'soon'"),
        ({"windows": [0]}, {}, "windows contains 0"),
        ({"history_length": -1}, {}, "'history_length' parameter"),
        ({}, {"time": 1.5}, "time_column='auto' found no column"),
        ({"time_column": "time"}, {"time": "noon"}, "time_column='time' is read as text"),
        ({}, {"item": [[1, 2]] * 60}, "Column 'item' holds lists"),
        ({}, {"item_history": 1}, "column named 'item_history'"),
    ],
)
def test_invalid_input_is_named_and_leaves_no_state(params, change, message):
    transformer = make_transformer(**params)
    with pytest.raises(ValueError, match=message):
        transformer.fit(make_log().assign(**change))
    assert not hasattr(transformer, "n_features_in_")


def test_changed_columns_are_rejected_and_leave_the_state_unchanged(log_and_features):
    X = log_and_features[0]
    transformer = make_transformer().fit(X[:40])
    saved = pickle.dumps(transformer)
    with pytest.raises(ValueError, match="same order"):
        transformer.partial_fit(X.iloc[:, ::-1])
    with pytest.raises(ValueError, match="Column 'time' held timestamps"):
        transformer.partial_fit(to_epoch(X, "s"))
    assert pickle.dumps(transformer) == saved
    with pytest.raises(ValueError, match=r"had \[0, 1, 2, 3\] during fit"):
        EventFeatures(0).fit(X.set_axis(range(4), axis=1)).transform(
            X.set_axis([1, 0, 2, 3], axis=1)
        )
    with pytest.raises(TypeError, match="sparse matrix"):
        EventFeatures(0, time_column=1).fit(sparse.eye_array(2))


def make_repeat_log(n_rows):
    """The label is whether the user has seen the item in the last hour."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(9, size=(n_rows, 2)).astype(str), columns=["user", "item"])
    X["time"] = pd.date_range(START, periods=n_rows, freq="min")
    return X, (X.groupby(["user", "item"])["time"].diff() <= pd.Timedelta("1h")).to_numpy()


def test_pipeline_learns_from_earlier_events_and_explains_the_input_columns():
    X, y = make_repeat_log(1600)
    model = make_small_dcn(out_of_time_only=True, max_epochs=4, batch_size=64)
    transformer = EventFeatures("user", "item", history_length=2)
    with config_context(enable_metadata_routing=True):
        pipeline = Pipeline([("events", transformer), ("model", model)], transform_input=["X_val"])
        pipeline.fit(X[:1200], y[:1200], X_val=X[1200:1400], y_val=y[1200:1400])
    transformer.partial_fit(X[1200:1400])
    assert compute_auc(pipeline, X[1400:], y[1400:]) > 0.95
    explained = contributions(pipeline, X[1400:1420])
    assert explained.columns.tolist() == [*X, "baseline"]
    assert explained.std().idxmax() == "item"
    logits = pipeline.decision_function(X[1400:1420])
    np.testing.assert_allclose(explained.sum(axis=1), logits, atol=1e-4)


@pytest.mark.parametrize("names", [[5, 6, 7], [("id", "user"), ("id", "item"), ("event", "time")]])
def test_names_that_are_not_strings_work_in_a_pipeline(names):
    X, y = make_repeat_log(100)
    X.columns = pd.Index(names)
    model = make_small_dcn(out_of_time_only=True, max_epochs=1, early_stopping=False)
    pipeline = make_pipeline(EventFeatures(names[0], names[1]), model).fit(X, y)
    assert contributions(pipeline, X[:2]).columns.tolist() == [*names, "baseline"]


def test_model_can_be_updated_after_a_first_call_without_earlier_events():
    X, y = make_repeat_log(200)
    X["time"] = START + pd.to_timedelta(X.index // 100, "D")
    transformer, model = EventFeatures("user", "item"), make_small_dcn(out_of_time_only=True)
    for rows in (slice(100), slice(100, None)):
        model.partial_fit(transformer.partial_fit(X[rows]).transform(X[rows]), y[rows])
    assert "empty" not in set(model.fields_["type"])


class LastFeatureRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.n_features_in_ = X.shape[1]
        return self

    def predict(self, X):
        return X.iloc[:, -1].to_numpy()


def test_cross_validation_folds_see_the_events_of_the_whole_log():
    X, y = make_repeat_log(90)
    pipeline = make_pipeline(EventFeatures("user", "item"), LastFeatureRegressor())
    predictions = cross_val_predict(pipeline, X, y, cv=KFold(3, shuffle=True, random_state=0))
    assert_same(predictions, pipeline.fit(X, y).predict(X))
