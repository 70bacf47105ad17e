"""Evaluate EventFeatures: python docs/benchmarks/event_features.py [section ...]

Baseline results are cached in .cache/logs; delete that directory to recompute them.
"""

import pickle

import numpy as np
import pandas as pd
import psutil
from boosters import cache_on_disk, fit_catboost, prepare_booster_input
from measure import measure_median_seconds, measure_peak_memory, run_sections, time_call
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from tables import load_split, load_splits

from skctr import DCNClassifier
from skctr.metrics import group_ndcg
from skctr.preprocessing import EventFeatures

USER_AND_ITEM_COLUMNS = {
    "journey": ("household_id", "product_id"),
    "ebnerd": ("user", "article"),
}
REQUEST_COLUMN = "query_id"  # ebnerd's, which is not a feature


def load_features(dataset, *splits):
    X, y = load_splits(dataset, *splits)
    return X.drop(columns=REQUEST_COLUMN, errors="ignore"), y


def make_dcn(dataset, has_event_features, **params):
    steps = [EventFeatures(*USER_AND_ITEM_COLUMNS[dataset])] if has_event_features else []
    return make_pipeline(*steps, DCNClassifier(random_state=0, **params))


def score_test_predictions(dataset, y_proba):
    X, y = load_split(dataset, "test")
    scores = {"log loss": log_loss(y, y_proba)}
    if REQUEST_COLUMN in X:
        scores["NDCG@10"] = group_ndcg(y, y_proba, X[REQUEST_COLUMN], k=10)
    return scores


def score_dcn(dataset, has_event_features):
    model = make_dcn(dataset, has_event_features, out_of_time_only=True)  # the same predictions
    model.fit(*load_features(dataset, "train", "valid"))
    y_proba = model.predict_proba(load_features(dataset, "test")[0])[:, 1]
    return score_test_predictions(dataset, y_proba)


@cache_on_disk
def score_catboost(dataset, has_event_features):
    """Return the better scores of an early-stopped fit and a refit on ``train`` and ``valid``."""
    X, y = load_features(dataset, "train", "valid", "test")
    if has_event_features:
        X = EventFeatures(*USER_AND_ITEM_COLUMNS[dataset]).fit_transform(X)
    X = prepare_booster_input(X)
    train_end, valid_end = np.cumsum([len(load_split(dataset, s)[1]) for s in ("train", "valid")])
    valid = X[train_end:valid_end], y[train_end:valid_end]
    early_stopped, refit_params = fit_catboost(X[:train_end], y[:train_end], valid)
    refitted, _ = fit_catboost(X[:valid_end], y[:valid_end], None, *refit_params)
    scores = pd.DataFrame(
        score_test_predictions(dataset, model.predict_proba(X[valid_end:])[:, 1])
        for model in (early_stopped, refitted)
    )
    return {name: scores[name].agg("min" if name == "log loss" else "max") for name in scores}


def report_scores():
    for dataset in USER_AND_ITEM_COLUMNS:
        scores = {
            "DCN": score_dcn(dataset, False),
            "DCN, events": score_dcn(dataset, True),
            "CatBoost": score_catboost(dataset, False),
            "CatBoost, events": score_catboost(dataset, True),
        }
        print(dataset, scores, flush=True)
        for metric in scores["DCN"]:
            row = {name: f"{values[metric]:.4f}" for name, values in scores.items()}
            yield {"test score": f"{dataset}, {metric}"} | row


def report_fit_time():
    for dataset in USER_AND_ITEM_COLUMNS:
        X, y = load_features(dataset, "train", "valid")
        raw_seconds, event_seconds = (
            time_call(lambda: make_dcn(dataset, has_event_features).fit(X, y))[0]
            for has_event_features in (False, True)
        )
        yield {
            "fit time, s": dataset,
            "DCN": f"{raw_seconds:.0f}",
            "DCN, events": f"{event_seconds:.0f}",
            "ratio": f"{event_seconds / raw_seconds:.2f}",
        }


def make_event_log(n_rows):
    """Return a year of ordered events, with 20 per user and long-tailed items."""
    rng = np.random.default_rng(0)
    microseconds = np.sort(rng.integers(365 * 86_400 * 10**6, size=n_rows))
    return pd.DataFrame(
        {
            "user": rng.integers(n_rows // 20, size=n_rows),
            "item": ((n_rows // 20) ** rng.random(n_rows)).astype(int),
            "time": np.datetime64("2026-01-01", "us") + microseconds.astype("timedelta64[us]"),
        }
    )


def report_scaling():
    for n_rows in (10**5, 10**6, 10**7):
        X, transformer = make_event_log(n_rows), EventFeatures("user", "item")
        initial_bytes = psutil.Process().memory_info().rss
        seconds, peak_bytes, _ = measure_peak_memory(lambda: transformer.fit_transform(X))
        row = X[-1:].assign(time=X["time"].max() + pd.Timedelta("1s"))
        row_seconds = measure_median_seconds(lambda: transformer.transform(row), 200)
        yield {
            "rows": f"{n_rows:,}",
            "`fit_transform`, rows/s": f"{round(n_rows / seconds, -4):,.0f}",
            "added peak memory, bytes/row": f"{(peak_bytes - initial_bytes) / n_rows:.0f}",
            "pickle, bytes/row": f"{len(pickle.dumps(transformer)) / n_rows:.0f}",
            "`transform` of one row, ms": f"{row_seconds * 1e3:.1f}",
        }


if __name__ == "__main__":
    run_sections(
        event_scores=report_scores,
        event_fit_time=report_fit_time,
        event_scaling=report_scaling,
    )
