"""Selection of quantile knots."""

import numpy as np
import pytest
from tables import compute_auc


@pytest.mark.any_network
def test_zero_inflated_column_keeps_knots_for_nonzero_values(make_small_classifier):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(12_000) < 0.95, 0, rng.random(12_000))
    X = x[:, None]
    y = (np.floor(x * 6) % 2).astype(int)
    assert compute_auc(make_small_classifier().fit(X, y), X[x > 0], y[x > 0]) > 0.97
