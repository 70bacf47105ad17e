"""Aggregation of the target statistics of ids and feature crosses, one chunk at a time."""

from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from skctr._data.factorization import FactorizedData
from skctr._data.fields.base import MultiValuedIds
from skctr._data.multi_valued import merge_repeated_ids
from skctr._data.schema import Schema
from skctr._data.splits.folds import VALIDATION_FOLD, Split
from skctr._features.partial_aggregate import PartialAggregate
from skctr._features.target_encoder import TargetEncoder
from skctr._features.vocabulary import VocabularyLimits
from skctr._hashing import compact_codes, make_salts
from skctr._parallel import map_in_parallel

MAX_CROSS_STATISTICS = 2**20  # keys times columns, in each cross
_MAX_DENSE_CELLS_PER_ENTRY = 8

type Aggregates = dict[int, PartialAggregate]  # by namespace


class Aggregator:
    """Holds a partial aggregate per namespace and per cross, whose size is bounded.

    The validation rows are the last fold. Without a ``target_encoder``, only weights are summed.
    ``is_countable`` marks, by row index, the rows that count toward ``min_frequency``.
    """

    def __init__(
        self,
        schema: Schema,
        target_encoder: TargetEncoder | None,
        limits: VocabularyLimits,
        n_folds: int,
        is_countable: np.ndarray | None = None,
    ) -> None:
        self.is_countable = is_countable
        self.schema, self.target_encoder, self.limits = schema, target_encoder, limits
        self.uses_folds = target_encoder is not None and target_encoder.time_decay is None
        n_columns = target_encoder.n_columns if target_encoder else 1
        self.shape = n_folds + 1 if self.uses_folds else 2, n_columns
        n_priors = len(target_encoder.priors) if target_encoder else 1
        self.max_cross_keys = MAX_CROSS_STATISTICS // n_priors
        self.ids: Aggregates = {}
        self.crosses: Aggregates = {}
        self.histories: Aggregates = {}  # of the entries, by history field

    def add(self, split: Split, statistics: sparse.csr_array) -> None:
        data, encoder, max_cross_keys = split.data, self.target_encoder, self.max_cross_keys
        columns, values = (
            encoder.compute_entries(data, statistics) if encoder else (0, data.weights[:, None])
        )
        folds = split.folds % self.shape[0] if self.uses_folds else split.folds == VALIDATION_FOLD
        cells = folds[:, None] * np.int64(self.shape[1]) + columns
        n_cells = np.prod(self.shape, dtype=np.int64)

        def sum_by_key(
            keys: np.ndarray, codes: np.ndarray, rows: np.ndarray | slice, strings: pa.Array | None
        ) -> PartialAggregate:
            indices = codes[:, None] * n_cells + cells[rows]
            sums = _sum_by_index(indices.ravel(), values[rows].ravel(), len(keys) * int(n_cells))
            return PartialAggregate(keys, sums.reshape(-1, *self.shape), strings)

        id_sets, namespaces = get_id_sets(self.schema, data), self.schema.namespaces.tolist()

        def aggregate_field(field: int) -> PartialAggregate:
            strings, keys = data.uniques[field]
            aggregate = sum_by_key(keys, data.codes[field], slice(None), strings)
            if entries := id_sets.get(field):
                aggregate.counts += sum_by_key(
                    keys, entries.values, entries.row_indices, None
                ).counts
            if self.limits.min_frequencies[namespaces[field]] > 1:
                aggregate.row_counts = self._count_rows(data, field, entries)
            return aggregate

        def aggregate_cross(cross: int) -> PartialAggregate:
            assert encoder is not None
            codes, keys = pd.factorize(encoder.hash_cross(data, cross))
            return sum_by_key(keys, codes, slice(None), None).keep_most_frequent(max_cross_keys)

        fields = map_in_parallel(aggregate_field, range(len(namespaces)), len(data))
        for field, aggregate in enumerate(fields):
            if self.schema.missing_value_namespaces[field] != namespaces[field]:
                self.merge({field: aggregate.take(np.arange(1))}, {}, {})
                aggregate = aggregate.take(np.arange(1, len(aggregate.keys)))
            if field in self.schema.histories:
                self.merge({}, {}, {field: aggregate})
            else:
                self.merge({namespaces[field]: aggregate}, {}, {})
        crosses = range(len(encoder.crosses) if encoder else 0)
        for cross, aggregate in enumerate(map_in_parallel(aggregate_cross, crosses, len(data))):
            self.merge({}, {cross: aggregate}, {})

    def merge(self, ids: Aggregates, crosses: Aggregates, histories: Aggregates) -> None:
        _merge_into(self.ids, ids, 2 * self.limits.max_categories)
        _merge_into(self.crosses, crosses, self.max_cross_keys)
        _merge_into(self.histories, histories, 2 * self.limits.max_categories)

    def count_occurrences(self) -> Aggregates:
        """Return aggregates whose totals include history entries, to select the vocabulary by."""
        aggregates = dict(self.ids)
        for field, entries in self.histories.items():
            namespace = self.schema.histories[field]
            aggregates[namespace] = aggregates[namespace].sum_cells().merge(entries.sum_cells())
        return aggregates

    def _count_rows(
        self, data: FactorizedData, field: int, id_set: MultiValuedIds | None
    ) -> np.ndarray:
        """Count the rows that hold each unique value, regardless of their weights."""
        is_counted = data.mask_first_fragments() & (data.weights > 0)
        if self.is_countable is not None:
            is_counted &= self.is_countable[data.row_indices]
        n_values = len(data.uniques[field].keys)
        counts = np.bincount(data.codes[field][is_counted], minlength=n_values)
        if id_set:
            counts += np.bincount(id_set.values[is_counted[id_set.row_indices]], minlength=n_values)
        return counts


def mask_rows_with_ids(data: FactorizedData, keys: np.ndarray) -> np.ndarray:
    """Mark the rows that hold any of the ids whose unique hashes are ``keys``."""
    index, has_id = pd.Index(keys), np.zeros(len(data), bool)
    for field, uniques in enumerate(data.uniques):
        is_listed = index.get_indexer(pd.Index(uniques.keys)) >= 0
        has_id |= is_listed[data.codes[field]]
        if entries := data.multi_ids.get(field):
            has_id[entries.row_indices[is_listed[entries.values]]] = True
    return has_id


def get_id_sets(schema: Schema, data: FactorizedData) -> dict[int, MultiValuedIds]:
    """Return the multi-valued ids without repeats: a row adds its label to each id only once.

    That also holds across the histories of one column, which share their target statistics.
    """
    id_sets = {
        field: merge_repeated_ids(entries) if schema.id_fields[field].is_ordered else entries
        for field, entries in data.multi_ids.items()
    }

    def hash_entries(field: int) -> np.ndarray:
        rows, codes, _ = id_sets[field]
        return data.uniques[field].keys[codes] + make_salts(rows)

    for first, second in combinations(sorted(schema.histories.keys() & id_sets.keys()), 2):
        if schema.histories[first] == schema.histories[second]:
            is_new = ~np.isin(hash_entries(second), hash_entries(first))
            id_sets[second] = MultiValuedIds(*(array[is_new] for array in id_sets[second]))
    return id_sets


def _sum_by_index(indices: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Sum in ``float64`` and return ``float32``. Mostly empty sums are not held in both types."""
    if size <= _MAX_DENSE_CELLS_PER_ENTRY * len(indices) or size * len(indices) >= 2**62:
        return np.bincount(indices, values, size).astype(np.float32)
    sums, codes = np.zeros(size, np.float32), compact_codes(indices)[0]
    sums[indices] = np.bincount(codes, values).astype(np.float32)[codes]
    return sums


def _merge_into(totals: Aggregates, additions: Aggregates, max_keys: int) -> None:
    for namespace, aggregate in additions.items():
        if namespace in totals:
            aggregate = totals[namespace].merge(aggregate).keep_most_frequent(max_keys)
        totals[namespace] = aggregate
