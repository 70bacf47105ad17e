"""Stage 4: aggregate a member's target statistics, in one pass over the rows or, by time, two."""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from tqdm.auto import tqdm

from skctr._data.factorization import FactorizedData
from skctr._data.sources.base import Chunks
from skctr._data.splits.folds import Split
from skctr._data.time_column import TimeBins
from skctr._features.aggregator import Aggregator, get_id_sets
from skctr._features.cumulative_statistics import CumulativeStatistics
from skctr._features.encoder import FeatureEncoder, get_entry_table
from skctr._features.fold_statistics import FoldStatistics
from skctr._features.key_index import KeyIndex
from skctr._features.seen_samples import SeenSampleSketch
from skctr._features.vocabulary import RareIds
from skctr._training.stages.plan import FitPlan, MemberPlan
from skctr._training.stages.replays import sketch_new_rows
from skctr._training.stages.requests import exclude_leaking_fields


class LabelSummary(NamedTuple):
    """The label statistics of all ranks."""

    n_train_rows: int
    train_totals: np.ndarray
    validation_totals: np.ndarray


class TimeStatistics(NamedTuple):
    tables: list[CumulativeStatistics]  # as in FeatureEncoder.statistics
    decay_factors: np.ndarray  # at the start of each time bin


class MemberStatistics(NamedTuple):
    member: MemberPlan
    encoder: FeatureEncoder  # its target statistics include the training rows
    splits: Chunks[Split]
    validation_chunks: list[FactorizedData]  # of this rank
    labels: LabelSummary
    by_fold: list[FoldStatistics]  # as in FeatureEncoder.statistics
    by_time: TimeStatistics | None
    id_weights: np.ndarray  # the weight that the training rows added to each id
    rare_ids: RareIds
    seen_samples: SeenSampleSketch


def aggregate_statistics(
    plan: FitPlan, member: MemberPlan, splits: Chunks[Split], encoder: FeatureEncoder
) -> MemberStatistics:
    """Add the rows to a copy of ``encoder``.

    All members see the same rows, so only the first extends the vocabulary and sketches them.
    """
    encoder = exclude_leaking_fields(plan, _advance_time(plan, encoder))
    aggregator, labels, validation_chunks, seen_samples = _scan(plan, member, splits, encoder)
    rare_ids = RareIds()
    if member.number == 0:
        vocabulary, rare_ids = encoder.vocabulary.with_frequent_ids(
            aggregator.count_occurrences(), aggregator.limits
        )
        encoder = replace(encoder, vocabulary=vocabulary)
    encoder = replace(encoder, cross_index=_extend_cross_index(encoder.cross_index, aggregator))

    indices = encoder.vocabulary, encoder.cross_index, encoder.vocabulary
    previous_counts, previous_tables = encoder.count_ids(), [t.array for t in encoder.statistics]
    aggregates = aggregator.ids, aggregator.crosses, aggregator.histories
    by_fold = [
        FoldStatistics.collect(*arguments, aggregator.shape)
        for arguments in zip(indices, aggregates, previous_tables, strict=False)
    ]
    encoder = encoder.with_statistics([table.totals for table in by_fold])
    id_weights = encoder.count_ids()
    id_weights[: len(previous_counts)] -= previous_counts

    by_time = None
    if plan.time_bins and encoder.target_encoder and encoder.target_encoder.time_decay:
        encoder, by_time = _aggregate_by_time(
            plan, plan.time_bins, splits, encoder, previous_tables
        )
    return MemberStatistics(
        member,
        encoder,
        splits,
        validation_chunks,
        labels,
        by_fold,
        by_time,
        id_weights,
        rare_ids,
        seen_samples,
    )


def _advance_time(plan: FitPlan, encoder: FeatureEncoder) -> FeatureEncoder:
    """Move the origin of the time decay, and of the forecast horizon, to the end of these rows."""
    target_encoder = encoder.target_encoder
    if target_encoder is None or target_encoder.time_decay is None or plan.time_bins is None:
        return encoder
    decay = replace(target_encoder.time_decay, now=plan.time_bins.end)
    transforms = encoder.transforms.copy()
    if plan.time_column and plan.time_column.number_index is not None:
        transforms[plan.time_column.number_index] = decay.make_horizon_transform()
    target_encoder = replace(target_encoder, time_decay=decay)
    return replace(encoder, transforms=transforms, target_encoder=target_encoder)


def _scan(
    plan: FitPlan, member: MemberPlan, splits: Chunks[Split], encoder: FeatureEncoder
) -> tuple[Aggregator, LabelSummary, list[FactorizedData], SeenSampleSketch]:
    context, label_statistics = plan.context, plan.objective.statistics
    aggregator, seen_samples = _make_aggregator(plan, encoder), SeenSampleSketch()
    summaries, validation_chunks = [], []
    shows_progress = context.params.verbose and not context.group.rank and splits.n_chunks > 1
    for split in tqdm(
        splits, "counting", splits.n_chunks, unit="chunk", disable=not shows_progress
    ):
        data, validation_rows = split.data, split.validation_indices
        statistics = label_statistics.compute(data.y)
        summaries.append(_summarize_labels(split, statistics))
        counted = plan.remove_offsets(plan.discount_replays(data))
        if counted.y is not data.y:
            statistics = label_statistics.compute(counted.y)
        aggregator.add(split._replace(data=counted), statistics)
        if len(validation_rows):
            validation_chunks.append(data.take(validation_rows).compact())
        if member.number == 0:
            seen_samples = seen_samples.merge(sketch_new_rows(plan, split))
        del split, data, counted, statistics  # before the next chunk is read

    group = context.group
    if group.size > 1:
        local, aggregator = aggregator, _make_aggregator(plan, encoder)
        for rank in range(group.size):
            aggregator.merge(*group.broadcast((local.ids, local.crosses, local.histories), rank))
    n_rows, *totals = (group.sum(np.sum(values, 0)) for values in zip(*summaries, strict=True))
    seen_samples = functools.reduce(SeenSampleSketch.merge, group.gather(seen_samples))
    return aggregator, LabelSummary(int(n_rows), *totals), validation_chunks, seen_samples


def _make_aggregator(plan: FitPlan, encoder: FeatureEncoder) -> Aggregator:
    n_folds = plan.splitter.n_folds if plan.splitter else 1
    limits, is_countable = (
        plan.vocabulary_limits,
        plan.update_rows and plan.update_rows.is_countable,
    )
    return Aggregator(plan.schema, encoder.target_encoder, limits, n_folds, is_countable)


def _summarize_labels(split: Split, statistics: sparse.csr_array) -> LabelSummary:
    train_totals, validation_totals = (
        split.data.weights[rows] @ statistics[rows]
        for rows in (split.train_indices, split.validation_indices)
    )
    return LabelSummary(len(split.train_indices), train_totals, validation_totals)


def _extend_cross_index(index: KeyIndex, aggregator: Aggregator) -> KeyIndex:
    new_keys = {}
    for cross, aggregate in aggregator.crosses.items():
        is_new = index.mask_new_keys(aggregate)
        selected = index.select_most_frequent(aggregate, is_new, cross, aggregator.max_cross_keys)
        new_keys[cross] = aggregate.keys[selected]
    return index.with_keys(new_keys)


def _aggregate_by_time(
    plan: FitPlan,
    time_bins: TimeBins,
    splits: Chunks[Split],
    encoder: FeatureEncoder,
    previous_tables: list[np.ndarray],
) -> tuple[FeatureEncoder, TimeStatistics]:
    """Sum by key and time bin. This is a second pass, since it needs every key's index."""
    target_encoder, group, n_bins = (
        encoder.target_encoder,
        plan.context.group,
        len(time_bins.starts),
    )
    assert target_encoder is not None
    assert target_encoder.time_decay is not None
    tables = [
        CumulativeStatistics(np.pad(previous, ((0, len(table.array) - len(previous)), (0, 0))))
        for previous, table in zip(previous_tables, encoder.statistics, strict=True)
    ]
    bin_totals = np.zeros((n_bins, target_encoder.n_columns))
    for split in splits:
        data = plan.remove_offsets(plan.discount_replays(split.data))
        statistics, bins = plan.objective.statistics.compute(data.y), time_bins.assign(data.times)
        _add_by_time(tables, encoder, data, target_encoder.compute_entries(data, statistics), bins)
        bin_totals += target_encoder.sum_by_group(data, statistics, bins, n_bins)
        del split, data
    for index, local_table in enumerate(tables):
        tables[index], *other_tables = group.gather(local_table)
        for other_table in other_tables:
            tables[index].merge(other_table)
        tables[index].accumulate()

    bin_totals = group.sum(bin_totals)
    cumulative_totals = target_encoder.time_decay.totals + bin_totals.cumsum(axis=0)
    decay = replace(target_encoder.time_decay, totals=cumulative_totals[-1])
    factors = decay.compute_factors(
        cumulative_totals - bin_totals, time_bins.starts, target_encoder.priors
    )
    encoder = replace(encoder, target_encoder=replace(target_encoder, time_decay=decay))
    return encoder, TimeStatistics(tables, factors)


def _add_by_time(
    tables: list[CumulativeStatistics],
    encoder: FeatureEncoder,
    data: FactorizedData,
    entries: tuple[np.ndarray, np.ndarray],
    bins: np.ndarray,
) -> None:
    data = replace(data, multi_ids=get_id_sets(encoder.schema, data))
    rows = next(encoder.index_rows(data, [np.arange(len(data))]))
    for table, indices in zip(tables, encoder.get_table_indices(rows.ids), strict=False):
        table.add(indices, bins, *entries)
    for field, (entry_rows, ids, _) in rows.multi_ids.items():
        table = tables[get_entry_table(encoder.schema, field)]
        table.add(ids[:, None], *(array[entry_rows] for array in (bins, *entries)))
