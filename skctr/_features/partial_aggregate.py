"""Mergeable per-key sums of target statistics."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from skctr._data.columns import concat_columns


@dataclass
class PartialAggregate:
    """The target statistics of one field or feature cross, summed over a subset of the rows."""

    keys: np.ndarray  # (n_keys,) uint64 hashes
    counts: np.ndarray  # (n_keys, n_folds, n_statistics) float32
    strings: pa.Array | None = None  # the values that the keys were hashed from
    row_counts: np.ndarray | None = None  # unweighted, and only tracked for min_frequency

    @cached_property
    def totals(self) -> np.ndarray:
        """``(n_keys,)`` sums over all folds and statistics."""
        n_keys, n_folds, n_statistics = self.counts.shape
        return np.einsum("kc->k", self.counts.reshape(n_keys, n_folds * n_statistics))

    def __getstate__(self) -> tuple[Any, ...]:
        """Pickle the mostly zero ``counts`` in sparse form, to reduce traffic between ranks."""
        nonzero_indices = np.flatnonzero(self.counts.ravel() > 0)
        return (
            self.keys,
            self.strings,
            self.row_counts,
            self.counts.shape,
            nonzero_indices,
            self.counts.take(nonzero_indices),
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.keys, self.strings, self.row_counts, shape, nonzero_indices, values = state
        self.counts = np.zeros(shape, np.float32)
        self.counts.put(nonzero_indices, values)

    def rank_by_frequency(self) -> np.ndarray:
        """Return key indices by descending total. Ties are broken by key, not by row order."""
        # Non-negative floats sort like their bit patterns.
        total_bits = self.totals.view(np.uint32).astype(np.uint64)
        sort_keys = (total_bits << np.uint64(32)) | (self.keys >> np.uint64(32))
        return np.argsort(~sort_keys)

    def take(self, indices: np.ndarray) -> PartialAggregate:
        return PartialAggregate(
            self.keys[indices],
            self.counts.take(indices, axis=0),
            None if self.strings is None else self.strings.take(indices),
            None if self.row_counts is None else self.row_counts[indices],
        )

    def sum_cells(self) -> PartialAggregate:
        """Return a copy with one fold and one statistic, which holds ``totals``."""
        row_counts = None if self.row_counts is None else self.row_counts.copy()
        counts = self.totals[:, None, None].copy()
        return PartialAggregate(self.keys, counts, self.strings, row_counts)

    def keep_most_frequent(self, max_keys: int) -> PartialAggregate:
        if len(self.keys) <= max_keys:
            return self
        return self.take(self.rank_by_frequency()[:max_keys])

    def merge(self, other: PartialAggregate) -> PartialAggregate:
        """Return the sum of both aggregates. ``self`` is modified and must not be reused."""
        matches = pd.Index(self.keys).get_indexer(pd.Index(other.keys))
        other_indices = np.flatnonzero(matches >= 0)
        self_indices = matches[other_indices]
        sums = self.counts.take(self_indices, axis=0) + other.counts.take(other_indices, axis=0)
        self.counts[self_indices] = sums
        unmatched = other.take(np.flatnonzero(matches < 0))
        row_counts = None
        if self.row_counts is not None and other.row_counts is not None:
            self.row_counts[self_indices] += other.row_counts[other_indices]
            row_counts = np.append(self.row_counts, other.row_counts[matches < 0])
        return PartialAggregate(
            np.concatenate([self.keys, unmatched.keys]),
            np.concatenate([self.counts, unmatched.counts]),
            None if self.strings is None else concat_columns([self.strings, unmatched.strings]),
            row_counts,
        )
