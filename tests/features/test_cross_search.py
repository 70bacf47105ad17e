"""Feature cross selection and its score test."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from tables import compute_auc, sample_labels

from skctr._features.cross_search import _L2_PENALTY, _LogisticModel


def fit_logistic_model(y, features):
    model = _LogisticModel(y.astype(np.float32), np.ones(len(y), np.float32))
    model.add_features([np.ones(len(y)), *features], n_steps=4)
    return model


@pytest.mark.any_network
def test_search_recovers_synthetic_cross(make_one_epoch_classifier):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(25, size=(12_000, 8)), columns=list("abcdefgh"))
    y = sample_labels(rng.normal(0, 2, (25, 25))[X["c"], X["f"]] + X["a"] % 2, rng)
    model = make_one_epoch_classifier(max_epochs=2).fit(X[:9000], y[:9000])
    assert model.combinations_ == [("c", "f")]
    assert compute_auc(model, X[9000:], y[9000:]) > 0.78
    assert make_one_epoch_classifier(max_combinations=0).fit(X, y).combinations_ == []


def test_gain_matches_deviance_reduction_and_ignores_negative_target_encoding():
    rng = np.random.default_rng(0)
    base_feature, target_encoding, count = rng.normal(size=(3, 20_000))
    y = sample_labels(base_feature + target_encoding / 5 + count / 10, rng)

    def compute_deviance(*features):
        X = np.transpose(features)
        probabilities = LogisticRegression(alpha=_L2_PENALTY).fit(X, y).predict_proba(X)
        return -2 * np.log(probabilities[range(len(y)), y]).sum()

    base_deviance = compute_deviance(base_feature)
    joint_gain = base_deviance - compute_deviance(base_feature, target_encoding, count)
    count_gain = base_deviance - compute_deviance(base_feature, count)
    model = fit_logistic_model(y, [base_feature])
    gains = model.compute_gains(np.array([[target_encoding, count], [-target_encoding, count]]))
    assert gains == pytest.approx([joint_gain, count_gain], rel=0.05)
    assert model.deviance == pytest.approx(base_deviance, rel=1e-3)


def test_newton_steps_converge_on_rare_class_with_strong_feature():
    rng = np.random.default_rng(0)
    is_in_segment = rng.random(30_000) < 0.02
    logits = np.where(is_in_segment, 1, -4.5)
    y = sample_labels(logits, rng)
    oracle_deviance = -2 * np.log(expit(np.where(y, logits, -logits))).sum()
    assert fit_logistic_model(y, [is_in_segment * 5.0]).deviance < 1.03 * oracle_deviance
