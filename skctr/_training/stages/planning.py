"""Stage 1: decide, from the first chunk, how columns are read and how rows are split."""

import math
from dataclasses import replace

import numpy as np

from skctr._data.factorization import FactorizedData, LabeledData
from skctr._data.history_pairing import pair_histories
from skctr._data.monotonic_constraints import read_monotonic_directions
from skctr._data.schema import Schema
from skctr._data.schema_inference import infer_schema
from skctr._data.sources.base import RowSource
from skctr._data.splits.folds import Splitter
from skctr._data.splits.holdout import SECONDS_PER_DAY
from skctr._data.splits.requests import Requests
from skctr._data.table import Table
from skctr._data.time_column import TimeBins, TimeColumn, apply_time_column, detect_time_column
from skctr._features.integer_encodings import select_integer_encodings
from skctr._features.ngram_fitting import size_text_fields
from skctr._features.quantile_transform import QuantileTransform, anonymize_knots
from skctr._inference.model import Model
from skctr._objectives.objective import Objective
from skctr._objectives.offsets import OffsetBaseline
from skctr._objectives.sample_weights import estimate_weight_unit, to_sample_counts
from skctr._parallel import limit_blas_threads
from skctr._parameters import Parameters
from skctr._training.context import FitContext, RandomStream
from skctr._training.stages.ensemble import plan_members
from skctr._training.stages.plan import FitPlan, MemberPlan
from skctr._training.stages.requests import detect_requests, update_requests
from skctr._training.stages.sizing import select_embedding_dim
from skctr._training.time_intercept import InterceptDesign


@limit_blas_threads()
def plan_fit(
    context: FitContext, objective: Objective, source: RowSource
) -> tuple[FitPlan, FactorizedData | None]:
    """Rank 0 plans for all ranks. It also gets its first chunk back, factorized."""
    if context.group.rank:
        return FitPlan(**context.group.broadcast(None) | {"context": context}), None
    plan, sample = _plan_from_first_chunk(context, objective, source)
    context.group.broadcast(vars(plan) | {"context": None})
    return plan, sample


def plan_update(
    context: FitContext, source: RowSource, model: Model
) -> tuple[FitPlan, FactorizedData]:
    """The model fixes all but the split."""
    chunk, state = next(source.read_chunks()), model.incremental_state
    _validate_empty_columns(context.params, model.schema, chunk.table)
    _validate_unchanged_constraints(context.params, model.schema, chunk.table)
    objective = Objective(model.objective.loss, source.label_encoder)
    plan = FitPlan(
        context,
        objective,
        model.schema,
        state.weight_unit,
        model.time_column and model.time_column.update_range(model.schema, chunk),
        n_previous_rows=state.n_rows,
    )
    data = plan.factorize(chunk)
    if data.offsets is not None:
        baseline = OffsetBaseline.from_totals(
            objective, model.objective.statistics, state.totals, state.offset_center
        )
        plan = replace(plan, offset_baseline=baseline)
    in_time_end = model.time_column.end if model.time_column and model.routes_by_time else math.inf
    # A series that started from a minority of the rows would override the network's own bias.
    can_start_series = len(data) >= state.n_rows
    members = tuple(
        MemberPlan(number, True, has_time_intercept=can_start_series or bool(member.time_intercept))
        if member.is_out_of_time
        else MemberPlan(number, False, max_time=in_time_end)
        for number, member in enumerate(model.members)
    )
    requests, request_fields = update_requests(plan, data, model)
    plan = replace(
        plan,
        request_fields=request_fields,
        time_bins=_continue_time_bins(context.params, model, data.times),
        intercept_design=_design_intercept(plan, data, uses_covariates=False),
        splitter=_make_splitter(plan, data, requests, state.sample_unit),
        members=members,
    )
    return plan, data


def _plan_from_first_chunk(
    context: FitContext, objective: Objective, source: RowSource
) -> tuple[FitPlan, FactorizedData]:
    params, chunk = context.params, next(source.read_chunks())
    if objective.is_regression:  # its weights are exposures, never sample counts
        weight_unit = chunk.weights[chunk.weights > 0].mean()
    else:
        weight_unit = estimate_weight_unit(chunk.weights)
    chunk = chunk.drop_zero_weights()
    weights, baseline = to_sample_counts(chunk.weights, weight_unit), None
    if chunk.offsets is not None:
        baseline = OffsetBaseline.fit(objective, chunk.y, weights, chunk.offsets)
    schema, time_index = _select_schema(
        context, objective, source.n_rows, chunk._replace(weights=weights), baseline
    )
    plan = FitPlan(context, objective, schema, weight_unit, offset_baseline=baseline)
    sample = plan.factorize(chunk)

    detects_time = time_index is None and params.time_column is not None
    time_column = detect_time_column(schema, sample, time_index, detects_time)
    if time_column is None and params.validation_split == "last":
        time_column = TimeColumn(None, math.inf)
    if time_column:
        sample = replace(plan, time_column=time_column).assign_times(sample)
        times = sample.times[np.isfinite(sample.times)]
        time_bins = _anonymize_time_bins(params, TimeBins.from_quantiles(times), times)
        plan = replace(
            plan, time_column=replace(time_column, end=time_bins.end), time_bins=time_bins
        )
        plan = replace(plan, intercept_design=_design_intercept(plan, sample, uses_covariates=True))

    needs_holdout = context.needs_validation and (time_column or source.validation_set is None)
    if params.rate_features or needs_holdout:
        requests, request_fields = detect_requests(plan, source, sample)
        splitter = _make_splitter(plan, sample, requests)
        plan = replace(plan, splitter=splitter, request_fields=request_fields)
    return replace(plan, members=plan_members(plan, source, sample)), sample


def _select_schema(
    context: FitContext,
    objective: Objective,
    n_rows: int,
    chunk: LabeledData,
    baseline: OffsetBaseline | None,
) -> tuple[Schema, int | None]:
    """Return the schema, and the index of the time column if the user has named one."""
    params, statistics = context.params, objective.statistics
    schema = _infer_schema(params, chunk.table, _is_sorted(statistics.compute_bins(chunk.y)))
    if schema.monotonic_directions and not objective.link.is_monotonic:
        name = schema.fields[min(schema.monotonic_directions)].name
        raise ValueError(
            f"monotonic_cst constrains the column {name!r}, but y has {objective.n_outputs} "
            "classes, whose probabilities cannot all be monotonic. Fit one class against the rest, "
            "or leave monotonic_cst at None."
        )
    schema, time_index = apply_time_column(size_text_fields(schema, statistics), params.time_column)
    is_raw = params.numeric_embedding == "raw"
    params._validate_input_size(
        sum(field.has_id or not is_raw for field in schema.column_fields),
        select_embedding_dim(context, n_rows, len(schema.column_fields), objective.n_outputs),
    )
    y, weights = chunk.y, chunk.weights
    if baseline and chunk.offsets is not None:
        y, weights = baseline.remove_offsets(y, weights, chunk.offsets)
    signals = statistics.compute_signals(y, weights)
    schema = pair_histories(schema, chunk.table, params.history_features, signals)
    return select_integer_encodings(schema, chunk.table, signals, weights), time_index


def _infer_schema(params: Parameters, table: Table, is_sorted_by_label: bool = False) -> Schema:
    selections = params.categorical_features, params.text_features, params.monotonic_cst
    return infer_schema(table, *selections, params._field_types, is_sorted_by_label)


def _is_sorted(label_bins: np.ndarray) -> bool:
    """Return whether the labels have far fewer runs than a random order would."""
    n_runs = 1 + np.count_nonzero(np.diff(label_bins))
    fractions = np.bincount(label_bins) / len(label_bins)
    n_expected_runs = len(label_bins) * (1 - float(fractions @ fractions))
    return bool(n_runs <= max(int(np.count_nonzero(fractions)), n_expected_runs / 20))


def _make_splitter(
    plan: FitPlan, data: FactorizedData, requests: Requests | None, sample_unit: float | None = None
) -> Splitter:
    label_codes = plan.objective.statistics.compute_codes(data.y)
    rng = plan.context.make_rng(RandomStream.DUPLICATES)
    weights_can_be_counts = not plan.objective.is_regression
    return Splitter(
        data, label_codes, plan.schema, rng, sample_unit, weights_can_be_counts, requests
    )


def _design_intercept(
    plan: FitPlan, data: FactorizedData, uses_covariates: bool
) -> InterceptDesign | None:
    if plan.time_column is None:
        return None
    unit = SECONDS_PER_DAY if plan.time_column.is_timestamp(plan.schema) else 1.0
    return InterceptDesign.from_rows(data, plan.schema, unit, uses_covariates)


def _continue_time_bins(params: Parameters, model: Model, times: np.ndarray) -> TimeBins | None:
    target_encoder = model.members[0].encoder.target_encoder
    if target_encoder is None or target_encoder.time_decay is None:
        return None
    decay, times = target_encoder.time_decay, times[np.isfinite(times)]
    time_bins = TimeBins.continue_from(decay.start, decay.now, times)
    end = max(decay.now, _anonymize_time_bins(params, time_bins, times).end)
    return TimeBins(time_bins.starts[time_bins.starts <= end], end)


def _anonymize_time_bins(params: Parameters, time_bins: TimeBins, times: np.ndarray) -> TimeBins:
    """The model stores the first and the last time, so ``min_frequency`` applies to them."""
    if params.min_frequency == 1:
        return time_bins
    ends = np.unique([time_bins.starts[0], time_bins.end])
    knots = anonymize_knots(QuantileTransform(ends, ends, 0), times, params.min_frequency).knots
    return TimeBins(np.unique(time_bins.starts.clip(knots[0], knots[-1])), float(knots[-1]))


def _validate_unchanged_constraints(params: Parameters, schema: Schema, table: Table) -> None:
    requested = read_monotonic_directions(params.monotonic_cst, table)
    fitted = {
        field.column_index: field.monotonic_direction
        for field in schema.column_fields
        if field.monotonic_direction
    }
    if differences := requested.items() ^ fitted.items():
        name = table.get_column_name(min(differences)[0])
        raise ValueError(
            f"monotonic_cst has changed for the column {name!r} since the first fit, which built "
            "it into the network. Restore it, or call fit."
        )


def _validate_empty_columns(params: Parameters, schema: Schema, table: Table) -> None:
    """A column that was empty in the first fit can receive ids, but has no numeric embedding."""
    filled_columns = {
        field.column_index
        for field in schema.column_fields
        if field.treats_unseen_as_missing
        and table.get_column(field.column_index).null_count < table.n_rows
    }
    for field in _infer_schema(params, table).column_fields if filled_columns else ():
        if (
            field.column_index in filled_columns
            and field.has_number
            and field.dtype_family != "text"
        ):
            raise ValueError(
                f"Column {field.name!r} was empty during the first fit, and now holds "
                f"{field.value_description}. Fit again on rows in which it has values, or "
                "leave it empty."
            )
