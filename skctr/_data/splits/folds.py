"""Assignment of rows to folds and to the validation set, keeping dependent rows together.

Each row gets a *position* in [0, 1). The interval starts with the validation fraction, and the
remainder is divided equally among the folds.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from skctr._data.factorization import FactorizedData
from skctr._data.schema import Schema
from skctr._data.splits import duplicates
from skctr._data.splits.groups import GroupIndex
from skctr._data.splits.holdout import Holdout, is_small_sample
from skctr._data.splits.requests import Requests
from skctr._data.splits.row_hasher import RowHasher
from skctr._hashing import factorize_keys, mix_bits

VALIDATION_FOLD = -1
GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples modulo 1 are a low-discrepancy sequence
_MIN_FOLDS = 10
_MAX_FOLDS = 30
_MAX_FOLD_STATISTICS = 60_000_000  # bounds the memory of the per-fold target statistics
_MAX_ENCODED_LABELS = 8


class Split(NamedTuple):
    """Rows and their folds. A row with a frequency weight may have one fragment per fold."""

    data: FactorizedData  # a weight of 1 is one sample
    folds: np.ndarray
    duplicate_keys: np.ndarray  # equal for the replicas of one sample
    request_keys: np.ndarray | None = None  # equal within a request, or within a user's group

    @classmethod
    def without_folds(cls, data: FactorizedData) -> Split:
        """Put all rows in fold 0, for a fit without target encoding or validation."""
        return cls(data, np.zeros(len(data), np.int8), data.row_indices)

    @property
    def train_indices(self) -> np.ndarray:
        return np.flatnonzero(self.folds != VALIDATION_FOLD)

    @property
    def validation_indices(self) -> np.ndarray:
        return np.flatnonzero(self.folds == VALIDATION_FOLD)


class _Assignment(NamedTuple):
    """The fold and weight of each output row, and the index of its input row."""

    rows: np.ndarray
    folds: np.ndarray
    weights: np.ndarray
    is_fragment: np.ndarray


class Splitter:
    """Classify the duplicates in ``sample``, and then assign any rows of that dataset to folds.

    ``unit`` is the weight of one sample, if an earlier fit has set it. Integer weights are read as
    frequency weights only if ``can_count`` is true. The rows of each of ``requests`` share a fold.
    """

    def __init__(
        self,
        sample: FactorizedData,
        label_codes: np.ndarray,
        schema: Schema,
        rng: np.random.Generator,
        unit: float | None = None,
        can_count: bool = True,
        requests: Requests | None = None,
    ) -> None:
        self.requests = requests
        self.row_hasher = _select_row_hasher(sample, label_codes, schema)
        self._salt = rng.integers(2**63)
        self._group_index = None if sample.groups is None else GroupIndex(sample, self._salt)
        self._has_frequency_weights = can_count and duplicates.are_frequency_weights(sample.weights)

        set_codes, self._set_keys = factorize_keys(self._compute_keys(sample))
        self._set_codes, self._sample_rows = set_codes.astype(np.int32), sample.row_indices
        cell_sets, cell_labels, cell_counts = self._count_cells(sample, set_codes, label_codes)
        self._replication_factors = duplicates.find_replication_factors(cell_labels, cell_counts)
        cell_counts //= self._replication_factors[cell_labels]
        is_independent = self._classify_sets(sample, set_codes, cell_sets, cell_labels, cell_counts)
        self._set_positions = self._position_sets(cell_sets, cell_labels, is_independent)
        self._has_replicas = bool((np.bincount(set_codes)[~is_independent] > 1).any())

        # Independent sets are distributed across folds in units of `replica_count` rows.
        replica_count = duplicates.estimate_replica_count(
            cell_labels, cell_counts, is_single_sample=~is_independent[cell_sets]
        )
        self._replication_factors *= replica_count
        set_sizes = np.bincount(cell_sets, np.maximum(cell_counts // replica_count, 1))
        self.n_samples = int(np.where(is_independent, set_sizes, 1).sum())
        n_labels = int(label_codes.max()) + 1
        self.n_folds = _select_n_folds(self.n_samples, len(schema.id_fields), n_labels)
        # Replicas and importance weights must not inflate the counts of ids.
        self.sample_unit = unit or float(sample.weights.sum() / self.n_samples)
        label_counts = np.bincount(label_codes, sample.weights) / self.sample_unit
        n_events = label_counts.sum() - label_counts.max()
        self.is_small_sample = is_small_sample(self.n_samples, n_events)

    def split(
        self,
        data: FactorizedData,
        label_codes: np.ndarray,
        holdout: Holdout,
        rng: np.random.Generator,
    ) -> Split:
        """Assign rows to folds, dropping rows of weight 0 and fragmenting aggregated rows."""
        keys, positions = self._locate_sets(data)
        is_independent = np.isnan(positions)
        weights = data.weights
        first_rows, sample_counts = self._identify_samples(
            weights, label_codes, keys, is_independent
        )
        if self._has_replicas:
            weights = _reweight_replicas(weights, label_codes, keys, is_independent)

        keys[is_independent] = rng.integers(2**64, size=is_independent.sum(), dtype=np.uint64)
        positions[is_independent] = _compute_stratified_positions(
            label_codes[is_independent], keys[is_independent]
        )
        keys, positions = keys[first_rows], positions[first_rows]
        request_keys = keys.copy()
        if self.requests is not None:
            request_rows, identified_keys = self.requests.identify(data)
            request_keys[request_rows] = mix_bits(identified_keys + np.uint64(self._salt))
            positions[request_rows] = request_keys[request_rows] / 2.0**64
            sample_counts[request_rows] = 1
        if (block_positions := self._get_block_positions(data, holdout)) is not None:
            positions, sample_counts = block_positions, np.ones_like(sample_counts)
        rows, folds, weights, is_fragment = _assign_folds(
            positions, weights, sample_counts, holdout, self.n_folds, rng
        )

        data = replace(data.take(rows), weights=weights / self.sample_unit)
        data = self._mask_row_ids(data, is_fragment)
        if holdout.after_time < np.inf:
            _, last_times = self.get_time_span(data)
            folds[last_times > holdout.after_time] = VALIDATION_FOLD
        offsets = folds.astype(np.uint64)  # distinguishes the fragments of a row
        split = Split(data, folds.astype(np.int8), mix_bits(keys[rows] + offsets))
        if self.requests is None:
            return split._replace(request_keys=data.groups)
        return split._replace(request_keys=mix_bits(request_keys[rows] + offsets))

    def get_time_span(self, data: FactorizedData) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and last time of each row's group, or without groups its time twice."""
        if self._group_index is None:
            return data.times, data.times
        return self._group_index.get_time_span(data)

    def _compute_keys(self, data: FactorizedData) -> np.ndarray:
        return mix_bits(self.row_hasher(data) + np.uint64(self._salt))

    def _count_cells(
        self, sample: FactorizedData, set_codes: np.ndarray, label_codes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the set code, the label code and the count of each cell."""
        n_labels = label_codes.max() + 1
        cell_codes, cell_keys = factorize_keys(set_codes * n_labels + label_codes)
        cell_sets, cell_labels = np.divmod(cell_keys, n_labels)
        weights = sample.weights if self._has_frequency_weights else None
        return cell_sets, cell_labels, np.bincount(cell_codes, weights).astype(int)

    def _classify_sets(
        self,
        sample: FactorizedData,
        set_codes: np.ndarray,
        cell_sets: np.ndarray,
        cell_labels: np.ndarray,
        cell_counts: np.ndarray,
    ) -> np.ndarray:
        """Return, per duplicate set, whether its rows are independent samples."""
        set_sizes = np.bincount(cell_sets, cell_counts)
        ratios = duplicates.compute_disagreement_ratios(cell_sets, cell_labels, cell_counts)
        is_independent = duplicates.detect_independent_duplicates(ratios, set_sizes)
        is_undecided = ~is_independent & (set_sizes > 1)
        if is_undecided.any():
            is_independent |= is_undecided & duplicates.detect_chance_duplicates(
                set_codes,
                self.row_hasher.factorize_fields(sample),
                len(self.row_hasher.id_fields),
                has_mixed_labels=len(cell_sets) > len(set_sizes),
            )
        return is_independent

    def _position_sets(
        self, cell_sets: np.ndarray, cell_labels: np.ndarray, is_independent: np.ndarray
    ) -> np.ndarray:
        """Return the position of each set, stratified by label, or NaN if it is independent."""
        set_labels = np.zeros(len(self._set_keys), int)
        set_labels[cell_sets] = cell_labels
        positions = _compute_stratified_positions(set_labels, self._set_keys)
        return np.where(is_independent, np.nan, positions)

    def _locate_sets(self, data: FactorizedData) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's key, and the position of its set or, if that is unseen, of its key."""
        if data.row_indices is self._sample_rows:
            return self._set_keys[self._set_codes], self._set_positions[self._set_codes]
        keys, n_sets = self._compute_keys(data), len(self._set_keys)
        codes = factorize_keys(np.append(self._set_keys, keys))[0][n_sets:]
        set_positions = self._set_positions.take(codes, mode="clip")
        return keys, np.where(codes < n_sets, set_positions, keys / 2.0**64)

    def _get_block_positions(self, data: FactorizedData, holdout: Holdout) -> np.ndarray | None:
        """Return the position of each row's group or time block, or None if there are neither."""
        if self._group_index is not None:
            return self._group_index.get_positions(data)
        if holdout.time_blocks is None:
            return None
        blocks = holdout.time_blocks.searchsorted(np.nan_to_num(data.times, nan=-np.inf), "right")
        return (self._salt / 2**63 + blocks * GOLDEN_RATIO) % 1

    def _identify_samples(
        self,
        weights: np.ndarray,
        label_codes: np.ndarray,
        keys: np.ndarray,
        is_independent: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return, per row, the first row of its sample and the number of samples it aggregates.

        An independent cell is divided into samples of as many consecutive rows as its label's
        replication factor, and its last sample includes the remainder. Any other row is returned
        as its own first row, since the replicas in a set already share a key.
        """
        counts = weights.astype(int) if self._has_frequency_weights else np.ones(len(weights), int)
        factors = self._replication_factors.take(label_codes, mode="clip")
        first_rows = np.arange(len(weights))
        rows = np.flatnonzero(is_independent & (factors > 1))
        if len(rows):
            cell_keys = keys[rows] + label_codes[rows].astype(np.uint64)
            counts_by_cell = pd.Series(counts[rows]).groupby(cell_keys, sort=False)
            offsets = counts_by_cell.cumsum() - counts[rows]
            n_cell_samples = np.maximum(counts_by_cell.transform("sum") // factors[rows], 1)
            sample_indices = np.minimum(offsets // factors[rows], n_cell_samples - 1)
            rows_by_sample = pd.Series(rows).groupby([cell_keys, sample_indices], sort=False)
            first_rows[rows] = rows_by_sample.transform("first")
        return first_rows, np.where(is_independent, counts // factors, 1)

    def _mask_row_ids(self, data: FactorizedData, is_fragment: np.ndarray) -> FactorizedData:
        """Set the row ids of fragments to missing, since they would leak the label across folds."""
        if not (self.row_hasher.row_id_fields and is_fragment.any()):
            return data
        codes = data.codes.copy()
        codes[np.ix_(np.array(self.row_hasher.row_id_fields), np.flatnonzero(is_fragment))] = 0
        return replace(data, codes=codes)


def _select_row_hasher(
    sample: FactorizedData, label_codes: np.ndarray, schema: Schema
) -> RowHasher:
    """Return the hasher that defines duplicates.

    It ignores numeric features if replicas differ in them, as after oversampling with noise.
    """
    exact_hasher = RowHasher.without_row_ids(sample, schema)
    id_hasher = exact_hasher.drop_numeric_fields(schema)
    if id_hasher == exact_hasher or not id_hasher.id_fields:
        return exact_hasher
    set_codes, set_keys = factorize_keys(id_hasher(sample))
    if len(set_keys) == len(sample):
        return exact_hasher
    is_chance = duplicates.detect_chance_duplicates(
        set_codes,
        id_hasher.factorize_fields(sample),
        len(id_hasher.id_fields),
        has_mixed_labels=False,
    )
    if duplicates.has_noisy_replicas(set_codes, exact_hasher(sample), label_codes, is_chance):
        return id_hasher
    return exact_hasher


def _select_n_folds(n_samples: int, n_id_fields: int, n_labels: int) -> int:
    """Return as many folds as memory allows, since a row is encoded from all folds but its own."""
    n_statistics = n_samples * max(1, n_id_fields) * min(n_labels, _MAX_ENCODED_LABELS) // 2
    return int(np.clip(_MAX_FOLD_STATISTICS // max(1, n_statistics), _MIN_FOLDS, _MAX_FOLDS))


def _reweight_replicas(
    weights: np.ndarray, label_codes: np.ndarray, keys: np.ndarray, is_independent: np.ndarray
) -> np.ndarray:
    """Return weights with which the replicas of a sample count as one row."""
    rows = np.flatnonzero(~is_independent & (weights > 0))
    cell_codes, _ = factorize_keys(keys[rows] + label_codes[rows].astype(np.uint64))
    replica_counts = np.bincount(cell_codes)[cell_codes]
    weights = weights.copy()
    weights[rows] = duplicates.normalize_replica_weights(
        weights[rows], replica_counts, label_codes[rows]
    )
    return weights


def _compute_stratified_positions(strata: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return positions that cover [0, 1) evenly within each stratum, in the order of ``keys``."""
    sort_keys = (strata.astype(np.uint64) << np.uint64(48)) | (keys >> np.uint64(16))
    positions = np.empty(len(keys))
    positions[np.argsort(sort_keys)] = (0.5 + np.arange(len(keys)) * GOLDEN_RATIO) % 1
    return positions


def _assign_folds(
    positions: np.ndarray,
    weights: np.ndarray,
    sample_counts: np.ndarray,
    holdout: Holdout,
    n_folds: int,
    rng: np.random.Generator,
) -> _Assignment:
    """Assign each row to the fold at its position, preserving the row order.

    A row that aggregates several samples is instead divided into one fragment per fold, with
    multinomial sample counts.
    """
    fold_edges = np.linspace(holdout.fraction, 1, n_folds + 1)  # validation is below the first
    whole_rows = np.flatnonzero((sample_counts <= 1) & (weights != 0))
    rotated_positions = (positions[whole_rows] + holdout.fold_offset) % 1
    whole_folds = fold_edges.searchsorted(rotated_positions, side="right") - 1

    aggregated_rows = np.flatnonzero(sample_counts > 1)
    # (n_aggregated_rows, 1 + n_folds), with the validation set in column 0
    fold_counts = rng.multinomial(sample_counts[aggregated_rows], np.diff(fold_edges, prepend=0))
    indices, columns = fold_counts.nonzero()
    fragment_rows = aggregated_rows[indices]
    sample_weights = weights[fragment_rows] / sample_counts[fragment_rows]
    fragment_weights = sample_weights * fold_counts[indices, columns]

    rows = np.concatenate([whole_rows, fragment_rows])
    order = rows.argsort(kind="stable")
    return _Assignment(
        rows=rows[order],
        folds=np.concatenate([whole_folds, columns - 1])[order],
        weights=np.concatenate([weights[whole_rows], fragment_weights])[order],
        is_fragment=order >= len(whole_rows),
    )
