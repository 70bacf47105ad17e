"""The fit of a new model, as a sequence of the stages in :mod:`skctr._training.stages`."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from skctr._data.factorization import FactorizedData
from skctr._data.sources.base import Chunks, RowSource
from skctr._features.encoder import FeatureEncoder
from skctr._features.ngram_model import NgramModel
from skctr._features.vocabulary import RareIds, Vocabulary
from skctr._inference.architecture import Architecture
from skctr._inference.model import IncrementalState, Member, Model
from skctr._objectives.losses import Loss
from skctr._objectives.objective import Objective
from skctr._parallel import limit_blas_threads
from skctr._persistence.checkpoint import Checkpoint
from skctr._training.context import FitContext
from skctr._training.net import FieldNet
from skctr._training.rank_state import RankState
from skctr._training.stages.aggregation import MemberStatistics, aggregate_statistics
from skctr._training.stages.configuration import configure_fit
from skctr._training.stages.design import design_encoder
from skctr._training.stages.encoding import MemberData, encode_member_data
from skctr._training.stages.ensemble import group_members, requires_serial_training, should_train
from skctr._training.stages.factorization import factorize_source, initialize_ngram_models
from skctr._training.stages.initialization import initialize_state
from skctr._training.stages.plan import FitPlan, MemberPlan
from skctr._training.stages.planning import plan_fit
from skctr._training.stages.replays import shrink_sketch
from skctr._training.stages.sizing import select_architecture
from skctr._training.stages.training import TrainedMember, train_member
from skctr._training.state import StepHook, TrainingState
from skctr._training.threads import map_in_threads

_N_ENSEMBLE_SAMPLE_ROWS = 2048


class FitResult(NamedTuple):
    model: Model
    net: FieldNet  # of the first member
    rare_ids: RareIds


def fit_model(
    context: FitContext, loss: Loss, source: RowSource, checkpoint: Checkpoint | None = None
) -> FitResult:
    objective = Objective(loss, source.label_encoder)
    plan, sample = plan_fit(context, objective, source)
    ngram_models = initialize_ngram_models(plan, sample)
    ngram_models, chunks = factorize_source(plan, source, sample, ngram_models)
    preparer = _MemberPreparer(plan, source, ngram_models, chunks)
    del sample, chunks

    members: list[Member] = []
    held_out, group_seconds = None, 0.0
    for group in _schedule_members(plan, source, checkpoint):
        # One trained member beats several undertrained ones, so only the routes share the time.
        route = group[-1].is_out_of_time
        timed_plan = plan.divide_time(1 if route == plan.members[-1].is_out_of_time else 2)
        is_route_served = bool(members) and members[-1].is_out_of_time == route
        if is_route_served and timed_plan.context.deadline.is_within(group_seconds):
            continue
        if not should_train(group[0], objective, members, held_out):
            break
        start_time = time.monotonic()
        datasets = preparer.prepare(group)
        if not members:
            encoder = datasets[0].encoder
            architecture = select_architecture(context, encoder, source.n_rows, objective.n_outputs)
        results = map_in_threads(
            partial(_train_new_member, timed_plan, architecture, checkpoint), datasets
        )
        group_seconds = time.monotonic() - start_time
        if not members:
            net = results[0].net
        members += [result.member for result in results]
        if plan.members[-1].is_optional:
            loader = datasets[-1].validation
            held_out = (
                loader.sample(_N_ENSEMBLE_SAMPLE_ROWS) if loader and loader.weights.any() else None
            )
        del datasets, results

    model = Model(
        plan.schema,
        members[0].encoder.vocabulary,
        ngram_models,
        objective,
        plan.time_column,
        architecture,
        plan.logit_offset,
        shrink_sketch(preparer.incremental_state, members),
        members,
    )
    return FitResult(model, net, preparer.rare_ids)


class _MemberPreparer:
    """Runs stages 3 to 6 for each group of members, and holds the results that members share.

    All members share the first one's vocabulary. Those of one temporal route also share an encoder
    design, so that one batch can be scored by any of them.
    """

    incremental_state: IncrementalState
    rare_ids: RareIds
    _vocabulary: Vocabulary

    def __init__(
        self,
        plan: FitPlan,
        source: RowSource,
        ngram_models: list[NgramModel],
        chunks: Chunks[FactorizedData],
    ) -> None:
        self._plan, self._source, self._ngram_models, self._chunks = (
            plan,
            source,
            ngram_models,
            chunks,
        )
        self._designs: dict[bool, FeatureEncoder] = {}

    @limit_blas_threads()
    def prepare(self, group: tuple[MemberPlan, ...]) -> list[MemberData]:
        statistics = [self._aggregate(member) for member in group]
        if group[-1] is self._plan.members[-1]:
            del self._chunks  # so that the factorized rows are freed before training
        return map_in_threads(self._encode, statistics)

    def _aggregate(self, member: MemberPlan) -> MemberStatistics:
        plan, splits = self._plan, self._chunks.map(partial(self._plan.split, member))
        if member.is_out_of_time not in self._designs:
            self._designs[member.is_out_of_time] = design_encoder(plan, member, splits)
        encoder = self._designs[member.is_out_of_time]
        if member.number > 0:
            return aggregate_statistics(
                plan, member, splits, replace(encoder, vocabulary=self._vocabulary)
            )
        statistics = aggregate_statistics(plan, member, splits, encoder)
        self._vocabulary, self.rare_ids = statistics.encoder.vocabulary, statistics.rare_ids
        self.incremental_state = _make_incremental_state(plan, self._source, statistics)
        return statistics

    def _encode(self, statistics: MemberStatistics, hooks: list[StepHook]) -> MemberData:
        config = configure_fit(self._plan, statistics)
        return encode_member_data(self._plan, self._source, self._ngram_models, statistics, config)


def _schedule_members(
    plan: FitPlan, source: RowSource, checkpoint: Checkpoint | None
) -> Iterator[tuple[MemberPlan, ...]]:
    """A small step gains nothing from a second thread, so members train in parallel instead."""
    context = plan.context
    is_eager_cpu = context.device.type == "cpu" and not context.params.compile  # thread-safe
    is_serial = requires_serial_training(context, source) or checkpoint or not is_eager_cpu
    return group_members(plan.members, 1 if is_serial else torch.get_num_threads())


def _make_incremental_state(
    plan: FitPlan, source: RowSource, statistics: MemberStatistics
) -> IncrementalState:
    labels = statistics.labels
    return IncrementalState(
        n_rows=float(source.n_rows),
        totals=labels.train_totals + labels.validation_totals,
        weight_unit=plan.weight_unit,
        sample_unit=plan.splitter.sample_unit if plan.splitter else 1.0,
        mean_row_weight=float(labels.train_totals.sum() / max(labels.n_train_rows, 1)),
        seen_samples=statistics.seen_samples,
        request_fields=plan.request_fields,
        has_offsets=source.has_offsets,
        offset_center=plan.offset_baseline.center if plan.offset_baseline else 0.0,
    )


def _train_new_member(
    plan: FitPlan,
    architecture: Architecture,
    checkpoint: Checkpoint | None,
    data: MemberData,
    hooks: list[StepHook],
) -> TrainedMember:
    state, name = None, f"run{data.member.number or ''}"
    if checkpoint:
        if saved := checkpoint.load(name):
            state, rank_states = saved
            rank_states[checkpoint.group.rank].restore(state)
        hooks = [*hooks, partial(_save_checkpoint, checkpoint, name)]
    state = state or initialize_state(plan, data, architecture)
    state.optimizer.group = plan.context.group  # a checkpoint holds that of the rank that wrote it
    return train_member(plan, data, state, plan.context.callbacks, hooks)


def _save_checkpoint(checkpoint: Checkpoint, name: str, state: TrainingState) -> None:
    if checkpoint.is_due(state.step, progress=(state.epoch, len(state.history))):
        checkpoint.save(name, (state, checkpoint.group.gather(RankState.from_state(state))))
