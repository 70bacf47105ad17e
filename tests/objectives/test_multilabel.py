"""Multilabel targets."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import torch
from scipy import sparse
from sklearn.metrics import get_scorer, log_loss, roc_auc_score
from tables import assert_same, make_small_dcn, make_store_table, sample_labels

from skctr import make_column_encoder
from skctr._features.target_encoder import TargetEncoder, assign_statistic_columns
from skctr._objectives.intercept import compute_intercept
from skctr._objectives.label_statistics import MultilabelStatistics
from skctr._objectives.losses import MultilabelLogLoss
from skctr._objectives.multilabel import MultilabelEncoder
from skctr._objectives.objective import Objective

ONE_EPOCH = {"max_epochs": 1, "early_stopping": False, "batch_size": 256}


def make_funnel_table(n_rows, n_stores=20):
    X, effects, rng = make_store_table(n_rows, n_stores)
    click = sample_labels(2 * effects, rng)
    return X, pd.DataFrame({"click": click, "buy": click * sample_labels(effects - 2, rng)})


def test_loss_auc_and_intercept_match_reference():
    rng = np.random.default_rng(0)
    objective = Objective(MultilabelLogLoss(), MultilabelEncoder(list("abc")))
    logits, y, weights = rng.normal(size=(50, 3)), rng.integers(2, size=(50, 3)), rng.random(50)
    probabilities = objective.predict(torch.from_numpy(logits)).numpy()
    np.testing.assert_allclose(probabilities, 1 / (1 + np.exp(-logits)))
    losses = objective.compute_loss(torch.from_numpy(logits), torch.from_numpy(y))
    expected = np.mean([log_loss(y[:, k], probabilities[:, k]) for k in range(3)])
    assert losses.mean().item() * objective.reporting_scale == pytest.approx(expected)
    assert objective.metrics["auc"](y, probabilities, weights) == pytest.approx(
        roc_auc_score(y, probabilities, sample_weight=weights)
    )
    rates = np.average(y, axis=0, weights=weights)
    intercept = compute_intercept(objective, objective.statistics.compute_totals(y, weights))
    assert intercept == pytest.approx(np.log(rates / (1 - rates)))


@pytest.mark.parametrize("n_labels", [2, 10])
def test_frequent_labels_get_their_binary_target_encoding(n_labels):
    label_rates = np.linspace(0.8, 0.1, n_labels)
    y = (np.random.default_rng(0).random((40, n_labels)) < label_rates).astype(int)
    priors = np.append(1 - label_rates.mean(), label_rates / n_labels)
    columns = assign_statistic_columns(priors, n_labels)
    sums = np.bincount(columns, MultilabelStatistics(n_labels).compute_totals(y, np.ones(40)))
    encoder = TargetEncoder(columns, np.bincount(columns, priors), n_labels, crosses=[])
    positions = encoder.compute_positions(sums)
    for label in range(min(n_labels, 7)):
        binary_priors = np.array([1 - label_rates[label], label_rates[label]])
        binary_encoder = TargetEncoder(np.arange(2), binary_priors, n_measures=0, crosses=[])
        expected = binary_encoder.compute_positions(np.bincount(y[:, label]).astype(float))
        np.testing.assert_allclose(positions[[label, -1]], expected, atol=1)


def test_each_label_is_calibrated_and_scores_like_binary_fit(larger_batches):
    X, y = make_funnel_table(8000)
    # A high-cardinality id without effect: it would overfit if a row saw its own labels.
    X["visitor"] = np.random.default_rng(1).integers(4000, size=8000).astype(str)
    model = make_small_dcn().fit(X[:4000], y[:4000])
    probabilities = pickle.loads(pickle.dumps(model)).predict_proba(X[4000:])
    np.testing.assert_allclose(
        probabilities.mean(axis=0), y[:4000].mean(), rtol=0.15
    )  # three standard errors
    assert (model.predict(X[4000:]) == (probabilities > 0.5)).all()
    assert model.get_embeddings("store").shape == (20, 8 * model.n_estimators_)
    assert get_scorer("roc_auc")(model, X[4000:], y[4000:]) == roc_auc_score(
        y[4000:], probabilities
    )
    binary_probabilities = make_small_dcn().fit(X[:4000], y["buy"][:4000]).predict_proba(X[4000:])
    assert log_loss(y["buy"][4000:], probabilities[:, 1]) < 1.003 * log_loss(
        y["buy"][4000:], binary_probabilities
    )


def test_fit_dataset_with_time_column_then_partial_fit():
    X, y = make_funnel_table(5000)
    X["shown"] = pd.date_range("2026", periods=5000, freq="15min")
    rows = ds.dataset(pa.table(pd.concat([X, y], axis=1)[:4000]))
    model = make_small_dcn(max_epochs=4).fit_dataset(rows, ["click", "buy"])
    model.partial_fit(X[4000:4400], y[4000:4400], classes=[0, 1])
    assert roc_auc_score(y[4400:], model.predict_proba(X[4400:]), average=None).min() > 0.75
    with pytest.raises(ValueError, match="same order"):
        model.partial_fit(X, y[["buy", "click"]])
    with pytest.raises(ValueError, match="one column for each label"):
        model.partial_fit(X, y["buy"])


def test_fit_is_invariant_to_label_container_and_dtype():
    X, y = make_funnel_table(200)
    y["never"] = 0
    expected = make_small_dcn(**ONE_EPOCH).fit(X, y).predict_proba(X)
    assert expected[:, 2].max() < 0.02
    label_variants = (
        y == 1,
        y.astype("Float64"),
        y.to_numpy().tolist(),
        sparse.csr_array(y),
        pa.table(y),
    )
    for labels in label_variants:
        assert_same(make_small_dcn(**ONE_EPOCH).fit(X, labels).predict_proba(X), expected)


def test_column_target_encoder_encodes_each_label():
    X, y = make_funnel_table(600)
    encoder = make_column_encoder(["x"], ["store"], sparse_encoder="target")
    encoded = encoder.fit_transform(X, y)
    assert_same(encoded["store_buy"], encoder.fit_transform(X, y["buy"])["store"])


def test_invalid_labels_and_single_label_parameters_raise():
    X, y = make_funnel_table(50)
    with pytest.raises(ValueError, match="'buy' of y holds 2 in row 3"):
        make_small_dcn().fit(X, y.assign(buy=y["buy"].mask(y.index == 3, 2)))
    for params in ({"class_weight": "balanced"}, {"negatives_kept": 0.5}):
        with pytest.raises(ValueError, match="is for one label"):
            make_small_dcn(**params).fit(X, y)
    with pytest.raises(ValueError, match="up to 100"):
        make_small_dcn().fit(X, np.zeros((50, 101)))
