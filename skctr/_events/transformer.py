"""The scikit-learn interface of the event features."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from skctr._data.columns import NUMERIC_FAMILIES, restore_values
from skctr._data.records import convert_records
from skctr._data.table import Table, count_rows, make_empty_table
from skctr._events.log import EventLog, Queries, make_queries
from skctr._events.reader import EventReader
from skctr._events.state import EventState, dump_state, load_state
from skctr._rules import ARRAY, BOOLEAN, NONE, Rule, accept_integer, validate_parameters

# The time since the last event if there is none: a century. NaN would make the column empty in a
# first partial_fit call without repeated events, and the estimators could then never use it.
_MAX_SECONDS = 100 * 365.25 * 86_400
SAMPLED_NEGATIVES_ATTRIBUTE = "has_sampled_negatives"  # a key of DataFrame.attrs
_ROWS_ARE_CANDIDATES = ContextVar("rows_are_candidates", default=False)


@contextmanager
def treat_rows_as_candidates() -> Iterator[None]:
    """Make ``transform`` use only the stored events, however deeply the transformer is nested."""
    with _ROWS_ARE_CANDIDATES.set(True):
        yield


class EventFeatures(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Append counts, elapsed times and histories of each row's strictly earlier events.

    For the user, each item column and each (user, item) pair, it appends ``log(1 + x)`` of the
    number of events in each window, and of the seconds since the last and the first event. A row
    sees the earlier events among those fitted and those in the same table, in any row order. Rows
    with the same user, item and time are one event. The output is a DataFrame with the columns and
    the index of ``X``. See :doc:`histories`.

    Parameters
    ----------
    user_column : column name or index
        The id of the user.
    item_columns : column name or index, or a list of them, default=()
        The ids of the item, such as a product and its category.
    time_column : "auto", or a column name or index, default="auto"
        The time of the event. "auto" selects a timestamp column as the estimators do. Numbers are
        seconds, unless their magnitude is that of epoch milliseconds, microseconds or nanoseconds.
    history_length : int, optional
        If positive, also append the user's last items of each item column, up to this many, as a
        list with the oldest first.
    windows : list of str or float, default=("1h", "30D")
        The lengths of the windows, as strings for ``pandas.Timedelta``, or as numbers in the unit
        of a numeric time column.
    max_events : int, default=10_000_000
        The most events per item column that the fitted state holds. The oldest are evicted.
    positives_only : bool, default=False
        Whether only the fitted rows with ``y > 0`` are events, or all of them if ``y`` is None.
        ``transform`` then uses only the stored events. Required for sampled negatives. Otherwise
        no label is read.

    Examples
    --------
    >>> X = pd.DataFrame({"user": ["a", "a", "b"], "item": [1, 1, 1], "time": [0, 60, 90]})
    >>> features = EventFeatures("user", "item", time_column="time").fit_transform(X)
    >>> np.expm1(features["item_log_count_1h"]).round().tolist()
    [0.0, 1.0, 2.0]
    """

    _rules: ClassVar[dict[str, list[Rule]]] = {
        "history_length": [NONE, accept_integer(0)],
        "windows": [ARRAY],
        "max_events": [accept_integer(1)],
        "positives_only": [BOOLEAN],
    }
    _state: EventState

    def __init__(
        self,
        user_column: Any,
        item_columns: Any = (),
        *,
        time_column: Any = "auto",
        history_length: int | None = None,
        windows: Any = ("1h", "30D"),
        max_events: int = 10_000_000,
        positives_only: bool = False,
    ) -> None:
        self.user_column = user_column
        self.item_columns = item_columns
        self.time_column = time_column
        self.history_length = history_length
        self.windows = windows
        self.max_events = max_events
        self.positives_only = positives_only

    def fit(self, X: Any, y: Any = None) -> Self:
        """Store the events of ``X``, in place of any earlier ones."""
        table = Table(X)
        return self._store(self._add_events(self._make_empty_state(table), table, y)[0], table)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add the events of ``X`` that are not stored yet."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y)
        validate_parameters(self)
        X = self._convert_records(X)
        if not count_rows(X):
            return self
        return self._store(self._add_events(self._state, self._validate_table(X), y)[0])

    def transform(self, X: Any) -> pd.DataFrame:
        """Return ``X`` and its features. The events of ``X`` are not stored."""
        table = self._validate_table(X)
        if self.positives_only or _ROWS_ARE_CANDIDATES.get():
            return self._append_features(table, self._state, _read_queries(self._state, table))
        return self._append_features(table, *self._add_events(self._state, table))

    def fit_transform(self, X: Any, y: Any = None) -> pd.DataFrame:
        """Return ``fit(X).transform(X)``, but read and sort ``X`` only once."""
        table = Table(X)
        state, queries = self._add_events(self._make_empty_state(table), table, y)
        if self.positives_only:
            queries = _read_queries(state, table)
        return self._store(state, table)._append_features(table, state, queries)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns of ``X``, and then those of the appended columns."""
        check_is_fitted(self)
        names = self._state.column_names
        if names is None or (input_features is not None and hasattr(self, "feature_names_in_")):
            names = super().get_feature_names_out(input_features).tolist()
        return np.fromiter([*names, *_name_features(self._state, names)], object)

    def _make_empty_state(self, table: Table) -> EventState:
        validate_parameters(self)
        table.validate_unique_names()
        if table.container == "sparse matrix":
            raise TypeError("X is a sparse matrix, but EventFeatures takes a data frame or array.")
        reader = EventReader.infer(table, self.user_column, self.item_columns, self.time_column)
        windows = {str(window): _read_window(window, reader) for window in self.windows}
        history_length = int(self.history_length or 0)
        log = EventLog.make_empty(len(reader.item_fields), history_length > 0)
        state = EventState(table.column_names, reader, windows, history_length, log)
        names = [table.get_column_name(index) for index in range(table.n_columns)]
        if duplicates := [name for name in _name_features(state, names) if name in names]:
            raise ValueError(
                f"X has a column named {duplicates[0]!r}, as an appended feature will. Rename it."
            )
        return state

    def _add_events(
        self, state: EventState, table: Table, y: Any = None
    ) -> tuple[EventState, list[Queries]]:
        events = state.reader.read(table)
        if self.positives_only and y is not None:
            is_positive = _mask_positives(y, table.n_rows)
            events = events._replace(times=np.where(is_positive, events.times, np.nan))
        elif (
            isinstance(table.data, pd.DataFrame) and SAMPLED_NEGATIVES_ATTRIBUTE in table.data.attrs
        ):
            raise ValueError(
                "X is from sample_negatives, and its negatives would count as events. Pass "
                "positives_only=True to EventFeatures, and y to fit and partial_fit."
            )
        log, queries = state.log.add(events)
        return replace(state, log=log), queries

    def _store(self, state: EventState, first_table: Table | None = None) -> Self:
        if first_table is not None:
            empty_table = make_empty_table(first_table.column_names, first_table.n_columns)
            validate_data(self, empty_table, skip_check_array=True)
        self._state = replace(state, log=state.log.compact(self.max_events))
        return self

    def _convert_records(self, X: Any) -> Any:
        return convert_records(X, self._state.column_names)

    def _validate_table(self, X: Any) -> Table:
        check_is_fitted(self)
        names, table = self._state.column_names, Table(self._convert_records(X))
        if table.column_names != names or table.n_columns != self.n_features_in_:
            empty_table = make_empty_table(table.column_names, table.n_columns)
            validate_data(self, empty_table, reset=False, skip_check_array=True)
            if names and table.column_names:  # scikit-learn ignores names that are not strings
                raise ValueError(
                    f"X has the columns {table.column_names[:50]}, but had {names[:50]} during fit."
                )
        return table

    def _append_features(
        self, table: Table, state: EventState, queries: list[Queries]
    ) -> pd.DataFrame:
        frame = table.to_pandas()
        parts = [frame, pd.DataFrame(_compute_features(state, queries), frame.index, copy=False)]
        for item_index in range(len(state.log.histories)):
            history = _compute_history(state, item_index, queries[0])
            parts.append(pd.Series(history, frame.index, copy=False))
        output = pd.concat(parts, axis=1, ignore_index=True)
        output.columns = pd.Index(self.get_feature_names_out(), tupleize_cols=False)
        return output

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(super().__getstate__())
        if "_state" in attributes:
            attributes["_state"] = dump_state(attributes["_state"])
        return attributes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if "_state" in attributes:
            attributes = attributes | {"_state": load_state(attributes["_state"])}
        super().__setstate__(attributes)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_state")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = []
        return tags


def _read_queries(state: EventState, table: Table) -> list[Queries]:
    return make_queries(state.reader.read(table))


def _mask_positives(y: Any, n_rows: int) -> np.ndarray:
    labels = column_or_1d(y)
    if len(labels) != n_rows or not pd.api.types.is_numeric_dtype(labels):
        raise ValueError(
            f"positives_only=True needs a number or a boolean for each of the {n_rows} rows of X, "
            f"but y has {len(labels)} values of dtype {labels.dtype}."
        )
    return labels > 0


def _read_window(window: Any, reader: EventReader) -> float:
    """Return the length of a window in the unit of the times."""
    if isinstance(window, Real):
        length = float(window)
    else:
        seconds = pd.to_timedelta(window, errors="coerce").total_seconds()
        length = float(seconds) * reader.units_per_second
    if not length > 0:
        raise ValueError(
            f"windows contains {window!r}, but each must be a positive number or a duration such "
            "as '15min', '1h' or '7D'."
        )
    return length


def _name_features(state: EventState, column_names: list[Any]) -> list[Any]:
    """Each name starts with a column's, to which ``contributions`` attributes the feature."""
    user = column_names[state.reader.user_field.column_index]
    items = [column_names[field.column_index] for field in state.reader.item_fields]
    statistics = [f"log_count_{label}" for label in state.windows]
    statistics += ["log_time_since_last", "log_time_since_first"]
    pairs = [(user, statistic) for statistic in statistics]
    for item in items:
        pairs += [(item, statistic) for statistic in statistics]
        pairs += [(item, f"by_{user}_{statistic}") for statistic in statistics]
    pairs += [(item, "history") for item in items if state.history_length]
    # scikit-learn rejects a mixture of strings and other names, so those get tuples.
    return [
        f"{name}_{suffix}" if isinstance(name, str) else (name, suffix) for name, suffix in pairs
    ]


def _compute_features(state: EventState, queries: list[Queries]) -> np.ndarray:
    """Return logarithms, because the estimators would also embed integers as ids."""
    windows, n_rows = list(state.windows.values()), len(queries[0].is_missing)
    features = np.full((n_rows, len(queries), len(windows) + 2), np.nan, np.float32)
    record = np.dtype((np.void, features[0, 0].nbytes))  # one element scatters faster than a row
    for index, (points, row_indices, is_missing) in enumerate(queries):
        records = features.view(record)[:, index, 0]
        for block, summary in state.log.timelines[index].summarize(points, windows):
            elapsed = points[block].imag - np.stack([summary.last_times, summary.first_times])
            seconds = np.minimum(elapsed / state.reader.units_per_second, _MAX_SECONDS)
            values = np.concatenate([summary.counts, seconds], dtype=np.float32)
            records[row_indices[block]] = np.log1p(values).T.copy().view(record)[:, 0]
        features[is_missing, index] = np.nan
    return features.reshape(n_rows, -1)


def _compute_history(
    state: EventState, item_index: int, by_user: Queries
) -> pd.arrays.ArrowExtensionArray:
    offsets, codes, items = state.log.find_histories(item_index, by_user, state.history_length)
    dtype_family = state.reader.item_fields[item_index].dtype_family
    if dtype_family in NUMERIC_FAMILIES:
        items = pa.array(restore_values(items.to_pandas(), dtype_family))
    return pd.arrays.ArrowExtensionArray(pa.LargeListArray.from_arrays(offsets, items.take(codes)))
