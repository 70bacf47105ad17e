"""Stage 8: train a member in a skorch net, and measure its feature importances."""

import functools
import warnings
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from skctr._features.dynamic_array import DynamicArray
from skctr._features.encoder import FeatureEncoder
from skctr._inference.importances import measure_importance, merge_importances
from skctr._inference.model import ImportanceStatistics, Member, OptimizerState
from skctr._training.batches import BatchLoader
from skctr._training.calibration import Calibrator
from skctr._training.callbacks import (
    NamedCallbacks,
    copy_for_member,
    find_validation_monitors,
    has_early_stopping,
)
from skctr._training.net import FieldNet, make_net
from skctr._training.online_optimizer import OnlineOptimizer, convert_adam_moments
from skctr._training.progress import show_progress
from skctr._training.stages.encoding import MemberData
from skctr._training.stages.initialization import compute_weighted_intercept
from skctr._training.stages.intercept import finalize_intercept
from skctr._training.stages.plan import FitPlan
from skctr._training.state import StepHook, TrainingState
from skctr._training.threads import tune_threads
from skctr._training.trainer import TrainingContext
from skctr._training.validation import Validator
from skctr.nn import Inputs

_MAX_EPOCHS_WITH_STOPPING, _MIN_STEPS_WITHOUT_STOPPING = 200, 200
_MAX_STANDARD_ERRORS = 3
_MIN_IMPORTANCE_ROWS, _MAX_IMPORTANCE_ROWS = 256, 8192
_IMPORTANCE_ROW_FRACTION = 0.01  # of the rows that training has processed
_MIN_UNMEMORIZED_COUNT = 20


class TrainedMember(NamedTuple):
    member: Member
    net: FieldNet


def train_member(
    plan: FitPlan,
    data: MemberData,
    state: TrainingState,
    callbacks: NamedCallbacks,
    hooks: list[StepHook],
) -> TrainedMember:
    """Run ``state`` to its end. The member's history and importances cover only this run."""
    context, schedule = plan.context, data.config.schedule
    net, n_epochs = _make_net(plan, data, state, callbacks)
    n_flops = min(schedule.batch_size, schedule.n_rows) * state.module.n_dense_weights
    with ExitStack() as stack:
        if context.params.verbose and not context.group.rank:
            title = f"member {data.member.number + 1}, " if len(plan.members) > 1 else ""
            progress_hook = show_progress(title, schedule.steps_per_epoch, n_epochs)
            hooks = [*hooks, stack.enter_context(progress_hook)]
        hooks = [*hooks, *stack.enter_context(tune_threads(context.device, n_flops))]
        validator = _make_validator(plan, data)
        net.run_training(
            TrainingContext(
                state,
                data.train,
                schedule,
                validator,
                hooks,
                context.deadline,
                data.callback_validation,
                context.params.compile,
            )
        )
        if state.has_timed_out and (epoch := state.history[-1]["epoch"]) < 1:
            warnings.warn(
                f"timeout={context.params.timeout} stopped an ensemble member after {epoch:.0%} of "
                "its first epoch. Increase timeout, or pass fewer rows.",
                ConvergenceWarning,
                stacklevel=2,
            )
        importance = _measure_importance(plan, data, state)
        time_intercept = finalize_intercept(plan, data, state)

    tables = zip(data.encoder.statistics, data.validation_statistics, strict=True)
    member = Member(
        data.encoder.with_statistics([table.array + held_out for table, held_out in tables]),
        state.module,
        data.member.is_out_of_time,
        _export_optimizer_state(state, schedule.batch_size),
        state.history,
        importance,
        time_intercept,
    )
    return TrainedMember(member, net)


def _make_net(
    plan: FitPlan, data: MemberData, state: TrainingState, callbacks: NamedCallbacks
) -> tuple[FieldNet, int | None]:
    """Return the net, and its number of epochs unless it may stop early."""
    params, schedule = plan.context.params, data.config.schedule
    if data.validation is None and (monitors := find_validation_monitors(callbacks)):
        raise ValueError(
            f"The callback {monitors[0]} monitors the validation rows, but X has too few rows to "
            "hold any out. Pass X_val and y_val, or remove the callback."
        )
    stops_early = state.stopper is not None or has_early_stopping(callbacks)
    max_epochs = plan.context.max_epochs
    if isinstance(max_epochs, str):
        min_epochs = max(2, _MIN_STEPS_WITHOUT_STOPPING // schedule.steps_per_epoch)
        max_epochs = _MAX_EPOCHS_WITH_STOPPING if stops_early else min_epochs
    lr_ratio = params.embedding_learning_rate / params.learning_rate
    net = make_net(
        state.module,
        plan.objective,
        state.optimizer,
        copy_for_member(callbacks, data.member.number, lr_ratio),
        params.verbose,
        max_epochs=max_epochs,
        batch_size=schedule.batch_size,
        iterator_valid__batch_size=max(1, len(data.callback_validation or ())),
    )
    return net, None if stops_early else max_epochs


def _make_calibrator(plan: FitPlan, data: MemberData) -> Calibrator | None:
    """The bias is calibrated only on validation rows that are distributed like the others."""
    objective, member = plan.objective, data.member
    if data.validation is None or member.has_time_intercept:
        return None
    totals = data.labels.train_totals + data.labels.validation_totals
    # Calibrating a quantile reads the labels, and nothing is learned from the user's.
    is_comparable = member.uses_validation_set and objective.quantiles is None
    if member.holdout.is_random or (
        is_comparable and _has_same_label_mean(plan, data, data.validation, totals)
    ):
        n_events = objective.statistics.count_events(totals + 1e-9, objective.link)
        return Calibrator(compute_weighted_intercept(plan, totals), n_events)
    return None


def _make_validator(plan: FitPlan, data: MemberData) -> Validator:
    objective, context, calibrator = plan.objective, plan.context, _make_calibrator(plan, data)
    ids = np.flatnonzero(data.encoder.count_lookups() == 0)
    oov_ids = data.encoder.vocabulary.namespaces[ids].astype(np.int64)
    untrained_ids = (
        torch.from_numpy(ids).to(context.device),
        torch.from_numpy(oov_ids).to(context.device),
    )
    # A block's mean error is not that of its quantile, and may be a covariate's unlearned effect.
    design, blocks = plan.intercept_design, data.member.holdout.time_blocks
    if objective.quantiles is not None or (design and design.covariate_kernels.of_columns):
        blocks = None
    return Validator(
        objective,
        context.group,
        data.validation,
        calibrator,
        untrained_ids,
        blocks,
        context.scorer if data.member.uses_scorer else None,
        data.validation_groups,
    )


def _has_same_label_mean(
    plan: FitPlan, data: MemberData, validation: BatchLoader, totals: np.ndarray
) -> bool:
    """Test whether the validation set's label statistics match ``totals`` up to sampling noise."""
    statistics, group = plan.objective.statistics, plan.context.group
    weights = validation.weights.astype(np.float64)
    observed = group.sum(statistics.compute_totals(validation.y, weights))
    n_effective_rows = observed.sum() ** 2 / group.sum(weights @ weights)
    expected = totals * data.config.statistic_weights
    expected /= expected.sum()
    variances = expected * (1 - expected) * statistics.event_increments
    standard_errors = np.sqrt(variances * (1 / n_effective_rows + 1 / totals.sum()))
    differences = np.abs(observed / observed.sum() - expected)
    return bool((differences <= _MAX_STANDARD_ERRORS * standard_errors).all())


def _measure_importance(
    plan: FitPlan, data: MemberData, state: TrainingState
) -> ImportanceStatistics:
    group, measurement = plan.context.group, None
    loader = next(iter(data.train.loaders)) if data.validation is None else data.validation
    if len(loader):
        n_rows = (
            round(state.history[-1]["epoch"] * data.labels.n_train_rows) * _IMPORTANCE_ROW_FRACTION
        )
        batch = loader.sample(int(np.clip(n_rows, _MIN_IMPORTANCE_ROWS, _MAX_IMPORTANCE_ROWS)))
        inputs, weights = batch.inputs, batch.weights
        if data.validation is None:
            inputs = _mask_rare_ids(inputs, data.encoder)
        total_weight = (
            float(data.labels.train_totals.sum()) * (1 - plan.replay_fraction) / group.size
        )
        if not loader.weights.any():
            weights, total_weight = torch.ones_like(weights), 0.0
        measurement = measure_importance(
            data.encoder,
            state.module,
            plan.objective,
            inputs,
            batch.y,
            weights,
            total_weight,
            batch.offsets,
        )
    return functools.reduce(merge_importances, filter(None, group.gather(measurement)))


def _mask_rare_ids(inputs: Inputs, encoder: FeatureEncoder) -> Inputs:
    """Training rows have out-of-fold encodings, but a rare id's embedding memorizes its labels."""
    is_rare = encoder.count_lookups() < _MIN_UNMEMORIZED_COUNT
    mapping = np.where(is_rare, encoder.vocabulary.namespaces, np.arange(len(is_rare)))
    replacements = torch.from_numpy(mapping).to(inputs.ids)
    bags = inputs.members and inputs.members._replace(ids=replacements[inputs.members.ids])
    return inputs._replace(ids=replacements[inputs.ids], members=bags)


def _export_optimizer_state(state: TrainingState, batch_size: int) -> OptimizerState:
    optimizer = state.optimizer
    accumulators = DynamicArray(optimizer.accumulators.cpu().numpy().copy())
    if isinstance(optimizer, OnlineOptimizer):
        variances, n_steps = optimizer.get_variances(), optimizer.n_full_batches
    else:
        variances, n_steps = convert_adam_moments(optimizer, batch_size), float(optimizer.n_steps)
    return OptimizerState(accumulators, variances, n_steps, float(optimizer.noise_level))
