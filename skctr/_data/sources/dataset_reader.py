"""Sequential reading of an Arrow dataset, one record batch at a time."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from skctr._data.sources.layouts import to_plain_layout
from skctr._parallel import get_thread_count

_BATCH_ROWS = 8192  # per record batch
_CHECKSUM_BLOCK_BYTES = 2**22
_SCAN_OPTIONS = {"batch_readahead": 0, "use_threads": False}  # to bound the memory use


class FileBatch(NamedTuple):
    """A record batch with the column types of its file, which may differ from other files'."""

    path: str
    batch: pa.RecordBatch


class DatasetReader:
    """Streams a ``pyarrow.dataset.Dataset``. Error messages refer to it by ``name``.

    ``files`` are its fragments, or none if it is filtered or in memory.
    """

    def __init__(self, dataset: Any, files: list[Any], name: str) -> None:
        self._dataset, self._files, self._schema = dataset, files, dataset.schema
        self.name = name
        # File discovery sorts lexicographically, with day=10 before day=9. Any other order was
        # specified by the user.
        self.paths: list[str] = list(getattr(dataset, "files", [""]))
        if self.paths == sorted(self.paths):
            self.paths.sort(key=_make_natural_sort_key)

        with self._name_file_in_errors(f"the header of the {name}"):
            self.column_names: list[str] = self._schema.names
            file_types = {field.name: field.type for field in self._read_first_schema()}
        # Arrow infers the schema from the first file, so a different type was set by the user.
        self._user_typed_columns = {
            field.name
            for field in self._schema
            if file_types.get(field.name, field.type) != field.type
        }

        self._pandas_metadata = self._schema.pandas_metadata or {}
        self.categorical_columns = {
            field.name for field in self._schema if pa.types.is_dictionary(field.type)
        }
        self.categorical_columns |= {
            column["field_name"]
            for column in self._pandas_metadata.get("columns", [])
            if column["pandas_type"] == "categorical"
        }

    def validate_columns(self, names: list[str]) -> None:
        name_counts = Counter(self.column_names)
        for name in names:
            if name_counts[name] != 1:
                raise ValueError(
                    f"The {self.name} needs one column named {name!r}, but its columns are "
                    f"{self.column_names[:50]}. {self._make_missing_column_hint(name)}".rstrip()
                )

    def count_rows(self, column: str) -> int:
        """Count the rows, by reading ``column`` if necessary."""
        return sum(len(file_batch.batch) for file_batch in self.read_batches([column]))

    def find_auxiliary_columns(self) -> set[str]:
        """Return the columns that only the file format adds: those of a pandas index."""
        columns = self._pandas_metadata.get("index_columns", [])
        return {column for column in columns if isinstance(column, str)}

    def compute_fingerprint(self) -> int:
        """Return a CRC-32 of the schema, the partition keys and all the data."""
        checksum = zlib.crc32(f"{self._schema.remove_metadata()}".encode())
        for file in self._files:
            checksum = zlib.crc32(f"{file.partition_expression}".encode(), checksum)
            with file.open() as stream:
                while block := stream.read(_CHECKSUM_BLOCK_BYTES):
                    checksum = zlib.crc32(block, checksum)
        if not self._files:
            for _, batch in self._scan(self._schema.names):
                checksum = zlib.crc32(batch.serialize(), checksum)
        return checksum

    def read_batches(self, columns: list[str]) -> Iterator[FileBatch]:
        """Yield ``columns``. Those that a file lacks hold its partition key, or nulls."""
        fields_by_name = dict(zip(self.column_names, self._schema, strict=True))
        fields = [fields_by_name[name] for name in columns]
        for file, batch in self._read_stored_columns([field.name for field in fields]):
            path = getattr(file, "path", "")
            partition_keys = ds.get_partition_keys(file.partition_expression)
            stored_columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            arrays = []
            with self._name_file_in_errors(path or self.name):
                for field in fields:
                    array = stored_columns.get(field.name)
                    if array is None:
                        fill_value = pa.scalar(partition_keys.get(field.name), field.type)
                        array = pa.repeat(fill_value, len(batch))
                    if field.name in self._user_typed_columns:
                        array = array.cast(field.type)
                    arrays.append(to_plain_layout(array))
            yield FileBatch(path, pa.record_batch(arrays, columns))

    def _read_first_schema(self) -> pa.Schema:
        return self._files[0].physical_schema if self._files else self._schema

    def _read_stored_columns(self, columns: list[str]) -> Iterator[tuple[Any, pa.RecordBatch]]:
        """Yield fragments and their batches, with at least the ``columns`` that they store."""
        return self._scan(columns)

    def _scan(self, columns: list[str]) -> Iterator[tuple[Any, pa.RecordBatch]]:
        for file in self._files:
            with self._name_file_in_errors(file.path):
                for batch in self._scan_file(file, columns):
                    yield file, batch
        if not self._files:
            with self._name_file_in_errors(self.name):
                scanner = self._dataset.scanner(
                    columns=columns, batch_size=_BATCH_ROWS, fragment_readahead=0, **_SCAN_OPTIONS
                )
                for batch, fragment in scanner.scan_batches():
                    yield fragment, batch

    def _scan_file(self, file: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
        partition_keys = ds.get_partition_keys(file.partition_expression)
        names = sorted((set(columns) & set(file.physical_schema.names)) - set(partition_keys))
        if isinstance(file, ds.ParquetFileFragment):
            return _read_parquet_batches(file, names)
        schema = pa.schema(self._select_scan_types(file, names))
        return file.to_batches(schema, names, batch_size=_BATCH_ROWS, **_SCAN_OPTIONS)

    def _select_scan_types(self, file: Any, names: list[str]) -> dict[str, pa.DataType]:
        file_schema, user_typed_columns = file.physical_schema, self._user_typed_columns
        return {
            name: (self._schema if name in user_typed_columns else file_schema).field(name).type
            for name in names
        }

    @contextmanager
    def _name_file_in_errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, UnicodeDecodeError) as error:
            hint = self._make_error_hint(str(error))
            raise ValueError(f"Cannot read {path}: {error}. {hint}") from None

    def _make_error_hint(self, message: str) -> str:
        return "Repair the file, or exclude it from the dataset."

    def _make_missing_column_hint(self, name: str) -> str:
        return ""


def _read_parquet_batches(file: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """Decode page by page, because the dataset scanner loads a whole row group into memory."""
    with file.open() as stream:
        parquet_file = pq.ParquetFile(
            stream, metadata=file.metadata, buffer_size=2**16, pre_buffer=False
        )
        for row_group in file.row_groups:
            yield from parquet_file.iter_batches(
                _BATCH_ROWS, [row_group.id], columns, use_threads=get_thread_count() > 1
            )


def _make_natural_sort_key(path: str) -> list[Any]:
    return [int(token) if i % 2 else token for i, token in enumerate(re.split(r"(\d+)", path))]
