"""Vectorized sampling of distinct items from the events before each request."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from skctr._data.multi_valued import expand_ranges

_MAX_PROPOSALS = 2**18  # at once, unless a single request needs more
_GROWTH_FACTOR = 3  # of a request's proposals, from one round to the next


class Requests(NamedTuple):
    owners: np.ndarray  # whose items are excluded
    n_earlier: np.ndarray  # the number of events before each request
    n_samples: np.ndarray


class ItemSampler:
    """Rejection sampling without replacement.

    ``items`` and ``owners`` are the codes of the events, in the order of time. Items are numbered
    by first occurrence, so those that exist after any number of events are a range from 0. A pair
    of a request or an owner with an item has the key ``index * n_items + item``.
    """

    def __init__(
        self, items: np.ndarray, owners: np.ndarray, by_popularity: bool, rng: np.random.Generator
    ) -> None:
        self._items, self._by_popularity, self._rng = items, by_popularity, rng
        self._n_existing = np.append(0, np.maximum.accumulate(items) + 1)  # by number of events
        self._n_items = int(self._n_existing[-1])
        self._excluded_keys = pd.Index(pd.unique(owners * self._n_items + items))
        self._events_by_item = np.sort(items * len(items) + np.arange(len(items)))

    def sample(self, requests: Requests) -> tuple[np.ndarray, np.ndarray]:
        """Return the request and the item of each sample, sorted by request."""
        indices = np.arange(len(requests.owners))
        keys = np.sort(self._extend_samples(requests, indices, indices[:0], 1))
        return np.divmod(keys, self._n_items)

    def find_latest_events(self, items: np.ndarray, n_earlier: np.ndarray) -> np.ndarray:
        """Return each item's last event among the first ``n_earlier``."""
        return self._events_by_item[self._find_positions(items, n_earlier) - 1] % len(self._items)

    def _find_positions(self, items: np.ndarray, events: np.ndarray | int) -> np.ndarray:
        return self._events_by_item.searchsorted(items * len(self._items) + events)

    def _extend_samples(
        self, requests: Requests, indices: np.ndarray, keys: np.ndarray, factor: int
    ) -> np.ndarray:
        """Complete the ``keys`` of the requests ``indices``, with ``factor`` proposals per sample.

        A request that needs as many proposals as there are items gets every item, in random order.
        That bounds its cost, however much of the probability is excluded.
        """
        n_existing = self._n_existing[requests.n_earlier[indices]]
        n_proposals = np.minimum(requests.n_samples[indices] * factor, n_existing)
        if n_proposals.sum() > _MAX_PROPOSALS and len(indices) > 1:
            middle = len(indices) // 2
            split = keys.searchsorted(indices[middle] * self._n_items)  # sorted by request
            halves = (indices[:middle], keys[:split]), (indices[middle:], keys[split:])
            return np.concatenate(
                [self._extend_samples(requests, *half, factor) for half in halves]
            )

        is_exhaustive = n_proposals == n_existing
        drawn = indices.repeat(n_proposals * ~is_exhaustive)
        positions, items = self._shuffle_items(requests.n_earlier[indices[is_exhaustive]])
        proposed = np.append(drawn, indices[is_exhaustive][positions])
        items = np.append(self._draw_items(requests.n_earlier[drawn]), items)
        owner_keys = requests.owners[proposed] * self._n_items + items
        is_allowed = self._excluded_keys.get_indexer(pd.Index(owner_keys)) < 0

        # Each request keeps its first distinct proposals.
        keys = pd.unique(np.append(keys, (proposed * self._n_items + items)[is_allowed]))
        keys = keys[(keys // self._n_items).argsort(kind="stable")]
        positions = indices.searchsorted(keys // self._n_items)
        counts, limits = np.bincount(positions, minlength=len(indices)), requests.n_samples[indices]
        is_kept = np.arange(len(keys)) < (counts.cumsum() - counts + limits)[positions]
        is_pending = (counts < limits) & ~is_exhaustive
        if not is_pending.any():
            return keys[is_kept]
        rest = self._extend_samples(
            requests, indices[is_pending], keys[is_pending[positions]], factor * _GROWTH_FACTOR
        )
        return np.append(keys[is_kept & ~is_pending[positions]], rest)

    def _draw_items(self, n_earlier: np.ndarray) -> np.ndarray:
        if self._by_popularity:
            return self._items[self._rng.integers(n_earlier)]
        return self._rng.integers(self._n_existing[n_earlier])

    def _shuffle_items(self, n_earlier: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each index of ``n_earlier`` with each of its items, in the order of sampling.

        Sorting exponential variates with the weights as rates is sampling without replacement.
        """
        indices, items = expand_ranges(np.zeros_like(n_earlier), self._n_existing[n_earlier])
        variates = self._rng.exponential(size=len(items))
        if self._by_popularity:
            item_starts = self._find_positions(items, 0)
            variates /= self._find_positions(items, n_earlier[indices]) - item_starts
        order = variates.argsort()
        return indices[order], items[order]
