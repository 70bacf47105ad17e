"""Target statistics per key, as prefix sums over time bins."""

import numpy as np

from skctr._data.time_column import N_TIME_BINS

_BLOCK_ROWS = 2**12  # so that the temporary arrays stay in the cache


class CumulativeStatistics:
    """A sparse ``(n_keys, N_TIME_BINS, n_statistics)`` table of prefix sums.

    Each key has a bit mask of the time bins in which it occurs, and a contiguous range of slots:
    one for its ``initial_sums`` from before the first bin, then one per set bit. Call ``add`` and
    ``merge``, then ``accumulate`` once, then ``get_before``.
    """

    def __init__(self, initial_sums: np.ndarray) -> None:
        self._initial_sums = initial_sums  # (n_keys, n_statistics)
        self._bin_masks = np.zeros(len(initial_sums), np.uint32)
        self._offsets = np.arange(len(initial_sums))  # the first slot of each key
        self._sums = np.zeros_like(initial_sums)  # (n_slots, n_statistics)

    def add(
        self,
        key_indices: np.ndarray,
        time_bins: np.ndarray,
        statistic_indices: np.ndarray,
        values: np.ndarray,
    ) -> None:
        """Add each row's ``values`` to the statistics of all its keys, in the row's time bin.

        ``key_indices`` is ``(n_rows, n_fields)``, and ``time_bins`` is ``(n_rows,)``.
        ``statistic_indices`` and ``values`` are ``(n_rows, n_entries)``.
        """
        blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, len(values), _BLOCK_ROWS)]
        is_occupied = np.zeros(len(self._bin_masks) * N_TIME_BINS, bool)
        for rows in blocks:
            is_occupied[key_indices[rows] * np.int64(N_TIME_BINS) + time_bins[rows, None]] = True
        self._allocate_slots(np.packbits(is_occupied, bitorder="little").view("<u4"))
        flat_sums, values = self._sums.reshape(-1), values.astype(np.float32)
        for rows in blocks:
            keys = key_indices[rows].astype(np.int64, order="C")
            starts = self._find_slots(keys, time_bins[rows, None]) * self._sums.shape[1]
            for statistic, value in zip(statistic_indices[rows].T, values[rows].T, strict=True):
                flat_indices = starts + statistic[:, None]
                np.add.at(flat_sums, flat_indices.ravel(), value.repeat(keys.shape[1]))

    def merge(self, other: CumulativeStatistics) -> None:
        """Add the per-bin sums of ``other`` in place. Its initial sums are ignored."""
        self._allocate_slots(other._bin_masks)
        cells = other._list_occupied_cells()
        self._sums[self._find_slots(*cells)] += other._sums[other._find_slots(*cells)]

    def accumulate(self) -> None:
        """Convert the per-bin sums in place to prefix sums that start at the initial sums."""
        slot_counts = np.diff(self._offsets, append=len(self._sums))
        for sums, initial_sums in zip(self._sums.T, self._initial_sums.T, strict=True):
            cumulative = sums.cumsum(dtype=np.float64)
            sums[:] = cumulative - (cumulative[self._offsets] - initial_sums).repeat(slot_counts)
        self._initial_sums = self._initial_sums[:0].copy()  # frees the memory

    def get_before(self, key_indices: np.ndarray, time_bins: np.ndarray) -> np.ndarray:
        """Return the ``(..., n_statistics)`` sums over the bins strictly before ``time_bins``."""
        slots = self._find_previous_slots(key_indices, time_bins)
        return np.maximum(self._sums.take(slots, axis=0), 0)

    def _find_previous_slots(self, key_indices: np.ndarray, time_bins: np.ndarray) -> np.ndarray:
        """Return the slot of each key's last occupied bin before ``time_bins``, or its first."""
        lower_bits = ((1 << time_bins.astype(np.int64)) - 1).astype(np.uint32)
        n_earlier_bins = np.bitwise_count(self._bin_masks.take(key_indices) & lower_bits)
        return self._offsets.take(key_indices) + n_earlier_bins

    def _find_slots(self, key_indices: np.ndarray, time_bins: np.ndarray) -> np.ndarray:
        """Return the slots of cells that are occupied."""
        return self._find_previous_slots(key_indices, time_bins) + 1

    def _list_occupied_cells(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the key indices and the time bins of all set bits."""
        cells = np.flatnonzero(np.unpackbits(self._bin_masks.view(np.uint8), bitorder="little"))
        return np.divmod(cells, N_TIME_BINS)

    def _allocate_slots(self, bin_masks: np.ndarray) -> None:
        """Add zeroed slots for the bits of ``bin_masks`` that are not yet set."""
        cells = self._list_occupied_cells()
        old_sums = self._sums[self._find_slots(*cells)]
        self._bin_masks = self._bin_masks | bin_masks
        slot_counts = np.bitwise_count(self._bin_masks).astype(np.int64) + 1
        self._offsets = slot_counts.cumsum() - slot_counts
        self._sums = np.zeros((slot_counts.sum(), old_sums.shape[1]), np.float32)
        self._sums[self._find_slots(*cells)] = old_sums
