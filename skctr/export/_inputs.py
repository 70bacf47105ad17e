"""The inputs of an exported model, and their extraction from a table. Needs no ONNX package."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skctr._data.columns import EXACT_INTEGER_LIMITS, STRING, parse_numbers, to_numbers, to_strings
from skctr._data.fields.base import Field
from skctr._data.fields.lists import ListField
from skctr._data.fields.one_hot import OneHotField
from skctr._data.fields.text import FreeTextField
from skctr._data.fields.vectors import VectorField
from skctr._data.schema import Schema
from skctr._data.table import Table
from skctr._data.tokenizer import to_code_points
from skctr._features.ngram_model import read_texts
from skctr._features.vocabulary_lookup import VocabularyLookup
from skctr._inference.model import Model
from skctr._inference.predictor import Predictor
from skctr._objectives.offsets import read_prediction_offsets

INTERNAL_PREFIX = "skctr::"  # reserved for internal graph values; input names cannot start with it
OFFSET_INPUT = "offset"  # (n, n_outputs), of a model that was fitted with offsets


class InputSpec(NamedTuple):
    """One ``(n, width)`` graph input. ``docs/serving.md`` documents each ``kind``."""

    name: str
    field: Field
    kind: str
    dtype: type
    read: Callable[[Any, Table], np.ndarray]  # called with ``field``
    width: int | None = 1  # None if rows are padded to the batch's maximum length


def get_output_name(model: Model) -> str:
    return "predictions" if model.objective.is_regression else "probabilities"


def get_characters_input_name(field: Field) -> str:
    return f"{field.name}:characters"


def get_input_specs(predictor: Predictor) -> list[InputSpec]:
    """Return the graph's inputs. Raise ``ValueError`` for a reserved or duplicate name."""
    model, lookup = predictor.model, predictor.lookup
    specs = [
        spec for field in model.schema.column_fields for spec in _get_field_specs(field, lookup)
    ]
    name_counts = Counter(["", get_output_name(model), *(spec.name for spec in specs)])
    name_counts[OFFSET_INPUT] += model.incremental_state.has_offsets
    for spec in specs:
        if name_counts[spec.name] > 1 or spec.name.startswith(INTERNAL_PREFIX):
            raise ValueError(
                f"The ONNX input name {spec.name!r} is reserved or not unique. "
                f"Rename the column {spec.field.name!r}."
            )
    return specs


def build_input_feed(predictor: Predictor, table: Table, offset: Any) -> dict[str, np.ndarray]:
    """Return the array for each graph input, by name."""
    predictor.lookup.validate_dtypes(table)
    feed = {spec.name: spec.read(spec.field, table) for spec in get_input_specs(predictor)}
    objective = predictor.model.objective
    offsets = read_prediction_offsets(offset, objective, table.n_rows)
    if predictor.model.incremental_state.has_offsets:
        zeros = np.zeros((table.n_rows, objective.n_outputs))
        feed[OFFSET_INPUT] = zeros if offsets is None else zeros + offsets.numpy()
    elif offsets is not None:
        raise ValueError("The model was fitted without an offset, so its graph has no such input.")
    return feed


def _get_field_specs(field: Field, lookup: VocabularyLookup) -> list[InputSpec]:
    make_spec = partial(InputSpec, str(field.name), field)
    read_strings = partial(_read_strings, schema=lookup.schema)
    match field:
        case ListField():
            return [make_spec("list", str, partial(_read_lists, schema=lookup.schema), None)]
        case VectorField():
            return [make_spec("vector", np.float64, _read_vectors, field.n_dense)]
        case OneHotField():
            return [make_spec("one-hot", np.float32, _read_indicators, field.width)]
        case FreeTextField():
            name = get_characters_input_name(field)
            return [
                make_spec("opening", str, read_strings),  # the text prefix, which is also an id
                InputSpec(name, field, "characters", np.int32, _read_code_points, None),
            ]
    max_integer_id = 0.0
    if field.has_id and field.dtype_family == "integer":
        max_integer_id = lookup.get_numeric_ids(lookup.schema.id_fields.index(field)).max_integer
    dtype = field.get_onnx_dtype(max_integer_id >= EXACT_INTEGER_LIMITS["float64"])
    if dtype is str:
        return [make_spec("id", str, read_strings)]
    kind = field.dtype_family if field.dtype_family in ("timestamp", "duration") else "number"
    return [make_spec(kind, dtype, partial(_read_numbers, dtype=dtype))]


def _read_strings(field: Field, table: Table, schema: Schema) -> np.ndarray:
    return schema.format_ids(field.read(table).ids).to_numpy(False)[:, None]


def _read_numbers(field: Field, table: Table, dtype: type) -> np.ndarray:
    ids, numbers, *_ = field.read(table)
    # An id is its canonical string, so the float32 0.1 must become the float64 0.1.
    if field.has_id and ids is not None and ids.type in (STRING, pa.float32()):
        numbers, is_non_numeric = parse_numbers(to_strings(ids))
        if is_non_numeric.any():
            field.raise_invalid_value(
                table, ids, int(is_non_numeric.argmax()), "Its ONNX input accepts only numbers."
            )
    return (to_numbers(ids) if numbers is None else numbers).astype(dtype)[:, None]


def _read_lists(field: ListField, table: Table, schema: Schema) -> np.ndarray:
    multi_ids = field.read(table).multi_ids
    assert multi_ids is not None
    strings = schema.format_ids(multi_ids.values).to_numpy(False)
    return _pad_rows(multi_ids.row_indices, strings, table.n_rows, "")


def _read_vectors(field: VectorField, table: Table) -> np.ndarray:
    is_present, present_vectors = field.read_raw_vectors(table)
    vectors = np.full((table.n_rows, field.n_dense), np.nan)
    vectors[is_present] = present_vectors
    return vectors


def _read_indicators(field: OneHotField, table: Table) -> np.ndarray:
    indicators = table.get_indicator_matrix(field.column_index, field.column_index + field.width)
    return indicators.toarray().astype(np.float32)


def _read_code_points(field: FreeTextField, table: Table) -> np.ndarray:
    texts = pc.utf8_normalize(read_texts([field], table)[field.column_index], "NFKC")
    row_indices = np.arange(table.n_rows).repeat(pc.utf8_length(texts).to_numpy())
    return _pad_rows(row_indices, to_code_points(texts).view(np.int32), table.n_rows, 0)


def _pad_rows(
    row_indices: np.ndarray, values: np.ndarray, n_rows: int, fill_value: str | int
) -> np.ndarray:
    """Group ``values`` by sorted ``row_indices`` into a right-padded matrix of width 1 or more."""
    column_indices = np.arange(len(row_indices)) - row_indices.searchsorted(row_indices)
    matrix = np.full((n_rows, column_indices.max(initial=0) + 1), fill_value, values.dtype)
    matrix[row_indices, column_indices] = values
    return matrix
