"""Unification of column types across the files of a dataset."""

import pyarrow as pa
import pyarrow.compute as pc

from skctr._data.columns import Column
from skctr._data.sources.dataset_reader import FileBatch


class TypeUnifier:
    """Infers one type per column, ignoring batches in which the column is all null.

    Call ``observe_batch`` on every batch, then ``cast_table``.
    """

    def __init__(self) -> None:
        # By column name: the promoted type, and the first file with a value, for error messages.
        self._types: dict[str, tuple[pa.DataType, str]] = {}

    def observe_batch(self, file_batch: FileBatch) -> None:
        path, batch = file_batch
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            if not pc.all(array.is_null(nan_is_null=True)).as_py():
                self._promote_type(name, array.type, path)

    def cast_table(self, table: pa.Table) -> pa.Table:
        names = table.column_names
        return pa.table([self._cast_column(name, table[name]) for name in names], names)

    def _promote_type(self, name: str, dtype: pa.DataType, path: str) -> None:
        current_dtype, first_path = self._types.setdefault(name, (dtype, path))
        if dtype == current_dtype:
            return
        try:
            schemas = [pa.schema({name: current_dtype}), pa.schema({name: dtype})]
            promoted_dtype = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            raise ValueError(
                f"Column {name!r} holds {current_dtype} in {first_path}, but {dtype} in {path}. "
                "Write both files with the same type, or pass a schema to pyarrow.dataset.dataset."
            ) from None
        self._types[name] = (promoted_dtype, first_path)

    def _cast_column(self, name: str, column: Column) -> Column:
        dtype, first_path = self._types.get(name, (pa.null(), ""))
        if column.type == dtype:
            return column
        if pc.all(column.is_null(nan_is_null=True)).as_py() is not False:  # all null, or empty
            return pa.nulls(len(column), dtype)
        try:
            return column.cast(dtype)
        except pa.ArrowException as error:
            raise ValueError(
                f"Column {name!r} has different types in {first_path} and in other files, and "
                f"cannot be cast to {dtype} without loss: {error}. Write all files with the same "
                "type."
            ) from None
