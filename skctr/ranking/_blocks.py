"""Division of the pairs of users and items into rectangular blocks."""

import math
from itertools import pairwise
from typing import NamedTuple


class Block(NamedTuple):
    users: slice
    items: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.users.stop - self.users.start, self.items.stop - self.items.start


def split_pairs(
    shape: tuple[int, int], max_pairs: int, max_rows: int
) -> tuple[list[slice], list[slice]]:
    """Return slices of users and of items. Square blocks have the fewest rows for their pairs."""
    n_users, n_items = shape
    item_size = min(n_items, max_rows, max(math.isqrt(max_pairs), max_pairs // n_users))
    user_size = min(max_rows, max_pairs // item_size)
    return _split_evenly(n_users, user_size), _split_evenly(n_items, item_size)


def _split_evenly(n_rows: int, max_size: int) -> list[slice]:
    n_slices = math.ceil(n_rows / max_size)
    bounds = (n_rows * index // n_slices for index in range(n_slices + 1))
    return [slice(start, stop) for start, stop in pairwise(bounds)]
