"""Evaluate skctr on logs of requests: python docs/benchmarks/request_logs.py [section ...]"""

import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
from measure import run_sections, time_call
from scipy.stats import gmean
from sklearn.metrics import roc_auc_score
from tables import DATA_DIRECTORY, DATASETS, TIME_ORDERED_DATASETS, load_split

from skctr import DCNClassifier, DCNRegressor
from skctr._training.stages.requests import detect_requests

sys.path.append(str(Path(__file__).parents[2] / "tests"))
import request_scenarios as scenarios

SEEDS = range(1000, 1012)
METHODS = "fit", "fit_dataset", "partial_fit"
MAX_NOISE_COST = 0.02
MAX_HISTORY_LENGTH = 20


def score_model(train, test, method):
    estimator = DCNRegressor if train.y.dtype == float else DCNClassifier
    with mock.patch("skctr._data.sources.dataset.CHUNK_CELLS", 50_000):  # about three chunks
        model = scenarios.fit_model(estimator(n_estimators=1, random_state=0), train, method)
    return scenarios.compute_loss(model, test)


def report_noise_cost():
    logs = [scenarios.make_request_logs(scenarios.sample_scenario(seed)) for seed in SEEDS]
    reference_losses = np.array([scenarios.compute_reference_loss(*pair) for pair in logs])
    for method in METHODS:
        losses, ratios = [], []
        for seed, pair in zip(SEEDS, logs, strict=True):
            losses.append(score_model(*pair, method))
            ratios.append(
                losses[-1] / score_model(*map(scenarios.drop_shared_columns, pair), method)
            )
            print(method, f"{ratios[-1] - 1:+.1%}", scenarios.sample_scenario(seed), flush=True)
        n_failures = sum(ratio > 1 + MAX_NOISE_COST for ratio in ratios)
        yield {
            "method": f"`{method}`",
            "cost of the shared columns": f"{gmean(ratios) - 1:+.1%}",
            "worst": f"{max(ratios) - 1:+.1%}",
            "logs above 2%": f"{n_failures} of {len(logs)}",
            "loss vs. reference": f"{gmean(losses / reference_losses) - 1:+.1%}",
        }


def report_returning_users():
    for shared in ("user",), ("user", "request_id"):
        scenario = scenarios.Scenario(shared, requests_per_user=20, affinity=1.5, seed=SEEDS[0])
        train, test = scenarios.make_request_logs(scenario)
        row = {"test log loss, shared columns": ", ".join(shared)}
        choices = {
            "default": None,
            "`groups=request`": train.requests,
            "`groups=user`": train.X["user"],
        }
        for name, groups in choices.items():
            model = DCNClassifier(n_estimators=1, random_state=0)
            model.fit(train.X, train.y, groups=groups)
            row[name] = f"{scenarios.compute_loss(model, test):.4f}"
        yield row | {"reference": f"{scenarios.compute_reference_loss(train, test):.4f}"}


def report_detection():
    for dataset in [*DATASETS, *TIME_ORDERED_DATASETS, "ebnerd"]:
        X, y = load_split(dataset, "train")
        row = {"dataset": dataset}

        def record_detection(plan, source, sample):
            seconds, (_, key_fields) = time_call(lambda: detect_requests(plan, source, sample))
            names = {plan.schema.fields[index].name for index in key_fields or ()}
            row.update({"request key": ", ".join(sorted(names)), "time, s": f"{seconds:.2f}"})
            raise InterruptedError  # the rest of the fit is not needed

        target = "skctr._training.stages.planning.detect_requests"
        with mock.patch(target, record_detection), suppress(InterruptedError):
            DCNClassifier().fit(X.drop(columns="query_id", errors="ignore"), y)
        yield row


def load_history_requests(user_stride=1):
    """Return amazon_electronics as ``(X, y)`` for training, and for each user's last event.

    Every event but a user's first is a request of two consecutive rows: its item, and a random
    item that the user never has. The last events have the published negatives.
    """
    directory, rng = DATA_DIRECTORY / "amazon_electronics", np.random.default_rng(0)
    events = pd.read_parquet(directory / "events.parquet").sort_values(["user", "order"])
    events = events[pd.factorize(events["user"])[0] % user_stride == 0]
    catalog = pd.read_parquet(directory / "items.parquet").set_index("item").iloc[:, 0]
    values = {"item": pa.array(catalog.index.to_series()), "category": pa.array(catalog)}
    items, by_user = catalog.index.get_indexer(events["item"]), events.groupby("user")
    n_earlier = by_user.cumcount().to_numpy()
    is_last = by_user.cumcount(ascending=False).to_numpy() == 0

    user_offsets = by_user.ngroup().to_numpy() * len(catalog)
    negatives, pending = np.empty_like(items), np.arange(len(items))
    while len(pending):
        negatives[pending] = rng.integers(len(catalog), size=len(pending))
        pending = pending[np.isin((user_offsets + negatives)[pending], user_offsets + items)]
    published = pd.read_parquet(directory / "test_negatives.parquet").set_index("user")["item"]
    negatives[is_last] = catalog.index.get_indexer(published.loc[events["user"][is_last]])

    def make_requests(is_selected):
        event_rows = np.flatnonzero(is_selected).repeat(2)
        y = 1 - np.arange(len(event_rows)) % 2
        candidates = np.where(y, items[event_rows], negatives[event_rows])
        lengths = n_earlier[event_rows].clip(max=MAX_HISTORY_LENGTH)
        stops = lengths.cumsum()
        entries = items[np.arange(stops[-1]) - np.repeat(stops - event_rows, lengths)]
        columns = {name: array.take(candidates) for name, array in values.items()}
        for name, array in values.items():
            lists = pa.LargeListArray.from_arrays(np.append(0, stops), array.take(entries))
            columns[f"{name}_history"] = lists
        return pa.table(columns), y

    return make_requests((n_earlier > 0) & ~is_last), make_requests(is_last)


def report_histories():
    (X, y), (X_test, y_test) = load_history_requests()
    for name, groups in ("default", None), ("`groups=request`", np.arange(len(y)) // 2):
        model = DCNClassifier(history_features={}, n_estimators=1, random_state=0)
        model.fit(X, y, groups=groups)
        auc = roc_auc_score(y_test, model.predict_proba(X_test)[:, 1])
        print(name, auc, flush=True)
        yield {"amazon_electronics": name, "test AUC": f"{auc:.4f}"}


if __name__ == "__main__":
    run_sections(
        request_noise=report_noise_cost,
        returning_users=report_returning_users,
        request_detection=report_detection,
        request_histories=report_histories,
    )
