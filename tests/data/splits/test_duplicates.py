"""The rules that classify duplicate rows as replicas or as independent samples."""

import itertools

import numpy as np
import pytest

from skctr._data.splits import duplicates


def test_only_integer_weights_are_frequency_weights():
    assert duplicates.are_frequency_weights(np.array([1.0, 40.0]))
    assert not duplicates.are_frequency_weights(np.array([1.0, 2.5]))


def test_replication_factor_is_gcd_of_enough_cell_counts():
    cell_labels = np.repeat([0, 1, 2], [12, 12, 4])
    cell_counts = np.r_[np.arange(1, 13), 3 * np.arange(1, 13), [5] * 4]
    assert duplicates.find_replication_factors(cell_labels, cell_counts).tolist() == [1, 3, 1]


@pytest.mark.parametrize(
    ("negative_counts", "positive_counts", "expected"),
    [
        ([1] * 12, [1] * 12, 1),
        ([1, 2] * 6, [1, 2] * 6, 2),
        ([25] * 12, [1] * 12, 1),
        ([3] * 12, [3] * 4, 1),
    ],
    ids=["no_replicas", "both_labels", "one_label", "too_few_cells"],
)
def test_replica_count_requires_replicas_of_every_label(negative_counts, positive_counts, expected):
    cell_labels = np.r_[[0] * len(negative_counts), [1] * len(positive_counts), 0, 1]
    cell_counts = np.r_[negative_counts, positive_counts, 100, 100]
    is_single_sample = cell_counts < 100
    assert duplicates.estimate_replica_count(cell_labels, cell_counts, is_single_sample) == expected


def test_disagreement_ratio_matches_pairwise_comparison():
    y = np.random.default_rng(0).integers(3, size=(60, 4))  # 60 sets of 4 duplicates
    y[:20] = y[:20, :1]
    cell_keys, cell_counts = np.unique(np.arange(60)[:, None] * 3 + y, return_counts=True)
    within_sets = np.mean([a != b for labels in y for a, b in itertools.combinations(labels, 2)])
    at_random = np.mean([a != b for a in y.flat for b in y.flat])
    ratios = duplicates.compute_disagreement_ratios(*np.divmod(cell_keys, 3), cell_counts)
    np.testing.assert_allclose(ratios, within_sets / at_random)


@pytest.mark.parametrize(
    ("ratio", "size", "expected"),
    [(0, 3, False), (0.5, 3, True), (0.9, 3, True), (0.5, 20, True), (2, 2, False), (2, 5, True)],
)
def test_duplicates_that_disagree_like_random_pairs_are_independent(ratio, size, expected):
    assert duplicates.detect_independent_duplicates(np.array(ratio), np.array(size)) == expected


def detect_chance_duplicates(id_codes, has_mixed_labels=False):
    """Apply the rule to id fields of shape ``(n_fields, n_rows)``."""
    _, set_codes = np.unique(id_codes, axis=1, return_inverse=True)
    return duplicates.detect_chance_duplicates(
        set_codes, list(id_codes), len(id_codes), has_mixed_labels
    )


def test_chance_duplicates_have_frequent_values_or_a_determining_id():
    rng = np.random.default_rng(0)
    assert detect_chance_duplicates(rng.integers(3, size=(3, 1000))).all()
    assert not detect_chance_duplicates(rng.integers(40, size=(6, 500)).repeat(2, axis=1)).any()

    mostly_zero = np.r_[np.zeros(900, int), 1:101]
    is_chance = duplicates.detect_chance_duplicates(
        mostly_zero, [mostly_zero], n_id_fields=0, has_mixed_labels=False
    )
    assert np.flatnonzero(is_chance) == [0]

    ids = rng.integers(500, size=2000)
    assert detect_chance_duplicates(np.stack([ids, ids % 7])).all()
    # An id with many attributes may identify a replicated sample, unless labels differ within it.
    with_attributes = np.vstack([ids, rng.integers(40, size=(6, 500))[:, ids]])
    assert not detect_chance_duplicates(with_attributes).any()
    assert detect_chance_duplicates(with_attributes, has_mixed_labels=True).all()


def test_noisy_replicas_agree_in_label_more_than_random_pairs():
    rng = np.random.default_rng(0)
    set_codes, unique_keys, is_chance = (
        np.arange(200).repeat(2),
        np.arange(400),
        np.zeros(200, bool),
    )
    replicated_labels = rng.integers(2, size=200)[set_codes]
    random_labels = rng.integers(2, size=400)
    assert duplicates.has_noisy_replicas(set_codes, unique_keys, replicated_labels, is_chance)
    assert not duplicates.has_noisy_replicas(set_codes, unique_keys, random_labels, is_chance)
    assert not duplicates.has_noisy_replicas(set_codes, unique_keys, replicated_labels, ~is_chance)
    assert not duplicates.has_noisy_replicas(set_codes, set_codes, replicated_labels, is_chance)


def test_replica_weights_are_normalized_and_label_totals_preserved():
    weights = duplicates.normalize_replica_weights(
        np.ones(6),
        replica_counts=np.array([1, 3, 3, 3, 2, 2]),
        label_codes=np.array([0, 0, 0, 0, 1, 1]),
    )
    np.testing.assert_allclose(weights, [2, 2 / 3, 2 / 3, 2 / 3, 1, 1])
