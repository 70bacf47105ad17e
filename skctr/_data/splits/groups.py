"""Group-aware splitting: rows with the same value of ``groups`` are assigned to the same fold."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from skctr._data.columns import (
    compose_unicode,
    format_extension_values,
    normalize_column,
    to_strings,
)
from skctr._data.factorization import FactorizedData
from skctr._data.table import Table
from skctr._hashing import hash_strings, make_salts, mix_bits


def read_groups(groups: Any, n_rows: int, name: str = "groups") -> np.ndarray:
    """Validate the shape of the ``groups`` argument, and return a uint64 key per row."""
    values = groups if isinstance(groups, pd.Series) else np.asarray(groups)
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} has shape {values.shape}, but X has {n_rows} rows. Pass one group per row."
        )
    return hash_groups(Table(pd.DataFrame(values)).get_column(0), name)


def hash_groups(column: Any, name: str) -> np.ndarray:
    """Return a uint64 key per row. As for ids, 1, 1.0 and "1" have the same key."""
    strings = compose_unicode(to_strings(normalize_column(format_extension_values(column))))
    missing_row = pc.index(strings, "").as_py()
    if missing_row >= 0:
        raise ValueError(
            f"{name} is missing in row {missing_row}. Replace missing values with a group label."
        )
    return hash_strings(strings, make_salts(0))[0]


class GroupIndex:
    """The split position and the time range of every group, fitted on a sample."""

    def __init__(self, sample: FactorizedData, salt: Any) -> None:
        self._salt = np.uint64(salt)
        codes, keys = pd.factorize(self._compute_keys(sample), sort=True)
        weights = np.bincount(codes, sample.weights)
        self._key_index = pd.Index(keys)
        self._positions = (weights.cumsum() - weights) / weights.sum()
        times_by_group = pd.Series(sample.times).groupby(codes)
        self._time_ranges = times_by_group.agg(["min", "max"]).to_numpy(float)  # (n_groups, 2)

    def get_positions(self, data: FactorizedData) -> np.ndarray:
        """Return the position in [0, 1) of each row's group, which determines its fold.

        For a group in the sample, it is the fraction of the weight in groups with smaller keys,
        which balances the folds. For any other group, it is the key scaled to that range.
        """
        keys = self._compute_keys(data)
        indices = self._key_index.get_indexer(pd.Index(keys))
        return np.where(indices < 0, keys / 2.0**64, self._positions[indices])

    def get_time_span(self, data: FactorizedData) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and last time of each row's group: in the sample, or else in data."""
        keys = self._compute_keys(data)
        indices = self._key_index.get_indexer(pd.Index(keys))
        is_unseen = indices < 0
        times_by_group = pd.Series(data.times).groupby(keys)
        first = np.where(is_unseen, times_by_group.transform("min"), self._time_ranges[indices, 0])
        last = np.where(is_unseen, times_by_group.transform("max"), self._time_ranges[indices, 1])
        return np.fmin(first, data.times), last

    def _compute_keys(self, data: FactorizedData) -> np.ndarray:
        assert data.groups is not None
        return mix_bits(data.groups + self._salt)
