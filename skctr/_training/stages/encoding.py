"""Stage 6: encode a member's training and validation rows, so that none sees its own label."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from skctr._data.factorization import FactorizedData
from skctr._data.sources.base import RowSource, name_validation_set_in_errors
from skctr._data.splits.folds import Split
from skctr._data.time_column import sample_cutoffs
from skctr._features.encoder import FeatureEncoder, PositionLookup, get_chunk_rows
from skctr._features.fold_statistics import (
    FoldStatistics,
    StatisticsLookup,
    make_cutoff_lookup,
    make_full_lookup,
    make_out_of_fold_lookup,
    subtract_row_statistics,
)
from skctr._features.ngram_model import NgramModel
from skctr._features.rows import EncodedRows, concat_rows
from skctr._features.vocabulary_lookup import VocabularyLookup
from skctr._parallel import map_in_parallel
from skctr._training.batches import BatchLoader, EncodedDataset
from skctr._training.context import RandomStream
from skctr._training.id_dropout import IdDropout, compute_dropout_rates
from skctr._training.stages.aggregation import LabelSummary, MemberStatistics
from skctr._training.stages.configuration import TrainingConfig
from skctr._training.stages.plan import FitPlan, MemberPlan
from skctr._training.stages.requests import subtract_sibling_statistics

_BLOCK_KEYS = 2**12
_CELLS_PER_LOOKUP = 2  # how many are encoded in order in the time of one at a random index


class MemberData(NamedTuple):
    """All that training needs. For rows in memory, it refers to no factorized data or folds."""

    member: MemberPlan
    encoder: FeatureEncoder
    labels: LabelSummary
    config: TrainingConfig
    dropout_rates: np.ndarray
    train: EncodedDataset
    validation: BatchLoader | None
    validation_groups: np.ndarray | None  # of all ranks, if the scorer needs them
    validation_statistics: list[np.ndarray]  # to add to the encoder's after training
    callback_validation: BatchLoader | None  # the user's rows, even if it validates on others


def encode_member_data(
    plan: FitPlan,
    source: RowSource,
    ngram_models: list[NgramModel],
    statistics: MemberStatistics,
    config: TrainingConfig,
) -> MemberData:
    member, encoder, labels = statistics.member, statistics.encoder, statistics.labels
    rates = compute_dropout_rates(encoder, statistics.id_weights)
    dropout = IdDropout(encoder, rates, plan.context.device) if rates.any() else None
    factory = _LoaderFactory(plan, statistics._replace(validation_chunks=[]), config, dropout)
    train = EncodedDataset(statistics.splits.map(factory.encode_split), labels.n_train_rows)
    validation = None
    if member.uses_validation_set:
        validation = factory.encode_validation_set(source, ngram_models)
    elif labels.validation_totals.any():
        # All of the held-out rows may be on other ranks.
        chunks = statistics.validation_chunks
        validation = factory.encode_holdout(chunks) if chunks else _make_empty_loader(train)
    held_out = [table.validation for table in statistics.by_fold]
    callback_rows = validation if plan.context.callbacks else None
    if plan.context.callbacks and source.validation_set and not member.uses_validation_set:
        callback_rows = factory.encode_validation_set(source, ngram_models)
    needs_groups = member.uses_scorer and plan.context.validates_by_group
    groups = _gather_groups(plan, source, statistics) if needs_groups else None
    return MemberData(
        member, encoder, labels, config, rates, train, validation, groups, held_out, callback_rows
    )


def _gather_groups(plan: FitPlan, source: RowSource, statistics: MemberStatistics) -> np.ndarray:
    chunks: list[Any] = statistics.validation_chunks
    if statistics.member.uses_validation_set:
        chunks = [source.validation_set]
    keys = np.concatenate([np.empty(0, np.uint64), *(chunk.groups for chunk in chunks)])
    return np.concatenate(plan.context.group.gather(keys))


def _make_empty_loader(like: EncodedDataset) -> BatchLoader:
    loader, no_rows = next(iter(like.loaders)), np.empty((0, 0), np.float32)
    rows = EncodedRows(no_rows, no_rows, None, None, None)
    return BatchLoader(rows, loader.y[:0].copy(), np.empty(0), loader.label_encoder, loader.device)


@dataclass(frozen=True)
class _LoaderFactory:
    plan: FitPlan
    statistics: MemberStatistics
    config: TrainingConfig
    id_dropout: IdDropout | None

    def encode_split(self, split: Split, chunk_index: int) -> BatchLoader:
        data, rows, encoder = split.data, split.train_indices, self.statistics.encoder
        weights = data.weights[rows]
        if self.statistics.by_time:
            (data,), lookup = self._apply_cutoffs([data], RandomStream.TRAINING_LAGS, chunk_index)
            # The statistics before a replayed row's cutoff already hold its label.
            weights = weights * self.plan.get_new_fractions(data)[rows]
        else:
            lookup = self._make_training_lookup(split)
        position_lookup = encoder.to_position_lookup(lookup)
        if position_lookup and not (self.statistics.by_time or self.plan.replay_fraction):
            position_lookup = self._use_fold_positions(position_lookup, split.folds)
        encoded = encoder.encode_training_rows(data, rows, position_lookup)
        offsets = self.plan.compute_offset_logits([data])
        offsets = None if offsets is None else offsets[rows]
        return self._make_loader(encoded, data.y[rows], weights, split.data.times[rows], offsets)

    def encode_holdout(self, chunks: list[FactorizedData]) -> BatchLoader:
        y, weights, times = (
            np.concatenate([getattr(chunk, name) for chunk in chunks])
            for name in ("y", "weights", "times")
        )
        offsets = self.plan.compute_offset_logits(chunks)
        lookup: StatisticsLookup | None
        if self.statistics.by_time:
            chunks, lookup = self._apply_cutoffs(chunks, RandomStream.VALIDATION_LAGS, 0)
        else:
            lookup = self._make_holdout_lookup(chunks)
        encoder, starts = self.statistics.encoder, np.cumsum([0, *map(len, chunks)])
        position_lookup = encoder.to_position_lookup(lookup)
        encoded_chunks = (
            encoder.encode_training_rows(chunk, np.arange(len(chunk)), position_lookup, start)
            for chunk, start in zip(chunks, starts, strict=False)
        )
        return self._make_loader(concat_rows(encoded_chunks, len(y)), y, weights, times, offsets)

    def encode_validation_set(
        self, source: RowSource, ngram_models: list[NgramModel]
    ) -> BatchLoader:
        """Rows that the other temporal route would predict get a weight of 0."""
        plan, encoder, data = self.plan, self.statistics.encoder, source.validation_set
        assert data is not None
        lookup = VocabularyLookup(plan.schema, encoder.vocabulary, ngram_models)
        n_rows, size = len(data.y), get_chunk_rows(plan.schema)
        tables = (data.table.slice(start, start + size) for start in range(0, n_rows, size))
        with name_validation_set_in_errors(source):
            rows = concat_rows((encoder.encode(lookup.index_rows(t)) for t in tables), n_rows)
        weights = data.weights / max(plan.context.group.gather(data.weights.max()))
        if plan.routes_by_time:
            is_out_of_time = self.statistics.member.is_out_of_time
            weights = weights * plan.mask_routed_validation_rows(source, is_out_of_time)
        weights = self._apply_class_weights(data.y, weights)
        label_encoder, times = plan.objective.label_encoder, plan.read_validation_times(source)
        device, offsets = plan.context.device, plan.compute_offset_logits([data])
        return BatchLoader(
            rows, data.y, weights, label_encoder, device, times=times, offsets=offsets
        )

    def _make_loader(
        self,
        rows: EncodedRows,
        y: np.ndarray,
        weights: np.ndarray,
        times: np.ndarray,
        offsets: np.ndarray | None,
    ) -> BatchLoader:
        plan, bins = self.plan, None
        if self.statistics.member.has_time_intercept and plan.intercept_design:
            bins = plan.intercept_design.assign(times)
        weights = self._apply_class_weights(y, weights)
        label_encoder, device = plan.objective.label_encoder, plan.context.device
        return BatchLoader(
            rows, y, weights, label_encoder, device, bins, self.id_dropout, times, offsets
        )

    def _apply_class_weights(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights * (self.plan.objective.statistics.compute(y) @ self.config.statistic_weights)

    def _apply_cutoffs(
        self, chunks: list[FactorizedData], stream: RandomStream, chunk_index: int
    ) -> tuple[list[FactorizedData], StatisticsLookup]:
        """Draw each row's cutoff, and shift its time so that its lag becomes a forecast horizon."""
        plan, time_bins, by_time = self.plan, self.plan.time_bins, self.statistics.by_time
        assert time_bins is not None
        assert by_time is not None
        context = plan.context
        rng = context.make_rng(
            stream, context.group.rank, chunk_index, self.statistics.member.number
        )
        shifted_chunks, cutoffs = [], []
        for data in chunks:
            cutoffs.append(sample_cutoffs(time_bins.assign(plan.get_start_times(data)), rng))
            if plan.time_column and plan.time_column.number_index is not None:
                numbers, index = data.numbers.copy(), plan.time_column.number_index
                if plan.update_rows:
                    # Within one call, the lag is the time of day. The network would learn the
                    # hour's effect from it, and extrapolate that to longer horizons.
                    knots = self.statistics.encoder.transforms[index].knots
                    numbers[index] = rng.uniform(knots[0], knots[-1], len(data))
                else:
                    numbers[index] += time_bins.end - time_bins.starts[cutoffs[-1]]
                data = replace(data, numbers=numbers)
            shifted_chunks.append(data)
        lookup = make_cutoff_lookup(
            by_time.tables, np.concatenate(cutoffs), by_time.decay_factors, rng
        )
        return shifted_chunks, lookup

    def _make_training_lookup(self, split: Split) -> StatisticsLookup:
        """Out of fold, and without what a replayed row added to the statistics in earlier calls."""
        lookup = make_out_of_fold_lookup(self.statistics.by_fold, split.folds)
        data, target_encoder = split.data, self.statistics.encoder.target_encoder
        if not self.plan.replay_fraction or target_encoder is None:
            return lookup
        data = self.plan.remove_offsets(data)
        statistics = self.plan.objective.statistics.compute(data.y)
        by_row = target_encoder.sum_by_group(data, statistics, np.arange(len(data)), len(data))
        by_row *= 1 - self.plan.get_new_fractions(data)[:, None]
        lookup = subtract_sibling_statistics(
            self.plan, self.statistics.encoder, split, lookup, by_row
        )
        return subtract_row_statistics(lookup, by_row)

    def _use_fold_positions(self, lookup: PositionLookup, folds: np.ndarray) -> PositionLookup:
        """Return an equivalent of the out-of-fold ``lookup`` that reads ``_fold_positions``."""
        tables, n_folds = self._fold_positions, self.statistics.by_fold[0].by_fold.shape[1]

        def look_up(table: int, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
            if table not in tables:
                return lookup(table, indices, rows)
            cells: np.ndarray = indices * np.int64(n_folds) + folds[rows, None]
            return tables[table].take(cells, axis=0)

        return look_up

    @cached_property
    def _fold_positions(self) -> dict[int, np.ndarray]:
        """The encodings of each key without each fold, for the tables whose keys are frequent."""
        encoder, n_rows = self.statistics.encoder, self.statistics.labels.n_train_rows
        n_fields = len(encoder.schema.id_fields), len(encoder.crosses)
        return {
            index: self._encode_folds(table)
            for index, (table, width) in enumerate(
                zip(self.statistics.by_fold, n_fields, strict=False)
            )
            if 0 < math.prod(table.by_fold.shape[:2]) <= _CELLS_PER_LOOKUP * n_rows * width
        }

    def _encode_folds(self, table: FoldStatistics) -> np.ndarray:
        encoder = self.statistics.encoder.target_encoder
        assert encoder is not None

        def encode_block(start: int) -> np.ndarray:
            return encoder.compute_positions(
                table.get_out_of_fold(slice(start, start + _BLOCK_KEYS))
            )

        starts = range(0, len(table.totals), _BLOCK_KEYS)
        return np.concatenate(list(map_in_parallel(encode_block, starts, table.by_fold.size)))

    def _make_holdout_lookup(self, chunks: list[FactorizedData]) -> StatisticsLookup | None:
        """Randomly held-out rows see all rows but their duplicates, as new rows will see all.

        Other held-out rows see only the training rows, which is the encoder's default.
        """
        plan, target_encoder = self.plan, self.statistics.encoder.target_encoder
        is_random = self.statistics.member.holdout.is_random and chunks[0].groups is None
        if not is_random or target_encoder is None or plan.splitter is None or plan.requests:
            return None
        row_keys = np.concatenate([plan.splitter.row_hasher(chunk) for chunk in chunks])
        groups, unique_keys = pd.factorize(row_keys)
        by_group = np.zeros((len(unique_keys), target_encoder.n_columns))
        chunk_groups = np.split(groups, np.cumsum([len(chunk) for chunk in chunks[:-1]], dtype=int))
        for data, codes in zip(map(plan.remove_offsets, chunks), chunk_groups, strict=True):
            statistics = plan.objective.statistics.compute(data.y)
            by_group += target_encoder.sum_by_group(data, statistics, codes, len(unique_keys))
        return subtract_row_statistics(make_full_lookup(self.statistics.by_fold), by_group[groups])
