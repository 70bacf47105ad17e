"""Forward decay of target statistics."""

import numpy as np

from skctr._features.time_decay import TimeDecay


def test_factors_apply_cubic_weights_and_rescale_totals_to_priors():
    rng = np.random.default_rng(0)
    times = rng.uniform(100, 400, 50_000)
    y = rng.random(50_000) < times / 500
    priors = np.array([0.8, 0.2])
    decay = TimeDecay(start=100, span=50, now=400, totals=np.zeros(4), event_increments=np.ones(2))
    stored_sums = np.r_[np.bincount(y), np.bincount(y, decay.compute_weights(times))]
    factors = decay.compute_factors(stored_sums, 400, priors)
    undecayed, decayed = (stored_sums * factors).reshape(2, 2)
    np.testing.assert_allclose(undecayed, priors * 50_000, rtol=1e-3)
    np.testing.assert_allclose(decayed, priors * (((times - 100) / 300) ** 3).sum(), rtol=1e-3)
