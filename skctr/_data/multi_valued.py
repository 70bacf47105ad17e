"""Operations on the entries of multi-valued id fields, once their values are integer codes."""

import numpy as np

from skctr._data.fields.base import MultiValuedIds


def merge_repeated_ids(entries: MultiValuedIds) -> MultiValuedIds:
    """Sort each row's entries by value, and sum the weights of equal ones."""
    n_values = int(entries.values.max(initial=0)) + 1
    pairs, inverse = np.unique(entries.row_indices * n_values + entries.values, return_inverse=True)
    row_indices, values = np.divmod(pairs, n_values)
    weights = np.bincount(inverse, entries.weights, len(pairs))
    return MultiValuedIds(row_indices, values.astype(np.int32), weights)


def take_rows(entries: MultiValuedIds, rows: np.ndarray) -> MultiValuedIds:
    """Return the entries of ``rows``, in their original order within each row."""
    starts = entries.row_indices.searchsorted(rows)
    stops = entries.row_indices.searchsorted(rows, side="right")
    row_indices, selected = expand_ranges(starts, stops)
    return MultiValuedIds(row_indices, entries.values[selected], entries.weights[selected])


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each element of the concatenated ranges, return the index of its range and its value."""
    lengths = stops - starts
    values = np.arange(lengths.sum()) + (stops - lengths.cumsum()).repeat(lengths)
    return np.arange(len(starts)).repeat(lengths), values
