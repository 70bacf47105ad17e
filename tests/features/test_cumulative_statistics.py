"""Prefix sums over time bins, compared with a naive loop."""

import numpy as np

from skctr._data.time_column import N_TIME_BINS
from skctr._features.cumulative_statistics import CumulativeStatistics


def test_prefix_sums_match_naive_loop_after_batched_add_and_merge():
    rng = np.random.default_rng(0)
    key_indices = rng.integers(40, size=(300, 2))
    time_bins = rng.integers(N_TIME_BINS, size=300)
    statistic_indices = rng.integers(3, size=(300, 2))
    values = rng.random((300, 2))
    initial_sums = rng.random((45, 3)).astype(np.float32)
    arrays = key_indices, time_bins, statistic_indices, values

    statistics = CumulativeStatistics(initial_sums)
    statistics.add(*(array[:100] for array in arrays))
    statistics.add(*(array[100:200] for array in arrays))
    other = CumulativeStatistics(initial_sums)
    other.add(*(array[200:] for array in arrays))
    statistics.merge(other)
    statistics.accumulate()

    for cutoff in range(N_TIME_BINS):
        expected = initial_sums.astype(float)
        for row in np.flatnonzero(time_bins < cutoff):
            for key_index in key_indices[row]:
                np.add.at(expected[key_index], statistic_indices[row], values[row])
        actual = statistics.get_before(np.arange(45), np.array(cutoff))
        np.testing.assert_allclose(actual, expected, atol=1e-4)
