"""Top-k lists and the group metrics: python docs/benchmarks/ranking.py [section ...]"""

import ctypes
from functools import cache, partial

import numpy as np
import pandas as pd
import psutil
from boosters import fit_catboost
from measure import measure_median_seconds, measure_peak_memory, run_sections, time_call
from tables import load_split

from skctr import DCNClassifier, XDeepFMClassifier, metrics
from skctr.ranking import rank_top_k, sample_negatives

K = 10
N_TRAINING_ROWS = 60_000
MOVIE_COLUMNS = ["movie_id", "genres", "year"]
ITEM_COLUMNS = {
    "ml1m": MOVIE_COLUMNS,
    "kuairand": [
        *("video_id", "duration_ms", "author_id", "video_type"),
        *("upload_type", "music_id", "music_type", "tag"),
    ],
}


@cache
def load_training_rows(dataset):
    X, y = load_split(dataset, "train")
    return X[-N_TRAINING_ROWS:], y[-N_TRAINING_ROWS:]


@cache
def fit_model(dataset, estimator_type=DCNClassifier):
    """The time of a prediction does not depend on the number of epochs."""
    options = {"out_of_time_only": dataset == "kuairand", "max_epochs": 1, "random_state": 0}
    return estimator_type(**options).fit(*load_training_rows(dataset))


def make_frames(dataset, n_users, n_items):
    """Return distinct users and items where the table has that many, and otherwise repeats."""
    X, item_columns = load_split(dataset, "train")[0], ITEM_COLUMNS[dataset]
    users = X.drop(columns=item_columns).drop_duplicates("user_id", keep="last")
    items = X[item_columns].drop_duplicates(item_columns[0])
    if "timestamp" in users:
        users["timestamp"] = X["timestamp"].max() + pd.Timedelta("1D")
    return tuple(
        frame.sample(n, replace=n > len(frame), random_state=0, ignore_index=True)
        for frame, n in ((users, n_users), (items, n_items))
    )


def rank_cross_join(model, users, items, columns):
    scores = model.predict_proba(users.merge(items, how="cross")[columns])[:, 1]
    scores = scores.reshape(len(users), len(items))
    return np.take_along_axis(scores, (-scores).argsort(kind="stable")[:, :K], 1).ravel()


def measure_top_k():
    """The cross join is timed before and after, on 150 users, and its mean time scaled to all."""
    for dataset, estimator_type, n_users, n_items in (
        ("ml1m", DCNClassifier, 5000, 5000),
        ("kuairand", DCNClassifier, 500, 5000),
        ("ml1m", XDeepFMClassifier, 1000, 5000),
    ):
        model = fit_model(dataset, estimator_type)
        users, items = make_frames(dataset, n_users, n_items)
        join = partial(rank_cross_join, model, users[:150], items, model.feature_names_in_)
        join_seconds, scores = time_call(join)
        ctypes.CDLL(None).malloc_trim(0)  # so that freed memory does not hide the growth
        start_bytes = psutil.Process().memory_info().rss
        seconds, peak_bytes, top = measure_peak_memory(partial(rank_top_k, model, users, items, K))
        join_seconds = (join_seconds + time_call(join)[0]) / 2
        np.testing.assert_allclose(top["score"][: len(scores)], scores, atol=1e-5)
        join_seconds *= n_users / 150
        yield {
            "table": dataset,
            "model": estimator_type.__name__.removesuffix("Classifier"),
            "users x items": f"{n_users:,} x {n_items:,}",
            "rank_top_k, s": f"{seconds:.1f}",
            "cross join, s": f"{join_seconds:.1f}",
            "speedup": f"{join_seconds / seconds:.1f}",
            "added memory, MB": f"{(peak_bytes - start_bytes) / 1e6:.0f}",
        }


def measure_candidates():
    """One user's 500 candidates, from the two frames to a list. CatBoost has 1,000 trees."""
    X, y = load_training_rows("ml1m")
    model, booster = fit_model("ml1m"), fit_catboost(X[::3], y[::3])[0]
    users, items = make_frames("ml1m", 1, 500)
    joined = users.merge(items, how="cross")[X.columns]
    calls = {
        "DCN, rank_top_k": partial(rank_top_k, model, users, items, K),
        "DCN, cross join and sort": partial(rank_cross_join, model, users, items, X.columns),
        "CatBoost, cross join and sort": partial(rank_cross_join, booster, users, items, X.columns),
        "CatBoost, predict_proba alone": partial(booster.predict_proba, joined),
    }
    for name, call in calls.items():
        yield {"method": name, "ms": f"{1000 * measure_median_seconds(call, 200):.2f}"}


def measure_group_metrics():
    """A million shuffled rows in 50,000 groups."""
    rng = np.random.default_rng(0)
    arguments = rng.random(10**6) < 0.1, rng.random(10**6), rng.integers(50_000, size=10**6)
    for metric in metrics.group_ndcg, metrics.group_recall, metrics.group_average_precision:
        seconds = measure_median_seconds(partial(metric, *arguments, k=K))
        yield {"metric": f"`{metric.__name__}`", "s": f"{seconds:.2f}"}


def measure_quality():
    """ml100k's ratings of 4 and 5 as purchases. Every movie not bought in training is ranked."""
    past, future = (X[y == 1] for X, y in map(partial(load_split, "ml100k"), ("train", "test")))
    users = past.drop(columns=MOVIE_COLUMNS).drop_duplicates("user_id").set_index("user_id")
    items = past[MOVIE_COLUMNS].drop_duplicates("movie_id").set_index("movie_id")
    past_pairs, bought = (
        frame[["user_id", "movie_id"]].set_axis(["user", "item"], axis=1)
        for frame in (past, future[future["user_id"].isin(users.index)])
    )
    counts = past_pairs["item"].value_counts().rename("score").reset_index()
    popular = past_pairs[["user"]].drop_duplicates().merge(counts, how="cross")
    lists = {"Most popular": popular.merge(past_pairs, how="left_anti")}
    X, y, _ = sample_negatives(past, "user_id", MOVIE_COLUMNS, time_column=None, random_state=0)
    model = DCNClassifier(random_state=0).fit(X, y)
    lists["DCN"] = rank_top_k(model, users, items, K, exclude=past)
    for name, top in lists.items():
        rows = top.merge(bought.assign(y=1), how="outer").fillna({"y": 0, "score": -1})
        arguments = rows["y"], rows["score"], rows["user"]
        yield {
            "ranker": name,
            "NDCG@10": f"{metrics.group_ndcg(*arguments, k=K):.3f}",
            "recall@10": f"{metrics.group_recall(*arguments, k=K):.3f}",
        }


if __name__ == "__main__":
    run_sections(
        ranking_top_k=measure_top_k,
        ranking_candidates=measure_candidates,
        ranking_metrics=measure_group_metrics,
        ranking_quality=measure_quality,
    )
