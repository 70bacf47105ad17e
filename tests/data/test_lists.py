"""Multi-valued id fields."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.pipeline import make_pipeline
from tables import assert_probabilities, assert_same, compute_auc, make_small_dcn, sample_labels

from skctr import make_column_encoder


def make_tagged_rows(n_rows=3000):
    """Return rows with up to three tags, labeled by whether they include "a"."""
    rng = np.random.default_rng(0)
    tags = [
        rng.choice(list("abcdefgh"), rng.integers(4), replace=False).tolist() for _ in range(n_rows)
    ]
    return pd.DataFrame({"tags": tags, "x": rng.random(n_rows)}), np.array(
        ["a" in row_tags for row_tags in tags]
    )


def test_lists_are_mean_pooled(make_one_epoch_classifier):
    X, y = make_tagged_rows()
    model = make_pipeline(
        make_column_encoder(["x"], ["tags"]), make_one_epoch_classifier(max_epochs=4)
    ).fit(X, y)
    assert compute_auc(model, X, y) > 0.99
    expected = model.predict_proba(X)
    for convert_cell in (tuple, set, np.array, lambda tags: tags[::-1], lambda tags: tags or None):
        assert_same(model.predict_proba(X.assign(tags=X["tags"].map(convert_cell))), expected)
    X_reversed = X.assign(tags=[tags[::-1] for tags in X["tags"]])
    assert_same(
        make_one_epoch_classifier(max_epochs=4).fit(X_reversed, y).predict_proba(pa.table(X)),
        expected,
    )
    edge_cases = pd.DataFrame({"tags": [["new", 7], ["a"] * 200_000, ["a"]], "x": 0.5})
    probabilities = model.predict_proba(pd.concat([edge_cases, X]))
    assert_probabilities(probabilities)
    assert_same(probabilities[1], probabilities[2])
    assert_same(probabilities[3:], expected)
    with pytest.raises(ValueError, match="'tags' held lists"):
        model.predict(X.astype({"tags": str}))


@pytest.mark.parametrize("has_time_column", [False, True])
def test_long_lists_of_rare_ids_are_learned_without_leakage(has_time_column, larger_batches):
    rng = np.random.default_rng(0)
    item_ids = rng.integers(1000, size=(6000, 12))
    effects = rng.normal(0, 0.5, 1000)
    row_unique_ids = [[f"row{row}"] * 3 for row in range(6000)]
    X = pd.DataFrame({"history": item_ids.tolist(), "row_unique": row_unique_ids})
    if has_time_column:
        X = X.assign(shown=pd.date_range("2026", periods=6000, freq="15min"))
    y = sample_labels(effects[item_ids].sum(axis=1), rng)
    model = make_small_dcn(out_of_time_only=has_time_column).fit(X[:5000], y[:5000])
    assert compute_auc(model, X[5000:], y[5000:]) > 0.76
