"""Detection of requests, and the loss of models on logs with shared columns."""

import pickle

import numpy as np
import pandas as pd
import pytest
from request_scenarios import (
    SHARED_COLUMNS,
    Scenario,
    compute_loss,
    compute_reference_loss,
    drop_shared_columns,
    fit_model,
    make_request_logs,
    sample_scenario,
)
from tables import (
    assert_same,
    factorize_table,
    make_click_table,
    make_small_dcn,
    make_small_regressor,
    sample_labels,
)

from skctr._data.splits.folds import Splitter
from skctr._data.splits.holdout import Holdout
from skctr._data.splits.requests import RequestDetector


def detect_requests(X, y, weights=1, may_be_incomplete=False):
    """Return the names of the key columns and of the leaking ones, and each row's fold."""
    y = np.asarray(y)
    schema, data = factorize_table(X, y, weights)
    detector = RequestDetector(data, np.atleast_2d(y.T) / y.max(), schema)
    if not (key_fields := detector.find_key_fields()):
        return set(), set(), None
    requests, rng = (
        detector.describe_requests(key_fields, may_be_incomplete),
        np.random.default_rng(0),
    )
    label_codes = np.unique(y, axis=0, return_inverse=True)[1]
    splitter = Splitter(data, label_codes, schema, rng, requests=requests)
    return (
        {schema.fields[index].name for index in key_fields},
        {schema.id_fields[index].name for index in requests.leaking_fields},
        pd.Series(splitter.split(data, label_codes, Holdout(0.1), rng).folds),
    )


def compute_noise_cost(scenario, method, **options):
    """Return the relative increase in test loss due to the shared columns."""
    logs, losses = make_request_logs(scenario, 4000), []
    for train, test in logs, map(drop_shared_columns, logs):
        model = make_small_regressor() if scenario.target == "graded" else make_small_dcn()
        losses.append(compute_loss(fit_model(model, train, method, **options), test))
    return losses[0] / losses[1] - 1


@pytest.mark.parametrize("seed", range(12))
def test_rows_of_a_request_share_a_fold_or_its_fields_are_excluded(seed):
    scenario = sample_scenario(seed)
    train, _ = make_request_logs(scenario, 4000)
    key_columns, leaking_columns, folds = detect_requests(train.X, train.y)
    assert key_columns == set(scenario.shared)
    if scenario.shared == ("user",) and scenario.requests_per_user > 1:
        assert leaking_columns == {"user"}
    else:
        assert not leaking_columns
        assert folds.groupby(train.requests).nunique().max() == 1


@pytest.mark.parametrize("column", [name for name in SHARED_COLUMNS if name != "user"])
def test_requests_of_a_returning_user_are_in_different_folds(column):
    train, _ = make_request_logs(Scenario(("user", column), requests_per_user=10), 2000)
    _, leaking_columns, folds = detect_requests(train.X, train.y)
    assert not leaking_columns
    assert folds.groupby(train.requests).nunique().max() == 1
    assert folds.groupby(train.X["user"]).nunique().mean() > 7


def test_key_of_two_fields_is_found_when_neither_is_underdispersed():
    rng = np.random.default_rng(0)
    users, days = np.divmod(rng.permutation(3000)[:1000], 30)
    responses = sample_labels(rng.normal(size=100)[users] + rng.normal(size=30)[days], rng)
    y = np.outer(responses, [1, 0, 0, 0, 0]).ravel()
    X = pd.DataFrame({"user": users.repeat(5), "day": days.repeat(5)}).astype(str)
    assert detect_requests(X.assign(x=rng.random(5000)), y)[0] == {"user", "day"}


def test_default_value_of_many_requests_is_distributed_across_folds():
    train, _ = make_request_logs(Scenario(("history",)), 4000)
    is_empty = train.requests % 3 == 0
    histories = [
        [] if empty else ids for empty, ids in zip(is_empty, train.X["history"], strict=True)
    ]
    _, leaking_columns, folds = detect_requests(train.X.assign(history=histories), train.y)
    assert not leaking_columns
    assert folds[is_empty].nunique() == 31
    assert folds[~is_empty].groupby(train.requests[~is_empty]).nunique().max() == 1


def test_replicas_do_not_hide_requests():
    train, _ = make_request_logs(Scenario(("request_id",)), 1000)
    rows = np.arange(1000).repeat(4)
    assert detect_requests(train.X.iloc[rows], train.y[rows])[0] == {"request_id"}


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_fields_leak_if_requests_may_be_divided_between_calls(is_shuffled):
    train, _ = make_request_logs(Scenario(("history",), is_shuffled=is_shuffled), 4000)
    _, leaking_columns, _ = detect_requests(train.X[:2000], train.y[:2000], may_be_incomplete=True)
    assert leaking_columns == ({"history"} if is_shuffled else set())


def test_independent_rows_have_no_requests():
    assert not detect_requests(*make_click_table(5000))[0]


def test_aggregated_log_has_no_requests():
    X = pd.DataFrame({"ad": np.arange(1000) // 2, "row": np.arange(1000)}).astype(str)
    weights = np.random.default_rng(0).integers(1, 50, 1000)
    assert not detect_requests(X, np.arange(1000) % 2, weights)[0]


def test_balanced_panel_has_no_requests():
    rng = np.random.default_rng(0)
    days, stores = np.divmod(np.arange(10_000), 20)
    y = sample_labels(rng.normal(0, 3, 20)[stores], rng)
    assert not detect_requests(pd.DataFrame({"day": days, "store": stores}).astype(str), y)[0]


@pytest.mark.usefixtures("larger_batches")
@pytest.mark.parametrize(
    ("scenario", "method"),
    [
        (Scenario(("history", "user"), "at_most_one", 2, 10), "fit_dataset"),
        (Scenario(("query", "user")), "partial_fit"),
    ],
    ids=["several_chunks", "updates"],
)
def test_shared_noise_costs_under_two_percent(monkeypatch, scenario, method):
    monkeypatch.setattr("skctr._data.sources.dataset.CHUNK_CELLS", 40_000)
    assert compute_noise_cost(scenario, method) < 0.02


@pytest.mark.usefixtures("larger_batches")
def test_requests_divided_between_small_updates_do_not_leak():
    scenario = Scenario(("history",), is_shuffled=True)
    assert compute_noise_cost(scenario, "partial_fit", call_rows=400) < 0.02


def test_reversed_id_effect_keeps_its_target_encoding():
    rng = np.random.default_rng(0)
    ids, model = rng.integers(100, size=2000), make_small_dcn()
    X, y = ids.astype(str)[:, None], sample_labels(4 * (ids % 2) - 2, rng)
    model.partial_fit(X[:1500], y[:1500]).partial_fit(X[1500:], 1 - y[1500:])
    assert not model._model.members[0].encoder.target_encoder.leaking_fields


@pytest.mark.usefixtures("larger_batches")
def test_replayed_requests_do_not_leak():
    train, test = make_request_logs(Scenario(("history",)), 2000)
    model, losses = make_small_dcn(), []
    for _ in range(4):
        losses.append(compute_loss(model.partial_fit(train.X, train.y), test))
    assert losses[-1] < losses[0]


@pytest.mark.usefixtures("larger_batches")
def test_affinity_of_returning_users_is_learned():
    scenario = Scenario(("user", "request_id"), requests_per_user=20, affinity=2)
    train, test = make_request_logs(scenario, 5000)
    loss = compute_loss(fit_model(make_small_dcn(), train), test)
    assert loss < 0.95 * compute_reference_loss(train, test)


def test_saved_model_keeps_request_key_and_leaking_fields():
    train, test = make_request_logs(Scenario(("user",), requests_per_user=3), 2000)
    model = fit_model(make_small_dcn(max_epochs=1), train)
    loaded = pickle.loads(pickle.dumps(model))
    assert_same(loaded.predict_proba(test.X), model.predict_proba(test.X))
    updated = loaded.partial_fit(test.X[:20], test.y[:20])._model
    assert [updated.schema.fields[i].name for i in updated.incremental_state.request_fields] == [
        "user"
    ]
    assert updated.members[0].encoder.target_encoder.leaking_fields
