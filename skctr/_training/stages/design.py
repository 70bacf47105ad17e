"""Stage 3: design a feature encoder on a sample of the training rows. An update skips this."""

from dataclasses import replace

import numpy as np

from skctr._data.factorization import FactorizedData
from skctr._data.sources.base import Chunks
from skctr._data.splits.folds import Split
from skctr._data.splits.requests import list_history_key_fields
from skctr._data.time_column import TimeBins
from skctr._features import cross_search
from skctr._features.dynamic_array import DynamicArray
from skctr._features.encoder import FeatureEncoder
from skctr._features.functional_dependencies import find_functional_dependencies
from skctr._features.key_index import KeyIndex
from skctr._features.numeric_transforms import (
    fit_transforms,
    mask_raw_numbers,
    sample_training_rows,
)
from skctr._features.quantile_transform import MASKED_TRANSFORM, QuantileTransform, apply_transforms
from skctr._features.target_encoder import TargetEncoder, assign_statistic_columns, compute_priors
from skctr._features.time_decay import TimeDecay
from skctr._features.vocabulary import Vocabulary
from skctr._training.context import RandomStream
from skctr._training.stages.plan import FitPlan, MemberPlan

_MIN_TIME_BINS_FOR_CUTOFFS = 4


def design_encoder(plan: FitPlan, member: MemberPlan, splits: Chunks[Split]) -> FeatureEncoder:
    """Return an encoder with knots and feature crosses, but no ids or target statistics yet."""
    group = plan.context.group
    encoder = group.run_on_first_rank(lambda: _design_on_sample(plan, member, next(iter(splits))))
    return replace(encoder, schema=plan.schema)  # not the copy that a broadcast makes


def _design_on_sample(plan: FitPlan, member: MemberPlan, sample: Split) -> FeatureEncoder:
    params, schema, data = plan.context.params, plan.schema, sample.data
    rng = plan.context.make_rng(RandomStream.DESIGN, member.number)
    uses_raw_numbers = params.numeric_embedding == "raw"
    is_raw = mask_raw_numbers(schema, uses_raw_numbers)
    transforms = fit_transforms(sample, is_raw, params.min_frequency, rng)
    if member.is_out_of_time and plan.time_column and plan.time_column.number_index is not None:
        transforms[plan.time_column.number_index] = MASKED_TRANSFORM  # the intercept models time

    target_encoder = None
    if params.rate_features and schema.id_fields:
        time_bins = (
            plan.time_bins if member.is_out_of_time and _has_earlier_time_bins(plan, data) else None
        )
        crosses = _search_crosses(plan, sample, transforms, time_bins is not None, rng)
        if time_bins is None:
            crosses = [cross for cross in crosses if not _reveals_later_histories(plan, cross)]
        target_encoder = _make_target_encoder(plan, sample, crosses, time_bins)
    no_statistics = np.zeros((0, target_encoder.n_columns if target_encoder else 1), np.float32)
    return FeatureEncoder(
        schema,
        Vocabulary.make_empty(len(schema.id_fields)),
        transforms,
        uses_raw_numbers,
        find_functional_dependencies(data, rng),
        target_encoder,
        KeyIndex(target_encoder.cross_salts if target_encoder else np.empty(0, np.uint64)),
        [DynamicArray(no_statistics) for _ in range(3 if schema.histories else 2)],
    )


def _has_earlier_time_bins(plan: FitPlan, data: FactorizedData) -> bool:
    """Return whether rows have earlier rows to be encoded from. Long-lived groups leave none."""
    bins = plan.time_bins
    if bins is None or len(bins.starts) < _MIN_TIME_BINS_FOR_CUTOFFS:
        return False
    return bool(bins.assign(plan.get_start_times(data)).mean() > bins.assign(data.times).mean() / 2)


def _reveals_later_histories(plan: FitPlan, cross: tuple[int, ...]) -> bool:
    """A user's later rows with the same candidate show whether it has entered the history."""
    key_fields = list_history_key_fields(plan.requests.hasher) if plan.requests else ()
    return bool({*cross} & {*key_fields} and {*cross} & {*plan.schema.histories.values()})


def _search_crosses(
    plan: FitPlan,
    sample: Split,
    transforms: list[QuantileTransform],
    from_past: bool,
    rng: np.random.Generator,
) -> list[tuple[int, ...]]:
    """A small sample gets no crosses, as the search would select noise."""
    max_crosses, n_fields = plan.context.params.max_combinations, len(plan.schema.id_fields)
    if not max_crosses or n_fields < 2 or plan.splitter is None or plan.splitter.is_small_sample:
        return []
    max_rows = min(cross_search.MAX_ROWS, cross_search.MAX_CELLS // n_fields)
    rows = sample_training_rows(sample, max_rows, rng)
    data = plan.remove_offsets(sample.data.take(rows))
    positions = apply_transforms(transforms, data.numbers)
    standardized = (positions - positions.mean(0)) / (positions.std(0) + 1e-6)
    return cross_search.search_crosses(
        replace(data, numbers=standardized.T),
        plan.objective.statistics.compute_signals(data.y, data.weights),
        sample.duplicate_keys[rows],
        max_crosses,
        from_past,
        None if sample.request_keys is None else sample.request_keys[rows],
        plan.requests.leaking_fields if plan.requests else [],
    )


def _make_target_encoder(
    plan: FitPlan, sample: Split, crosses: list[tuple[int, ...]], time_bins: TimeBins | None
) -> TargetEncoder:
    statistics, rows = plan.objective.statistics, sample.train_indices
    totals = statistics.compute_totals(sample.data.y[rows], sample.data.weights[rows])
    columns = assign_statistic_columns(totals, statistics.n_measures)
    priors, increments = compute_priors(columns, totals, statistics.event_increments)
    time_decay = None
    if time_bins is not None:
        start, end = float(time_bins.starts[0]), time_bins.end
        time_decay = TimeDecay(start, end - start, end, np.zeros(2 * len(priors)), increments)
    return TargetEncoder(columns, priors, statistics.n_measures, crosses, time_decay)
