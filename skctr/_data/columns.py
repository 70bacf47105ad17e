"""Conversions between Arrow columns, canonical id strings and floats.

An id is identified by its canonical string, so 7, 7.0 and "7" are the same id. The canonical string
of a missing value is "", as in a CSV file.
"""

import operator
from collections.abc import Sequence
from datetime import time
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

type Column = pa.Array | pa.ChunkedArray

STRING = pa.large_string()
# From these magnitudes up, several integers round to the same float.
EXACT_INTEGER_LIMITS = {"float32": 2**24, "float64": 2**53}
NUMERIC_FAMILIES = ("integer", "float32", "float64")
NUMBER_PATTERN = r"(?i)^[+-]?(\d+\.?\d*(e[+-]?\d+)?|\.\d+(e[+-]?\d+)?|inf|infinity|nan)$"

# Each family's Arrow types, as the suffixes of their pyarrow.types.is_* predicates.
_FAMILY_TYPE_NAMES = {
    "text": ("string", "large_string", "string_view"),
    "integer": ("integer",),
    "boolean": ("boolean",),
    "empty": ("null",),
    "decimal": ("decimal",),
    "timestamp": ("timestamp", "date"),
    "duration": ("duration",),
    "time": ("time",),
    "bytes": ("binary", "large_binary", "binary_view", "fixed_size_binary"),
    "list": ("list", "large_list", "fixed_size_list", "list_view", "large_list_view"),
}
# Types that are identified by str(value) instead of their Arrow storage.
_FORMATTED_PANDAS_DTYPES = (pd.PeriodDtype, pd.IntervalDtype)
_FORMATTED_EXTENSION_NAMES = ("arrow.uuid", "pandas.period", "pandas.interval")
# The most common types, for which normalize_column returns early.
_NORMALIZED_TYPE_IDS = {dtype.id for dtype in (STRING, pa.float64(), pa.int64())}
_COLLECTION_TYPES = (list, tuple, set, frozenset, np.ndarray)
_ARROW_CELL_TYPES = (str, int, float, bytes, bytearray, list, tuple, np.generic)
_BOOLEAN_LITERALS = pa.array(["false", "true"], STRING)
_EMPTY_STRING = pa.scalar("", STRING)
_UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MAX_INT64_DIGITS = 18  # every integer with this many digits fits in int64


def to_arrow_column(values: Any, name: Any, unpacks_cells: bool = True) -> Column:
    """Convert a numpy or pandas array to Arrow, zero-copy where possible.

    ``name`` is the column name, for error messages. Unless ``unpacks_cells``, a tensor or another
    array-like cell is converted to ``str(cell)`` instead of its elements.
    """
    if isinstance(values, pd.Categorical):
        # Strings in Arrow storage are not copied, so the unused ones cost nothing.
        is_zero_copy = isinstance(values.categories.array, pd.arrays.ArrowStringArray)
        if len(values.categories) > len(values) and not is_zero_copy:
            values = values.remove_unused_categories()
        categories = concat_columns([to_arrow_column(values.categories.array, name, unpacks_cells)])
        codes = pa.array(values.codes, mask=values.codes < 0)
        return pa.DictionaryArray.from_arrays(codes, categories, safe=False)
    if hasattr(values, "__arrow_array__") and not isinstance(
        values.dtype, _FORMATTED_PANDAS_DTYPES
    ):
        try:
            return values.__arrow_array__()
        except UnicodeError:  # a lone surrogate
            return _convert_objects(values.tolist(), name)
    if isinstance(values, pd.api.extensions.ExtensionArray) and values.dtype.kind != "M":
        values = np.asarray(values)
    if values.dtype.kind == "c":
        raise ValueError(
            f"Complex data not supported: column {name!r}. Split it into a real and an imaginary "
            "column."
        )
    try:
        column = pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError, TypeError, ValueError:
        cells = values.tolist()
        unpacked_cells = list(map(_unpack_cell, cells)) if unpacks_cells else cells
        if any(map(operator.is_not, cells, unpacked_cells, strict=True)):
            return to_arrow_column(np.fromiter(unpacked_cells, object), name)
        return _convert_objects(cells, name, unpacks_cells)
    # A single bytes or date object makes Arrow coerce all strings to bytes, or datetimes to dates.
    if values.dtype == object and get_dtype_family(column.type) in ("bytes", "timestamp"):
        object_types = set(map(type, values[pd.notna(values)]))
        if len(object_types) > 1:
            return _convert_objects(values.tolist(), name)
    return column


def _unpack_cell(cell: Any) -> Any:
    """Convert a tensor, a series or a range to a list or, if it has no dimensions, to a scalar."""
    if isinstance(cell, _ARROW_CELL_TYPES) or (isinstance(cell, np.ndarray) and cell.ndim):
        return cell
    if to_list := getattr(cell, "tolist", None) or getattr(cell, "to_list", None):
        return to_list()
    return list(cell) if isinstance(cell, Sequence) else cell


def _convert_objects(cells: list[Any], name: Any, unpacks_cells: bool = True) -> pa.Array:
    """Convert mixed-type objects to canonical strings, or to lists if any is a collection."""
    if any(isinstance(cell, _COLLECTION_TYPES) for cell in cells):
        return _convert_collections(cells, name, unpacks_cells)
    strings = np.full(len(cells), "", dtype=object)
    rows_by_type: dict[type, list[int]] = {}
    for row, cell in enumerate(cells):
        rows_by_type.setdefault(type(cell), []).append(row)
    for cell_type, rows in rows_by_type.items():
        values = [cells[row] for row in rows]
        if issubclass(cell_type, dict | complex) or (unpacks_cells and _is_opaque(values[0])):
            # scikit-learn's estimator checks match "argument must be a string".
            raise TypeError(
                f"Column {name!r} holds {values[0]!r} in row {rows[0]}, but each cell of the "
                "argument must be a string, a number, a date or a list. Convert or drop the column."
            )
        if issubclass(cell_type, float | np.floating | bytes | Decimal | time):
            try:
                column = pa.array(values, from_pandas=True)
            except pa.ArrowException, TypeError:  # a long double, or a huge or infinite Decimal
                column = pa.array(map(float, values), from_pandas=True)
            strings[rows] = to_strings(normalize_column(column)).to_pylist()
        else:  # UTF-8 has no lone surrogates, so they are escaped
            strings[rows] = [
                "" if pd.isna(value) else str(value).encode(errors="backslashreplace")
                for value in values
            ]
    return pa.array(strings, STRING)


def _is_opaque(cell: Any) -> bool:
    """Whether ``str(cell)`` is a memory address, or the summary of a matrix."""
    return str(cell) == object.__repr__(cell) or bool(getattr(cell, "shape", ()))


def _convert_collections(cells: list[Any], name: Any, unpacks_cells: bool) -> pa.Array:
    """Return a list array. A scalar becomes a one-element list, a missing value an empty list."""
    lists: list[Any] = []
    for cell in cells:
        if isinstance(cell, _COLLECTION_TYPES):
            lists.append(cell)
        else:
            lists.append([] if pd.isna(cell) else [cell])
    if any(isinstance(element, _COLLECTION_TYPES) for element in chain.from_iterable(lists)):
        raise TypeError(f"Column {name!r} holds nested lists. Flatten each cell first.")
    elements = to_arrow_column(np.fromiter(chain.from_iterable(lists), object), name, unpacks_cells)
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, lists)]), elements)


@lru_cache(maxsize=256)
def get_dtype_family(arrow_type: pa.DataType) -> str:
    """Return the dtype family of an Arrow type, or of a dictionary type's values."""
    if types.is_dictionary(arrow_type):
        return get_dtype_family(arrow_type.value_type)
    if types.is_floating(arrow_type):
        return "float64" if arrow_type.bit_width == 64 else "float32"
    for dtype_family, type_names in _FAMILY_TYPE_NAMES.items():
        if any(getattr(types, f"is_{type_name}")(arrow_type) for type_name in type_names):
            return dtype_family
    return "other"


def concat_columns(columns: list[Column]) -> pa.Array:
    """Concatenate columns of one type into a contiguous array. A single chunk is not copied."""
    chunks = [chunk for column in columns for chunk in _get_chunks(column)]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def _get_chunks(column: Column) -> list[pa.Array]:
    if isinstance(column, pa.Array):
        return [column]
    return [column.chunk(0)] if column.num_chunks == 1 else column.chunks


def normalize_column(column: Column) -> Column:
    """Convert a column to strings, integers, floats, booleans, timestamps, durations or lists."""
    dtype = column.type
    if dtype.id in _NORMALIZED_TYPE_IDS:
        return column
    if isinstance(dtype, pa.BaseExtensionType):
        return normalize_column(concat_columns([column]).storage)
    if types.is_dictionary(dtype):
        chunks = _get_chunks(column)
        return pa.chunked_array(
            [normalize_column(chunk.dictionary).take(chunk.indices) for chunk in chunks]
        )
    dtype_family = get_dtype_family(dtype)
    if dtype_family == "decimal":
        return _normalize_decimals(column)
    if dtype_family in ("text", "time", "bytes") and dtype != STRING:
        return to_strings(column)
    return column.cast(pa.float32()) if types.is_float16(dtype) else column


def _normalize_decimals(column: Column) -> Column:
    """Return ``float64`` if any value is fractional, else ``int64``, or strings on overflow."""
    strings = pc.replace_substring_regex(column.cast(STRING), r"\.0*$", "")
    if pc.any(pc.match_substring_regex(strings, r"[.E]")).as_py():
        return strings.cast(pa.float64())
    max_length = pc.max(pc.binary_length(strings)).as_py() or 0
    return strings.cast(pa.int64()) if max_length <= _MAX_INT64_DIGITS else strings


def format_extension_values(column: Column) -> Column:
    """Convert UUIDs, periods and intervals to ``str(value)``. Return other columns unchanged."""
    dtype = column.type.value_type if types.is_dictionary(column.type) else column.type
    if getattr(dtype, "extension_name", "") not in _FORMATTED_EXTENSION_NAMES:
        return column
    if types.is_dictionary(column.type):
        chunks = _get_chunks(column)
        return pa.chunked_array(
            [format_extension_values(chunk.dictionary).take(chunk.indices) for chunk in chunks]
        )
    cells = column.to_pylist() if dtype.extension_name == "arrow.uuid" else column.to_pandas()
    return _convert_objects(list(cells), dtype)


def to_strings(column: Column) -> pa.Array:
    """Return the canonical string of each value, as a ``large_string`` array without nulls."""
    array = concat_columns([column])
    dtype_family = get_dtype_family(column.type)
    if dtype_family in EXACT_INTEGER_LIMITS:
        return _format_floats(array, EXACT_INTEGER_LIMITS[dtype_family])
    if dtype_family == "boolean":
        array = pc.if_else(array, "True", "False")
    elif dtype_family == "timestamp":
        array = _to_utc_microseconds(array).cast(STRING)
        array = pc.replace_substring_regex(array, r"( 00:00:00)?\.0+$", "")
    elif dtype_family == "bytes":  # latin-1 preserves ASCII and decodes every other byte
        series = pd.Series(array.to_numpy(zero_copy_only=False), dtype=object)
        array = pa.array(series.str.decode("latin-1"))
    if array.type != STRING:
        array = array.cast(STRING)
    return array.fill_null(_EMPTY_STRING) if array.null_count else array


def _format_floats(array: pa.Array, exact_integer_limit: int) -> pa.Array:
    """Return canonical strings: 7.0 is "7", 7.5 is "7.5", and NaN is ""."""
    values = array.to_numpy(zero_copy_only=False)
    is_exact = np.abs(values) < exact_integer_limit
    is_integer = is_exact & (values == np.floor(values))
    integers = np.where(is_integer, values, 0).astype(np.int64)
    strings = pa.array(integers, mask=~is_integer).cast(STRING)
    if strings.null_count > np.isnan(values).sum():
        float_strings = pa.array(values, from_pandas=True).cast(STRING)
        # The "~" prefix prevents a float that has lost precision from matching an exact integer id.
        prefixed_strings = pc.utf8_replace_slice(float_strings, 0, 0, "~")
        strings = pc.coalesce(strings, pc.if_else(is_exact, float_strings, prefixed_strings))
    return strings.fill_null(_EMPTY_STRING) if strings.null_count else strings


def compose_unicode(strings: pa.Array) -> pa.Array:
    """Return a ``large_string`` array in Unicode's NFC form. ASCII strings are not copied."""
    _, offset_buffer, data_buffer = strings.buffers()
    if not len(strings) or data_buffer is None:
        return strings
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1, strings.offset * 8)
    data = np.frombuffer(data_buffer, np.uint8)[offsets[0] : offsets[-1]]
    # A smaller first byte is a code point below U+0300, which NFC never changes.
    return strings if data.max(initial=0) < 0xCC else pc.utf8_normalize(strings, "NFC")


def add_decimal_variants(strings: pa.Array) -> list[pa.Array]:
    """Return ``strings`` and a copy whose integers are formatted as floats ("7" as "7.0")."""
    return [strings, pc.replace_substring_regex(strings, r"^-?\d+$", r"\0.0")]


def restore_values(strings: pd.Series, dtype_family: str) -> pd.Index:
    """Convert canonical strings back to ``dtype_family``. Missing values are NaN or NA."""
    if dtype_family == "boolean":
        return pd.Index(strings.map({"True": True, "False": False}))
    if dtype_family == "timestamp":
        return pd.Index(pd.to_datetime(strings, format="ISO8601"))
    if dtype_family not in NUMERIC_FAMILIES:
        return pd.Index(strings)
    try:
        numbers = pd.to_numeric(strings.str.lstrip("~"), dtype_backend="numpy_nullable")
    except ValueError:  # partial_fit has added non-numeric ids
        return pd.Index(strings)
    return pd.Index(numbers if numbers.hasnans else numbers.to_numpy(numbers.dtype.numpy_dtype))


def has_only_digits(strings: Column) -> bool:
    """Whether every string consists of ASCII digits. Much faster than a regular expression."""
    return not strings.null_count and bool(pc.all(pc.ascii_is_decimal(strings)).as_py())


def parse_numbers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Parse canonical strings as ``float64``, with "true" and "false" as 1 and 0.

    Return the numbers, NaN where parsing fails, and a mask of the non-empty strings that fail.
    """
    if has_only_digits(strings):
        numbers = strings.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return numbers, np.zeros(len(strings), bool)
    strings = pc.utf8_trim(strings, " \t~")
    is_number = pc.match_substring_regex(strings, NUMBER_PATTERN)
    numbers = pc.if_else(is_number, strings, None).cast(pa.float64())
    is_invalid = pc.and_not(pc.not_equal(strings, _EMPTY_STRING), is_number)
    if pc.any(is_invalid).as_py():
        booleans = pc.index_in(pc.ascii_lower(strings), _BOOLEAN_LITERALS)
        numbers = pc.coalesce(numbers, booleans.cast(pa.float64()))
        is_invalid = pc.and_(is_invalid, booleans.is_null())
    is_invalid = is_invalid.fill_null(False)
    return numbers.to_numpy(zero_copy_only=False), is_invalid.to_numpy(zero_copy_only=False)


def to_numbers(column: Column) -> np.ndarray:
    """Return ``float64`` values, with timestamps and durations in seconds and NaN for missing."""
    dtype_family = get_dtype_family(column.type)
    if dtype_family == "timestamp":
        return to_numbers(_to_utc_microseconds(column).cast(pa.int64())) / 1e6
    if dtype_family == "duration":
        return to_numbers(column.cast(pa.int64())) / _UNITS_PER_SECOND[column.type.unit]
    if dtype_family in ("boolean", "empty"):
        column = column.cast(pa.float64())
    return column.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)


def _to_utc_microseconds(column: Column) -> Column:
    """Cast to ``timestamp[us]`` in UTC. Time-zone-naive timestamps are assumed to be UTC."""
    return column.cast(pa.timestamp("us"), safe=False)
