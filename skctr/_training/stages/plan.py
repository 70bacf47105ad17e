"""The plan of a fit or an update: the decisions that all later stages read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from skctr._data.factorization import FactorizedData, LabeledData, factorize
from skctr._data.schema import Schema
from skctr._data.sources.base import RowSource, name_validation_set_in_errors
from skctr._data.splits.folds import VALIDATION_FOLD, Split, Splitter
from skctr._data.splits.holdout import Holdout
from skctr._data.splits.requests import Requests
from skctr._data.time_column import TimeBins, TimeColumn, read_times
from skctr._features.vocabulary import VocabularyLimits
from skctr._objectives.objective import Objective
from skctr._objectives.offsets import OffsetBaseline
from skctr._objectives.sample_weights import to_sample_counts
from skctr._training.context import FitContext, RandomStream
from skctr._training.time_intercept import InterceptDesign


class MemberPlan(NamedTuple):
    number: int  # its position in the ensemble
    is_out_of_time: bool
    holdout: Holdout = Holdout()
    uses_validation_set: bool = False  # the user's, instead of a holdout
    is_optional: bool = False  # trained only if a larger ensemble promises a lower loss
    has_time_intercept: bool = False
    uses_scorer: bool = False  # for early stopping, instead of the loss
    max_time: float = math.inf  # it ignores later rows


class UpdateRows(NamedTuple):
    """How the rows of an update relate to those before it. Each array has one entry per row."""

    keys: np.ndarray  # hashes of the features
    fingerprints: np.ndarray  # of the features and the label
    new_fractions: np.ndarray  # the probability that the model has not counted the row yet
    has_conflict: np.ndarray  # whether earlier rows have its features, but only with other labels
    is_countable: np.ndarray  # whether it counts toward min_frequency


@dataclass(frozen=True)
class FitPlan:
    context: FitContext
    objective: Objective
    schema: Schema
    weight_unit: float  # the sample_weight of one row
    time_column: TimeColumn | None = None
    time_bins: TimeBins | None = None
    intercept_design: InterceptDesign | None = None
    splitter: Splitter | None = None  # None if neither target encoding nor validation needs folds
    members: tuple[MemberPlan, ...] = ()
    n_previous_rows: float = 0.0  # that the model has been fitted on
    request_fields: list[int] | None = None  # as in IncrementalState
    update_rows: UpdateRows | None = None  # None in a fit
    offset_baseline: OffsetBaseline | None = None  # None unless the rows have offsets

    @property
    def logit_offset(self) -> np.ndarray:
        """What prediction adds to the networks' logits, for a row whose offset is 0."""
        offset = self.context.params._compute_logit_offset(self.objective)
        return offset + self.offset_baseline.to_logits(0.0) if self.offset_baseline else offset

    @property
    def replay_fraction(self) -> float:
        """The fraction of these rows that the model has already counted."""
        return 1 - float(self.update_rows.new_fractions.mean()) if self.update_rows else 0.0

    @property
    def vocabulary_limits(self) -> VocabularyLimits:
        params, fields = self.context.params, self.schema.id_fields
        min_frequencies = [max(params.min_frequency, field.min_frequency) for field in fields]
        return VocabularyLimits(min_frequencies, params.max_categories or 2**31)

    @property
    def routes_by_time(self) -> bool:
        return self.members[0].is_out_of_time != self.members[-1].is_out_of_time

    def divide_time(self, n_parts: int) -> FitPlan:
        """Return the plan for the next of ``n_parts`` equal parts of the remaining ``timeout``."""
        deadline = self.context.deadline.divide(n_parts)
        return replace(self, context=replace(self.context, deadline=deadline))

    def factorize(self, chunk: LabeledData) -> FactorizedData:
        weights = to_sample_counts(chunk.weights, self.weight_unit)
        return self.assign_times(factorize(self.schema, chunk._replace(weights=weights)))

    def assign_times(self, data: FactorizedData) -> FactorizedData:
        if self.time_column is None:
            return data
        if self.time_column.number_index is None:
            return replace(data, times=data.row_indices + self.n_previous_rows)
        return self.time_column.assign_times(data)

    def split(self, member: MemberPlan, data: FactorizedData, chunk_index: int) -> Split:
        if self.splitter is None:
            return Split.without_folds(data)
        if member.max_time < math.inf:
            data = data.scale_weights(~(data.times > member.max_time))
        rng = self.context.make_rng(RandomStream.SPLIT, self.context.group.rank, chunk_index)
        label_codes = self.objective.statistics.compute_codes(data.y)
        split = self.splitter.split(data, label_codes, member.holdout, rng)
        if member.holdout.time_blocks is None or data.groups is not None:
            return split
        is_latest = split.data.times >= member.holdout.time_blocks[-1]  # always trained on
        is_moved = is_latest & (split.folds == VALIDATION_FOLD)
        return split._replace(folds=np.where(is_moved, np.int8(0), split.folds))

    def get_new_fractions(self, data: FactorizedData) -> np.ndarray:
        rows = self.update_rows
        return rows.new_fractions[data.row_indices] if rows else np.ones(len(data))

    @property
    def requests(self) -> Requests | None:
        return self.splitter.requests if self.splitter else None

    def get_ngram_groups(self, data: FactorizedData) -> np.ndarray | None:
        """Return keys of the rows that must share an n-gram fold, or None to fold by text."""
        requests = self.requests
        return requests.hasher(data) if requests and requests.key_fields else data.groups

    def discount_replays(self, data: FactorizedData) -> FactorizedData:
        return data.scale_weights(self.get_new_fractions(data)) if self.update_rows else data

    def remove_offsets(self, data: FactorizedData) -> FactorizedData:
        """Return the rows to compute target statistics from, so that no offset confounds them."""
        if self.offset_baseline is None or data.offsets is None:
            return data
        y, weights = self.offset_baseline.remove_offsets(data.y, data.weights, data.offsets)
        return replace(data, y=y, weights=weights, offsets=None)

    def compute_offset_logits(
        self, chunks: Sequence[LabeledData | FactorizedData]
    ) -> np.ndarray | None:
        """Return the ``(n_rows, n_outputs)`` terms that training adds to the networks' logits."""
        if self.offset_baseline is None:
            return None
        offsets = np.concatenate([chunk.offsets for chunk in chunks if chunk.offsets is not None])
        return self.offset_baseline.to_logits(offsets).astype(np.float32)

    def get_start_times(self, data: FactorizedData) -> np.ndarray:
        """Return the first time of each row's group. A row may see only the rows before it."""
        return self.splitter.get_time_span(data)[0] if self.splitter else data.times

    def mask_routed_validation_rows(self, source: RowSource, is_out_of_time: bool) -> np.ndarray:
        """Mark the user's validation rows that the members of one temporal route would predict."""
        assert self.time_column is not None
        return (self.read_validation_times(source) > self.time_column.end) == is_out_of_time

    def read_validation_times(self, source: RowSource) -> np.ndarray:
        """Return the times of the user's validation rows, which are missing without a column."""
        assert source.validation_set is not None
        if self.time_column is None or self.time_column.number_index is None:
            return np.full(len(source.validation_set.y), np.nan)
        with name_validation_set_in_errors(source):
            return read_times(self.schema, self.time_column, source.validation_set.table)
