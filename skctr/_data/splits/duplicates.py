"""Rules that classify duplicate feature rows as replicas of one sample or as independent samples.

Replicas must share a fold, or target encoding would leak each one's label to the others.
Independent samples must be distributed across folds, or their ids would never have out-of-fold
statistics.

A *duplicate set* is all the rows with the same features. A *cell* is the rows of one set with the
same label code, and its count is their number, or their total weight with frequency weights.
"""

import numpy as np
import pandas as pd
from scipy.stats import entropy

# To infer replication. This many counts have a common factor by chance with probability 0.001.
_MIN_CELLS_PER_LABEL = 10
# Bounds on the label disagreement of duplicates, relative to that of random pairs.
_MIN_INDEPENDENT_DISAGREEMENT = 0.3
_MAX_INDEPENDENT_PAIR_DISAGREEMENT = 1.4
_MAX_REPLICA_DISAGREEMENT = 0.15
_MIN_EXPECTED_DISAGREEMENTS = 10  # with fewer, agreement is no evidence of replication
_MAX_SETS_PER_ID = 1.1  # for an id to determine the other features
# A set that reaches both sizes is a default value, such as all zeros, and not one sample.
_FREQUENT_SET_FRACTION = 0.01
_FREQUENT_SET_SIZE = 20


def are_frequency_weights(weights: np.ndarray) -> bool:
    """Return whether ``weights`` can be sample counts, as opposed to importance weights."""
    return bool((weights == weights.round()).all())


def find_replication_factors(cell_labels: np.ndarray, cell_counts: np.ndarray) -> np.ndarray:
    """Return, per label code, how many times all of its samples were replicated.

    This is the greatest common divisor of its cell counts, or 1 if it has too few cells.
    """
    factors = np.zeros(cell_labels.max() + 1, int)
    np.gcd.at(factors, cell_labels, cell_counts)
    return np.where(np.bincount(cell_labels) < _MIN_CELLS_PER_LABEL, 1, factors)


def estimate_replica_count(
    cell_labels: np.ndarray, cell_counts: np.ndarray, is_single_sample: np.ndarray
) -> int:
    """Return how many rows carry the information of one sample: Kish's design effect, rounded.

    It is measured on the cells with ``is_single_sample``. Independent sets contain replicas at the
    same rate, but there they cannot be identified. The result is the minimum over the labels,
    because cells of the majority label alone can be large without replication.
    """
    n_labels = cell_labels.max() + 1
    labels, counts = cell_labels[is_single_sample], cell_counts[is_single_sample]
    if np.bincount(labels, minlength=n_labels).min() < _MIN_CELLS_PER_LABEL:
        return 1
    return round((np.bincount(labels, counts**2.0) / np.bincount(labels, counts)).min())


def compute_disagreement_ratios(
    cell_sets: np.ndarray, cell_labels: np.ndarray, cell_counts: np.ndarray
) -> np.ndarray:
    """Return, per set, how often two duplicates differ in label, relative to two random rows.

    One set is too small for an estimate, so the ratio is averaged over the sets of similar size.
    """
    set_sizes = np.bincount(cell_sets, cell_counts)
    n_pairs = set_sizes * (set_sizes - 1)
    n_disagreeing_pairs = set_sizes**2 - np.bincount(cell_sets, cell_counts**2.0)
    disagreement = n_disagreeing_pairs / np.maximum(n_pairs, 1)

    label_frequencies = np.bincount(cell_labels, cell_counts) / cell_counts.sum()
    random_disagreement = 1 - np.square(label_frequencies).sum()

    size_bins = np.ceil(2 * np.log2(set_sizes)).astype(int)  # two bins per doubling
    observed = np.bincount(size_bins, disagreement)
    expected = np.bincount(size_bins) * random_disagreement
    return (observed / np.maximum(expected, 1e-12))[size_bins]


def detect_independent_duplicates(ratios: np.ndarray, set_sizes: np.ndarray) -> np.ndarray:
    """Return, per set, whether its disagreement ratio shows that its rows are independent.

    Replicas never differ in label. Pairs that differ far more often than random pairs are not
    independent either: they were constructed, like a positive and its sampled negative.
    """
    is_constructed_pair = (set_sizes <= 2) & (ratios >= _MAX_INDEPENDENT_PAIR_DISAGREEMENT)
    return (ratios > _MIN_INDEPENDENT_DISAGREEMENT) & ~is_constructed_pair


def detect_chance_duplicates(
    set_codes: np.ndarray, field_codes: list[np.ndarray], n_id_fields: int, has_mixed_labels: bool
) -> np.ndarray:
    """Return, per set, whether independent samples would also be duplicates there.

    ``set_codes`` and each array of ``field_codes`` have one code per row, and the first
    ``n_id_fields`` arrays are of id fields. ``has_mixed_labels`` is whether any set has more than
    one label.
    """
    set_sizes = np.bincount(set_codes)
    if not field_codes or is_determined_by_id(
        len(set_sizes), field_codes, n_id_fields, has_mixed_labels
    ):
        return np.ones(len(set_sizes), bool)
    return (estimate_collision_counts(set_codes, field_codes) >= 1) | detect_frequent_sets(
        set_sizes
    )


def is_determined_by_id(
    n_sets: int, field_codes: list[np.ndarray], n_id_fields: int, has_mixed_labels: bool
) -> bool:
    """Return whether the features are an entity's id and attributes, and so recur with the entity.

    The field with the highest entropy must be an id that determines the others. A replicated
    sample's own id does that too, so one of two more conditions must hold: duplicates can differ
    in label, or the other fields have too little entropy to identify a sample.
    """
    value_counts = [np.bincount(codes) for codes in field_codes]
    entropies = np.array([entropy(counts) for counts in value_counts])
    *other_fields, top_field = entropies.argsort(kind="stable")
    n_ids = np.count_nonzero(value_counts[top_field])
    if top_field >= n_id_fields or n_sets > _MAX_SETS_PER_ID * n_ids:
        return False
    return has_mixed_labels or bool(entropies[other_fields].sum() < entropies[top_field])


def estimate_collision_counts(set_codes: np.ndarray, field_codes: list[np.ndarray]) -> np.ndarray:
    """Return, per set, the expected count of other rows with its values, for independent fields.

    The value frequencies exclude the set's own rows.
    """
    set_sizes = np.bincount(set_codes)
    representative_rows = np.empty(len(set_sizes), np.int64)
    representative_rows[set_codes] = np.arange(len(set_codes))
    n_other_rows = np.maximum(len(set_codes) - set_sizes, 1)
    expected_counts = n_other_rows.astype(float)
    for codes in field_codes:
        value_counts = np.bincount(codes)[codes[representative_rows]]
        expected_counts *= (value_counts - set_sizes) / n_other_rows
    return expected_counts


def detect_frequent_sets(set_sizes: np.ndarray) -> np.ndarray:
    """Return, per set, whether it has too many rows to be the replicas of one sample."""
    return set_sizes >= max(_FREQUENT_SET_FRACTION * set_sizes.sum(), _FREQUENT_SET_SIZE)


def has_noisy_replicas(
    set_codes: np.ndarray, exact_keys: np.ndarray, label_codes: np.ndarray, is_chance: np.ndarray
) -> bool:
    """Return whether rows that differ only in numeric features almost never differ in label.

    ``set_codes`` ignores the numeric features, and ``exact_keys`` includes them. Exact duplicates
    are not counted, nor are the sets for which ``is_chance`` is true.
    """
    rows = np.flatnonzero(~pd.Index(exact_keys).duplicated() & ~is_chance[set_codes])
    rows = rows[np.argsort(set_codes[rows], kind="stable")]
    is_pair = set_codes[rows[1:]] == set_codes[rows[:-1]]
    labels = label_codes[rows[1:][is_pair]]
    previous_labels = label_codes[rows[:-1][is_pair]]

    n_disagreements = (labels != previous_labels).sum()
    label_frequencies = np.bincount(label_codes) / len(label_codes)
    n_expected = (1 - label_frequencies[labels]).sum()
    return bool(
        n_expected >= _MIN_EXPECTED_DISAGREEMENTS
        and n_disagreements < _MAX_REPLICA_DISAGREEMENT * n_expected
    )


def normalize_replica_weights(
    weights: np.ndarray, replica_counts: np.ndarray, label_codes: np.ndarray
) -> np.ndarray:
    """Divide each weight by its replica count, since replicas add no information.

    Each label keeps its total weight, so oversampling a class still changes the base rate.
    """
    divided = weights / replica_counts
    original_totals = np.bincount(label_codes, weights)
    divided_totals = np.bincount(label_codes, divided)
    return divided * (original_totals / np.maximum(divided_totals, 1e-300))[label_codes]
