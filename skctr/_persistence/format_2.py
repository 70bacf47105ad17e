"""The migration from format 2 (skctr 0.2) to format 3."""

from typing import Any

import numpy as np

_N_TARGET_ENCODING_KNOTS = 12
_FIELD_TYPES = {
    **{kind: f"{kind}Field" for kind in ("Boolean", "Duration", "Empty", "FreeText", "List")},
    **{kind: f"{kind}Field" for kind in ("OneHot", "Timestamp", "Vector")},
    "Bin": "IntervalField",
    "Cycle": "CalendarField",
    "Number": "NumericField",
    "Overlap": "TextPairField",
    "Text": "CategoricalField",
}
# The new name of each loss, and of its parameter, which format 2 called "shape".
_LOSSES = {
    "Classes": ("LogLoss", None),
    "Multilabel": ("MultilabelLogLoss", None),
    "SquaredError": ("SquaredError", None),
    "AbsoluteError": ("AbsoluteError", "quantile"),
    "Quantile": ("PinballLoss", "quantile"),
    "Tweedie": ("TweedieLoss", "power"),
    "PositiveTweedie": ("TweedieLoss", "power"),
    "Shares": ("BinomialLoss", None),
}
_RENAMED_KEYS = {
    # fields
    "column": "column_index",
    "storage": "dtype_family",
    "has_curve": "has_number",
    "direction": "monotonic_direction",
    "centres": "means",
    "spreads": "scales",
    "takes_words": "allows_placeholders",
    "item_storage": "element_family",
    "other_column": "other_column_index",
    # n-gram models
    "used": "is_used",
    "evidence": "precision",
    "edges": "bin_edges",
    "mass": "total_weight",
    "sums": "moments",
    # the time column and the time decay
    "curve": "number_index",
    "grains": "event_increments",
    # label encoders
    "titles": "label_names",
    "deviation": "std",
    "lowest": "lower_bound",
    "highest": "upper_bound",
}


def migrate(model: dict[str, Any]) -> dict[str, Any]:
    """Format 3 renames the keys, and stores the loss apart from the label encoder."""
    vocabulary, state, architecture = (
        model["vocabulary"],
        model["experience"],
        model["architecture"],
    )
    encoder = model["members"][0]["rates"]
    pools_target_encodings = not encoder or encoder["pools_items"]
    loss_type, parameter = _LOSSES[model["target"]["kind"]]
    weight_unit, sample_unit = state["units"] or (1.0, 1.0)  # format 1 did not record them
    return {
        "column_names": model["names"],
        "fields": [_migrate_field(field, pools_target_encodings) for field in model["fields"]],
        "ngram_models": [_rename_keys(ngram_model) for ngram_model in model["lexicons"]],
        "vocabulary": [vocabulary["keys"], vocabulary["owners"]],
        "id_strings": [vocabulary["text_lengths"], vocabulary["text"]],
        "rare_ids": model["waiting"],
        "time_column": model["clock"] and _migrate_time_column(model),
        "incremental_state": {
            "n_rows": state["n_rows"],
            "totals": state["totals"],
            "weight_unit": weight_unit,
            "sample_unit": sample_unit,
            "mean_row_weight": state["row_weight"],
            "seen_samples": _migrate_sketch(state["replays"], state["n_rows"], model["target"]),
            "request_fields": [],
        },
        "loss": {"type": loss_type, **({parameter: model["target"]["shape"]} if parameter else {})},
        "label_encoder": _migrate_label_encoder(model["target"]),
        "architecture": _rename_keys(architecture, dropped=("n_networks",)),
        "logit_offset": model["offset"],
        "members": [_migrate_member(member, vocabulary["owners"]) for member in model["members"]],
    }


def _rename_keys(state: Any, dropped: tuple[str, ...] = ()) -> Any:
    return state and {
        _RENAMED_KEYS.get(key, key): state[key] for key in state if key not in dropped
    }


def _migrate_time_column(model: dict[str, Any]) -> dict[str, Any]:
    """Format 2 had no valid range. It becomes that of the time decay, at a uniform row rate."""
    time_column, encoder = _rename_keys(model["clock"]), model["members"][0]["rates"]
    if time_column["number_index"] is None:
        return time_column | {"valid_range": None}
    decay, end = encoder and encoder["recency"], time_column["end"]
    lower, upper = (decay["start"], decay["now"]) if decay else (end, end)
    n_rows, span = model["experience"]["n_rows"], upper - lower or 1.0
    valid_range = {
        "lower": lower,
        "upper": upper,
        "is_timestamp": model["fields"][time_column["number_index"]]["kind"] == "Timestamp",
        "row_rate": n_rows / span,
        "window": span / 32,
        "max_ties": int(n_rows),
    }
    return time_column | {"valid_range": valid_range}


def _migrate_label_encoder(target: dict[str, Any]) -> dict[str, Any]:
    encoder = _rename_keys(target, dropped=("kind", "shape"))
    if "knots" in encoder:
        encoder |= {"running_knots": encoder["knots"], "running_weights": encoder["knot_weights"]}
    return encoder


def _migrate_sketch(
    sketch: dict[str, Any], n_rows: float, target: dict[str, Any]
) -> dict[str, Any]:
    """Format 2 had the 512 smallest 40-bit hashes, which become the sample of the older rows.

    It has no counts, so each gets a lower confidence bound of the mean count. A regressor's label
    codes cannot be converted.
    """
    if not len(sketch.get("keys", ())) or "knots" in target:
        return {}
    keys = (sketch["keys"] >> 12 << 4).astype(np.uint32) | (sketch["outcomes"] % 16).astype("u4")
    is_full = len(keys) == 512
    max_key = int(keys[-1] | 15) if is_full else 2**32 - 1
    mean_count = n_rows * max_key / 2**32 / len(keys)
    count = np.clip(np.ceil(mean_count * (1 - 3 * is_full / len(keys) ** 0.5)), 1, 3)
    keys = np.unique(keys)
    older = {"keys": keys, "counts": np.full(len(keys), count, np.uint8)}
    return {"older": older, "max_older_key": max_key}


def _migrate_field(field: dict[str, Any], pools_target_encodings: bool) -> dict[str, Any]:
    field_type = _FIELD_TYPES.get(field["kind"], field["kind"])
    is_unpooled = field["kind"] in ("List", "OneHot") and not pools_target_encodings
    if is_unpooled or not field.get("prints", True):
        field_type = f"Format1{field_type}"
    attributes = _rename_keys(field, dropped=("kind", "prints"))
    return {"type": field_type, **attributes, "normalizes_ids": False}


def _migrate_member(member: dict[str, Any], namespaces: np.ndarray) -> dict[str, Any]:
    encoder, id_statistics = member["rates"], member["id_sums"]
    no_crosses = [np.empty(0, np.uint64), np.empty(0, np.int16)]
    return {
        "transforms": member["scales"],
        "uses_raw_numbers": member["raw"],
        "functional_dependencies": member["nesting"],
        "target_encoder": encoder
        and {
            "statistic_columns": encoder["columns"],
            "priors": encoder["priors"],
            "crosses": encoder["combinations"],
            "time_decay": _rename_keys(encoder["recency"]),
            "leaking_fields": [],
        },
        "cross_index": [encoder["keys"], encoder["owners"]] if encoder else no_crosses,
        "statistics": [id_statistics, encoder["sums"] if encoder else id_statistics[:0]],
        "weights": _fold_masks(member["weights"], namespaces, *member["calendar"]),
        "is_out_of_time": member["is_later"],
        "optimizer_state": [member["accumulators"], member["variances"], member["n_steps"]],
        "history": member["history"],
        "importance": member["survey"],
        "time_intercept": None,  # its forecast is a constant in the bias
    }


def _fold_masks(
    weights: dict[str, np.ndarray], namespaces: np.ndarray, unencoded: list[int], masked: list[int]
) -> dict[str, np.ndarray]:
    """Express in the weights what format 2 did to the inputs of time-derived id fields.

    It read every id of a ``masked`` field as OOV, and set the target encodings of an ``unencoded``
    field to position 0, where their embedding is a constant.
    """
    if not unencoded:
        return weights
    weights = dict(weights)
    table = weights["embedding.table"] = weights["embedding.table"].copy()
    for field in masked:
        table[namespaces == field] = table[field]
    if (increments := weights.get("embedding.rates.increments")) is not None:
        increments = weights["embedding.rates.increments"] = increments.copy()
        basis = np.where(np.arange(increments.shape[1]) % _N_TARGET_ENCODING_KNOTS, -0.5, 0.5)
        for field in unencoded:
            table[namespaces == field] += basis @ increments[field]
            increments[field] = 0
    return weights
