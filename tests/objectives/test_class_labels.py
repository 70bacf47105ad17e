"""Binary and multiclass labels: validation, calibration and class weights."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder
from tables import (
    assert_probabilities,
    assert_same,
    compute_auc,
    compute_log_loss,
    make_click_split,
    make_click_table,
    make_shop_table,
    make_small_dcn,
)

from skctr import DCNClassifier
from skctr.datasets import make_clicks


@pytest.mark.any_network
@pytest.mark.parametrize("classes", [[-1, 1], [False, True], ["no", "yes"], [0.0, 1.0]], ids=str)
def test_binary_fit_is_invariant_to_label_values_and_dtype(make_one_epoch_classifier, classes):
    X, y = make_shop_table()
    expected = make_one_epoch_classifier().fit(X, y).predict_proba(X)
    for labels in (
        np.array(classes)[y],
        pd.Series(classes)[y].astype("category"),
        np.array(classes, object)[y],
    ):
        model = make_one_epoch_classifier().fit(X, labels)
        assert model.classes_.tolist() == classes
        assert_same(model.predict_proba(X), expected)
    with pytest.warns(UserWarning, match="column-vector"):
        assert_same(make_one_epoch_classifier().fit(X, y[:, None]).predict_proba(X), expected)


@pytest.mark.parametrize("n_classes", [3, 12])
def test_multiclass_fit_recovers_deterministic_labels(make_one_epoch_classifier, n_classes):
    X, _ = make_shop_table(3000)
    y = (X["shop"] % n_classes).map("c{}".format)
    model = make_one_epoch_classifier(max_epochs=4).fit(X, y)
    assert_probabilities(model.predict_proba(X))
    assert (model.classes_[model.predict_proba(X).argmax(axis=1)] == y).mean() > 0.99


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.ones(600), "one class"),
        (np.r_[np.nan, np.arange(599) % 2], "missing in row 0"),
        (["a", "b", None] * 200, "missing in row 2"),
        (np.linspace(0, 1, 600), "continuous"),
        (np.arange(600) % 4 / 4, "continuous"),
        (np.arange(600), "600 classes"),
        (pd.Series([1, "a"] * 300), "mix strings and numbers"),
    ],
)
@pytest.mark.any_network
def test_invalid_labels_raise(make_one_epoch_classifier, y, message):
    with pytest.raises(ValueError, match=message):
        make_one_epoch_classifier().fit(make_shop_table()[0], y)


@pytest.mark.any_network
@pytest.mark.parametrize("rate", [0.001, 0.005])
def test_mean_probability_matches_rare_positive_rate(make_small_classifier, rate):
    X, y = make_clicks(20_000, click_rate=rate, random_state=0)
    X, y, X_test = X[:15_000], y[:15_000], X[15_000:]
    model = make_small_classifier(n_estimators="auto").fit(X, y)
    assert model.predict_proba(X_test)[:, 1].mean() == pytest.approx(y.mean(), rel=0.1)


@pytest.mark.parametrize("n_rows", [2, 5, 60])
def test_singleton_class_in_small_table_gives_valid_probabilities(make_small_classifier, n_rows):
    X, _ = make_click_table(n_rows)
    model = make_small_classifier(max_epochs=3, n_estimators="auto").fit(X, np.arange(n_rows) == 0)
    assert_probabilities(model.predict_proba(X))


@pytest.mark.any_network
def test_negatives_kept_corrects_for_downsampling(make_small_classifier, larger_batches):
    X, y, X_test, y_test = make_click_split(12_000)
    is_kept = (y == 1) | (np.random.default_rng(0).random(len(y)) < 0.25)
    probabilities = (
        make_small_classifier(negatives_kept=0.25)
        .fit(X[is_kept], y[is_kept])
        .predict_proba(X_test)[:, 1]
    )
    assert probabilities.mean() == pytest.approx(y_test.mean(), rel=0.08)


@pytest.mark.any_network
def test_class_weight_shifts_probabilities_and_preserves_auc(make_small_classifier, larger_batches):
    X, y, X_test, y_test = make_click_split(4000)
    unweighted, balanced = (
        make_small_classifier(class_weight=weight).fit(X, y) for weight in (None, "balanced")
    )
    assert balanced.predict_proba(X_test)[:, 1].mean() > 0.35
    assert compute_auc(balanced, X_test, y_test) > compute_auc(unweighted, X_test, y_test) - 0.02
    with pytest.raises(ValueError, match="class_weight holds 'yes'"):
        make_small_classifier(class_weight={"yes": 2}).fit(X, y)


def test_extreme_logits_give_probabilities_in_open_unit_interval(make_one_epoch_classifier):
    X, y = make_shop_table()
    model = make_one_epoch_classifier().fit(X, y)
    model.net_.module_.bias.data += 1000
    assert_probabilities(model.predict_proba(X))


def test_mean_probability_matches_rare_positive_rate_with_validation_set():
    X, y = make_clicks(30_000, click_rate=0.002, random_state=0)
    model = make_small_dcn().fit(
        X[:20_000], y[:20_000], X_val=X[20_000:25_000], y_val=y[20_000:25_000]
    )
    assert model.predict_proba(X[25_000:])[:, 1].mean() == pytest.approx(y[:20_000].mean(), rel=0.1)


def test_log_loss_with_200_classes_is_near_logistic_regression():
    rng = np.random.default_rng(0)
    ids = np.r_[:200, rng.integers(200, size=3300)]
    y = np.where(
        (rng.random(3500) < 0.9) | (np.arange(3500) < 200), ids, rng.integers(200, size=3500)
    )
    X = pd.DataFrame({"id": ids.astype(str), "z": rng.normal(size=3500)})
    one_hot = OneHotEncoder().fit_transform(X[["id"]])
    linear_loss = compute_log_loss(
        LogisticRegression(alpha=1 / 30).fit(one_hot[:2500], y[:2500]), one_hot[2500:], y[2500:]
    )
    model = DCNClassifier(n_estimators=1, random_state=0).fit(X[:2500], y[:2500])
    assert compute_log_loss(model, X[2500:], y[2500:]) < 1.25 * linear_loss
