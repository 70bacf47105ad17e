"""Timestamp and duration fields, both measured in seconds."""

import re
import threading
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from skctr._data.columns import Column, restore_values, to_numbers, to_strings
from skctr._data.fields.base import LETTER, ColumnProfile, Field, FieldValues
from skctr._data.table import Table
from skctr._data.time_zones import build_offset_table, infer_time_zone


class _CalendarPart(NamedTuple):
    unit_seconds: int
    value_at_epoch: int
    n_values: int


_CALENDAR_PARTS = {
    "hour": _CalendarPart(unit_seconds=3600, value_at_epoch=0, n_values=24),
    # Monday is 0, and 1970-01-01 was a Thursday.
    "weekday": _CalendarPart(unit_seconds=86_400, value_at_epoch=3, n_values=7),
}
_PARSE_HINT = "Parse it first, for example with pd.to_datetime(..., format=...)"
_DAY, _MONTH, _YEAR = r"(0?[1-9]|[12]\d|3[01])", r"(0?[1-9]|1[0-2])", r"(19|20)\d\d"
_MONTH_NAME = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_SEPARATOR = r"[-/.年月년월] ?"
_ORDINAL_DAY = rf"{_DAY}(st|nd|rd|th|\.)?"
_TIME = r"\d\d?(:\d\d[\d:.,]*)?(\pZ?[ap]m)?( ?[a-z]{1,4})?( ?[+-][\d:]+)?"
_DATE_FORMATS = (
    rf"{_YEAR}{_SEPARATOR}({_MONTH}|{_MONTH_NAME}){_SEPARATOR}{_DAY}[.日일]?",  # 2026-01-31
    rf"({_DAY}{_SEPARATOR}{_MONTH}|{_MONTH}{_SEPARATOR}{_DAY}){_SEPARATOR}{_YEAR}",  # 31.1.2026
    rf"({_DAY}/{_MONTH}|{_MONTH}/{_DAY})/\d\d",  # 1/31/26
    r"([0-3]\d[-.](0[1-9]|1[0-2])|(0[1-9]|1[0-2])[-.][0-3]\d)[-.]\d\d",  # 31.01.26, but not 1.2.26
    rf"{_ORDINAL_DAY}[-/ ]?{_MONTH_NAME}[-/ ]?\d\d",  # 31-Jan-26
    rf"{_ORDINAL_DAY}[-/ ]?(de |of )?{LETTER}{{3,}}[-/., ]*(de )?{_YEAR}",  # 31 janvier 2026
    rf"{_MONTH_NAME}[-/ ]+{_ORDINAL_DAY},?[-/ ]({_TIME} )?{_YEAR}",  # Jan 31st, 2026
    rf"{_YEAR}\d{{4}}T\d{{4}}(\d\d)?(Z|[+-][\d:]+)?",  # 20260131T1200Z
)
_WEEKDAY = rf"(mon|tue|wed|thu|fri|sat|sun)[a-z]* |{LETTER}+, "
DATE_PATTERN = rf"(?i)^({_WEEKDAY})?({'|'.join(_DATE_FORMATS)})((,? |T| at |:\d\d:){_TIME})?$"
_UTC_OFFSET_PATTERN = r"([T ]\d[\d:.,]*) ?(Z|[+-][\d:]+)$"  # group 1 is the time of day
# pandas skips other characters between digits, and so would read "12,5 min" as 125 minutes.
_DURATION_PATTERN = (
    r"^-?((\d+ days?,? \+?)?\d+:[0-5]\d(:[0-5]\d(\.\d+)?)?|(PT?)?(\d+(\.\d+)? ?[a-zA-Z]+,? ?)+)$"
)
_HOUR_MINUTE_PATTERN = r"^([01]?\d|2[0-3]):\d\d$"  # pandas requires the seconds
_WARNING_FILTER_LOCK = threading.Lock()  # overlapping catch_warnings would restore wrong filters


@dataclass(frozen=True)
class _TemporalField(Field):
    parse_hint: ClassVar[str] = f"{_PARSE_HINT}."

    def convert(self, table: Table, values: Column, dtype_family: str) -> Column | None:
        if dtype_family != "text":
            return None
        if self.column_index not in table.parsed_columns:
            table.parsed_columns[self.column_index] = self._parse_column(table, values)
        return table.parsed_columns[self.column_index]

    def _parse_column(self, table: Table, values: Column) -> Column:
        if self.dtype_family == "timestamp":
            # Arrow parses the usual forms of ISO 8601 with a fraction of pandas' overhead, if all
            # the strings have a UTC offset or none has.
            has_offset = re.search(_UTC_OFFSET_PATTERN, values[0].as_py() or "")
            with suppress(pa.ArrowInvalid):
                return values.cast(pa.timestamp("us", "UTC" if has_offset else None))
        parsed, is_unparsable = self.parse_strings(values)
        if is_unparsable.any():
            self.raise_invalid_value(table, values, int(is_unparsable.argmax()), self.parse_hint)
        return parsed

    @classmethod
    def parse_strings(cls, values: Column) -> tuple[Column, np.ndarray]:
        """Return the parsed values, and a mask of the non-missing strings that fail to parse."""
        strings = pc.utf8_trim_whitespace(to_strings(values)).to_pandas()
        parsed = cls._parse_series(strings)
        is_unparsable = parsed.isna() & ~strings.isin(["", "NaT"])
        return pa.array(parsed), is_unparsable.to_numpy()

    @staticmethod
    def _parse_series(strings: pd.Series) -> pd.Series:
        parsed = pd.to_datetime(strings, format="ISO8601", utc=True, errors="coerce")
        if parsed.dt.unit == "ns" and parsed.hasnans:  # that unit cannot hold the year 9999
            strings = strings.str.replace(r"(\.\d{6})\d+", r"\1", regex=True)
            return pd.to_datetime(strings, format="ISO8601", utc=True, errors="coerce")
        return parsed

    def get_onnx_dtype(self, has_long_ids: bool) -> type:
        return np.float64


@dataclass(frozen=True)
class TimestampField(_TemporalField):
    value_description = "timestamps"

    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        """Return a numeric field and its calendar fields, or one id field if it is categorical."""
        has_timestamp_dtype = column.dtype_family == "timestamp"
        if column.is_categorical:
            return [cls(column.name, column.index, "timestamp")] if has_timestamp_dtype else []
        if not has_timestamp_dtype and not _detect_timestamp_strings(column):
            return []
        main_field = cls(column.name, column.index, "timestamp", has_id=False, has_number=True)
        time_zone = _read_time_zone(column)
        calendar_fields = [
            CalendarField(column.name, column.index, "timestamp", part=part, time_zone=time_zone)
            for part in _CALENDAR_PARTS
        ]
        return [main_field, *calendar_fields]

    @property
    def derived_encodings(self) -> list[str]:
        return [] if self.has_id else list(_CALENDAR_PARTS)

    def parse_ids(self, strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        timestamps, is_unparsable = self.parse_strings(strings)
        return to_numbers(timestamps), is_unparsable


@dataclass(frozen=True)
class CalendarField(_TemporalField):
    """A timestamp's hour or weekday, as an id."""

    part: str = "hour"
    time_zone: str = "UTC"  # of the column during fit; later values are converted to it

    value_description = "timestamps"
    is_derived = True
    ids_depend_on_dtype = False

    def read(self, table: Table) -> FieldValues:
        seconds = to_numbers(self.get_values(table))
        if self.time_zone != "UTC":
            seconds = build_offset_table(self.time_zone).to_local(seconds)
        return FieldValues(pa.array(self.derive_numbers(seconds)))

    def derive_numbers(self, numbers: Any) -> Any:
        """``numbers`` are local times, in seconds."""
        unit_seconds, value_at_epoch, n_values = _CALENDAR_PARTS[self.part]
        return (numbers // unit_seconds + value_at_epoch) % n_values

    @property
    def display_name(self) -> Any:
        return f"{self.name} ({self.part})"

    def restore_ids(self, strings: pd.Series, names: list[Any] | None) -> pd.Index:
        return restore_values(strings, "integer")


@dataclass(frozen=True)
class DurationField(_TemporalField):
    value_description = "durations"
    parse_hint = "Convert it first, for example with pd.to_timedelta."

    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        if column.dtype_family != "duration":
            return []
        has_id = column.is_categorical
        return [cls(column.name, column.index, "duration", has_id=has_id, has_number=not has_id)]

    @staticmethod
    def _parse_series(strings: pd.Series) -> pd.Series:
        return pd.to_timedelta(strings, errors="coerce")

    def get_onnx_dtype(self, has_long_ids: bool) -> type:
        if self.has_id:
            raise ValueError(
                f"ONNX export does not support the durations of {self.name!r} as categories. "
                "Convert them to strings, or do not declare the column as categorical."
            )
        return np.float64


@dataclass(frozen=True)
class DurationStringField(DurationField):
    """Times of day and durations as strings, such as "14:05" or "1h 30m". The id is the seconds."""

    ids_depend_on_dtype = False

    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        """Accept strings that rarely repeat, if all parse, and each to a duration of its own."""
        if column.is_categorical or column.compute_match_fraction(_DURATION_PATTERN) <= 0.5:
            return []
        if not column.has_rare_values:
            return []
        for strings in (column.sample, pc.utf8_trim_whitespace(column.values).unique()):
            durations, is_unparsable = cls.parse_strings(strings)
            if is_unparsable.any() or durations.drop_null() != durations.drop_null().unique():
                return []
        has_repeats = 2 * len(strings) <= len(column.values) - column.values.null_count
        return [cls(column.name, column.index, "duration", has_id=has_repeats, has_number=True)]

    def read(self, table: Table) -> FieldValues:
        seconds = to_numbers(self.get_values(table))
        return FieldValues(pa.array(seconds), seconds)

    @staticmethod
    def _parse_series(strings: pd.Series) -> pd.Series:
        strings = strings.where(strings.str.match(_DURATION_PATTERN))
        strings = strings.mask(strings.str.match(_HOUR_MINUTE_PATTERN), strings + ":00")
        codes, uniques = pd.factorize(strings, use_na_sentinel=False)
        # pandas deprecates some unit names.
        with _WARNING_FILTER_LOCK, warnings.catch_warnings(action="ignore"):
            return pd.Series(pd.to_timedelta(uniques, errors="coerce")[codes])

    def restore_ids(self, strings: pd.Series, names: list[Any] | None) -> pd.Index:
        return pd.to_timedelta(pd.Index(strings.astype(float)), unit="s")

    def get_onnx_dtype(self, has_long_ids: bool) -> type:
        return np.float64


def _read_time_zone(column: ColumnProfile) -> str:
    """Return the zone of the column's dtype, or the one that its strings' UTC offsets imply."""
    if column.dtype_family == "timestamp":
        return getattr(column.values.type, "tz", None) or "UTC"
    strings = column.sample.filter(pc.match_substring_regex(column.sample, _UTC_OFFSET_PATTERN))
    local_strings = pc.replace_substring_regex(strings, _UTC_OFFSET_PATTERN, r"\1")
    seconds, local_seconds = (
        to_numbers(TimestampField.parse_strings(values)[0]) for values in (strings, local_strings)
    )
    # A sentinel's offset is arbitrary, and its local time may overflow.
    is_valid = (seconds > 0) & (seconds < pd.Timestamp.max.timestamp()) & ~np.isnan(local_seconds)
    if not is_valid.any():
        return "UTC"
    offsets = np.round(local_seconds - seconds)
    return infer_time_zone(seconds[is_valid].astype(np.int64), offsets[is_valid])


def _detect_timestamp_strings(column: ColumnProfile) -> bool:
    """Return whether the column holds ISO 8601 strings.

    Raise a ValueError for dates in any other format, because 01/02 is ambiguous.
    """
    if column.compute_match_fraction(DATE_PATTERN) <= 0.5:
        return False
    _, is_unparsable = TimestampField.parse_strings(column.values)
    if is_unparsable.any():
        hint = f"{_PARSE_HINT}, or cast it to the category dtype if the values are ids."
        column.raise_ambiguous_type("dates, but is not all ISO 8601", is_unparsable, hint)
    return True
