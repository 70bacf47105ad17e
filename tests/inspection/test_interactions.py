"""Pairwise feature interactions, and the displays of interactions and training history."""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from tables import (
    DENSE,
    SPARSE,
    make_click_table,
    make_shop_table,
    make_small_regressor,
    make_store_table,
    sample_labels,
)

from skctr import make_column_encoder
from skctr.inspection import HistoryDisplay, InteractionDisplay, feature_interactions


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def make_interaction_table(seed, strength, n_rows=8000):
    rng = np.random.default_rng(seed)
    ids, numbers = rng.integers(8, size=(n_rows, 6)), rng.normal(size=(n_rows, 6))
    logits = rng.normal(0, 0.6, (8, 6))[ids, range(6)].sum(axis=1) + 0.6 * numbers.sum(axis=1)
    logits += strength * ((-1) ** (ids[:, 0] + ids[:, 3]) + numbers[:, 1] * numbers[:, 4])
    X = pd.DataFrame(ids.astype(str)).add_prefix("c").join(pd.DataFrame(numbers).add_prefix("n"))
    return X, sample_labels(logits, rng)


@pytest.mark.parametrize("seed", range(3))
def test_synthetic_interactions_rank_first(make_small_classifier, seed, larger_batches):
    X, y = make_interaction_table(seed, 1.2)
    model = make_small_classifier(random_state=seed, learning_rate=0.01, max_epochs=4)
    pairs = feature_interactions(model.fit(X, y), X)
    assert len(pairs) == 66
    assert set(pairs["feature_a"][:2] + pairs["feature_b"][:2]) == {"c0c3", "n1n4"}
    if seed == 0:
        X, y = make_interaction_table(seed, 0)
        additive_pairs = feature_interactions(model.fit(X, y), X)
        assert additive_pairs["strength"][0] < pairs["strength"][1] / 5


class ProductModel:
    def decision_function(self, X):
        return 2 * X[:, 1] * X[:, 3] + np.exp(X[:, 0])


def test_strength_is_standard_deviation_of_interaction_effect():
    X = np.random.default_rng(0).choice([-1.0, 1.0], (5000, 9))
    pairs = feature_interactions(ProductModel(), X, n_samples=4000, max_features=3)
    assert pairs.iloc[0].tolist() == ["x1", "x3", pytest.approx(2, rel=0.05)]
    assert pairs["strength"][1:].tolist() == pytest.approx([0, 0])


@pytest.mark.any_network
def test_interactions_are_invariant_to_input_container(make_one_epoch_classifier):
    X, y = make_click_table()
    pipeline = make_pipeline(make_column_encoder(DENSE, SPARSE), make_one_epoch_classifier()).fit(
        X, y + (X["position"] > 3)
    )
    expected = feature_interactions(pipeline, X, n_samples=20)
    assert {*expected["feature_a"], *expected["feature_b"]} == set(X)
    pd.testing.assert_frame_equal(
        feature_interactions(pipeline, pl.from_pandas(X), n_samples=20), expected
    )
    model = make_one_epoch_classifier().fit(X, y)
    pd.testing.assert_frame_equal(
        feature_interactions(model, pa.table(X)), feature_interactions(model, X)
    )
    one_hot = OneHotEncoder().fit_transform(X[["device", "ad_category"]])
    model = make_one_epoch_classifier().fit(one_hot, y)
    pd.testing.assert_frame_equal(
        feature_interactions(model, one_hot), feature_interactions(model, one_hot.toarray())
    )


@pytest.mark.any_network
def test_displays_show_literal_column_names_and_validation_history(make_small_classifier):
    X, y = make_shop_table()
    X.columns = [r"$\bad{$", "_a.b c"]
    model = make_small_classifier(max_epochs=3, n_estimators="auto").fit(X, y)
    for kind, label in [("bar", r"$\bad{$ × _a.b c"), ("heatmap", r"$\bad{$")]:
        display = InteractionDisplay.from_estimator(model, X, kind=kind)
        display.figure_.canvas.draw()
        assert display.ax_.get_yticklabels()[0].get_text() == label
    display = HistoryDisplay.from_estimator(make_pipeline(model))
    assert model.history_["member"].unique().tolist() == list(range(5))
    history = model.history_.query("member == 0")
    for ax, column in zip(display.axes_, ["val_loss", "val_auc"], strict=True):
        assert ax.lines[5].get_ydata().tolist() == history[column].tolist()
        assert ax.lines[10].get_xdata()[0] == history["epoch"][history["val_loss"].idxmin()]


def test_missing_matplotlib_raises_with_name_of_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"skctr\[plot\]"):
        InteractionDisplay.from_estimator(None, None)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_regressor_interactions_use_link_scale(loss):
    X, effects, rng = make_store_table(2500)
    X["a"], X["b"] = rng.integers(2, size=(2, 2500)) * 2 - 1
    y = effects + X["a"] * X["b"] / 2
    model = make_pipeline(make_small_regressor(loss=loss, max_epochs=4))
    model.fit(X, np.exp(y) if loss == "poisson" else y)
    first, second = feature_interactions(model, X).head(2).to_numpy()
    assert list(first) == ["a", "b", pytest.approx(0.5, abs=0.1)]
    assert second[2] < 0.1
    assert len(HistoryDisplay.from_estimator(model).axes_) == 1
