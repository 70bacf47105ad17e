"""A fitted model as plain data: builtins and numpy arrays, with a version and a checksum.

A change to what is written, or to how keys are hashed, needs a new version and a migration.
"""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from skctr._data.schema import Schema
from skctr._data.time_column import TimeColumn
from skctr._data.time_range import TimeRange
from skctr._features.dynamic_array import DynamicArray
from skctr._features.encoder import FeatureEncoder
from skctr._features.key_index import KeyIndex
from skctr._features.ngram_model import BucketRows, BucketTable, NgramModel
from skctr._features.quantile_transform import QuantileTransform
from skctr._features.seen_samples import SeenSampleSketch
from skctr._features.target_encoder import TargetEncoder
from skctr._features.time_decay import TimeDecay
from skctr._features.vocabulary import RareIdCounter, Vocabulary
from skctr._inference.architecture import Architecture, build_module
from skctr._inference.model import (
    ImportanceStatistics,
    IncrementalState,
    Member,
    Model,
    OptimizerState,
)
from skctr._inference.time_intercept import InterceptSeries, TimeIntercept
from skctr._objectives.multi_output import MultiOutputEncoder
from skctr._objectives.objective import Objective
from skctr._parameters import Parameters
from skctr._persistence import format_1, format_2
from skctr._persistence.checksum import compute_checksum
from skctr._persistence.strings import dump_strings, load_strings

FORMAT_VERSION = 3
MIGRATIONS = {1: format_1.migrate, 2: format_2.migrate}  # each to the next version

type State = dict[str, Any]


def dump_model(model: Model) -> State:
    vocabulary, rare_ids = model.vocabulary, model.vocabulary.rare_id_counter
    content = {
        "column_names": model.schema.column_names,
        "fields": [_dump_typed(field) for field in model.schema.fields],
        "ngram_models": [_dump_ngram_model(ngram_model) for ngram_model in model.ngram_models],
        "vocabulary": [vocabulary.keys, vocabulary.namespaces],
        "id_strings": dump_strings(vocabulary.strings),
        "rare_ids": [rare_ids.index.keys, rare_ids.counts.array, rare_ids.row_index.keys],
        "time_column": model.time_column and asdict(model.time_column),
        "incremental_state": asdict(model.incremental_state),
        "loss": _dump_typed(model.objective.loss),
        "label_encoder": _dump_label_encoder(model.objective.label_encoder),
        "architecture": asdict(model.architecture),
        "logit_offset": model.logit_offset,
        "members": [_dump_member(member) for member in model.members],
    }
    checksum = compute_checksum(content)
    return {"format_version": FORMAT_VERSION, "checksum": checksum, "model": content}


def load_model(state: Any, params: Parameters) -> Model:
    """``params`` is the estimator, whose class lists its network, field types and losses."""
    content = _validate_and_migrate(state)
    field_types = (*params._field_types, *format_1.FIELD_TYPES)
    fields = [_load_typed(field, field_types) for field in content["fields"]]
    loss = _load_typed(content["loss"], params._loss_types)
    incremental_state = content["incremental_state"]
    seen_samples = SeenSampleSketch.from_state(incremental_state["seen_samples"])
    model = Model(
        Schema(fields, content["column_names"]),
        Vocabulary(
            KeyIndex(*content["vocabulary"]),
            [load_strings(*content["id_strings"])],
            RareIdCounter(*content["rare_ids"]),
        ),
        [_load_ngram_model(**ngram_model) for ngram_model in content["ngram_models"]],
        Objective(loss, _load_label_encoder(loss.make_label_encoder(), content["label_encoder"])),
        content["time_column"] and _load_time_column(**content["time_column"]),
        Architecture(**content["architecture"]),
        content["logit_offset"],
        IncrementalState(**incremental_state | {"seen_samples": seen_samples}),
        members=[],
    )
    members = [_load_member(member, model, params) for member in content["members"]]
    return replace(model, members=members)


def migrate_parameters(state: Any, params: Parameters) -> None:
    """Before format 3, the default ``validation_fraction`` was 0.1, and meant what "auto" does."""
    if state["format_version"] < 3 and params.validation_fraction == 0.1:
        params.validation_fraction = "auto"


def _validate_and_migrate(state: Any) -> State:
    version = state.get("format_version") if isinstance(state, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format version {version} by a newer skctr; this one reads "
            f"up to version {FORMAT_VERSION}. Upgrade skctr."
        )
    is_known_version = version in (*MIGRATIONS, FORMAT_VERSION)
    if not is_known_version or compute_checksum(state.get("model")) != state.get("checksum"):
        raise ValueError(
            "This saved model is damaged: its format version or checksum does not match its "
            "content. Restore the file from a backup, or fit again."
        )
    content = state["model"]
    for old_version in range(state["format_version"], FORMAT_VERSION):
        content = MIGRATIONS[old_version](content)
    return content


def _dump_typed(instance: Any) -> State:
    return {"type": type(instance).__name__, **asdict(instance)}


def _load_typed(state: State, types: tuple[type, ...]) -> Any:
    attributes = dict(state)
    return {cls.__name__: cls for cls in types}[attributes.pop("type")](**attributes)


def _load_time_column(valid_range: State | None, **state: Any) -> TimeColumn:
    return TimeColumn(**state, valid_range=TimeRange(**valid_range) if valid_range else None)


def _dump_label_encoder(encoder: Any) -> State:
    """Classes of dtype object are saved as a list, since such an array needs pickle."""
    state = asdict(encoder)
    if "classes" in state and state["classes"].dtype == object:
        state["classes"] = state["classes"].tolist()
    return state


def _load_label_encoder(unfitted: Any, state: State) -> Any:
    if "columns" in state:
        columns = [replace(unfitted, **column) for column in state["columns"]]
        state = state | {"columns": columns}
        return MultiOutputEncoder(**state)
    if isinstance(state.get("classes"), list):
        state = state | {"classes": np.array(state["classes"], object)}
    return replace(unfitted, **state)


def _dump_ngram_model(model: NgramModel) -> State:
    _, weights, precision = model.table.read()
    state = {name: getattr(model, name) for name in ("bin_edges", "total_weight", "moments")}
    is_used = np.packbits(model.table.row_indices > 0)
    return {"is_used": is_used, "weights": weights, "precision": precision, **state}


def _load_ngram_model(
    is_used: np.ndarray, weights: np.ndarray, precision: np.ndarray, **state: Any
) -> NgramModel:
    rows = BucketRows(np.flatnonzero(np.unpackbits(is_used)), weights, precision)
    return NgramModel(BucketTable(8 * len(is_used), rows), **state)


def _dump_member(member: Member) -> State:
    encoder, target_encoder = member.encoder, member.encoder.target_encoder
    accumulators, *optimizer_state = member.optimizer_state
    intercept = member.time_intercept
    return {
        "transforms": [list(transform) for transform in encoder.transforms],
        "uses_raw_numbers": encoder.uses_raw_numbers,
        "functional_dependencies": encoder.functional_dependencies,
        "target_encoder": target_encoder
        and {
            "statistic_columns": target_encoder.statistic_columns,
            "priors": target_encoder.priors,
            "crosses": [list(fields) for fields in target_encoder.crosses],
            "time_decay": target_encoder.time_decay and asdict(target_encoder.time_decay),
            "leaking_fields": list(target_encoder.leaking_fields),
        },
        "cross_index": [encoder.cross_index.keys, encoder.cross_index.namespaces],
        "statistics": [table.array for table in encoder.statistics],
        "weights": {name: w.cpu().numpy() for name, w in member.module.state_dict().items()},
        "is_out_of_time": member.is_out_of_time,
        "optimizer_state": [accumulators.array, *optimizer_state],
        "history": pd.DataFrame(member.history).to_numpy(float),
        "importance": list(member.importance),
        "time_intercept": intercept and [*intercept[:-1], list(intercept.series)],
    }


def _load_member(state: State, model: Model, params: Parameters) -> Member:
    """The arrays that an update changes in place are copied, as they may be memory-mapped."""
    target_encoder = state["target_encoder"]
    encoder = FeatureEncoder(
        model.schema,
        model.vocabulary,
        [QuantileTransform(*transform) for transform in state["transforms"]],
        state["uses_raw_numbers"],
        state["functional_dependencies"],
        target_encoder
        and TargetEncoder(
            target_encoder["statistic_columns"],
            target_encoder["priors"],
            model.objective.statistics.n_measures,
            [tuple(fields) for fields in target_encoder["crosses"]],
            target_encoder["time_decay"] and TimeDecay(**target_encoder["time_decay"]),
            tuple(target_encoder["leaking_fields"]),
        ),
        KeyIndex(*state["cross_index"]),
        [DynamicArray(np.array(table)) for table in state["statistics"]],
    )
    weights = {name: torch.tensor(array) for name, array in state["weights"].items()}
    module = build_module(params._network_type, model.architecture, encoder, 0, weights).eval()
    accumulators, *optimizer_state = state["optimizer_state"]
    intercept = state["time_intercept"]
    importance = state["importance"]
    columns = [*model.objective.history_columns, "val_score"]  # the last only with `scoring`
    return Member(
        encoder,
        module,
        state["is_out_of_time"],
        OptimizerState(DynamicArray(np.array(accumulators)), *optimizer_state),
        [dict(zip(columns, row, strict=False)) for row in state["history"].tolist()],
        ImportanceStatistics(*importance)
        if importance
        else format_1.estimate_baseline(encoder, module),
        intercept and TimeIntercept._make([*intercept[:-1], InterceptSeries(*intercept[-1])]),
    )
