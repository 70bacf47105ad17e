"""``partial_fit``: the stages of a fit, run on a copy of the part of the model that the rows use.

The model is changed only after every member's copy has been trained, so a failure changes nothing.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from skctr._data.factorization import FactorizedData, factorize
from skctr._data.sources.base import RowSource
from skctr._data.splits.row_hasher import RowHasher
from skctr._features.aggregator import mask_rows_with_ids
from skctr._features.ngram_model import NgramModel
from skctr._features.vocabulary import RareIds
from skctr._inference.importances import merge_importances
from skctr._inference.model import IncrementalState, Member, Model
from skctr._objectives.losses import Loss
from skctr._training.callbacks import select_for_update
from skctr._training.context import FitContext
from skctr._training.fit import FitResult, fit_model
from skctr._training.knot_conversion import refit_knots
from skctr._training.model_subset import add_new_embeddings, copy_subset, find_subsets, write_back
from skctr._training.net import FieldNet
from skctr._training.stages.aggregation import MemberStatistics, aggregate_statistics
from skctr._training.stages.configuration import configure_update
from skctr._training.stages.encoding import encode_member_data
from skctr._training.stages.factorization import factorize_source
from skctr._training.stages.initialization import resume_state
from skctr._training.stages.plan import FitPlan
from skctr._training.stages.planning import plan_update
from skctr._training.stages.replays import detect_replays, shrink_sketch
from skctr._training.stages.sizing import MEDIUM_TABLE_ROWS
from skctr._training.stages.training import train_member
from skctr._training.target_conversion import convert_target
from skctr._training.validation import validate_finite_logits

_N_DIVERGENCE_CHECK_ROWS = 64


def start_incremental_fit(context: FitContext, loss: Loss, source: RowSource) -> FitResult:
    """The first call is one epoch without validation, of a network sized for more rows to come."""
    context = replace(
        context,
        callbacks=select_for_update(context.callbacks, 0),
        max_epochs=1,
        needs_validation=False,
        min_expected_rows=MEDIUM_TABLE_ROWS,
    )
    result = fit_model(context, loss, source)
    if len(result.rare_ids.keys):
        data = factorize(result.model.schema, next(source.read_chunks()))
        row_keys = RowHasher.for_all_fields(result.model.schema)(data)
        _record_rare_ids(result.model, result.rare_ids, data, row_keys)
    return result


def update_model(
    context: FitContext, source: RowSource, model: Model
) -> tuple[Model, FieldNet | None]:
    """Return the updated model, which takes over ``model``'s tables, and its first member's net."""
    plan, data = plan_update(replace(context, max_epochs=1), source, model)
    plan, seen_samples = detect_replays(plan, data, model)
    model = convert_target(plan, model, data)
    previous = replace(model.incremental_state, seen_samples=seen_samples)
    ngram_models, chunks = factorize_source(plan, source, data, model.ngram_models)
    subsets = find_subsets(context, model, data)
    vocabulary = model.vocabulary.subset(subsets[0].ids)

    copies, nets, histograms = [], [], []
    for member_plan, member, subset in zip(plan.members, model.members, subsets, strict=True):
        member = copy_subset(context, model, member, subset, vocabulary)
        splits = chunks.map(partial(plan.split, member_plan))
        member, member_histograms = refit_knots(plan, member_plan, member, data, previous)
        histograms.append(member_histograms)
        statistics = aggregate_statistics(plan, member_plan, splits, member.encoder)
        if member_plan.number == 0:
            vocabulary, rare_ids = statistics.encoder.vocabulary, statistics.rare_ids
            incremental_state = _advance_state(plan, data, statistics, previous)
        timed_plan = plan.divide_time(len(plan.members) - member_plan.number)
        member, net = _train_copy(timed_plan, source, ngram_models, statistics, member, previous)
        copies.append(member)
        nets.append(net)

    members = list(map(write_back, model.members, copies, subsets, strict=True))
    model.vocabulary.append_from(vocabulary, len(subsets[0].ids))
    if plan.update_rows and len(rare_ids.keys):
        _record_rare_ids(model, rare_ids, data, plan.update_rows.keys)
    if net := nets[0]:  # its optimizer's state must have the size of the full table
        accumulators = torch.from_numpy(members[0].optimizer_state.accumulators.array)
        net.optimizer_.state[net.optimizer_.table]["sum"] = accumulators
    incremental_state = shrink_sketch(incremental_state, members)
    updated_model = replace(
        model,
        ngram_models=[ngram_model.commit() for ngram_model in ngram_models],
        objective=plan.objective,
        time_column=plan.time_column,
        logit_offset=plan.logit_offset,
        incremental_state=replace(
            incremental_state, knot_histograms=histograms, has_offsets=source.has_offsets
        ),
        members=members,
    )
    return updated_model, net


def _record_rare_ids(
    model: Model, rare_ids: RareIds, data: FactorizedData, row_keys: np.ndarray
) -> None:
    has_rare_id = mask_rows_with_ids(data, rare_ids.keys)
    model.vocabulary.rare_id_counter.record(rare_ids, row_keys[has_rare_id])


def _train_copy(
    plan: FitPlan,
    source: RowSource,
    ngram_models: list[NgramModel],
    statistics: MemberStatistics,
    member: Member,
    previous: IncrementalState,
) -> tuple[Member, FieldNet | None]:
    member = replace(member, encoder=statistics.encoder)
    add_new_embeddings(member)
    if not statistics.labels.n_train_rows:  # an in-time member, and only out-of-time rows
        return member, None
    config = configure_update(plan, statistics, previous)
    data = encode_member_data(plan, source, ngram_models, statistics, config)
    n_epochs = member.history[-1]["epoch"] if member.history else 0
    callbacks = select_for_update(plan.context.callbacks, math.ceil(n_epochs))
    trained, net = train_member(plan, data, resume_state(plan, data, member), callbacks, hooks=[])

    # No later batch would show that the last step has diverged.
    batch = next(next(iter(data.train.loaders)).iterate_in_order(_N_DIVERGENCE_CHECK_ROWS))
    with torch.no_grad():
        validate_finite_logits(trained.module(batch.inputs).cpu().numpy(), epoch=1)
    history = [scores | {"epoch": scores["epoch"] + n_epochs} for scores in trained.history]
    importance = merge_importances(member.importance, trained.importance)
    trained = replace(trained, time_intercept=trained.time_intercept or member.time_intercept)
    return replace(trained, history=member.history + history, importance=importance), net


def _advance_state(
    plan: FitPlan, data: FactorizedData, statistics: MemberStatistics, previous: IncrementalState
) -> IncrementalState:
    """The first member is never limited to a period, so its ``statistics`` cover all the rows."""
    weights = plan.discount_replays(data).weights / previous.sample_unit
    is_out_of_time = data.times > plan.members[-1].max_time
    return replace(
        previous,
        n_rows=previous.n_rows + float(plan.get_new_fractions(data).sum()),
        totals=previous.totals + plan.objective.statistics.compute_totals(data.y, weights),
        seen_samples=previous.seen_samples.merge(statistics.seen_samples),
        has_out_of_time_rows=previous.has_out_of_time_rows or bool(is_out_of_time.any()),
        request_fields=plan.request_fields,
    )
