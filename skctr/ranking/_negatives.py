"""Labeled rows from a log of positives: its requests, and the columns of the sampled rows."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state

from skctr._data.table import Table
from skctr._events.reader import EventReader, resolve_id_columns
from skctr._events.transformer import SAMPLED_NEGATIVES_ATTRIBUTE
from skctr._rules import accept_integer, accept_options, validate_argument
from skctr.ranking._item_sampler import ItemSampler, Requests

_ROW_NUMBER = "__row_number__"  # stands in for the time column if there is none


class _Log(NamedTuple):
    """Events sorted by time, user and item. Codes are numbered in the order of first occurrence."""

    rows: np.ndarray  # in the caller's table
    users: np.ndarray
    items: np.ndarray
    times: np.ndarray
    time_index: int  # of the time column


def sample_negatives(
    events: Any,
    user_column: Any,
    item_columns: Any,
    *,
    time_column: Any = "auto",
    n_negatives: int = 4,
    distribution: str = "uniform",
    exclude_by: str = "user",
    random_state: Any = None,
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Label each event as a positive, and add negatives: other items for the same user and time.

    A *request* is a distinct user and time, such as a basket. Its negatives are distinct items
    that have a strictly earlier event. If too few such items remain, it gets all of them.

    Parameters
    ----------
    events : pandas, polars or Arrow table
        One row per positive, such as a purchase, in any order.
    user_column : column name or index
        The id of the user.
    item_columns : column name or index, or a list of them
        The id of the item, followed by its attributes, such as its category and its price. A
        negative takes them from its item's latest earlier event. A column with one value per item
        is an attribute even if it is not listed. All other columns are copied from the positive.
    time_column : "auto", a column name or index, or None, default="auto"
        The time of the event, as in ``EventFeatures``. With None, each event is a request, and
        all events count as earlier.
    n_negatives : int, default=4
        The number of negatives per positive.
    distribution : {"uniform", "popularity"}, default="uniform"
        "popularity" weights each item by its number of earlier events.
    exclude_by : {"user", "request"}, default="user"
        Whose positives are never negatives: all those of the user, or only those of the request.
        Use "request" if items are bought repeatedly.
    random_state : int, RandomState or None, default=None

    Returns
    -------
    X : DataFrame
        The columns of ``events``, sorted by request, with a new index.
    y : ndarray
        1 for an event, and 0 for a negative.
    groups : ndarray
        Each row's request, numbered from 0 in the order of time.

    Examples
    --------
    >>> events = pd.DataFrame({"user": ["a", "b"], "item": ["tea", "jam"], "day": [1, 2]})
    >>> X, y, groups = sample_negatives(events, "user", "item", time_column="day")
    >>> X.assign(y=y, group=groups)
      user item  day  y  group
    0    a  tea    1  1      0
    1    b  tea    2  0      1
    2    b  jam    2  1      1
    """
    validate = partial(validate_argument, "sample_negatives")
    validate("n_negatives", n_negatives, accept_integer(0))
    validate("distribution", distribution, accept_options("uniform", "popularity"))
    validate("exclude_by", exclude_by, accept_options("user", "request"))
    rng = np.random.default_rng(check_random_state(random_state).randint(2**31))
    table = Table(events)
    table.validate_unique_names()
    user_index, *item_indices = resolve_id_columns(table, user_column, item_columns)
    if not item_indices:
        raise ValueError("item_columns is empty. Pass the column of the item's id.")
    frame = table.to_pandas().reset_index(drop=True)
    log = _read_log(frame, user_index, item_indices[0], time_column)

    request_starts = np.flatnonzero(
        (np.diff(log.times, prepend=-np.inf) > 0) | (np.diff(log.users, prepend=-1) != 0)
    )
    n_positives = np.diff(request_starts, append=len(frame))
    requests = np.arange(len(request_starts)).repeat(n_positives)
    n_earlier = log.times.searchsorted(log.times[request_starts])
    if time_column is None:
        n_earlier[:] = len(frame)
    owners = log.users if exclude_by == "user" else requests
    sampler = ItemSampler(log.items, owners, distribution == "popularity", rng)
    negative_requests, negative_items = sampler.sample(
        Requests(owners[request_starts], n_earlier, n_positives * int(n_negatives))
    )

    # Sorting a request by item keeps the order of its rows independent of their labels.
    groups = np.append(requests, negative_requests)
    order = (groups * len(frame) + np.append(log.items, negative_items)).argsort(kind="stable")
    positive_offsets = np.arange(len(negative_items)) % n_positives[negative_requests]
    context_events = request_starts[negative_requests] + positive_offsets
    item_events = sampler.find_latest_events(negative_items, n_earlier[negative_requests])
    X = frame.take(np.append(log.rows, log.rows[context_events])[order]).reset_index(drop=True)
    item_rows = np.append(log.rows, log.rows[item_events])[order]
    for index in {*item_indices, *_detect_item_columns(table, log)} - {user_index, log.time_index}:
        X.isetitem(index, frame.iloc[item_rows, index].reset_index(drop=True))
    X.attrs[SAMPLED_NEGATIVES_ATTRIBUTE] = True
    return X, (order < len(frame)).astype(int), groups[order]


def _read_log(frame: pd.DataFrame, user_index: int, item_index: int, time_column: Any) -> _Log:
    if time_column is None:
        time_column, frame = _ROW_NUMBER, frame.assign(**{_ROW_NUMBER: frame.index})
    table = Table(frame)
    reader = EventReader.infer(
        table, frame.columns[user_index], [frame.columns[item_index]], time_column
    )
    times, users, (items,) = reader.read(table)
    for field, is_missing in (
        (reader.user_field, users.is_missing),
        (reader.item_fields[0], items.is_missing),
        (reader.time_field, ~np.isfinite(times)),
    ):
        if is_missing.any():
            raise ValueError(
                f"Column {field.name!r} has a missing value in row {is_missing.argmax()} of "
                "events. Drop such rows first."
            )
    rows = np.lexsort((items.keys, users.keys, times))
    user_codes, item_codes = (pd.factorize(ids.keys[rows])[0] for ids in (users, items))
    return _Log(rows, user_codes, item_codes, times[rows], reader.time_field.column_index)


def _detect_item_columns(table: Table, log: _Log) -> set[int]:
    """Return the columns that have one value per item, unless they also have one per user."""

    def find_dependent_columns(sorted_codes: np.ndarray) -> set[int]:
        codes = np.empty_like(sorted_codes)
        codes[log.rows] = sorted_codes
        first_rows = np.unique(codes, return_index=True)[1]
        if len(first_rows) == len(codes):  # without a repeated id, any column would qualify
            return set()
        rows = first_rows[codes]
        return {index for index in range(table.n_columns) if table.equals_at_rows(index, rows)}

    return find_dependent_columns(log.items) - find_dependent_columns(log.users)
