import itertools
import math

import numpy as np
import pytest
from sklearn import config_context
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.model_selection import GridSearchCV, KFold
from tables import make_click_table

from skctr import DCNClassifier, metrics


@pytest.mark.parametrize("seed", range(5))
def test_metrics_match_naive_loops(seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=200)
    probabilities = rng.integers(1, 10, 200) / 10
    users = rng.integers(40, size=200)
    weights = rng.integers(4, size=200) * rng.random(200) if seed else np.ones(200)
    options = {"sample_weight": weights if seed else None}

    base_rate = sum(weights * y) / sum(weights)
    log_loss = base_log_loss = 0
    for label, probability, weight in zip(y, probabilities, weights, strict=True):
        log_loss -= weight * math.log(probability if label else 1 - probability)
        base_log_loss -= weight * math.log(base_rate if label else 1 - base_rate)

    weighted_auc_sum = total_weight = 0
    for user in set(users):
        indices = np.flatnonzero(users == user)
        concordant_weight = pair_weight = 0
        for i, j in itertools.product(indices, indices):
            if y[i] > y[j]:
                concordance = (np.sign(probabilities[i] - probabilities[j]) + 1) / 2
                concordant_weight += weights[i] * weights[j] * concordance
                pair_weight += weights[i] * weights[j]
        if pair_weight:
            weighted_auc_sum += sum(weights[indices]) * concordant_weight / pair_weight
            total_weight += sum(weights[indices])

    for y_true, y_proba in [
        (y, probabilities),
        (np.array(["no", "yes"])[y], np.column_stack([1 - probabilities, probabilities])),
    ]:
        assert metrics.normalized_entropy(y_true, y_proba, **options) == pytest.approx(
            log_loss / base_log_loss
        )
        assert metrics.calibration_ratio(y_true, y_proba, **options) == pytest.approx(
            weights @ probabilities / (weights @ y)
        )
        assert metrics.group_auc(y_true, y_proba, users.astype(str), **options) == pytest.approx(
            weighted_auc_sum / total_weight
        )


@pytest.mark.parametrize(
    ("compute_metric", "message"),
    [
        (lambda: metrics.normalized_entropy([0, 1], [-2, 3]), "predict_proba"),
        (lambda: metrics.calibration_ratio([0, 1, 2], [0.5] * 3), "two classes"),
        (lambda: metrics.calibration_ratio([0, 1], [0.5] * 2, pos_label="1"), "pos_label='1'"),
        (lambda: metrics.calibration_ratio([0, 1], np.eye(2), pos_label=0), "pos_label=0"),
        (lambda: metrics.group_auc([0, 1], [0.1, 0.2]), "enable_metadata_routing"),
        (lambda: metrics.group_auc([0, 1], [0.1, 0.2], ["a", None]), "missing"),
    ],
)
def test_invalid_arguments_raise(compute_metric, message):
    with pytest.raises(ValueError, match=message):
        compute_metric()


@pytest.mark.parametrize(
    "compute_metric",
    [
        lambda: metrics.normalized_entropy([1, 1], [0.5, 0.5]),
        lambda: metrics.normalized_entropy([0, 1], [0.5, 0.5], sample_weight=[0, 0]),
        lambda: metrics.calibration_ratio([0, 0], [0.5, 0.5]),
        lambda: metrics.group_auc([0, 1], [0.1, 0.2], ["a", "b"]),
    ],
)
def test_undefined_metric_warns_and_returns_nan(compute_metric):
    with pytest.warns(UndefinedMetricWarning, match="NaN"):
        assert np.isnan(compute_metric())


@pytest.mark.parametrize("classes", [(0, 1), (1, 2), (-1, 0), (0.0, 1.0), ("no", "yes")])
def test_positive_class_of_a_one_class_segment_is_never_guessed(classes):
    negative, positive = classes
    for label, pos_label in (negative, None), (positive, None), (negative, positive):
        with pytest.warns(UndefinedMetricWarning, match="pos_label"):
            assert np.isnan(metrics.calibration_ratio([label] * 2, [0.25] * 2, pos_label=pos_label))
    assert metrics.calibration_ratio([positive] * 2, [0.25] * 2, pos_label=positive) == 0.25
    y = [negative, positive, positive, positive]
    assert metrics.calibration_ratio(y, [0.5] * 4, pos_label=negative) == 2


def test_true_is_positive_in_a_one_class_segment():
    assert metrics.calibration_ratio([True] * 2, [0.25] * 2) == 0.25


def test_scorers_match_metrics_in_grid_search():
    X, y = make_click_table(1200)
    model = DCNClassifier(max_epochs=1, early_stopping=False, random_state=0)
    scoring = {
        "gauc": metrics.group_auc_scorer,
        "ne": metrics.normalized_entropy_scorer,
        "ratio": metrics.calibration_scorer,
    }
    with config_context(enable_metadata_routing=True):
        search = GridSearchCV(model, {}, scoring=scoring, refit=False, cv=KFold(2))
        results = search.fit(X, y, groups=X["user"]).cv_results_
    X_test, y_test = X[:600], y[:600]
    y_proba = model.fit(X[600:], y[600:]).predict_proba(X_test)
    assert results["split0_test_gauc"] == pytest.approx(
        metrics.group_auc(y_test, y_proba, X_test["user"])
    )
    assert results["split0_test_ne"] == pytest.approx(-metrics.normalized_entropy(y_test, y_proba))
    assert results["split0_test_ratio"] == pytest.approx(
        -abs(metrics.calibration_ratio(y_test, y_proba) - 1)
    )
