"""The candidate features of the cross search."""

import numpy as np
import pytest

from skctr._data.factorization import FactorizedData
from skctr._features import cross_search
from skctr._features.target_encoder import compute_log_odds


def make_sample(codes, weights):
    n_rows = codes.shape[1]
    numbers, dense, rows = np.empty((0, n_rows)), np.empty((n_rows, 0)), np.arange(n_rows)
    return FactorizedData([], codes, numbers, {}, dense, rows, weights, rows, None, None, rows)


@pytest.mark.parametrize("cardinality", [3, 100])
@pytest.mark.parametrize("excluded_rows", ["own", "request", "later"])
def test_candidate_features_match_a_naive_loop(cardinality, excluded_rows):
    rng, rows = np.random.default_rng(0), np.arange(200)
    codes = rng.integers(cardinality, size=(3, 100))[:, rng.integers(100, size=len(rows))]
    weights, labels = rng.uniform(0.5, 2, len(rows)), rng.random((2, len(rows)))
    requests = rows // 20 if excluded_rows == "request" else None
    sample = make_sample(codes, weights)
    scorer = cross_search._CrossScorer(sample, labels, rows, excluded_rows == "later", requests)

    is_visible = {
        "own": rows[:, None] != rows,
        "request": rows[:, None] // 20 != rows // 20,
        "later": rows[50:, None] // 50 > rows // 50,
    }[excluded_rows]
    is_visible &= (codes[:, -len(is_visible) :, None] == codes[:, None]).all(axis=0)
    totals = is_visible @ weights
    log_counts = np.log1p(totals)
    features = scorer._encode_crosses([(0, 1, 2)])[:, 0]
    for model, y, actual in zip(scorer.models, labels, features, strict=True):
        log_odds = compute_log_odds(is_visible @ (weights * y), totals, model.prior)
        expected = log_odds, (log_counts - log_counts.mean()) / 2
        np.testing.assert_allclose(actual, expected, atol=1e-5)
