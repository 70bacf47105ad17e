"""Rows as dicts, as a request handler has them from JSON."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from tables import DENSE, SPARSE, assert_same, make_click_table, make_small_dcn

from skctr import make_column_encoder
from skctr._data.fields.temporal import TimestampField
from skctr._data.table import Table
from skctr.export import onnx_inputs
from skctr.inspection import contributions
from skctr.preprocessing import EventFeatures

DATES = "1969-12-31", "2024-02-29"
ONE_EPOCH = {"max_epochs": 1, "early_stopping": False, "batch_size": 128}


def make_mixed_table(n_rows=200):
    rng = np.random.default_rng(0)
    items = rng.integers(20, size=(n_rows, 3)).tolist()
    X = pd.DataFrame(
        {
            "user": pd.array(2**60 + rng.integers(20, size=n_rows), "Int64"),
            "item": rng.integers(20, size=n_rows),
            "country": rng.choice(["de", "fr", "é"], n_rows),
            "price": rng.integers(40, size=n_rows) / 2,
            "is_mobile": rng.random(n_rows) < 0.5,
            "time": pd.date_range("2026-01-01", periods=n_rows, freq="5h", tz="Europe/Berlin"),
            "history": [cell[: row % 4] for row, cell in enumerate(items)],
            "vector": rng.normal(size=(n_rows, 3)).round(1).tolist(),
        }
    )
    for row, name in enumerate(["user", "country", "price", "time", "history", "vector"]):
        X.loc[row, name] = None
    return X, rng.integers(2, size=n_rows)


def convert_to_json_records(X):
    """Whole floats become integers, as in JavaScript. Keys are reversed, and one is added."""
    records = json.loads(
        X[X.columns[::-1]].to_json(orient="records", date_format="iso"),
        parse_float=lambda text: int(float(text)) if float(text).is_integer() else float(text),
    )
    return [{"headers": {"host": "a"}} | record for record in records]


@pytest.fixture(scope="module")
def fitted():
    X, y = make_mixed_table()
    model = make_small_dcn(history_features={"history": "item"}, **ONE_EPOCH).fit(X, y)
    return model, X[:12], convert_to_json_records(X[:12])


def test_records_predict_as_frame(fitted):
    model, X, records = fitted
    expected = model.predict_proba(X)
    assert_same(model.predict_proba(records), expected)
    assert_same(np.vstack([model.predict_proba(record) for record in records]), expected)
    assert_same(model.predict_proba(X.to_dict("records")), expected)
    assert_same(model.predict_proba(X.to_dict("list")), expected)


def test_contributions_and_onnx_inputs_accept_records(fitted):
    model, X, records = fitted
    pd.testing.assert_frame_equal(contributions(model, records), contributions(model, X))
    np.testing.assert_equal(onnx_inputs(model, records), onnx_inputs(model, X))


def test_partial_fit_accepts_records(fitted):
    model, X, records = fitted
    y = np.arange(len(X)) % 2
    from_records, from_frame = (pickle.loads(pickle.dumps(model)) for _ in range(2))
    from_records.partial_fit(records[1:], y[1:]).partial_fit(records[0], y[:1])
    from_frame.partial_fit(X[1:], y[1:]).partial_fit(X[:1], y[:1])
    assert_same(from_records.predict_proba(X), from_frame.predict_proba(X))


def test_invalid_records_raise_errors_that_name_the_cause(fitted):
    model, _, records = fitted
    incomplete = {key: value for key, value in records[0].items() if key != "price"}
    for X, error_type, message in [
        (incomplete, ValueError, "Row 0 of X lacks the key 'price'"),
        ([*records, incomplete], ValueError, "Row 12 of X lacks the key 'price'"),
        ([records[0], None], TypeError, "row 1 is None"),
        (records[0] | {"price": [1.5, 2]}, ValueError, "'price' held numbers.*row 0"),
        ({"user": [1], "item": [1, 2]}, ValueError, r"lengths differ: \[1, 2\]"),
    ]:
        with pytest.raises(error_type, match=message):
            model.predict(X)


def test_dict_of_lists_is_one_row_if_every_column_holds_lists():
    X, y = make_mixed_table()
    X = X[["history", "vector"]]
    model = make_small_dcn(**ONE_EPOCH).fit(X.to_dict("records"), y)
    assert_same(model.predict_proba(X.iloc[7].to_dict()), model.predict_proba(X[7:8]))


def test_model_without_column_names_rejects_records():
    X, y = make_click_table(100)
    model = make_small_dcn(**ONE_EPOCH).fit(X[DENSE].to_numpy(), y)
    with pytest.raises(ValueError, match="no names during fit"):
        model.predict(X[DENSE].to_dict("records"))


@pytest.mark.parametrize(
    "transformer",
    [EventFeatures("user", "ad", history_length=3), make_column_encoder(DENSE, SPARSE)],
    ids=["events", "column encoder"],
)
def test_pipeline_accepts_records(transformer):
    X, y = make_click_table(200)
    X = X.round(2).assign(time=pd.date_range("2026-01-01", periods=len(X), freq="h"))
    pipeline = make_pipeline(transformer, make_small_dcn(**ONE_EPOCH)).fit(X, y)
    records = convert_to_json_records(X[:20])
    assert_same(pipeline.predict_proba(records), pipeline.predict_proba(X[:20]))
    assert_same(pipeline.predict_proba(records[0]), pipeline.predict_proba(X[:1]))
    assert_same(contributions(pipeline, records), contributions(pipeline, X[:20]))
    with pytest.raises(ValueError, match="'price'"):
        pipeline.predict({key: value for key, value in records[0].items() if key != "price"})


@pytest.mark.parametrize("separator", ["T", " "])
@pytest.mark.parametrize("suffix", ["", "Z", "+01", "-0330", "+05:45"])
def test_iso_strings_are_read_as_pandas_parses_them(separator, suffix):
    field = TimestampField("time", 0, "timestamp", has_id=False, has_number=True)
    times = ["07", "07:05", "07:05:09", "07:05:09.5", "07:05:09.123456", "07:05:09.123456789"]
    strings = [f"{date}{separator}{time}{suffix}" for date in DATES for time in times]
    expected = [pd.to_datetime(string, utc=True).timestamp() for string in strings]
    for string, seconds in zip(strings, expected, strict=True):
        numbers = field.read(Table([{"time": string}, {"time": None}])).numbers
        np.testing.assert_allclose(numbers, [seconds, np.nan], rtol=0, atol=2e-6)
