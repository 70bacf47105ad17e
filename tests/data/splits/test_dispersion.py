"""The test for underdispersed groups."""

import numpy as np
import pytest

from skctr._data.splits.dispersion import CRITICAL_Z_SCORE, Grouping


def make_first_row_positive(sizes):
    codes = np.arange(len(sizes)).repeat(sizes)
    return codes, np.diff(codes, prepend=-1).astype(float)[None]


@pytest.mark.parametrize("rate", [0.002, 0.1, 0.5])
@pytest.mark.parametrize("n_groups", [3, 20, 1000])
def test_z_score_of_independent_labels_has_a_normal_lower_tail(rate, n_groups):
    rng = np.random.default_rng(0)
    grouping = Grouping(rng.integers(n_groups, size=2000))
    z_scores = [grouping.compute_z_score((rng.random((1, 2000)) < rate) * 1.0) for _ in range(200)]
    assert min(z_scores) > CRITICAL_Z_SCORE
    assert np.quantile(z_scores, 0.05) > -2.5


@pytest.mark.parametrize(
    "sizes",
    [[2] * 30, [30] * 50, np.random.default_rng(0).geometric(0.1, 200) + 1],
    ids=["pairs", "thirty", "geometric"],
)
def test_one_positive_per_group_is_significant(sizes):
    codes, signals = make_first_row_positive(sizes)
    assert Grouping(codes).compute_z_score(signals) < CRITICAL_Z_SCORE


def test_group_size_that_results_from_positives_is_not_significant():
    """A purchase is positive if the next of that product follows within 28 days."""
    rng = np.random.default_rng(0)
    codes = np.arange(3000).repeat(rng.geometric(0.3, 3000))
    days = np.sort(1000 * codes + rng.uniform(0, 300, len(codes)))
    is_repeated = np.diff(days, append=np.inf) < 28
    assert Grouping(codes).compute_z_score(1.0 * is_repeated[None]) > CRITICAL_Z_SCORE


@pytest.mark.parametrize("n_requests", [1, 2, 10])
def test_co_occurrence_measures_requests_per_group_in_a_row_sample(n_requests):
    codes, signals = make_first_row_positive([10] * 8000)
    is_sampled = np.random.default_rng(0).random(len(codes)) < 0.3
    ratios = Grouping(codes[is_sampled] // n_requests).compute_co_occurrence(signals[:, is_sampled])
    assert np.median(ratios) == pytest.approx(1 - 1 / n_requests, abs=0.12)
