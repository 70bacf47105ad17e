"""Write the fixtures of the current format when it is released. Existing files are never changed.

Usage: python tests/saved/write.py
"""

import pickle
from pathlib import Path
from zipfile import ZIP_DEFLATED

import numpy as np
import pandas as pd
import skops.io
from sklearn.pipeline import make_pipeline

from skctr import DCNClassifier, DCNRegressor, XDeepFMClassifier, make_column_encoder
from skctr._persistence.state import FORMAT_VERSION
from skctr.datasets import make_clicks

SMALL_PARAMS = {
    "embedding_dim": 2,
    "hidden_layer_sizes": (8,),
    "max_combinations": 2,
    "random_state": 0,
}


def iterate_fixtures():
    """Yield each fixture's file name, estimator, X and y. The last 30 rows are held out."""
    X, y = make_clicks(5030, n_users=100, n_ads=30, random_state=0)
    X.loc[5029, "user"] = "a user with a long and unseen name"
    shown = pd.date_range("2026-01-01", periods=len(X), freq="17min").to_series(index=X.index)
    times = X[["ad"]].assign(shown=shown.mask(X.index % 9 == 0), waited=shown - shown.min())
    lists = X[["price"]].assign(
        tags=[[ad, site][: i % 3] for i, (ad, site) in enumerate(X[["ad", "site"]].to_numpy())],
        slots=[[int(p), int(p) + 1] for p in X["position"]],
    )
    one_hot = pd.get_dummies(X[["price", "device", "ad_category"]], dtype=int)
    encoder = make_column_encoder(["age", "price"], ["user", "ad", "position"])
    three_classes = np.array(["skip", "click", "buy"])[y * (1 + (X["position"] < 2))]
    yield "DCNClassifier.skops", DCNClassifier(**SMALL_PARAMS), X, y
    yield "XDeepFMClassifier.skops", XDeepFMClassifier(cin_layer_sizes=(4, 4), **SMALL_PARAMS), X, y
    yield "timestamps.skops", DCNClassifier(**SMALL_PARAMS), times, y
    yield "lists.skops", DCNClassifier(**SMALL_PARAMS), lists, y
    yield "one-hot.skops", DCNClassifier(**SMALL_PARAMS), one_hot, y
    yield "three-classes.skops", DCNClassifier(**SMALL_PARAMS), X, three_classes
    yield "five-members.skops", DCNClassifier(**SMALL_PARAMS), X[-330:], y[-330:]
    yield "labels.skops", DCNClassifier(**SMALL_PARAMS), times, np.c_[y, three_classes == "buy"]
    yield (
        "regressor.skops",
        DCNRegressor(loss="tweedie", **SMALL_PARAMS),
        times,
        y * X["price"].fillna(1),
    )
    texts = pd.DataFrame({"a": X["ad"] + " on " + X["site"], "b": X["ad"] + " for " + X["device"]})
    texts["vector"] = X[["price", "position"]].fillna(0.5).to_numpy().tolist()
    yield "text.skops", DCNClassifier(text_features=["a", "b"], **SMALL_PARAMS), texts, y
    yield "monotone.skops", DCNClassifier(monotonic_cst={"price": -1}, **SMALL_PARAMS), X, y
    yield "pipeline.pickle", make_pipeline(encoder, DCNClassifier(**SMALL_PARAMS)), X, y


for name, model, X, y in iterate_fixtures():
    path = Path(__file__).with_name(name.replace(".", f"-{FORMAT_VERSION}."))
    if path.exists():
        continue
    model.fit(X[:-30], y[:-30])
    rows = X[-30:]
    time_dtypes = {
        column: str(rows[column].dtype) for column in rows if rows[column].dtype.kind in "mM"
    }
    saved = {
        "model": model,
        "rows": rows.astype(dict.fromkeys(time_dtypes, str)).to_dict("list"),
        "dtypes": time_dtypes,
        "labels": np.asarray(y[-30:]).tolist(),
        "probabilities": getattr(model, "predict_proba", model.predict)(rows),
    }
    if path.suffix == ".pickle":
        path.write_bytes(pickle.dumps(saved))
    else:
        skops.io.dump(saved, path, compression=ZIP_DEFLATED)
