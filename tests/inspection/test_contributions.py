"""Per-row contributions, their display, and feature importances."""

import itertools
import math
import pickle
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import skops.io
from scipy.special import logit
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from tables import (
    DENSE,
    SPARSE,
    make_click_split,
    make_click_table,
    make_shop_table,
    make_small_dcn,
    make_small_regressor,
    sample_labels,
)

from skctr import DCNClassifier, make_column_encoder
from skctr.inspection import ContributionDisplay, contributions

ONE_EPOCH = {"max_epochs": 1, "early_stopping": False}


def assert_sums_to(actual, expected):
    np.testing.assert_allclose(actual.sum(axis=1), expected, rtol=0, atol=1e-4)


def make_mixed_type_table(n_rows=400):
    X, y = make_click_table(n_rows)
    X = X[["ad", "age", "price"]].assign(
        shown=pd.date_range("2026", periods=n_rows, freq="3h"),
        tags=[[site, device] for site, device in X[["site", "device"]].to_numpy()],
        title=X["user"] + " saw the ad " + X["ad"],
        query=X["user"] + " looks for " + X["ad_category"],
        vector=list(np.random.default_rng(0).normal(size=(n_rows, 3))),
    )
    return X.set_axis(np.arange(n_rows)[::-1]), y.to_numpy()


@pytest.mark.parametrize(
    "params",
    [
        {"negatives_kept": 0.3, "monotonic_cst": {"price": -1}},
        {"numeric_embedding": "raw", "n_estimators": 2, "monotonic_cst": {"age": 1}},
        {"early_stopping": True, "batch_norm": True, "n_estimators": "auto"},
    ],
)
def test_contributions_sum_to_logit(make_one_epoch_classifier, params):
    X, y = make_mixed_type_table()
    model = make_one_epoch_classifier(**params).fit(X[:300], y[:300])
    actual = contributions(model, X)
    assert actual.columns.tolist() == [*X, "baseline"]
    assert actual.index.equals(X.index)
    assert (actual[X.columns].std() > 0).all()
    assert_sums_to(actual, model.decision_function(X))
    np.testing.assert_allclose(
        contributions(pickle.loads(pickle.dumps(model)), X[7:8]), actual[7:8], atol=1e-5
    )
    pd.testing.assert_frame_equal(contributions(model, X, output=0), -actual)


def test_contributions_correlate_with_exact_shapley_values(larger_batches):
    X, y, X_test, _ = make_click_split(5000, 200)
    X, X_test = (t[["ad", "ad_category", "device", "price"]] for t in (X, X_test))
    model, rows, background = make_small_dcn().fit(X, y), X_test[:30], X_test[30:]
    assert model.combinations_
    pairs = rows.merge(background, how="cross", suffixes=("", "'"))

    def compute_coalition_value(coalition):
        mixed = pd.DataFrame({name: pairs[name if name in coalition else name + "'"] for name in X})
        return model.decision_function(mixed).reshape(len(rows), -1).mean(axis=1)

    shapley_values = pd.DataFrame(0.0, rows.index, X.columns)
    for name, size in itertools.product(X, range(4)):
        for coalition in itertools.combinations(X.columns.drop(name), size):
            gain = compute_coalition_value({*coalition, name}) - compute_coalition_value(coalition)
            shapley_values[name] += gain / 4 / math.comb(3, size)
    actual = contributions(model, rows)[X.columns]
    assert np.corrcoef(actual.to_numpy().ravel(), shapley_values.to_numpy().ravel())[0, 1] > 0.95


def test_contributions_support_multiclass_multilabel_and_regression():
    X, y = make_shop_table(300)
    three_classes = np.array(["a", "b", "c"])[y + (X["x"] > 1)]
    model = make_small_dcn(max_epochs=1).fit(X, three_classes)
    assert_sums_to(contributions(model, X, output="c"), model.decision_function(X)[:, 2])
    with pytest.raises(ValueError, match=r"one of \['a', 'b', 'c'\]"):
        contributions(model, X)
    model = make_small_dcn(**ONE_EPOCH).fit(
        X, pd.DataFrame({"click": y, "buy": three_classes == "c"})
    )
    for output in "buy", 1:
        assert_sums_to(contributions(model, X, output=output), model.decision_function(X)[:, 1])
    for loss, link in ("squared_error", np.asarray), ("gamma", np.log), ("log_loss", logit):
        target = (y + X["shop"]) / 30 * (1 if loss == "log_loss" else 1e6)
        model = make_small_regressor(loss=loss, **ONE_EPOCH).fit(X, target)
        np.testing.assert_allclose(
            contributions(model, X).sum(axis=1), link(model.predict(X)), 1e-5, 1e-5
        )


def test_pipeline_contributions_refer_to_input_columns():
    X, y = make_click_table()
    one_hot_encoder = make_column_transformer(
        (StandardScaler(), DENSE), (OneHotEncoder(), SPARSE[1:])
    )
    for encoder in make_column_encoder(DENSE, SPARSE[1:]), one_hot_encoder:
        model = make_pipeline(encoder, make_small_dcn(**ONE_EPOCH)).fit(X, y)
        actual = contributions(model, X)
        assert (actual[X.columns] == 0).all().to_dict() == {name: name == "user" for name in X}
        assert_sums_to(actual, model.decision_function(X))
    X, y = make_shop_table()
    with pytest.raises(ValueError, match="'pca' outputs the column 'pca0'"):
        contributions(make_pipeline(PCA(), make_small_dcn(**ONE_EPOCH)).fit(X, y), X)


def test_format_1_model_has_contributions_but_no_importances():
    saved = skops.io.load(
        Path(__file__).parents[1] / "saved/DCNClassifier-1.skops", [DCNClassifier]
    )
    model, X = saved["model"], pd.DataFrame(saved["rows"])
    assert_sums_to(contributions(model, X), model.decision_function(X))
    with pytest.raises(AttributeError, match="Fit the model again"):
        _ = model.feature_importances_


@pytest.mark.parametrize("method", ["fit", "without validation", "partial_fit"])
def test_noise_and_row_ids_get_negligible_importance(method):
    X, y = make_shop_table(4000)
    rng = np.random.default_rng(1)
    X = X.assign(noise=rng.normal(size=4000), row=[f"r{i}" for i in range(4000)])
    X["noise_id"] = [f"j{i}" for i in rng.integers(800, size=4000)]
    model = make_small_dcn(early_stopping=method == "fit")
    for chunk in np.array_split(np.arange(4000), 4 if method == "partial_fit" else 1):
        (model.partial_fit if method == "partial_fit" else model.fit)(X.iloc[chunk], y[chunk])
    actual = pickle.loads(pickle.dumps(model)).feature_importances_
    assert actual.sum() == pytest.approx(1)
    assert actual[0] > actual[1] > 0.02 > actual[2:].max()


def test_feature_selectors_keep_informative_columns():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 4))
    y = sample_labels(2 * X[:, 1] - 2 * X[:, 3], rng)
    model = make_small_dcn(max_epochs=2, early_stopping=False)
    for selector in SelectFromModel(model), RFE(model, n_features_to_select=2):
        assert selector.fit(X, y).get_support().tolist() == [False, True, False, True]


def test_display_labels_each_column_with_its_value():
    X, y = make_mixed_type_table()
    X = X.rename(columns={"age": r"$\age$"}).assign(title=X["title"] + r" $\frac$" * 50)
    model = make_small_dcn(**ONE_EPOCH).fit(X, y)
    row = X[:1].assign(price=np.nan, ad="a7")
    display = ContributionDisplay.from_estimator(model, row)
    display.figure_.canvas.draw()
    labels = [label.get_text() for label in display.ax_.get_yticklabels()]
    assert {"price = missing", "ad = a7"} < set(labels)
    assert max(map(len, labels)) < 70
    widths = [bar.get_width() for bar in display.ax_.patches]
    np.testing.assert_allclose(widths, -np.sort(-display.contributions.abs().iloc[0, :-1]))
    summary_display = ContributionDisplay(contributions(model, X), pl.from_pandas(X)).plot(top=3)
    summary_display.figure_.canvas.draw()
    assert summary_display.ax_.get_yticklabels()[-1].get_text() == "5 other columns"
    with pytest.raises(ValueError, match="rows that were explained"):
        ContributionDisplay(summary_display.contributions, row).plot()
    plt.close("all")
