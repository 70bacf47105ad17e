"""Timestamp fields."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
from tables import assert_same, compute_auc, make_small_dcn

from skctr._data.schema_inference import infer_schema
from skctr._data.table import Table


@pytest.mark.any_network
def test_timestamps_are_invariant_to_unit_and_time_zone(make_one_epoch_classifier):
    rng = np.random.default_rng(0)
    timestamps = pd.Series(pd.to_datetime(rng.integers(1.70e9, 1.71e9, 4000), unit="s"))
    y = (timestamps.dt.hour < 6) | (timestamps.dt.day_of_week == 6)
    model = make_one_epoch_classifier(max_epochs=3).fit(timestamps.to_frame("t"), y)
    expected = model.predict_proba(timestamps.to_frame("t"))
    tz_aware = timestamps.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    for variant in (
        timestamps.dt.as_unit("ms"),
        timestamps.dt.as_unit("ns"),
        tz_aware,
        tz_aware.astype(str),
        tz_aware.astype(object),
    ):
        assert_same(model.predict_proba(variant.to_frame("t")), expected)
    assert compute_auc(model, (timestamps + dt.timedelta(weeks=520)).to_frame("t"), y) > 0.99
    assert model.get_embeddings("t (weekday)").index.sort_values().tolist() == list(range(7))
    with pytest.raises(ValueError, match=r"'t' held timestamps.*01/02/2024"):
        model.predict(pd.DataFrame({"t": ["01/02/2024"]}))


def read_calendar(fit_values, values):
    """Return the hours and weekdays of ``values``, with the fields inferred from ``fit_values``."""
    schema = infer_schema(Table(pd.DataFrame({"t": fit_values})), "auto")
    return [ids.to_numpy(False) for ids in schema.read(Table(pd.DataFrame({"t": values}))).ids]


@pytest.mark.parametrize(
    "zone",
    [
        "America/New_York",
        "Australia/Lord_Howe",
        "Asia/Kathmandu",
        dt.timezone(-dt.timedelta(0, 9000)),
    ],
)
def test_hour_and_weekday_are_local_to_the_zone_of_the_fit(zone):
    starts = pd.to_datetime(["1965-04-20", "2026-03-05", "2026-10-01", "2060-03-10"], utc=True)
    half_hours = pd.Series(
        [start + dt.timedelta(0, 1800 * i) for start in starts for i in range(300)]
    )
    utc = pd.concat([half_hours, half_hours - dt.timedelta(0, 1), half_hours[:1].shift()])
    local = utc.dt.tz_convert(zone)
    for values in (
        local,
        utc.dt.tz_convert("Asia/Tokyo").dt.as_unit("ns"),
        utc.dt.tz_convert(None),
    ):
        actual = read_calendar(local[300:310], values)
        np.testing.assert_array_equal(actual, [local.dt.hour, local.dt.day_of_week])


@pytest.mark.parametrize(("zone", "n_days"), [("Europe/Berlin", 90), ("Asia/Kolkata", 5)])
def test_zone_of_strings_is_inferred_from_their_offsets(zone, n_days):
    local = pd.Series(pd.date_range("2026-02-01", periods=2000, freq="11h", tz=zone))
    strings = local.astype(str)
    sentinels = pd.Series(["9999-12-31T23:59:59.9999999Z", "1970-01-01T00:00:00Z", None])
    actual = read_calendar(pd.concat([strings[: n_days * 2], sentinels]), strings)
    np.testing.assert_array_equal(actual, [local.dt.hour, local.dt.day_of_week])


TIMESTAMP_FRAME = pd.DataFrame({"t": pd.date_range("2026-01-01", periods=200, freq="7h")})
SHORT_FIT_PARAMS = {"max_epochs": 1, "early_stopping": False}


@pytest.mark.parametrize("date_format", ["%Y-%m-%dT%H:%M:%SZ", " %Y-%m-%d %H:%M", "%Y%m%dT%H%M%S"])
def test_iso_8601_strings_are_read_as_timestamps(date_format):
    X = TIMESTAMP_FRAME.mask(TIMESTAMP_FRAME.iloc[3] == TIMESTAMP_FRAME)  # one missing value
    y = np.arange(200) % 2
    X_strings = X.assign(t=X["t"].dt.strftime(date_format))
    expected = make_small_dcn(**SHORT_FIT_PARAMS).fit(X, y).predict_proba(X)
    assert_same(
        make_small_dcn(time_column="t", **SHORT_FIT_PARAMS)
        .fit(X_strings, y)
        .predict_proba(X_strings),
        expected,
    )


@pytest.mark.parametrize(
    "date_format", ["%d/%m/%Y", "%m/%d/%y %H:%M", "%d.%m.%Y", "%b %d, %Y", "%d-%b-%y"]
)
def test_non_iso_dates_raise_unless_categorical(date_format):
    X_strings = TIMESTAMP_FRAME.assign(t=TIMESTAMP_FRAME["t"].dt.strftime(date_format))
    y = np.arange(200) % 2
    with pytest.raises(ValueError, match=r"'t' looks like dates.*row 0.*to_datetime.*category"):
        make_small_dcn().fit(X_strings, y)
    assert (
        make_small_dcn(**SHORT_FIT_PARAMS).fit(X_strings.astype("category"), y).fields_["views"][0]
        == "id, rate"
    )


def test_date_string_ids_passed_as_timestamps_raise():
    X_strings = TIMESTAMP_FRAME.assign(t=TIMESTAMP_FRAME["t"].dt.strftime("%Y-%m-%dT%H:%M"))
    model = make_small_dcn(categorical_features=["t"], **SHORT_FIT_PARAMS).fit(
        X_strings, np.arange(200) % 2
    )
    with pytest.raises(ValueError, match="type of column 't' changed"):
        model.predict(TIMESTAMP_FRAME)
