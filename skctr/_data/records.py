"""Conversion of records, which are rows as dicts such as those of a JSON request, to a table."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd


def is_records(X: Any) -> bool:
    """Whether ``X`` is a dict, or a list that starts with one."""
    return isinstance(X[0] if isinstance(X, list | tuple) and X else X, Mapping)


def list_keys(X: Any) -> list[Any]:
    """Return the keys of all records, in the order of their first occurrence."""
    return list(dict.fromkeys(chain.from_iterable(_list_records(X))))


def convert_records(X: Any, column_names: Sequence[Any] | None) -> Any:
    """Return records as a frame of ``column_names``, and any other ``X`` unchanged."""
    if not is_records(X):
        return X
    cells = read_records(X, column_names)
    columns = pd.Index(column_names, object, tupleize_cols=False)
    return pd.DataFrame(cells, columns=columns, dtype=object, copy=False)


def read_records(X: Any, column_names: Sequence[Any] | None) -> np.ndarray:
    """Return ``(n_rows, n_columns)`` objects, so that a missing value rounds no integer id."""
    if column_names is None:
        raise ValueError(
            "X holds dicts, but the columns had no names during fit. Pass an array, or fit on a "
            "data frame."
        )
    records = _list_records(X)
    try:
        cells = [record[name] for name in column_names for record in records]
    except KeyError as error:
        name = error.args[0]
        row = next(row for row, record in enumerate(records) if name not in record)
        raise ValueError(
            f"Row {row} of X lacks the key {name!r}. Every dict needs a key for each column; pass "
            "None for a missing value."
        ) from None
    return np.fromiter(cells, object, len(cells)).reshape(len(column_names), len(records)).T


def _list_records(X: Any) -> Sequence[Mapping[Any, Any]]:
    """A dict is one record, unless all its values are lists: those are columns."""
    if not isinstance(X, Mapping):
        for row, record in enumerate(X):
            if not isinstance(record, dict | Mapping):  # dict is much faster to test
                raise TypeError(f"Row 0 of X is a dict, but row {row} is {record!r}. Pass dicts.")
        return X
    if not all(map(pd.api.types.is_list_like, X.values())):
        return [X]
    if len(lengths := {len(column) for column in X.values()}) > 1:
        raise ValueError(
            f"X is a dict of columns, but their lengths differ: {sorted(lengths)}. Pass columns of "
            "one length, or one row as [X]."
        )
    return [dict(zip(X, cells, strict=True)) for cells in zip(*X.values(), strict=True)]
