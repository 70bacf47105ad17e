"""A collection of ``(key, time)`` points that answers range queries in logarithmic time.

A point is a ``complex128`` whose real part encodes the key and whose imaginary part is the time.
NumPy orders complex numbers lexicographically, so one ``searchsorted`` finds a time within a key.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skctr._data.multi_valued import expand_ranges

_BLOCK_SIZE = 4096  # queries whose part of a run fits in the CPU cache
_MIN_SIZE_RATIO = 4  # of consecutive runs
_KEY_START = complex(0, np.inf)  # subtracted from a point, it gives the lower bound of its key


class Run(NamedTuple):
    """Sorted points and, in a history, an item key for each. Equal points are sorted by item."""

    points: np.ndarray
    item_keys: np.ndarray | None = None

    def take(self, indices: np.ndarray) -> Run:
        item_keys = None if self.item_keys is None else self.item_keys[indices]
        return Run(self.points[indices], item_keys)


class Summary(NamedTuple):
    """The points of each query's key that are strictly earlier than the query."""

    counts: np.ndarray  # (n_windows, n_queries)
    last_times: np.ndarray  # -inf if there is no such point
    first_times: np.ndarray  # the query's time if there is no such point


def sort_points(keys: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted points of ``uint64`` hashes and ascending times, and their indices."""
    points = np.empty(len(keys), np.complex128)
    # These 61 bits are a positive, normal float64, and such floats are ordered as their bits are.
    points.real = (keys >> 3 | 1 << 61).view(np.float64)
    points.imag = times
    # Sorting each key's high bits together with its index is several times faster than argsort.
    index_mask = np.uint64(2 ** len(keys).bit_length() - 1)
    packed = keys & ~index_mask
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    packed &= index_mask
    order = packed.view(np.int64)
    points = points.take(order)
    if (points[1:] < points[:-1]).any():  # distinct keys have equal high bits
        correction = points.argsort(kind="stable")  # linear in nearly sorted input
        points, order = points.take(correction), order.take(correction)
    return points, order


def merge_runs(runs: list[Run]) -> Run:
    points = np.concatenate([run.points for run in runs])
    if runs[0].item_keys is None:
        points.sort(kind="stable")
        return Run(points)
    item_keys = np.concatenate([np.asarray(run.item_keys) for run in runs])
    return Run(points, item_keys).take(np.lexsort((item_keys, points)))


@dataclass(frozen=True)
class Timeline:
    """A log-structured merge tree: immutable sorted runs, of geometrically decreasing sizes.

    Adding points costs amortized logarithmic time for each. All ``queries`` are sorted points.
    """

    runs: tuple[Run, ...] = ()

    def __len__(self) -> int:
        return sum(len(run.points) for run in self.runs)

    def append(self, run: Run) -> Timeline:
        return Timeline((*self.runs, run)) if len(run.points) else self

    def compact(self) -> Timeline:
        """Merge the latest runs, so that their number stays logarithmic in the number of points."""
        runs = list(self.runs)
        while len(runs) > 1 and len(runs[-2].points) < _MIN_SIZE_RATIO * len(runs[-1].points):
            runs[-2:] = [merge_runs(runs[-2:])]
        return Timeline(tuple(runs))

    def find_cutoff(self, max_points: int) -> float:
        """Return the earliest time after which there are at most ``max_points`` points."""
        if len(self) <= max_points:
            return -np.inf
        times = np.concatenate([run.points.imag for run in self.runs])
        return float(np.partition(times, -max_points - 1)[-max_points - 1])

    def keep_after(self, cutoff: float) -> Timeline:
        runs = [run.take(run.points.imag > cutoff) for run in self.runs]
        return Timeline().append(merge_runs(runs)) if runs else self

    def mask_new(self, queries: np.ndarray) -> np.ndarray:
        """Mark the first occurrence of each point that is not in the timeline."""
        is_new = np.ones(len(queries), bool)
        is_new[1:] = queries[1:] != queries[:-1]
        for block, point_ranges in self._iterate_blocks(queries):
            for points in point_ranges:
                indices = points.searchsorted(queries[block])
                is_new[block] &= points.take(indices, mode="clip") != queries[block]
        return is_new

    def summarize(
        self, queries: np.ndarray, windows: list[float]
    ) -> Iterator[tuple[slice, Summary]]:
        """Yield a summary for each block of queries. A window is ``[time - window, time)``."""
        offsets = np.array([_KEY_START, *(complex(0, window) for window in windows)])
        for block, point_ranges in self._iterate_blocks(queries):
            ends = queries[block]
            first_times, last_times = ends.imag.copy(), np.full(len(ends), -np.inf)
            counts = np.zeros((len(windows), len(ends)), np.int64)
            for points in point_ranges:
                stops = points.searchsorted(ends)
                previous = points.take(stops - 1)
                hits = np.flatnonzero((previous.real == ends.real) & (stops > 0))
                key_starts, *window_starts = points.searchsorted(ends[hits] - offsets[:, None])
                for window_counts, starts in zip(counts, window_starts, strict=True):
                    window_counts[hits] += stops[hits] - starts
                last_times[hits] = np.maximum(last_times[hits], previous.imag[hits])
                first_times[hits] = np.minimum(first_times[hits], points.imag[key_starts])
            yield block, Summary(counts, last_times, first_times)

    def find_latest(self, queries: np.ndarray, length: int) -> tuple[Run, np.ndarray, np.ndarray]:
        """Return a run, and the range in it of each query's last ``length`` earlier points."""
        candidates = [Run(np.empty(0, np.complex128), np.empty(0, np.uint64))]
        for run in self.runs:
            starts, stops = _find_latest_ranges(run, queries, length)
            starts[1:] = np.maximum(starts[1:], stops[:-1])  # makes the ranges disjoint
            candidates.append(run.take(expand_ranges(starts, stops)[1]))
        merged = candidates[-1] if len(self.runs) < 2 else merge_runs(candidates)
        return merged, *_find_latest_ranges(merged, queries, length)

    def _iterate_blocks(self, queries: np.ndarray) -> Iterator[tuple[slice, list[np.ndarray]]]:
        """Yield each block of queries, and the non-empty parts of the runs that can affect it."""
        for start in range(0, len(queries), _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            lower, upper = queries[start] - _KEY_START, queries[block][-1]
            point_ranges = [
                points[points.searchsorted(lower) : points.searchsorted(upper, "right")]
                for points, _ in self.runs
            ]
            yield block, [points for points in point_ranges if len(points)]


def _find_latest_ranges(
    run: Run, queries: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray]:
    stops = run.points.searchsorted(queries)
    return np.maximum(run.points.searchsorted(queries - _KEY_START), stops - length), stops
