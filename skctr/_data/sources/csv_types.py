"""Conversion of CSV cells to typed columns, by the user's Arrow options or else as in pandas.

Arrow infers a column's type from the first block of the first file, and by other rules than
``pd.read_csv``, which reads the rows that the model later predicts. So cells are read as strings.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

# Raises ArrowInvalid unless it can convert every string.
type Parser = Callable[[pa.Array, csv.ConvertOptions], pa.Array]

_DEFAULTS = csv.ConvertOptions()
_PANDAS_NULL_VALUES = [*_DEFAULTS.null_values, "None", "<NA>"]
_TIMESTAMP = pa.timestamp("us")
_NULL = pa.scalar(None, pa.string())
_PRECHECK_ROWS = 16  # a failing cast is slow, because it formats an error for every string


class CsvTypeInference:
    """Finds each column's first parser that accepts all its values, however they are batched."""

    def __init__(self) -> None:
        self._parsers: dict[str, list[Parser]] = {}  # of the columns that have a value

    def observe_column(self, name: str, strings: pa.Array, options: csv.ConvertOptions) -> None:
        parsers = self._parsers.get(name, _PARSERS)
        if not parsers:
            return
        strings = _mask_null_values(strings, options)
        if strings.null_count < len(strings):
            parsers = _filter_parsers(parsers, strings, options)
            if not parsers and name not in self._parsers:
                _validate_padding(name, strings.drop_null())
            self._parsers[name] = parsers

    def has_values(self, name: str) -> bool:
        return name in self._parsers

    def parse_column(self, name: str, strings: pa.Array, options: csv.ConvertOptions) -> pa.Array:
        if parsers := self._parsers.get(name, _PARSERS):
            return parsers[0](_mask_null_values(strings, options), options)
        # Only Arrow knows which cells were quoted, and applies strings_can_be_null accordingly.
        if not options.quoted_strings_can_be_null:
            return strings
        return _mask_null_values(strings, options)


def _mask_null_values(strings: pa.Array, options: csv.ConvertOptions) -> pa.Array:
    """An empty cell is missing under any ``null_values``, as is an empty string in memory."""
    null_values = options.null_values
    if null_values == _DEFAULTS.null_values:
        null_values = _PANDAS_NULL_VALUES
    is_null = pc.is_in(strings, pa.array(["", *null_values], pa.string()))
    return pc.if_else(is_null, _NULL, strings) if is_null.true_count else strings


def _validate_padding(name: str, strings: pa.Array) -> None:
    """Reject a column of padded words: trimmed or not, its ids could be unseen at prediction."""
    padded = strings.filter(pc.match_substring_regex(strings, r"^( +\S+ *|\S+ +)$"))
    if len(padded) > len(strings) / 2:
        raise ValueError(
            f"Column {name!r} has spaces around its values, such as {padded[0].as_py()!r}. Remove "
            "them from the CSV file, or keep them as part of the ids with "
            f"pyarrow.csv.ConvertOptions(column_types={{{name!r}: pyarrow.string()}})."
        )


def _filter_parsers(
    parsers: list[Parser], strings: pa.Array, options: csv.ConvertOptions
) -> list[Parser]:
    accepted: list[Parser] = []
    for parser in parsers:
        with suppress(pa.ArrowInvalid):
            if not (_parse_int64 in accepted and parser in _ACCEPT_EVERY_INTEGER):
                parser(strings[:_PRECHECK_ROWS], options)
                parser(strings, options)
            accepted.append(parser)
    return accepted


def _may_contain(strings: pa.Array, characters: str) -> bool:
    """Search the whole data buffer, which is much faster than a kernel over its strings."""
    data = bytes(strings.buffers()[2] or b"")
    return any(byte in data for byte in characters.encode())


def _trim_padding(strings: pa.Array) -> pa.Array:
    return pc.ascii_trim(strings, " \t") if _may_contain(strings, " \t") else strings


def _parse_integer_strings(strings: pa.Array, options: csv.ConvertOptions) -> pa.Array:
    """Integers beyond 64 bits stay strings, because ``float64`` would round them."""
    strings = pc.ascii_ltrim(_trim_padding(strings), "+")
    if pc.ascii_is_decimal(pc.ascii_ltrim(strings, "-")).false_count:
        raise pa.ArrowInvalid("Not decimal integers")
    return strings


def _cast_integers(strings: pa.Array, options: csv.ConvertOptions, dtype: pa.DataType) -> pa.Array:
    if _may_contain(strings, " \t+xX"):  # a cast rejects padding and "+1", and accepts "0x1F"
        strings = _parse_integer_strings(strings, options)
    return strings.cast(dtype)


_parse_int64 = partial(_cast_integers, dtype=pa.int64())
_parse_uint64 = partial(_cast_integers, dtype=pa.uint64())


def _parse_booleans(strings: pa.Array, options: csv.ConvertOptions) -> pa.Array:
    true_values, false_values = options.true_values, options.false_values
    if (true_values, false_values) == (_DEFAULTS.true_values, _DEFAULTS.false_values):
        strings, true_values, false_values = pc.ascii_lower(strings), ["true"], ["false"]
    indices = pc.index_in(strings, pa.array([*true_values, *false_values], pa.string()))
    if indices.null_count > strings.null_count:
        raise pa.ArrowInvalid("Not true_values or false_values")
    return pc.less(indices, len(true_values))


def _parse_floats(strings: pa.Array, options: csv.ConvertOptions) -> pa.Array:
    if options.decimal_point != ".":
        if pc.match_substring(strings, ".").true_count:
            raise pa.ArrowInvalid("Not the decimal_point")
        strings = pc.replace_substring(strings, options.decimal_point, ".")
    return _trim_padding(strings).cast(pa.float64())


def _parse_timestamps(strings: pa.Array, options: csv.ConvertOptions) -> pa.Array:
    """Parse the formats in ``timestamp_parsers``, and ISO 8601 in UTC or without a time zone.

    ISO 8601 with another offset stays a string, from which the field infers its time zone.
    """
    columns = []
    for pattern in options.timestamp_parsers:
        if isinstance(pattern, str):
            columns.append(pc.strptime(strings, pattern, "us", error_is_null=True).cast(_TIMESTAMP))
            strings = pc.if_else(columns[-1].is_valid(), _NULL, strings)
    if _may_contain(strings, "+Z"):
        strings = pc.ascii_rtrim(pc.replace_substring(strings, "+00:00", ""), "Z")
    return pc.coalesce(*columns, strings.cast(_TIMESTAMP))


# In order of preference. A column that none of them accepts keeps its strings.
_PARSERS: list[Parser] = [
    _parse_int64,
    _parse_uint64,
    _parse_integer_strings,
    _parse_booleans,
    _parse_floats,
    _parse_timestamps,
]
_ACCEPT_EVERY_INTEGER = (_parse_integer_strings, _parse_floats)
