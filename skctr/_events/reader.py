"""Selection and reading of the user, item and time columns, with the estimators' field types."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from skctr._data.columns import compose_unicode, to_strings
from skctr._data.factorization import LabeledData, factorize
from skctr._data.fields.base import Field
from skctr._data.fields.numeric import NumericField
from skctr._data.schema import Schema
from skctr._data.schema_inference import infer_schema
from skctr._data.table import Table
from skctr._data.time_column import apply_time_column, detect_time_column
from skctr._hashing import hash_strings, make_salts

_MAX_SAMPLE_ROWS = 100_000  # to infer the field types and the time column
_BLOCK_SIZE = 2**14  # strings whose temporary arrays fit in the CPU cache
_SALT = make_salts(0)
_MIN_EPOCH_SECONDS = 1e8  # 1973. A thousand times as many are the year 5138.


class Ids(NamedTuple):
    strings: pa.Array
    keys: np.ndarray
    is_missing: np.ndarray


class Events(NamedTuple):
    """One entry per row of a table."""

    times: np.ndarray
    users: Ids
    items: list[Ids]  # one per item column


def hash_ids(strings: pa.Array) -> np.ndarray:
    keys = np.empty(len(strings), np.uint64)
    for start in range(0, len(strings), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        keys[block] = hash_strings(strings[block], _SALT)[0]
    return keys


def resolve_id_columns(table: Table, user_column: Any, item_columns: Any) -> list[int]:
    """Return the index of the user column, followed by those of the item columns."""
    if not pd.api.types.is_list_like(item_columns) or (
        isinstance(item_columns, tuple) and item_columns in (table.column_names or [])
    ):
        item_columns = [item_columns]
    item_indices = [table.get_column_index(column, "item_columns") for column in item_columns]
    return [table.get_column_index(user_column, "user_column"), *item_indices]


@dataclass(frozen=True)
class EventReader:
    time_field: Field
    user_field: Field
    item_fields: list[Field]
    units_per_second: float  # of the times

    @classmethod
    def infer(
        cls, table: Table, user_column: Any, item_columns: Any, time_column: Any
    ) -> EventReader:
        indices = resolve_id_columns(table, user_column, item_columns)
        n_id_columns = len(indices)
        is_auto = isinstance(time_column, str) and time_column == "auto"
        if is_auto:
            indices += [index for index in range(table.n_columns) if index not in indices]
        else:
            indices.append(table.get_column_index(time_column, "time_column"))
        if len(set(indices)) < len(indices):
            raise ValueError(
                f"user_column={user_column!r}, item_columns={item_columns!r} and "
                f"time_column={time_column!r} repeat a column. Pass each column once."
            )

        rows = np.arange(0, table.n_rows, -(-table.n_rows // _MAX_SAMPLE_ROWS))
        sample = table.take(rows)
        names = [table.get_column_name(index) for index in indices]
        selection = Table(pa.table(list(map(sample.get_column, indices)), list(map(str, names))))
        schema = infer_schema(selection, list(range(n_id_columns)), text_features=[])
        if is_auto:
            time_field = _detect_time_field(schema, selection)
        else:
            time_field = apply_time_column(schema, str(names[-1]))[0].column_fields[-1]
        time_field, user_field, *item_fields = (
            replace(field, name=names[field.column_index], column_index=indices[field.column_index])
            for field in (time_field, *schema.column_fields[:n_id_columns])
        )
        for field in (user_field, *item_fields):
            if field.is_pooled:
                raise ValueError(
                    f"Column {field.name!r} holds lists, but user_column and item_columns must "
                    "hold one id per row. Explode the column first, or pass another."
                )
        return cls(time_field, user_field, item_fields, _infer_time_unit(time_field, sample))

    def read(self, table: Table) -> Events:
        return Events(
            np.asarray(self.time_field.read(table).numbers),
            _read_ids(self.user_field, table),
            [_read_ids(field, table) for field in self.item_fields],
        )


def _read_ids(field: Field, table: Table) -> Ids:
    strings = compose_unicode(to_strings(field.read(table).ids))
    return Ids(strings, hash_ids(strings), pc.binary_length(strings).to_numpy() == 0)


def _detect_time_field(schema: Schema, table: Table) -> Field:
    ones = np.ones(table.n_rows)
    sample = factorize(schema, LabeledData(table, ones, ones, np.arange(table.n_rows)))
    time_column = detect_time_column(schema, sample, None, is_auto=True)
    if time_column is None or time_column.number_index is None:
        raise ValueError(
            "time_column='auto' found no column with a timestamp in at least half of the rows. "
            "Pass the name of a column of timestamps or numbers as time_column."
        )
    return schema.fields[time_column.number_index]


def _infer_time_unit(field: Field, table: Table) -> float:
    """Return the units per second, which are 1 unless the times are epoch ms, us or ns."""
    times = np.asarray(field.read(table).numbers)
    times = times[np.isfinite(times)]
    if not isinstance(field, NumericField) or not len(times):
        return 1.0
    median = np.median(times)
    return next((unit for unit in (1e9, 1e6, 1e3) if median >= _MIN_EPOCH_SECONDS * unit), 1.0)
