"""The fitted attributes that describe a model in terms of the user's columns."""

from typing import Any

import numpy as np
import pandas as pd

from skctr._features.vocabulary_lookup import VocabularyLookup
from skctr._inference.model import Model

_MONOTONIC_ENCODINGS = {1: "rising curve", -1: "falling curve"}


def describe_fields(model: Model) -> pd.DataFrame:
    schema, encoder = model.schema, model.members[0].encoder
    vocabulary_sizes = model.vocabulary.sizes[schema.namespaces].tolist()
    category_counts = {
        # A pooled field's constant id is not a category, and is not in a shared namespace.
        field: size - (field.is_pooled and field.namespace_column is None)
        for field, size in zip(schema.id_fields, vocabulary_sizes, strict=True)
        if field.has_user_ids
    }
    text_pairs = [field.source_columns for field in schema.text_fields if field.is_derived]
    time_index = model.time_column.number_index if model.time_column else None
    numeric_encoding = "raw" if encoder.uses_raw_numbers else "curve"
    history_encodings = {
        schema.id_fields[history]: [f"history of {schema.id_fields[candidate].name}"]
        for history, candidate in schema.histories.items()
    }
    records = []
    for field in schema.column_fields:
        has_ids = field in category_counts
        has_target_encoding = field.pools_target_encodings or not field.is_pooled
        encodings = {
            "id": has_ids,
            **dict.fromkeys(history_encodings.get(field, field.derived_encodings), True),
            "overlap": any(field.column_index in pair for pair in text_pairs),
            _MONOTONIC_ENCODINGS.get(field.monotonic_direction, numeric_encoding): field.has_number,
            "rate": has_ids and encoder.target_encoder is not None and has_target_encoding,
            "clock": time_index is not None and field is schema.fields[time_index],
        }
        names = ", ".join(name for name, is_used in encodings.items() if is_used)
        records.append((field.name, field.dtype_family, names, category_counts.get(field, 0)))
    return pd.DataFrame(records, columns=["column", "type", "views", "n_categories"])


def describe_crosses(model: Model) -> list[tuple[Any, ...]]:
    crosses = dict.fromkeys(cross for member in model.members for cross in member.encoder.crosses)
    descriptions = []
    for cross in crosses:
        fields = [model.schema.id_fields[index] for index in cross]
        fields.sort(key=lambda field: field.column_index)
        descriptions.append(tuple(field.display_name for field in fields))
    return descriptions


def describe_history(model: Model) -> pd.DataFrame:
    """The history of an ensemble has the additional column ``member``."""
    frames = [pd.DataFrame(member.history) for member in model.members]
    if len(frames) == 1:
        return frames[0]
    history = pd.concat([frame.assign(member=index) for index, frame in enumerate(frames)])
    return history.sort_values("epoch", kind="stable", ignore_index=True)


def collect_embeddings(model: Model, lookup: VocabularyLookup, column: Any) -> pd.DataFrame:
    """Return the embeddings of a column's ids, with those of all members concatenated."""
    id_fields = model.schema.id_fields
    field_indices = {f.display_name: index for index, f in enumerate(id_fields) if f.has_user_ids}
    if column not in (names := list(field_indices)):
        raise ValueError(f"Column {column!r} has no ids to embed. Choose one of {names[:50]}.")
    field = id_fields[field_indices[column]]
    indices, strings = lookup.get_known_ids(field_indices[column])
    ids = field.restore_ids(strings.to_pandas().replace("", None), model.schema.column_names)
    tables = [member.module.embedding.table.detach() for member in model.members]
    embeddings = np.hstack([table[indices].cpu().numpy() for table in tables])
    frame = pd.DataFrame(embeddings, ids.rename(column))
    return frame[ids.notna()] if field.is_pooled else frame
