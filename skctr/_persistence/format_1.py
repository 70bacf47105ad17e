"""The migration from format 1 (skctr 0.1) to format 2, and what it cannot express as data."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from skctr._data.columns import Column
from skctr._data.fields.categorical import CategoricalField
from skctr._data.fields.lists import ListField
from skctr._data.fields.one_hot import OneHotField
from skctr._data.table import Table
from skctr._features.encoder import FeatureEncoder
from skctr._features.rows import IndexedRows
from skctr._inference.attribution import sample_ids
from skctr._inference.inputs import iterate_inputs
from skctr._inference.integrated_gradients import compute_baseline
from skctr._inference.model import ImportanceStatistics
from skctr._persistence.strings import dump_strings, load_strings
from skctr.nn import FieldModel

_N_BASELINE_ROWS = 512
_FIELD_KINDS = {
    **dict.fromkeys(["integer", "float32", "float64"], "Number"),
    **{name: name.title() for name in ("text", "boolean", "empty", "timestamp", "duration")},
    "list": "List",
    "one-hot": "OneHot",
}


class Format1CategoricalField(CategoricalField):
    """Identifies a UUID or a period by its Arrow storage, not by its string."""

    def get_raw_column(self, table: Table) -> Column:
        return table.get_column(self.column_index, unpacks_cells=False)


class Format1ListField(ListField):
    pools_target_encodings = False


class Format1OneHotField(OneHotField):
    pools_target_encodings = False


FIELD_TYPES = Format1CategoricalField, Format1ListField, Format1OneHotField


@torch.no_grad()
def estimate_baseline(encoder: FeatureEncoder, module: FieldModel) -> ImportanceStatistics:
    """Format 1 stored no baseline. Sample its ids by frequency, and its numbers from the knots."""
    rng, n_rows = np.random.default_rng(0), _N_BASELINE_ROWS
    numbers = [rng.choice(transform.knots, n_rows) for transform in encoder.transforms]
    rows = IndexedRows(
        sample_ids(encoder, n_rows), np.reshape(numbers, (-1, n_rows)), {}, np.empty((n_rows, 0))
    )
    embedded = module.embed(next(iterate_inputs(encoder.encode(rows), n_rows, module.bias.device)))
    baseline = compute_baseline(embedded, embedded.fields.new_full((n_rows,), 1 / n_rows))
    return ImportanceStatistics(baseline, np.zeros(encoder.schema.n_columns), weight=0.0)


def migrate(model: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one field type, a vocabulary in each member, and no time column."""
    vocabularies = [member["vocabulary"] for member in model["members"]]
    keys = np.concatenate([vocabulary["keys"] for vocabulary in vocabularies])
    namespaces = np.concatenate([vocabulary["owners"] for vocabulary in vocabularies])
    strings = pa.concat_arrays([load_strings(v["text_lengths"], v["text"]) for v in vocabularies])
    unique = np.flatnonzero(~pd.Index(keys).duplicated())
    keys, namespaces = keys[unique], namespaces[unique]
    lengths, data = dump_strings(strings.take(unique))
    return {
        "names": model["labels"],
        "fields": [_migrate_field(field) for field in model["members"][0]["fields"]],
        "vocabulary": {"keys": keys, "owners": namespaces, "text_lengths": lengths, "text": data},
        "lexicons": [],
        "waiting": [None, None],
        "clock": None,
        "experience": _estimate_incremental_state(model),
        "target": {"kind": "Classes", "classes": model["classes"]},
        "architecture": model["architecture"],
        "offset": model["offset"],
        "members": [_migrate_member(member, keys, namespaces) for member in model["members"]],
    }


def _estimate_incremental_state(model: dict[str, Any]) -> dict[str, Any]:
    """Format 1 did not record it, but the first id field has counted every row."""
    member, n_classes = model["members"][0], len(model["classes"])
    vocabulary, encoder = member["vocabulary"], member["rates"]
    n_rows = float(vocabulary["counts"][vocabulary["owners"] == 0].sum(dtype=np.float64)) or 1e4
    priors = np.full(n_classes, 1 / n_classes)
    if encoder:
        columns = encoder["class_columns"]
        priors = (encoder["priors"] / np.bincount(columns))[columns]
    totals = n_rows * priors
    return {"n_rows": n_rows, "totals": totals, "units": None, "row_weight": 1.0, "replays": {}}


def _migrate_field(field: dict[str, Any]) -> dict[str, Any]:
    kind = "Cycle" if field["part"] else _FIELD_KINDS[field["storage"]]
    attributes = {
        "Text": {"prints": False},
        "Cycle": {"part": field["part"]},
        "OneHot": {"width": field["width"]},
        "List": {"item_storage": field["member_storage"]},
    }
    common = {name: field[name] for name in ("name", "column", "storage", "has_id", "has_curve")}
    return {"kind": kind, **common, **attributes.get(kind, {})}


def _migrate_member(
    member: dict[str, Any], keys: np.ndarray, namespaces: np.ndarray
) -> dict[str, Any]:
    """An id that only other members knew gets a copy of this member's OOV entry."""
    indices = pd.Index(member["vocabulary"]["keys"]).get_indexer(pd.Index(keys))
    indices = np.where(indices < 0, namespaces, indices)
    encoder, weights = member["rates"], member["weights"]
    return {
        "scales": member["scales"],
        "raw": member["raw"],
        "calendar": [[], []],
        "nesting": [],
        "id_sums": member["vocabulary"]["counts"][indices],
        "rates": encoder
        and {
            "columns": encoder["class_columns"],
            "priors": encoder["priors"],
            "combinations": encoder["combinations"],
            "keys": encoder["table"]["keys"],
            "owners": encoder["table"]["owners"],
            "recency": None,
            "pools_items": False,
            "sums": encoder["table"]["counts"],
        },
        "weights": {**weights, "embedding.table": weights["embedding.table"][indices]},
        "accumulators": member["accumulators"][indices],
        "is_later": False,
        "survey": None,
        "variances": [],
        "n_steps": 1000.0,  # enough for partial_fit to use its final learning rate
        "history": member["history"],
    }
