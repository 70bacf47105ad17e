"""sample_negatives beside naive loops, and its composition with EventFeatures."""

from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from skctr.preprocessing import EventFeatures
from skctr.ranking import _item_sampler, sample_negatives


def make_events(seed=0, n_events=200, n_users=12, n_items=25):
    """Baskets with skewed items, which are released over time and change their price."""
    rng = np.random.default_rng(seed)
    days = rng.integers(20, size=n_events)
    users = rng.integers(n_users, size=n_events)
    items = (rng.random(n_events) ** 2 * n_items * (days + 3) / 23).astype(int)
    return pd.DataFrame(
        {
            "user": users,
            "country": pd.Categorical(users % 3),
            "item": items.astype(str),
            "tags": [[item % 4, item % 3] for item in items],
            "price": items + days / 100,
            "time": pd.Timestamp("2026-01-01") + pd.to_timedelta(days, "D"),
        },
        index=rng.integers(50, size=n_events),
    )


def select_rows(frame, columns=("user", "item", "time")):
    return sorted(frame[list(columns)].itertuples(index=False))


@pytest.mark.parametrize("distribution", ["uniform", "popularity"])
@pytest.mark.parametrize(("exclude_by", "n_negatives"), [("user", 2), ("request", 5)])
def test_requests_match_a_naive_loop(distribution, exclude_by, n_negatives, monkeypatch):
    monkeypatch.setattr(_item_sampler, "_MAX_PROPOSALS", 64)
    events = make_events(n_negatives, n_events=120, n_users=5)
    options = {"n_negatives": n_negatives, "distribution": distribution, "exclude_by": exclude_by}
    X, y, groups = sample_negatives(events, "user", ["item", "price"], random_state=0, **options)

    assert X.dtypes.equals(events.dtypes)
    assert select_rows(X[y == 1]) == select_rows(events)
    assert X["time"].is_monotonic_increasing
    assert groups.max() + 1 == events.groupby(["user", "time"]).ngroups
    assert (X["country"] == X["user"] % 3).all()
    assert X["tags"].tolist() == [[item % 4, item % 3] for item in X["item"].astype(int)]
    log, rows = list(events.itertuples()), list(X.assign(y=y, group=groups).itertuples())
    for group in set(groups):
        request = [row for row in rows if row.group == group]
        ((user, time),) = {(row.user, row.time) for row in request}
        earlier = [event for event in log if event.time < time]
        positives = [row for row in request if row.y]
        negatives = {row.item: row.price for row in request if not row.y}
        excluded = [event for event in log if event.user == user]
        excluded = excluded if exclude_by == "user" else positives
        allowed = {event.item for event in earlier} - {event.item for event in excluded}
        assert set(negatives) <= allowed
        assert len(negatives) == min(len(allowed), n_negatives * len(positives))
        assert len(request) == len(positives) + len(negatives)
        for item, price in negatives.items():
            assert price == max(event.price for event in earlier if event.item == item)  # latest


@pytest.mark.parametrize("n_excluded_events", [0, 500])
@pytest.mark.parametrize(
    ("distribution", "weights"), [("uniform", [1, 1, 1, 1]), ("popularity", [1, 2, 3, 14])]
)
def test_frequencies_follow_the_earlier_events(distribution, weights, n_excluded_events):
    earlier = [*"a", *"bb", *"ccc", *"d" * 14, *"x" * n_excluded_events]
    n_requests, later = 4000, [*"a" * 900, "e"]
    events = pd.DataFrame(
        {
            "user": [-1] * len(earlier) + [*range(n_requests)] + [-1] * len(later),
            "item": earlier + ["x"] * n_requests + later,
            "day": [0] * len(earlier) + [1] * n_requests + [2] * len(later),
        }
    )
    options = {"n_negatives": 1, "distribution": distribution, "random_state": 0}
    X, y, _ = sample_negatives(events, "user", "item", time_column="day", **options)
    counts = Counter(X["item"][(y == 0) & (X["day"] == 1)])
    assert set(counts) == set("abcd")
    frequencies = [counts[item] / n_requests for item in "abcd"]
    np.testing.assert_allclose(frequencies, np.divide(weights, sum(weights)), atol=0.025)


def test_result_depends_on_the_seed_and_not_on_the_row_order_or_the_container():
    events = make_events().drop(columns="country")
    X, y, groups = sample_negatives(events, "user", "item", random_state=1)
    for variant in events[::-1], pa.Table.from_pandas(events, preserve_index=False):
        result = sample_negatives(variant, "user", "item", random_state=1)
        assert select_rows(result[0]) == select_rows(X)
        np.testing.assert_array_equal(result[1:], (y, groups))
    assert not sample_negatives(events, "user", "item", random_state=2)[0].equals(X)


def test_without_a_time_column_each_event_is_a_request_among_all_items():
    events = pd.DataFrame({"user": ["a", "a", "b"], "item": [1, 2, 3], "price": [5, 6, 7]})
    X, y, groups = sample_negatives(events, 0, [-2, -1], time_column=None)
    assert X.assign(y=y, group=groups).to_numpy().tolist() == [
        ["a", 1, 5, 1, 0],
        ["a", 3, 7, 0, 0],
        ["a", 2, 6, 1, 1],
        ["a", 3, 7, 0, 1],
        ["b", 1, 5, 0, 2],
        ["b", 2, 6, 0, 2],
        ["b", 3, 7, 1, 2],
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_negatives": 1.5}, "'n_negatives' parameter of sample_negatives"),
        ({"distribution": "zipf"}, "'uniform' or 'popularity'"),
        ({"item_columns": []}, "item_columns is empty"),
        ({"item_columns": "sku"}, "item_columns contains 'sku'"),
        ({"time_column": "shipped"}, "'shipped' has a missing value in row 2"),
    ],
)
def test_invalid_arguments_are_named(options, message):
    events = make_events(n_events=3).assign(shipped=[1, 2, np.nan])
    with pytest.raises(ValueError, match=message):
        sample_negatives(events, "user", **{"item_columns": "item"} | options)


def test_negatives_are_no_events_for_event_features():
    events = make_events()
    X, y, _ = sample_negatives(events, "user", "item", random_state=0)
    with pytest.raises(ValueError, match="positives_only=True"):
        EventFeatures("user", "item").fit(X, y)

    transformer = EventFeatures("user", "item", history_length=99, positives_only=True)
    features = transformer.fit_transform(X, y)
    unique_events = select_rows(events.drop_duplicates(["user", "item", "time"]))
    for row in features[::7].itertuples():
        earlier = [event for event in unique_events if event.time < row.time]
        history = [event.item for event in earlier if event.user == row.user]
        assert sorted(row.item_history) == sorted(history)
        n_item_events = sum(event.item == row.item for event in earlier)
        assert round(np.expm1(row.item_log_count_30D)) == n_item_events

    pd.testing.assert_frame_equal(transformer.fit(events).transform(X), features)
    transformer.fit(X[:300], y[:300]).partial_fit(X[300:], y[300:])
    pd.testing.assert_frame_equal(transformer.transform(X), features)
    with pytest.raises(ValueError, match="a number or a boolean"):
        transformer.fit(X, y.astype(str))
