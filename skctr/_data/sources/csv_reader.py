"""Reading of a CSV dataset: one pass infers the column types, and later passes convert to them.

pyarrow keeps a dataset's ``encoding`` in scan options that it can neither copy nor report. So those
options are shared unchanged, and columns are requested as strings through the schema.
"""

import csv
import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, override

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from skctr._data.sources.csv_types import CsvTypeInference
from skctr._data.sources.dataset_reader import DatasetReader

_ENCODING_HINT = (
    "The file is not UTF-8. Pass its encoding to pyarrow.dataset.CsvFileFormat, for example as "
    'read_options=pyarrow.csv.ReadOptions(encoding="cp1252") or "utf-16".'
)
_DELIMITER_HINT = (
    "Pass the file's delimiter to pyarrow.dataset.CsvFileFormat, for example as "
    'parse_options=pyarrow.csv.ParseOptions(delimiter=";")'
)
# By a substring of the error message. UTF-16 has a NUL byte in every ASCII character.
_ERROR_HINTS = {
    "invalid UTF8": _ENCODING_HINT,
    "codec can't decode": _ENCODING_HINT,
    "\0": _ENCODING_HINT,
    "multiple columns named": (
        "Give every column a unique name, for example with "
        "pyarrow.csv.ReadOptions(column_names=[...], skip_rows=1)."
    ),
    "columns, got": f"{_DELIMITER_HINT}, with pad_short_rows=True for short rows, or repair it.",
}


def make_reader(dataset: Any, name: str = "dataset") -> DatasetReader:
    if not isinstance(dataset, ds.Dataset):
        raise TypeError(
            f"{name} must be a pyarrow.dataset.Dataset, not {type(dataset).__name__}. Open it "
            'with pyarrow.dataset.dataset(path, format="parquet"), or use fit for a table.'
        )
    try:
        files = [file for file in dataset.get_fragments() if isinstance(file, ds.FileFragment)]
    except ValueError:  # a filtered dataset does not expose its fragments
        files = []
    reader_type = CsvReader if any(map(_is_csv, files or [dataset])) else DatasetReader
    return reader_type(dataset, files, name)


class _Profile(NamedTuple):
    types: CsvTypeInference
    n_rows: int


class CsvReader(DatasetReader):
    """Streams a dataset with CSV files. Arrow converts only the columns that the user has typed."""

    def __init__(self, dataset: Any, files: list[Any], name: str) -> None:
        files = [_allow_quoted_newlines(file) if _is_csv(file) else file for file in files]
        super().__init__(dataset, files, name)
        self.column_names = _name_columns(self.column_names)
        if not files:
            names = self._find_untyped_columns(dataset, self._read_first_schema().names)
            self._dataset = _request_strings(dataset, names)

    @override
    def count_rows(self, column: str) -> int:
        return self._profile.n_rows

    @override
    def find_auxiliary_columns(self) -> set[str]:
        """Return the column without a header or a value that a trailing separator adds, if any."""
        names = zip(self.column_names, self._schema.names, strict=True)
        return super().find_auxiliary_columns() | {
            name for name, header in names if not header and not self._profile.types.has_values("")
        }

    @override
    def compute_fingerprint(self) -> int:
        checksum = super().compute_fingerprint()
        for source in filter(_is_csv, self._files or [self._dataset]):
            options = source.format.default_fragment_scan_options
            settings = source.format.parse_options, options.read_options, options.convert_options
            checksum = zlib.crc32(repr(settings).encode(), checksum)
        return checksum

    @override
    def _make_missing_column_hint(self, name: str) -> str:
        if name in map(str.strip, self.column_names):
            return "Remove the spaces around the names in the header."
        if any(header.startswith("sep=") for header in self.column_names[:1]):
            return (
                f"The first line only declares the delimiter. {_DELIMITER_HINT}, and "
                "read_options=pyarrow.csv.ReadOptions(column_names=[...], skip_rows=2)."
            )
        return f"{_DELIMITER_HINT}." if len(self.column_names) == 1 else ""

    @override
    def _make_error_hint(self, message: str) -> str:
        hints = (hint for substring, hint in _ERROR_HINTS.items() if substring in message)
        return next(hints, super()._make_error_hint(message))

    @override
    def _read_first_schema(self) -> pa.Schema:
        if self._files or not self.paths:
            return super()._read_first_schema()
        return self._dataset.format.inspect(self._dataset.files[0], self._dataset.filesystem)

    @override
    def _read_stored_columns(self, columns: list[str]) -> Iterator[tuple[Any, pa.RecordBatch]]:
        types = self._profile.types
        for file, batch, unparsed_columns in self._scan_strings():
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
            for name in unparsed_columns.intersection(columns):
                arrays[name] = types.parse_column(name, arrays[name], _get_convert_options(file))
            yield file, pa.record_batch(arrays)

    @override
    def _select_scan_types(self, file: Any, names: list[str]) -> dict[str, pa.DataType]:
        string_types = dict.fromkeys(self._find_untyped_columns(file, names), pa.string())
        return super()._select_scan_types(file, names) | string_types

    @cached_property
    def _profile(self) -> _Profile:
        types, n_rows = CsvTypeInference(), 0
        for file, batch, unparsed_columns in self._scan_strings():
            n_rows += len(batch)
            for name in unparsed_columns:
                types.observe_column(name, batch[name], _get_convert_options(file))
        return _Profile(types, n_rows)

    def _scan_strings(self) -> Iterator[tuple[Any, pa.RecordBatch, set[str]]]:
        """Yield each fragment, a batch of its non-empty rows, and the columns to parse."""
        names = self._schema.names
        for file, batch in self._scan(names):
            if not _is_csv(file):
                yield file, batch, set()
                continue
            with self._name_file_in_errors(file.path):
                header = file.physical_schema.names
            _validate_header(file.path, header, names)
            strings = {field.name for field in batch.schema if pa.types.is_string(field.type)}
            batch = _drop_empty_rows(batch, set(header).intersection(batch.schema.names))
            yield file, batch, strings & self._find_untyped_columns(file, header)

    def _find_untyped_columns(self, source: Any, names: list[str]) -> set[str]:
        """Return the ``names`` of a CSV fragment or dataset to which the user has given no type."""
        if not _is_csv(source):
            return set()
        options = _get_convert_options(source)
        if options.include_columns:
            raise ValueError(
                f"The {self.name} has include_columns={options.include_columns}, which Arrow "
                "cannot scan. Remove it, and select the columns with dataset.replace_schema."
            )
        if options.default_column_type is not None:
            return set()
        return set(names) - set(options.column_types) - self._user_typed_columns


def _is_csv(source: Any) -> bool:
    return isinstance(getattr(source, "format", None), ds.CsvFileFormat)


def _get_convert_options(source: Any) -> Any:
    return source.format.default_fragment_scan_options.convert_options


def _allow_quoted_newlines(file: Any) -> Any:
    """Return a copy of a fragment with ``newlines_in_values``, which pandas always has."""
    parse_options = file.format.parse_options
    parse_options.newlines_in_values = True
    file_format = ds.CsvFileFormat(parse_options, file.format.default_fragment_scan_options)
    source = file.path if file.buffer is None else file.buffer
    return file_format.make_fragment(source, file.filesystem, file.partition_expression)


def _request_strings(dataset: Any, names: set[str]) -> Any:
    """Return a filtered dataset with ``names`` as strings, except those that its filter uses."""
    for index, field in enumerate(dataset.schema):
        if field.name in names:
            # replace_schema can remove and add a column, but not change its type.
            remaining = dataset.replace_schema(dataset.schema.remove(index))
            with suppress(pa.ArrowInvalid):
                remaining.scanner(columns=[])  # raises if the filter uses the column
                schema = remaining.schema.insert(index, field.with_type(pa.string()))
                dataset = remaining.replace_schema(schema)
    return dataset


def _name_columns(header: list[str]) -> list[str]:
    """Name a column without a header, such as a stored index, as ``pd.read_csv`` does."""
    if "" not in header:
        return header
    line = pd.DataFrame(columns=header).to_csv(index=False, quoting=csv.QUOTE_ALL)
    return pd.read_csv(io.StringIO(line)).columns.tolist()


def _validate_header(path: str, header: list[str], names: list[str]) -> None:
    """Reject a file whose columns would be read as missing only because of its formatting."""
    absent_names = {name.strip() for name in set(names) - set(header)}
    is_padded = any(name.strip() in absent_names for name in set(header) - set(names))
    if is_padded or set(header).isdisjoint(names):
        raise ValueError(
            f"The header of {path} is {header[:50]}, but the dataset's columns are {names[:50]}. "
            "Save all files with the same delimiter, and the same spaces around column names."
        )


def _drop_empty_rows(batch: pa.RecordBatch, names: Iterable[str]) -> pa.RecordBatch:
    """Drop the rows of separators alone, which a spreadsheet saves for formatted empty cells."""
    is_empty = pa.repeat(True, len(batch))
    for column in map(batch.column, names):
        is_blank = column.is_null()
        if pa.types.is_string(column.type):
            is_blank = pc.equal(pc.ascii_trim_whitespace(column), "").fill_null(True)
        is_empty = pc.and_(is_empty, is_blank)
        if not is_empty.true_count:
            return batch
    return batch.filter(pc.invert(is_empty))
