"""A hash index from 64-bit keys to the rows of an embedding or statistics table."""

import numpy as np
import pandas as pd

from skctr._features.dynamic_array import DynamicArray
from skctr._features.partial_aggregate import PartialAggregate

_MIN_RECENT_KEYS = 2**14


class KeyIndex:
    """Indexes the keys of several namespaces, which are id fields or feature crosses.

    Index ``i`` is the out-of-vocabulary (OOV) entry of namespace ``i``. New keys are appended, so
    an index never changes. ``sizes`` counts each namespace's keys, without its OOV entry. In a
    subset, they are the counts of the full index.
    """

    def __init__(
        self,
        keys: np.ndarray,
        namespaces: np.ndarray | None = None,
        sizes: np.ndarray | None = None,
    ) -> None:
        namespaces = np.arange(len(keys), dtype=np.int16) if namespaces is None else namespaces
        self._keys = DynamicArray(keys)
        self._namespaces = DynamicArray(namespaces)
        self.sizes = np.bincount(namespaces) - 1 if sizes is None else sizes
        self._hash_tables: list[pd.Index] = []  # of most keys, then of those appended since

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def keys(self) -> np.ndarray:
        return self._keys.array

    @property
    def namespaces(self) -> np.ndarray:
        return self._namespaces.array

    def get_indices(self, keys: np.ndarray, oov_index: np.ndarray | int) -> np.ndarray:
        """Return the index of each key, or ``oov_index`` for an unknown one."""
        main, *recent = self._hash_tables or self.build_hash_tables()
        indices = _look_up_keys(main, keys.ravel())
        if recent and len(misses := np.flatnonzero(indices < 0)):
            recent_indices = _look_up_keys(recent[0], keys.ravel()[misses])
            indices[misses] = np.where(recent_indices < 0, -1, recent_indices + len(main))
        indices = indices.reshape(keys.shape)
        return np.where(indices < 0, oov_index, indices).astype(np.int32)

    def build_hash_tables(self) -> list[pd.Index]:
        """Call this before concurrent lookups, each of which would otherwise build its own."""
        self._hash_tables = self._hash_tables or [_build_hash_table(self.keys)]
        return self._hash_tables

    def mask_new_keys(self, aggregate: PartialAggregate) -> np.ndarray:
        return (self.get_indices(aggregate.keys, -1) < 0) & (aggregate.totals > 0)

    def select_most_frequent(
        self, aggregate: PartialAggregate, is_candidate: np.ndarray, namespace: int, max_keys: int
    ) -> np.ndarray:
        """Return the candidates' indices in ``aggregate``, by frequency, as far as they fit."""
        order = aggregate.rank_by_frequency()
        return order[is_candidate[order]][: max(0, max_keys - self.sizes[namespace])]

    def with_keys(self, new_keys: dict[int, np.ndarray]) -> KeyIndex:
        """Return a copy that also holds ``new_keys``, which are given by namespace."""
        counts = [len(keys) for keys in new_keys.values()]
        namespaces = np.array(list(new_keys), np.int16).repeat(counts)
        return KeyIndex(
            np.concatenate([self.keys, *new_keys.values()]),
            np.append(self.namespaces, namespaces),
            self.sizes + np.bincount(namespaces, minlength=len(self.sizes)),
        )

    def subset(self, indices: np.ndarray) -> KeyIndex:
        """``indices`` must begin with the OOV entries."""
        return KeyIndex(self.keys[indices], self.namespaces[indices], self.sizes)

    def append(self, keys: np.ndarray, namespaces: np.ndarray) -> None:
        """Add keys in place. Only recent keys are rehashed, until a full rehash is amortized."""
        if not len(keys):
            return
        self._keys.extend(keys)
        self._namespaces.extend(namespaces)
        self.sizes = self.sizes + np.bincount(namespaces, minlength=len(self.sizes))
        n_main = len(self._hash_tables[0]) if self._hash_tables else 0
        if len(self) - n_main < min(n_main, _MIN_RECENT_KEYS + 16 * n_main**0.5):
            self._hash_tables = [self._hash_tables[0], _build_hash_table(self.keys[n_main:])]
        else:
            self._hash_tables = []


def _look_up_keys(index: pd.Index, keys: np.ndarray) -> np.ndarray:
    """pandas' private engine skips checks that would add a tenth to the prediction of one row."""
    if hasattr(index, "_engine") and keys.dtype == index.dtype:
        return index._engine.get_indexer(keys)
    return index.get_indexer(pd.Index(keys, copy=False))


def _build_hash_table(keys: np.ndarray) -> pd.Index:
    index = pd.Index(keys, copy=False)
    index.get_indexer(index[:1])  # pandas builds the table on first use, which is not thread-safe
    return index
