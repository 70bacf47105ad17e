"""The known ids of every field, and the counts of those below ``min_frequency``."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from skctr._data.columns import STRING, concat_columns
from skctr._features.dynamic_array import DynamicArray
from skctr._features.key_index import KeyIndex
from skctr._features.partial_aggregate import PartialAggregate
from skctr._hashing import make_salts
from skctr._parallel import map_in_parallel

_MAX_COUNTER_SIZE = 2**24  # of its ids, and of its rows


class VocabularyLimits(NamedTuple):
    min_frequencies: list[int]  # by namespace: how many rows must hold an id
    max_categories: int


class RareIds(NamedTuple):
    """Ids below their minimum frequency, and how many rows have held each so far."""

    keys: np.ndarray = np.empty(0, np.uint64)
    row_counts: np.ndarray = np.empty(0, np.int64)


class RareIdCounter:
    """Counts the rows of rare ids across ``partial_fit`` calls.

    It also stores the rows that it has counted, so that an overlapping call does not count them
    again. Of ids and rows alike, it keeps only 32 bits of a hash. Entry 0 of both indices stands
    for every key that it has not counted.
    """

    def __init__(
        self,
        short_keys: np.ndarray | None = None,
        counts: np.ndarray | None = None,
        short_row_keys: np.ndarray | None = None,
    ) -> None:
        self.index, self.row_index = (
            _make_short_index(short_keys),
            _make_short_index(short_row_keys),
        )
        self.counts = DynamicArray(np.array([0] if counts is None else counts, np.uint32))

    def get_counts(self, keys: np.ndarray) -> np.ndarray:
        return self.counts.array[self.index.get_indices(_shorten_keys(keys), 0)]

    def mask_counted_rows(self, row_keys: np.ndarray) -> np.ndarray:
        return self.row_index.get_indices(_shorten_keys(row_keys), 0) > 0

    def record(self, rare_ids: RareIds, row_keys: np.ndarray) -> None:
        """``row_keys`` are of the rows that hold ``rare_ids``. If they do not fit, none counts."""
        new_row_keys = _find_new_keys(self.row_index, _shorten_keys(row_keys))
        if len(self.row_index) + len(new_row_keys) > _MAX_COUNTER_SIZE:
            return
        self.row_index.append(new_row_keys, np.zeros(len(new_row_keys), np.int16))
        keys = _shorten_keys(rare_ids.keys)
        new_keys = _find_new_keys(self.index, keys)[: _MAX_COUNTER_SIZE - len(self.index)]
        self.counts.extend(np.zeros(len(new_keys)))
        self.index.append(new_keys, np.zeros(len(new_keys), np.int16))
        self.counts.array[self.index.get_indices(keys, 0)] = rare_ids.row_counts
        self.counts.array[0] = 0


class Vocabulary(KeyIndex):
    """A key index that also stores each id's string. All ensemble members share one."""

    def __init__(
        self, index: KeyIndex, string_chunks: list[pa.Array], rare_id_counter: RareIdCounter
    ) -> None:
        super().__init__(index.keys, index.namespaces, index.sizes)
        self._string_chunks = string_chunks
        self.rare_id_counter = rare_id_counter

    @classmethod
    def make_empty(cls, n_fields: int) -> Vocabulary:
        index = KeyIndex(make_salts(np.arange(n_fields)))
        return cls(index, [_make_empty_strings(n_fields)], RareIdCounter())

    @property
    def strings(self) -> pa.Array:
        self._string_chunks = [concat_columns(self._string_chunks)]
        return self._string_chunks[0]

    def with_frequent_ids(
        self, aggregates: dict[int, PartialAggregate], limits: VocabularyLimits
    ) -> tuple[Vocabulary, RareIds]:
        """Return a copy with the new ids that meet ``limits``, and the ids that are too rare."""

        def select_ids(namespace: int) -> tuple[np.ndarray, pa.Array, RareIds]:
            aggregate, rare_ids = aggregates[namespace], RareIds()
            assert aggregate.strings is not None
            is_candidate = self.mask_new_keys(aggregate)
            if aggregate.row_counts is not None:
                row_counts = aggregate.row_counts + self.rare_id_counter.get_counts(aggregate.keys)
                is_rare = is_candidate & (row_counts < limits.min_frequencies[namespace])
                rare_ids = RareIds(aggregate.keys[is_rare], row_counts[is_rare])
                is_candidate &= ~is_rare
            selected = self.select_most_frequent(
                aggregate, is_candidate, namespace, limits.max_categories
            )
            return aggregate.keys[selected], aggregate.strings.take(selected), rare_ids

        namespaces = sorted(aggregates)
        max_keys = max((len(aggregate.keys) for aggregate in aggregates.values()), default=0)
        selections = list(map_in_parallel(select_ids, namespaces, max_keys))
        new_keys = {
            namespace: keys for namespace, (keys, _, _) in zip(namespaces, selections, strict=True)
        }
        new_strings = [strings for _, strings, _ in selections]
        rare_ids = [RareIds(), *(ids for _, _, ids in selections)]
        string_chunks = self._string_chunks + new_strings
        vocabulary = Vocabulary(self.with_keys(new_keys), string_chunks, self.rare_id_counter)
        return vocabulary, RareIds(*map(np.concatenate, zip(*rare_ids, strict=True)))

    def subset(self, indices: np.ndarray) -> Vocabulary:
        """The strings are not copied, as an update does not read them."""
        strings = _make_empty_strings(len(indices))
        return Vocabulary(super().subset(indices), [strings], self.rare_id_counter)

    def append_from(self, other: Vocabulary, start: int) -> None:
        """Add the ids of ``other`` from index ``start`` on, in place."""
        self.append(other.keys[start:], other.namespaces[start:])
        if len(other) > start:
            self._string_chunks.append(other.strings.take(np.arange(start, len(other))))


def _make_short_index(short_keys: np.ndarray | None) -> KeyIndex:
    short_keys = np.zeros(1, np.uint32) if short_keys is None else short_keys
    return KeyIndex(short_keys, np.zeros(len(short_keys), np.int16))


def _find_new_keys(index: KeyIndex, short_keys: np.ndarray) -> np.ndarray:
    """They are sorted, so that the saved order does not link an id to its row."""
    return np.unique(short_keys[index.get_indices(short_keys, 0) == 0])


def _shorten_keys(keys: np.ndarray) -> np.ndarray:
    return np.maximum(keys >> np.uint64(32), 1).astype(np.uint32)


def _make_empty_strings(size: int) -> pa.Array:
    return pa.nulls(size, STRING).fill_null("")
