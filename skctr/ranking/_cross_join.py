"""The columns of a model, drawn from a frame of users and a frame of items."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from skctr._data.records import convert_records, is_records, list_keys
from skctr._data.table import Table, cast_string_view, count_rows
from skctr.ranking._blocks import Block


def read_frame(X: Any, parameter: str) -> pd.DataFrame:
    """Return any table with column names as a pandas frame."""
    if isinstance(X, pd.DataFrame):
        return X
    if is_records(X):
        return convert_records(X, list_keys(X))
    if not count_rows(X):
        return pd.DataFrame()
    if isinstance(X, pd.Series) or (table := Table(X)).container != "frame":
        raise TypeError(
            f"{parameter} must be a table with column names, not a {type(X).__name__}. Select one "
            "row of a frame with a list, as in frame.loc[[label]]."
        )
    return table.to_pandas()


class _Source(NamedTuple):
    frame_index: int  # 0 for the users, 1 for the items
    column_index: int


class CrossJoin:
    """The pairs of a block are ordered by user, and then by item."""

    def __init__(self, users: pd.DataFrame, items: pd.DataFrame, column_names: list[Any]) -> None:
        self.shape, self._column_names = (len(users), len(items)), column_names
        absent_names = set(column_names).difference(users.columns.tolist(), items.columns.tolist())
        self._frames = [_insert_index_levels(frame, absent_names) for frame in (users, items)]
        sources: dict[Any, list[_Source]] = {}
        for frame_index, frame in enumerate(self._frames):
            for column_index, name in enumerate(frame.columns.tolist()):
                sources.setdefault(name, []).append(_Source(frame_index, column_index))
        self._sources = [_select_source(name, sources.get(name, [])) for name in column_names]
        self.is_user_column = np.array([source.frame_index == 0 for source in self._sources])

    def to_pandas(self, block: Block) -> pd.DataFrame:
        """Return a block with the dtypes of the frames, for transformers."""
        rows = _list_pairs(block)
        frames = [self._frames[0].iloc[block.users], self._frames[1].iloc[block.items]]
        columns = [
            frames[frame].iloc[:, column].take(rows[frame]).reset_index(drop=True)
            for frame, column in self._sources
        ]
        names = pd.Index(self._column_names, tupleize_cols=False)
        return pd.concat(columns, axis=1).set_axis(names, axis=1)

    def to_table(self, block: Block, unpacks_cells: bool, row_offset: int = 0) -> Table:
        """Return a block for a predictor. Each cell is converted to Arrow before it is repeated."""
        rows = list(map(pa.array, _list_pairs(block)))
        tables = {
            frame: Table(self._frames[frame]).slice(block[frame].start, block[frame].stop)
            for frame in {source.frame_index for source in self._sources}
        }
        columns = [
            cast_string_view(tables[frame].get_column(column, unpacks_cells)).take(rows[frame])
            for frame, column in self._sources
        ]
        return Table(pa.table(columns, list(map(str, self._column_names))), row_offset)


def _list_pairs(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's user and item, counted from the start of the block."""
    n_users, n_items = block.shape
    return np.divmod(np.arange(n_users * n_items), n_items)


def _insert_index_levels(frame: pd.DataFrame, names: set[Any]) -> pd.DataFrame:
    levels = [name for name in frame.index.names if name in names]
    return frame.reset_index(levels) if levels else frame


def _select_source(name: Any, sources: list[_Source]) -> _Source:
    if not sources:
        raise ValueError(
            f"The model's column {name!r} is in neither users nor items. Add it to one of them. A "
            "column of the context, such as the time or the position, belongs in users."
        )
    if len(sources) > 1:
        frames = " and in ".join(("users", "items")[source.frame_index] for source in sources)
        raise ValueError(
            f"The model's column {name!r} is in {frames}. Keep only the one that the model should "
            "read."
        )
    return sources[0]
