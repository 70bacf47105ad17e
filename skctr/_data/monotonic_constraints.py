"""Parsing ``monotonic_cst`` and applying it to fields."""

from dataclasses import replace
from typing import Any

from skctr._data.fields.base import ColumnProfile, Field
from skctr._data.fields.numeric import NumericField
from skctr._data.fields.temporal import DurationField
from skctr._data.table import Table


def read_monotonic_directions(constraints: Any, table: Table) -> dict[int, int]:
    """Map the index of each constrained column to 1 (increasing) or -1 (decreasing)."""
    if constraints is None:
        return {}
    if hasattr(constraints, "keys"):
        directions = {
            table.get_column_index(column, "monotonic_cst"): direction
            for column, direction in constraints.items()
        }
    else:
        directions = dict(enumerate(constraints))
        if len(directions) != table.n_columns:
            raise ValueError(
                f"monotonic_cst has {len(directions)} entries, but X has {table.n_columns} "
                "columns. Pass one entry per column, or a dict."
            )
    for index, direction in directions.items():
        if direction not in (-1, 0, 1):
            raise ValueError(
                f"monotonic_cst assigns the column {table.get_column_name(index)!r} the value "
                f"{direction!r}. Use 1 for increasing, -1 for decreasing or 0 for no constraint."
            )
    return {index: int(direction) for index, direction in directions.items() if direction}


def apply_monotonic_constraint(field: Field, column: ColumnProfile, direction: int) -> Field:
    """Return a numeric-only copy of ``field`` that is constrained to ``direction``.

    The id is dropped because its embedding and target encoding could violate the constraint.
    """
    if column.is_categorical or not isinstance(field, NumericField | DurationField):
        inferred_type = "categorical" if column.is_categorical else field.dtype_family
        raise ValueError(
            f"monotonic_cst constrains the column {field.name!r}, which is not numeric: it is "
            f"read as {inferred_type}. Convert it to a numeric dtype, or remove the constraint."
        )
    return replace(field, has_id=False, has_number=True, monotonic_direction=direction)
