"""A NumPy array with amortized constant-time appends."""

import numpy as np


class DynamicArray:
    """``array`` is a view of the used rows of a buffer with spare capacity.

    The initial array is not copied, and ``extend`` never writes to it.
    """

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self._buffer = array

    def extend(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        size = len(self.array) + len(rows)
        if size > len(self._buffer):
            capacity = size + size // 4
            self._buffer = np.empty((capacity, *self.array.shape[1:]), self.array.dtype)
            self._buffer[: len(self.array)] = self.array
        self._buffer[len(self.array) : size] = rows
        self.array = self._buffer[:size]

    def __reduce__(self) -> tuple[type, tuple[np.ndarray]]:
        """Pickle without the spare capacity."""
        return DynamicArray, (self.array,)
