"""Sample weights."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss
from tables import (
    assert_same,
    compute_log_loss,
    make_click_split,
    make_click_table,
    make_shop_table,
)

pytestmark = pytest.mark.any_network


def test_weights_apply_to_training_and_validation_loss(make_small_classifier, larger_batches):
    X, _ = make_shop_table(3000)
    y = np.random.default_rng(1).integers(2, size=3000)
    weights = np.where(y, 1, 4)
    model = make_small_classifier().fit(
        X, y, weights, X_val=X[:500], y_val=y[:500], sample_weight_val=weights[:500]
    )
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.2, abs=0.03)
    weighted_loss = log_loss(y[:500], model.predict_proba(X[:500]), sample_weight=weights[:500])
    assert model.history_["val_loss"].min() == pytest.approx(weighted_loss, rel=1e-5)


def test_fit_ignores_zero_weight_rows_and_weight_scale(make_small_classifier, larger_batches):
    X, y = make_click_table(2500)
    expected = make_small_classifier(max_epochs=1).fit(X, y).predict_proba(X)
    padded = pd.concat([X[:300].assign(ad="excluded", position=0.5, price=1e9), X])
    weights = np.r_[np.zeros(300), np.ones(2500)]
    for scale in (1, 1 / 2500, 40):
        model = make_small_classifier(max_epochs=1).fit(
            padded, np.r_[1 - y[:300], y], weights * scale
        )
        assert_same(model.predict_proba(X), expected)
    for invalid_weight in (-1, np.nan):
        with pytest.raises(ValueError, match=r"sample_weight is .* in row 0"):
            make_small_classifier().fit(X, y, np.full(2500, invalid_weight))


@pytest.mark.parametrize("columns", [["device", "ad_category"], ["ad", "site", "device"]], ids=str)
def test_aggregated_rows_score_like_raw_rows(make_small_classifier, columns):
    X, y, X_test, y_test = make_click_split(15_000, 15_000)
    X, X_test = X[columns], X_test[columns]
    raw_loss = compute_log_loss(make_small_classifier(batch_size=256).fit(X, y), X_test, y_test)
    aggregated = X.assign(y=y).value_counts().reset_index()
    for weights in (aggregated["count"], aggregated["count"] / len(X)):
        model = make_small_classifier().fit(aggregated[columns], aggregated["y"], weights)
        assert compute_log_loss(model, X_test, y_test) < 1.01 * raw_loss
