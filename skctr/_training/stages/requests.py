"""Part of stage 1: find the requests of a fit or an update, unless the user has passed groups."""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from skctr._data.columns import concat_columns, normalize_column
from skctr._data.factorization import FactorizedData, LabeledData
from skctr._data.sources.base import RowSource
from skctr._data.splits.dispersion import CRITICAL_Z_SCORE
from skctr._data.splits.folds import Split
from skctr._data.splits.holdout import is_small_sample
from skctr._data.splits.requests import RequestDetector, Requests
from skctr._data.splits.row_hasher import RowHasher
from skctr._data.table import Table
from skctr._features.encoder import HISTORY_TABLE, ID_TABLE, FeatureEncoder
from skctr._features.fold_statistics import StatisticsLookup
from skctr._inference.model import Model
from skctr._training.stages.plan import FitPlan

_MIN_UPDATE_TEST_ROWS = 1000  # in a smaller update, the test has little power for its time
_MAX_MERGED_ROWS = 2**15  # of several small chunks, for the test


class RequestPlan(NamedTuple):
    requests: Requests | None  # for the folds of these rows
    request_fields: list[int] | None  # for later updates, as in IncrementalState


def detect_requests(plan: FitPlan, source: RowSource, sample: FactorizedData) -> RequestPlan:
    """``sample`` is the first chunk of ``source``."""
    if sample.groups is not None:
        return RequestPlan(None, None if _lacks_power(plan, sample) else [])
    if source.n_chunks > 1 and 2 * len(sample) <= _MAX_MERGED_ROWS:
        sample = plan.factorize(_merge_chunks(source, _MAX_MERGED_ROWS // len(sample)))
    detector = _make_detector(plan, sample)
    if key_fields := detector.find_key_fields():
        return RequestPlan(detector.describe_requests(key_fields, False), key_fields)
    return RequestPlan(None, None if _lacks_power(plan, sample) else [])


def update_requests(plan: FitPlan, data: FactorizedData, model: Model) -> RequestPlan:
    """Find the requests within the new rows, and the fields of those begun in earlier calls."""
    requests, key_fields = _select_update_requests(
        plan, data, model.incremental_state.request_fields
    )
    if fields := _find_contradicted_fields(plan, data, model.members[-1].encoder):
        requests = requests or Requests.from_key_fields(plan.schema, [])
        requests = replace(requests, leaking_fields=[*requests.leaking_fields, *fields])
    return RequestPlan(requests, key_fields)


def exclude_leaking_fields(plan: FitPlan, encoder: FeatureEncoder) -> FeatureEncoder:
    """An encoder with a time decay needs no exclusion, since it reads only earlier time bins."""
    target_encoder, requests = encoder.target_encoder, plan.requests
    if not (target_encoder and requests and requests.leaking_fields) or target_encoder.time_decay:
        return encoder
    fields = tuple(sorted({*target_encoder.leaking_fields, *requests.leaking_fields}))
    return replace(encoder, target_encoder=replace(target_encoder, leaking_fields=fields))


def subtract_sibling_statistics(
    plan: FitPlan,
    encoder: FeatureEncoder,
    split: Split,
    lookup: StatisticsLookup,
    statistics: np.ndarray,
) -> StatisticsLookup:
    """Remove what the other rows of a replayed request added to its key fields in earlier calls.

    ``statistics`` is ``(n_rows, n_columns)``: what each row added.
    """
    if plan.requests is None or split.request_keys is None:
        return lookup
    by_request = pd.DataFrame(statistics).groupby(split.request_keys).transform("sum").to_numpy()
    sibling_statistics = (by_request - statistics).astype(np.float32)
    is_key = np.isin(np.arange(len(plan.schema.id_fields)), plan.requests.hasher.id_fields)
    is_history = np.isin(np.arange(len(is_key)), list(plan.schema.histories))
    is_shared = {
        table: ~np.isin(encoder.vocabulary.namespaces, plan.schema.namespaces[in_table & ~is_key])
        for table, in_table in ((ID_TABLE, ~is_history), (HISTORY_TABLE, is_history))
    }

    def look_up(table: int, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
        totals = lookup(table, indices, rows)
        if table not in is_shared:
            return totals
        siblings = is_shared[table][indices, None] * sibling_statistics[rows, None]
        return np.maximum(totals - siblings, 0)

    return look_up


def _select_update_requests(
    plan: FitPlan, data: FactorizedData, key_fields: list[int] | None
) -> RequestPlan:
    """Test the new rows if there are enough, and otherwise use the model's ``key_fields``.

    Until a call has had enough rows, each update is one request: its rows are encoded only from
    earlier calls, as they would be in calls of one row.
    """
    if data.groups is not None:
        return RequestPlan(None, key_fields)
    if len(data) >= _MIN_UPDATE_TEST_ROWS:
        detector = _make_detector(plan, data)
        if key_fields := detector.find_key_fields() or key_fields:
            return RequestPlan(detector.describe_requests(key_fields, True), key_fields)
        if not _lacks_power(plan, data):
            key_fields = []
    if key_fields == []:
        return RequestPlan(None, [])
    return RequestPlan(Requests.from_key_fields(plan.schema, key_fields or []), key_fields)


def _find_contradicted_fields(
    plan: FitPlan, data: FactorizedData, encoder: FeatureEncoder
) -> list[int]:
    """Return the id fields whose encodings from earlier calls correlate negatively with the labels.

    A request's rows are then divided between calls, unless the ids' effects have reversed. In that
    case the new rows of one id correlate positively with each other.
    """
    target_encoder = encoder.target_encoder
    if target_encoder is None or target_encoder.time_decay or len(data) < CRITICAL_Z_SCORE**2:
        return []
    data = plan.remove_offsets(data)
    rows, statistics = np.arange(len(data)), plan.objective.statistics.compute(data.y)
    if statistics.shape[1] != len(target_encoder.statistic_columns):  # not yet converted
        return []
    sums = target_encoder.sum_by_group(data, statistics, rows, len(data)).T / data.weights
    labels, totals, _ = target_encoder.list_rates(sums)[-1]
    residuals = labels - totals * labels.sum() / max(totals.sum(), 1e-30)
    encodings = encoder.encode(next(encoder.index_rows(data, [rows]))).target_encodings
    assert encodings is not None
    positions = encodings[:, : len(plan.schema.id_fields), -2]  # the last one is the count
    centered = positions - positions.mean(axis=0)
    products = residuals[:, None] * centered
    # The larger of the null and the empirical variance, since either fails for rare values.
    variances = np.maximum(residuals.var() * (centered**2).sum(axis=0), (products**2).sum(axis=0))
    z_scores = products.sum(axis=0) / np.sqrt(variances).clip(1e-9)
    fields = []
    for field in np.flatnonzero(z_scores < CRITICAL_Z_SCORE).tolist():
        sums = np.bincount(pd.factorize(RowHasher((field,))(data))[0], residuals)
        if sums @ sums <= residuals @ residuals:
            fields.append(field)
    return fields


def _merge_chunks(source: RowSource, n_chunks: int) -> LabeledData:
    """Concatenate chunks, since a fraction ``f`` of the rows has ``f**2`` of the sibling pairs."""
    tables, *arrays = zip(*(c[:4] for c in islice(source.read_chunks(), n_chunks)), strict=True)
    columns = {
        name: concat_columns([normalize_column(table.get_column(index)) for table in tables])
        for index, name in enumerate(tables[0].column_names)
    }
    y, weights, row_indices = map(np.concatenate, arrays)
    return LabeledData(Table(pa.table(columns)), y, weights, row_indices).drop_zero_weights()


def _make_detector(plan: FitPlan, data: FactorizedData) -> RequestDetector:
    signals = plan.objective.statistics.compute_signals(data.y, data.weights)
    return RequestDetector(data, signals, plan.schema)


def _lacks_power(plan: FitPlan, data: FactorizedData) -> bool:
    label_counts = np.bincount(plan.objective.statistics.compute_codes(data.y))
    return is_small_sample(len(data), len(data) - int(label_counts.max()))
