"""Target statistics by fold, and the lookups that hide a training row's own label from it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from skctr._features.aggregator import Aggregates
from skctr._features.cumulative_statistics import CumulativeStatistics
from skctr._features.key_index import KeyIndex
from skctr._parallel import map_in_parallel

_COUNT_NOISE = 0.25  # the standard deviation of the logarithm

type StatisticsLookup = Callable[[int, np.ndarray, np.ndarray], np.ndarray]
"""Takes a table (such as ``ID_TABLE``), ``(n, n_fields)`` indices into it, and the ``(n,)``
indices of the rows that ask. Returns ``(n, n_fields, n_columns)`` target statistics."""


class FoldStatistics(NamedTuple):
    """The target statistics of each key of an index. Unknown keys add to their OOV entry."""

    totals: np.ndarray  # (n_keys, n_columns) of the training rows, and of previous fits
    by_fold: np.ndarray  # (n_keys, n_folds, n_columns) of the training rows
    validation: np.ndarray  # (n_keys, n_columns)

    @classmethod
    def collect(
        cls, index: KeyIndex, aggregates: Aggregates, previous: np.ndarray, shape: tuple[int, int]
    ) -> Self:
        """Empty ``aggregates`` into one table, so that the statistics are never held twice."""
        by_fold = np.zeros((len(index), *shape), np.float32)
        index.build_hash_tables()
        keys = {namespace: aggregate.keys for namespace, aggregate in aggregates.items()}
        lookups = map_in_parallel(
            lambda namespace: index.get_indices(keys[namespace], namespace), keys, len(index) // 8
        )
        for namespace, indices in zip(keys, lookups, strict=True):
            counts = aggregates.pop(namespace).counts
            oov_counts = counts[indices == namespace].sum(0, dtype=np.float64)
            if (index.namespaces[indices] != namespace).any():  # several histories can hold an id
                counts = counts + by_fold[indices]
            _view_rows(by_fold).put(indices, _view_rows(counts))
            by_fold[namespace] = oov_counts
        validation = by_fold[:, -1].copy()
        by_fold[:, -1] = 0
        # As a matrix product, the sum over the middle axis is five times as fast.
        selection = np.tile(np.eye(shape[1], dtype=np.float32), (shape[0], 1))
        totals = by_fold.reshape(len(index), len(selection)) @ selection
        totals[: len(previous)] += previous
        return cls(totals, by_fold, validation)

    def get_out_of_fold(self, keys: slice) -> np.ndarray:
        """Return the ``(n_keys * n_folds, n_columns)`` statistics without each fold."""
        _, n_folds, n_columns = self.by_fold.shape
        totals = self.totals[keys].repeat(n_folds, axis=0)
        return _subtract(totals, self.by_fold[keys].reshape(-1, n_columns))


def make_out_of_fold_lookup(
    tables: Sequence[FoldStatistics], folds: np.ndarray
) -> StatisticsLookup:
    """Each row gets the statistics of all training folds but its own."""

    def look_up(table: int, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
        totals, by_fold, _ = tables[table]
        _, n_folds, n_columns = by_fold.shape
        cells: np.ndarray = indices * np.int64(n_folds) + folds[rows, None]
        in_fold: np.ndarray = by_fold.reshape(-1, n_columns).take(cells, axis=0)
        return _subtract(totals.take(indices, axis=0), in_fold)

    return look_up


def make_full_lookup(tables: Sequence[FoldStatistics]) -> StatisticsLookup:
    """Each row gets the statistics of the training and validation rows, as new rows will."""

    def look_up(table: int, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
        totals, _, validation = tables[table]
        statistics: np.ndarray = totals.take(indices, axis=0)
        statistics += validation.take(indices, axis=0)
        return statistics

    return look_up


def make_cutoff_lookup(
    tables: Sequence[CumulativeStatistics],
    cutoffs: np.ndarray,
    decay_factors: np.ndarray,
    rng: np.random.Generator,
) -> StatisticsLookup:
    """Each row gets the statistics of the time bins before its cutoff.

    They are multiplied by noise, as the exact count of a frequent id would reveal the date.
    """
    noise: np.ndarray = rng.lognormal(0, _COUNT_NOISE, len(cutoffs)).astype(np.float32)

    def look_up(table: int, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
        factors: np.ndarray = decay_factors[cutoffs[rows]] * noise[rows, None]
        return tables[table].get_before(indices, cutoffs[rows, None]) * factors[:, None]

    return look_up


def subtract_row_statistics(lookup: StatisticsLookup, statistics: np.ndarray) -> StatisticsLookup:
    """Remove from ``lookup`` the ``(n_rows, n_columns)`` statistics that each row added to it."""
    statistics = statistics.astype(np.float32)

    def look_up(table: int, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return _subtract(lookup(table, indices, rows), statistics[rows, None])

    return look_up


def _view_rows(array: np.ndarray) -> np.ndarray:
    """View each row of a contiguous 3-D array as one element, which NumPy copies much faster."""
    row_size = array.shape[1] * array.shape[2]
    return array.reshape(-1).view(f"V{row_size * array.itemsize}")


def _subtract(totals: np.ndarray, part: np.ndarray) -> np.ndarray:
    """Rounding error could otherwise leave a negative count."""
    difference: np.ndarray = totals - part
    return np.maximum(difference, 0)
