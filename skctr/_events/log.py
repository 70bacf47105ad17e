"""The set of known events, indexed by user, by item and by (user, item) pair.

A user's event is a distinct ``(user, time)``, and an item's or a pair's is a distinct
``(user, item, time)``. Adding an event again has no effect.
"""

from collections import ChainMap
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from skctr._data.columns import STRING
from skctr._data.multi_valued import expand_ranges
from skctr._events.reader import Events, Ids
from skctr._events.timeline import Run, Timeline, merge_runs, sort_points
from skctr._hashing import mix_bits

# Eviction keeps this fraction of max_events, so that its linear cost is amortized.
_RETAINED_FRACTION = 0.9


class Queries(NamedTuple):
    """The rows of a table that have a time, as sorted points of one timeline."""

    points: np.ndarray
    row_indices: np.ndarray
    is_missing: np.ndarray  # for every row of the table: whether an id of the key is missing


def make_queries(events: Events) -> list[Queries]:
    """Return the queries of ``events`` for each timeline of an :class:`EventLog`."""
    rows = np.flatnonzero(np.isfinite(events.times))
    rows = rows[events.times[rows].argsort(kind="stable")]
    times, users = events.times[rows], events.users

    def sort_queries(keys: np.ndarray, is_missing: np.ndarray) -> Queries:
        points, order = sort_points(keys.take(rows), times)
        return Queries(points, rows.take(order), is_missing)

    queries = [sort_queries(users.keys, users.is_missing)]
    for items in events.items:
        pair_keys = mix_bits(mix_bits(users.keys.copy()) + items.keys)
        queries.append(sort_queries(items.keys, items.is_missing))
        queries.append(sort_queries(pair_keys, users.is_missing | items.is_missing))
    return queries


@dataclass(frozen=True)
class EventLog:
    # The users' timeline, and then the items' and the pairs' of each item column.
    timelines: list[Timeline]
    histories: list[Timeline]  # one per item column, or none if no history is requested
    item_strings: ChainMap[int, str] = field(default_factory=ChainMap)  # by key, for histories

    @classmethod
    def make_empty(cls, n_item_columns: int, has_histories: bool) -> EventLog:
        n_histories = n_item_columns if has_histories else 0
        return cls([Timeline()] * (1 + 2 * n_item_columns), [Timeline()] * n_histories)

    def add(self, events: Events) -> tuple[EventLog, list[Queries]]:
        """Return a log that also holds ``events``, and their queries for each timeline."""
        queries = make_queries(events)
        by_user = queries[0]
        masks, histories = [self.timelines[0].mask_new(by_user.points)], []
        item_strings: dict[int, str] = {}
        for index, items in enumerate(events.items):
            by_item, by_pair = queries[1 + 2 * index : 3 + 2 * index]
            # Only the pair identifies an event: several users can see an item at the same time.
            is_new_pair = self.timelines[2 + 2 * index].mask_new(by_pair.points)
            is_new = np.ones(len(events.times), bool)
            is_new[by_pair.row_indices[~is_new_pair]] = False
            masks += [is_new[by_item.row_indices], is_new_pair]
            if self.histories:
                run = Run(by_user.points, items.keys[by_user.row_indices])
                run = run.take((is_new & ~by_pair.is_missing)[by_user.row_indices])
                histories.append(self.histories[index].append(merge_runs([run])))
                item_strings |= _map_keys_to_strings(items)
        timelines = [
            timeline.append(Run(points[is_new]))
            for timeline, (points, *_), is_new in zip(self.timelines, queries, masks, strict=True)
        ]
        return EventLog(timelines, histories, self.item_strings.new_child(item_strings)), queries

    def compact(self, max_events: int) -> EventLog:
        """Merge the added events, and evict the oldest if a timeline exceeds ``max_events``."""
        if max(map(len, self.timelines)) > max_events:
            return self._evict(int(_RETAINED_FRACTION * max_events))
        *added_strings, item_strings = self.item_strings.maps
        for strings in added_strings:
            item_strings.update(strings)  # in place, because a copy would cost the whole log
        return EventLog(
            [timeline.compact() for timeline in self.timelines],
            [history.compact() for history in self.histories],
            ChainMap(item_strings),
        )

    def find_histories(
        self, item_index: int, by_user: Queries, length: int
    ) -> tuple[np.ndarray, np.ndarray, pa.Array]:
        """Return each row's last items, as list offsets, codes, and the strings of the codes."""
        run, *bounds = self.histories[item_index].find_latest(by_user.points, length)
        starts, stops = ranges = np.zeros((2, len(by_user.is_missing)), np.int64)
        ranges[:, by_user.row_indices] = bounds
        codes, keys = pd.factorize(run.item_keys)
        strings = pa.array([self.item_strings[key] for key in keys.tolist()], STRING)
        offsets = np.append(0, (stops - starts).cumsum())
        return offsets, codes[expand_ranges(starts, stops)[1]], strings

    def _evict(self, n_events: int) -> EventLog:
        """One cutoff applies to all timelines, so that they agree on which events are known."""
        cutoff = max(timeline.find_cutoff(n_events) for timeline in self.timelines)
        histories = [history.keep_after(cutoff) for history in self.histories]
        item_strings = {
            key: self.item_strings[key]
            for history in histories
            for run in history.runs
            for key in pd.unique(run.item_keys).tolist()
        }
        timelines = [timeline.keep_after(cutoff) for timeline in self.timelines]
        return EventLog(timelines, histories, ChainMap(item_strings))


def _map_keys_to_strings(ids: Ids) -> dict[int, str]:
    rows = np.flatnonzero(~pd.Index(ids.keys, copy=False).duplicated())
    return dict(zip(ids.keys[rows].tolist(), ids.strings.take(rows).to_pylist(), strict=True))
