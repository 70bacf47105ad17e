"""The pairs that ``exclude`` removes, matched by the canonical strings of their index labels."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from skctr._data.columns import (
    STRING,
    compose_unicode,
    format_extension_values,
    normalize_column,
    to_arrow_column,
    to_strings,
)

_LEVEL_SEPARATOR = pa.scalar("\x1f", STRING)


class Exclusions:
    """A label's code is the first row that has it, so that duplicate labels are all excluded."""

    def __init__(self, exclude: pd.DataFrame, users: pd.DataFrame, items: pd.DataFrame) -> None:
        self._user_codes, user_codes = _encode_labels(exclude, users, "user")
        self._item_codes, item_codes = _encode_labels(exclude, items, "item")
        is_known = (user_codes >= 0) & (item_codes >= 0)
        pairs = user_codes[is_known], item_codes[is_known]
        shape = len(users), len(items)
        self._matrix = sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), shape)

    def find_pairs(self, users: slice, items: slice) -> tuple[np.ndarray, ...]:
        """Return the indices of the excluded pairs within a block."""
        return self._matrix[self._user_codes[users]][:, self._item_codes[items]].nonzero()


def _encode_labels(
    exclude: pd.DataFrame, frame: pd.DataFrame, side: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes of ``frame``'s rows and of ``exclude``'s, with -1 for an unknown label."""
    index = frame.index
    if all(name in exclude.columns for name in index.names):
        excluded = _format_labels([exclude[name] for name in index.names])
    elif side not in exclude.columns:
        raise ValueError(
            f"exclude needs a column {side!r} of index labels of {side}s, or a column named as "
            f"that index, but has {exclude.columns[:20].tolist()}. Rename one, or call "
            f"{side}s.set_index with its name."
        )
    elif index.nlevels > 1:
        levels = pd.DataFrame(exclude[side].tolist(), dtype=object)
        excluded = _format_labels([level for _, level in levels.items()])
    else:
        excluded = _format_labels([exclude[side]])
    labels = _format_labels([index.get_level_values(level) for level in range(index.nlevels)])
    excluded_codes = _find_codes(excluded, labels)

    if side in frame.columns and (is_unknown := excluded_codes < 0).any():
        is_id = _find_codes(excluded, _format_labels([frame[side]])) >= 0
        if is_id.all() or (is_id.any() and is_unknown.all()):
            example = excluded[int((is_id & is_unknown).argmax())].as_py()
            raise ValueError(
                f"exclude must hold index labels of {side}s, but {example!r} is only a value of "
                f"its column {side!r}. Pass {side}s.set_index({side!r})."
            )
    return _find_codes(labels, labels), excluded_codes


def _format_labels(levels: list[Any]) -> pa.Array:
    columns = (to_arrow_column(level.array, level.name) for level in levels)
    strings = [to_strings(normalize_column(format_extension_values(column))) for column in columns]
    return compose_unicode(pc.binary_join_element_wise(*strings, _LEVEL_SEPARATOR))


def _find_codes(strings: pa.Array, labels: pa.Array) -> np.ndarray:
    return pc.index_in(strings, labels).fill_null(-1).to_numpy()
