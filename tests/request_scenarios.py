"""Seeded logs of requests whose shared columns are noise, and a reference model without them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
from sklearn.base import is_classifier
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, mean_squared_error

SHARED_COLUMNS = ["history", "user", "query", "request_id", "number", "timestamp"]
TARGETS = ["exactly_one", "at_most_one", "graded", "multilabel"]
CANDIDATE_COLUMNS = ["item", "category", "x"]
N_ITEMS, N_CATEGORIES, N_WORDS = 100, 4, 3000


class Scenario(NamedTuple):
    shared: tuple[str, ...] = ("history",)
    target: str = "exactly_one"
    min_candidates: int = 5
    max_candidates: int = 5
    requests_per_user: int = 1  # in the training rows; users return in the test rows
    is_shuffled: bool = False
    affinity: float = 0.0  # the standard deviation of a user's utility for a category
    seed: int = 0


class RequestLog(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray
    requests: np.ndarray


def sample_scenario(seed):
    rng = np.random.default_rng(seed)
    max_candidates = int(rng.choice([2, 3, 5, 10, 30]))
    shared = {SHARED_COLUMNS[seed % len(SHARED_COLUMNS)]}
    shared |= {name for name in SHARED_COLUMNS if rng.random() < 0.15}
    return Scenario(
        shared=tuple(sorted(shared)),
        target=str(rng.choice(TARGETS, p=[0.4, 0.3, 0.15, 0.15])),
        min_candidates=int(rng.choice([2, max_candidates])),
        max_candidates=max_candidates,
        requests_per_user=int(rng.choice([1, 2, 10])),
        is_shuffled=bool(rng.integers(2)),
        seed=seed,
    )


def make_request_logs(scenario, n_rows=8000):
    """Return a training log and a test log of later requests, each of about ``n_rows`` rows."""
    rng = np.random.default_rng(scenario.seed)
    n_requests = 2 * n_rows // (scenario.min_candidates + scenario.max_candidates)
    sizes = rng.integers(scenario.min_candidates, scenario.max_candidates + 1, 2 * n_requests)
    requests = np.arange(2 * n_requests).repeat(sizes)
    n_users = n_requests // scenario.requests_per_user
    users = np.concatenate([rng.permutation(n_requests) % n_users for _ in range(2)])

    items, x = rng.integers(N_ITEMS, size=len(requests)), rng.normal(size=len(requests))
    categories = items % N_CATEGORIES
    affinities = scenario.affinity * rng.normal(size=(n_users, N_CATEGORIES))
    utilities = rng.normal(size=N_ITEMS)[items] + x + affinities[users[requests], categories]
    y = _sample_labels(scenario.target, utilities, requests, rng)

    X = pd.DataFrame({"item": _format_ids("i", items), "category": _format_ids("c", categories)})
    shared = _make_shared_columns(users, rng)[list(scenario.shared)]
    X = X.assign(x=x).join(shared.iloc[requests].reset_index(drop=True))
    train, test = np.flatnonzero(requests < n_requests), np.flatnonzero(requests >= n_requests)
    train = rng.permutation(train) if scenario.is_shuffled else train
    return tuple(RequestLog(X.iloc[rows], y[rows], requests[rows]) for rows in (train, test))


def fit_model(model, log, method="fit", call_rows=2000):
    """Train with ``method``. ``partial_fit`` makes one pass, in calls of ``call_rows`` rows."""
    if method == "fit":
        return model.fit(log.X, log.y)
    if method == "fit_dataset":
        labels = pd.DataFrame(log.y).add_prefix("label_")
        table = pa.table(log.X.reset_index(drop=True).join(labels))
        names = list(labels) if log.y.ndim > 1 else labels.columns[0]
        return model.fit_dataset(ds.dataset(table), names)
    for start in range(0, len(log.y), call_rows):
        model.partial_fit(log.X[start : start + call_rows], log.y[start : start + call_rows])
    return model


def drop_shared_columns(log):
    return log._replace(X=log.X[CANDIDATE_COLUMNS])


def compute_loss(model, log):
    """Return the mean log loss per label or, for a regressor, the mean squared error."""
    if not is_classifier(model):
        return mean_squared_error(log.y, model.predict(log.X))
    probabilities = np.asarray(model.predict_proba(log.X))
    return log_loss(log.y.ravel(), probabilities.ravel() if log.y.ndim > 1 else probabilities)


def compute_reference_loss(train, test):
    """Return the test loss of HistGradientBoosting on the candidates' own columns."""
    dtypes = {"item": "category", "category": "category"}
    X_train, X_test = (log.X[CANDIDATE_COLUMNS].astype(dtypes) for log in (train, test))
    is_graded = train.y.dtype == float
    estimator = HistGradientBoostingRegressor if is_graded else HistGradientBoostingClassifier
    losses = []
    for y_train, y_test in zip(np.atleast_2d(train.y.T), np.atleast_2d(test.y.T), strict=True):
        model = estimator(max_leaf_nodes=4, max_iter=300, early_stopping=True, random_state=0)
        model.fit(X_train, y_train)
        losses.append(compute_loss(model, RequestLog(X_test, y_test, test.requests)))
    return float(np.mean(losses))


def _sample_labels(target, utilities, requests, rng):
    def sample_ranks():
        noisy_utilities = pd.Series(utilities + rng.gumbel(size=len(utilities)))
        return noisy_utilities.groupby(requests).rank(ascending=False).to_numpy()

    def sample_responses(probability):
        return (rng.random(requests[-1] + 1) < probability)[requests]

    ranks = sample_ranks()
    match target:
        case "exactly_one":
            return (ranks == 1).astype(int)
        case "at_most_one":
            return ((ranks == 1) & sample_responses(0.6)).astype(int)
        case "graded":
            return np.maximum(4 - ranks, 0)
        case "multilabel":
            return np.c_[ranks == 1, (sample_ranks() == 1) & sample_responses(0.5)].astype(int)
    raise ValueError(f"target={target!r} is not one of {TARGETS}.")


def _make_shared_columns(users, rng):
    """Return one row per request."""
    n_requests = len(users)
    histories, queries = (
        rng.integers(20_000, size=(n_requests, 5)),
        rng.integers(N_WORDS, size=(n_requests, 3)),
    )
    seconds = np.sort(rng.integers(30 * 86_400, size=n_requests))
    return pd.DataFrame(
        {
            "history": [_format_ids("h", history) for history in histories],
            "user": _format_ids("u", users),
            "query": [" ".join(_format_ids("word", query)) for query in queries],
            "request_id": _format_ids("r", rng.permutation(n_requests)),
            "number": rng.integers(100_000, size=n_requests),
            "timestamp": pd.Timestamp("2026-01-05") + pd.to_timedelta(seconds, "s"),
        }
    )


def _format_ids(prefix, values):
    return [f"{prefix}{value}" for value in values]
