"""The choice among several timestamp columns, on seeded random tables."""

import numpy as np
import pandas as pd
import pytest

from skctr._data.factorization import LabeledData, factorize
from skctr._data.schema_inference import infer_schema
from skctr._data.table import Table
from skctr._data.time_column import detect_time_column

N_ROWS = 1500
OTHER_DATES = ["birth", "signup", "creation", "expiry", "deadline", "due", "month", "export"]


def to_timestamps(days, is_daily):
    seconds = np.floor(days) * 86_400 if is_daily else np.round(days * 86_400)
    return np.datetime64("2026-03-20", "s") + seconds.astype("timedelta64[s]")


def make_table(rng, other_dates):
    """Return a log with an ``event`` column, in a random column order and row order."""
    n_days, n_entities = rng.choice([7, 40, 400]), rng.choice([30, 300, 5000])
    days = np.sort(rng.random(N_ROWS)) * n_days
    users, items = rng.integers(n_entities, size=(2, N_ROWS))
    is_daily = rng.random() < 0.5
    event = to_timestamps(days, is_daily)
    other_days = {
        "birth": -rng.uniform(18 * 365, 80 * 365, n_entities)[users],
        "signup": -rng.uniform(0, 1500, n_entities)[users],
        "creation": (np.arange(3000) / 3000 * (n_days + 30) - 30)[
            ((days + 30 * rng.random(N_ROWS)) / (n_days + 30) * 3000).astype(int)
        ],
        "expiry": n_days + rng.uniform(0, 1000, n_entities)[items],
        "deadline": days + rng.uniform(1, rng.choice([5, 60]), N_ROWS),
    }
    columns = {name: to_timestamps(v, rng.random() < 0.5) for name, v in other_days.items()} | {
        "due": event + np.timedelta64(30, "D"),
        "month": event.astype("datetime64[M]").astype(event.dtype),
        "export": to_timestamps(np.full(N_ROWS, n_days + 1), True),
    }
    X = pd.DataFrame({"event": event} | {name: columns[name] for name in other_dates})
    if rng.random() < 0.5:
        X = X.assign(user=users.astype(str), item=items, day_number=days.astype(int))
    if rng.random() < 0.3:
        X.loc[::70, "event"] = pd.Timestamp(rng.choice(["1970-01-01", "9999-12-31"]))
    rows = [np.arange(N_ROWS), rng.permutation(N_ROWS), users.argsort(kind="stable")]
    return X.iloc[rows[rng.integers(3)], rng.permutation(X.shape[1])]


def select_column(X):
    table, ones = Table(X), np.ones(len(X))
    schema = infer_schema(table, "auto")
    sample = factorize(schema, LabeledData(table, ones, ones, np.arange(len(X))))
    return schema.fields[detect_time_column(schema, sample, None, True).number_index].name


@pytest.mark.parametrize("other_date", [*OTHER_DATES, "several"])
def test_event_time_is_selected_over_other_dates(other_date):
    for seed in range(5):
        rng = np.random.default_rng([seed, *other_date.encode()])
        names = (
            rng.choice(OTHER_DATES, 3, replace=False) if other_date == "several" else [other_date]
        )
        assert select_column(make_table(rng, names)) == "event", seed


@pytest.mark.parametrize("evidence", ["row_order", "id", "id_in_table_sorted_by_id"])
def test_event_time_is_selected_over_an_attribute_by_any_other_evidence(evidence):
    rng = np.random.default_rng(0)
    users = rng.integers(200, size=N_ROWS)
    signup_span = 900 if evidence == "id_in_table_sorted_by_id" else 7  # the log has 90 days
    X = pd.DataFrame(
        {
            "signup": to_timestamps(np.sort(rng.random(200) - 1)[users] * signup_span, False),
            "event": to_timestamps(rng.random(N_ROWS) * 90, True),
            "user": users,
        }
    )
    if evidence == "row_order":
        X = X.sort_values("event").drop(columns="user")
    elif evidence == "id_in_table_sorted_by_id":
        X = X.sort_values("user")
    assert select_column(X) == "event"


def test_date_of_a_one_day_log_is_selected_over_a_birth_date():
    X = make_table(np.random.default_rng(0), ["birth"])[["birth"]]
    assert select_column(X.assign(event=pd.Timestamp("2026-03-20"))) == "event"
