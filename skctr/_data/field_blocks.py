"""Reading of similar fields in one call, because a call costs more than the cells of a few rows."""

from typing import NamedTuple

from skctr._data.columns import (
    NUMERIC_FAMILIES,
    Column,
    get_dtype_family,
    normalize_column,
    to_numbers,
)
from skctr._data.fields.base import Field
from skctr._data.fields.categorical import CategoricalField
from skctr._data.fields.numeric import NumericField
from skctr._data.schema import Schema, TableValues
from skctr._data.table import Table


class IdBlock(NamedTuple):
    fields: list[int]  # indices among the id fields, of fields that differ only in their column
    values: Column  # of one field after the other


class _FieldGroup(NamedTuple):
    fields: list[int]  # indices in the schema
    columns: list[int]
    dtype_families: tuple[str, ...]


class BlockReader:
    """Reads the values that ``Schema.read`` does. It copies them, so pass it bounded chunks."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._first_id_field = schema, len(schema.fields) - len(schema.id_fields)
        candidates = {self._first_id_field + index for index in schema.histories.values()}
        groups: dict[tuple[object, ...], _FieldGroup] = {}
        self._single_fields = []
        for index, field in enumerate(schema.fields):
            families = _list_unconverted_families(field)
            if not families or index in candidates:  # a history is compared with its candidate
                self._single_fields.append(index)
                continue
            key = type(field), field.dtype_family, field.has_id, field.has_number
            group = groups.setdefault(key, _FieldGroup([], [], families))
            group.fields.append(index)
            group.columns.append(field.column_index)
        self._groups = list(groups.values())

    def read(self, table: Table) -> tuple[list[IdBlock], TableValues]:
        """Return the ids of all fields, and their other values."""
        single_fields, columns = [*self._single_fields], []
        for fields, column_indices, families in self._groups:
            column = table.concat_columns(column_indices)
            if column is not None and get_dtype_family(column.type) in families:
                columns.append((fields, normalize_column(column)))
            else:
                single_fields += fields
        single_fields.sort()
        values, first = self._schema.read(table, single_fields), self._first_id_field
        id_fields = [index - first for index in single_fields if index >= first]
        blocks = [IdBlock([field], ids) for field, ids in zip(id_fields, values.ids, strict=True)]
        for fields, column in columns:
            if fields[0] < len(values.numbers):
                values.numbers[fields] = to_numbers(column).reshape(len(fields), -1)
            if fields[0] >= first:
                blocks.append(IdBlock([index - first for index in fields], column))
        return blocks, values


def _list_unconverted_families(field: Field) -> tuple[str, ...]:
    """Return the dtype families whose values are the field's ids and numbers as they are."""
    if type(field) is CategoricalField and field.dtype_family == "text":
        return "text", "empty"
    if type(field) is NumericField and (field.has_number or field.dtype_family != "float32"):
        return *NUMERIC_FAMILIES, "empty"
    return ()
