"""Small synthetic tables, and the metrics and assertions that many tests share."""

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from skctr import DCNClassifier, DCNRegressor
from skctr._data.factorization import LabeledData, factorize
from skctr._data.schema_inference import infer_schema
from skctr._data.table import Table
from skctr.datasets import make_clicks

SPARSE = ["user", "ad", "site", "ad_category", "device", "country"]
DENSE = ["age", "price", "position", "past_clicks"]
SMALL_NETWORK = {"hidden_layer_sizes": (32,), "embedding_dim": 8, "n_estimators": 1}


def make_small_dcn(seed=0, **params):
    """For tests of behavior that does not depend on the network."""
    return DCNClassifier(random_state=seed, **SMALL_NETWORK | params)


def make_small_regressor(**params):
    return DCNRegressor(random_state=0, **SMALL_NETWORK | params)


def make_click_table(n=600, seed=0):
    return make_clicks(n, n_users=300, n_ads=60, random_state=seed)


def make_click_split(n_train=6000, n_test=6000):
    X, y = make_click_table(n_train + n_test)
    return X[:n_train], y[:n_train], X[n_train:], y[n_train:]


def make_shop_table(n=600, n_shops=20, seed=0):
    """An integer id with a strong effect, and a numeric feature with a weak one."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"shop": rng.integers(n_shops, size=n) + 5, "x": rng.normal(size=n)})
    return X, sample_labels(rng.normal(0, 1.5, n_shops + 5)[X["shop"]] + X["x"] / 2, rng)


def make_store_table(n, n_stores=20):
    """Return an id and a numeric feature, their effects, and a generator for the target."""
    rng = np.random.default_rng(0)
    store, x = rng.integers(n_stores, size=n), rng.uniform(-1, 1, n)
    X = pd.DataFrame({"store": store.astype(str), "x": x})
    return X, rng.normal(0, 0.7, n_stores)[store] + x / 2, rng


def make_note_table(n_rows):
    rng = np.random.default_rng(0)
    words = rng.choice(["red", "blue", "green", "big", "small", "cat", "dog"], (n_rows, 4))
    notes = [f"{' '.join(row)} secret{index}x" for index, row in enumerate(words)]
    X = pd.DataFrame({"email": [f"u{index}@example.org" for index in range(n_rows)], "note": notes})
    return X, rng.integers(2, size=n_rows)


def factorize_table(X, y, weights=1):
    """Return a table's schema and its factorized rows."""
    table, weights = Table(X), np.full(len(y), weights, float)
    schema = infer_schema(table, "auto")
    return schema, factorize(schema, LabeledData(table, np.asarray(y), weights, np.arange(len(y))))


def sample_labels(logits, rng):
    return (rng.random(len(logits)) < expit(np.asarray(logits))).astype(int)


def compute_auc(model, X, y):
    return roc_auc_score(y, model.predict_proba(X)[:, 1])


def compute_log_loss(model, X, y):
    return log_loss(y, model.predict_proba(X), labels=model.classes_)


def compute_holdout_loss(X, y, n, **params):
    """Fit on the first ``n`` rows, and score the rest."""
    return compute_log_loss(make_small_dcn(**params).fit(X[:n], y[:n]), X[n:], y[n:])


def compute_constant_loss(y_train, y):
    return log_loss(y, np.full(len(y), np.mean(y_train)))


def assert_same(a, b):
    np.testing.assert_allclose(a, b, rtol=0, atol=1e-6)


def assert_probabilities(p):
    assert p.dtype == np.float64
    assert ((p > 0) & (p < 1)).all()
    np.testing.assert_allclose(p.sum(axis=1), 1, rtol=0, atol=1e-12)
