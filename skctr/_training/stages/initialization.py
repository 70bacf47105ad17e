"""Stage 7: the training state of a new member, or of one that an update continues."""

from functools import partial
from typing import Any

import numpy as np
import torch

from skctr._inference.architecture import Architecture, build_module
from skctr._inference.model import Member
from skctr._objectives.intercept import compute_intercept
from skctr._training.context import RandomStream
from skctr._training.early_stopping import EarlyStopper
from skctr._training.online_optimizer import OnlineOptimizer
from skctr._training.optimizer import RowWiseOptimizer
from skctr._training.precision import select_training_dtype
from skctr._training.stages.encoding import MemberData
from skctr._training.stages.intercept import initialize_tracker, resume_tracker
from skctr._training.stages.plan import FitPlan
from skctr._training.stages.sizing import select_group_lasso
from skctr._training.state import TrainingState
from skctr._training.weight_average import WeightAverage
from skctr.nn import FieldModel

# The early-stopping tolerance from this many rows. A smaller table gets a proportional one.
_TOLERANCE, _FULL_TOLERANCE_ROWS = 0.01, 200_000
_MIN_SMOOTH_LOSS_ROWS = 20_000  # with fewer, the validation loss often rises twice by chance


def initialize_state(plan: FitPlan, data: MemberData, architecture: Architecture) -> TrainingState:
    """Return the state of an untrained member that predicts the best constant."""
    context, params, schedule = plan.context, plan.context.params, data.config.schedule
    seed = context.make_seed(RandomStream.INITIALIZATION, data.member.number)
    module = build_module(params._network_type, architecture, data.encoder, seed)
    module.bias.data[:] = torch.from_numpy(
        compute_weighted_intercept(plan, data.labels.train_totals)
    )
    module.to(context.device)

    has_validation = data.validation is not None
    stopper = _make_stopper(plan, data) if params.early_stopping and has_validation else None
    accumulators = np.ones(len(data.encoder.vocabulary), np.float32)
    arguments = _get_optimizer_arguments(plan, data, module, accumulators)
    group_lasso = select_group_lasso(data.encoder, has_validation)
    optimizer = RowWiseOptimizer(module, seed=schedule.seed, group_lasso=group_lasso, **arguments)
    average = WeightAverage(module, schedule.steps_per_pass, schedule.batch_size)
    return TrainingState(
        module, optimizer, average, stopper, initialize_tracker(plan, data, module)
    )


def resume_state(plan: FitPlan, data: MemberData, member: Member) -> TrainingState:
    """Continue from ``member``."""
    module, schedule = member.module, data.config.schedule
    accumulators, variances, n_steps, noise_level = member.optimizer_state
    optimizer = OnlineOptimizer(
        module,
        variances=variances,
        n_previous_batches=n_steps,
        noise_level=noise_level,
        seed=schedule.seed + len(member.history),
        **_get_optimizer_arguments(plan, data, module, accumulators.array),
    )
    average = WeightAverage(module, 0, schedule.batch_size)
    tracker = resume_tracker(plan, data, module, member.time_intercept)
    return TrainingState(module, optimizer, average, intercept_tracker=tracker, is_update=True)


def compute_weighted_intercept(plan: FitPlan, totals: np.ndarray) -> np.ndarray:
    """Return the finite logits of the best constant under the class weights."""
    class_weights = plan.context.params._compute_class_weights(plan.objective, totals)
    totals = np.maximum(totals, plan.objective.statistics.event_increments / 2)
    return compute_intercept(plan.objective, totals * np.maximum(class_weights, 1e-9))


def _make_stopper(plan: FitPlan, data: MemberData) -> EarlyStopper:
    context, n_rows = plan.context, data.config.schedule.n_rows
    min_auto_steps = 2 if n_rows >= _MIN_SMOOTH_LOSS_ROWS else 3
    make = partial(EarlyStopper, context.params.n_iter_no_change, min_auto_steps=min_auto_steps)
    if data.member.uses_scorer:  # the tolerances are those of the loss
        return make()
    tolerance = _TOLERANCE * min(1, n_rows / _FULL_TOLERANCE_ROWS)
    if plan.objective.is_regression:
        # Its loss keeps falling slowly for dozens of epochs.
        return make(relative_tolerance=tolerance)
    if data.member.holdout.time_blocks is not None:
        # A held-out day lies between training days, whose id effects it shares and the future
        # does not. Its loss goes on falling slowly after that of future rows has begun to rise.
        return make(step_penalty=tolerance)
    return make()


def _get_optimizer_arguments(
    plan: FitPlan, data: MemberData, module: FieldModel, accumulators: np.ndarray
) -> dict[str, Any]:
    context, config, encoder = plan.context, data.config, data.encoder
    counts, n_fields = encoder.count_lookups(), len(data.dropout_rates)
    # The optimizer's id dropout adds about 0.5 to the OOV count per vocabulary entry.
    vocabulary_sizes = encoder.vocabulary.sizes[encoder.schema.namespaces]
    counts[:n_fields] += data.dropout_rates * config.total_weight + (1 + vocabulary_sizes) / 2
    batch_size = config.schedule.batch_size
    dtype = select_training_dtype(context.device, batch_size * module.n_dense_weights)
    return {
        "counts": torch.from_numpy(counts).to(context.device),
        "accumulators": torch.tensor(accumulators, device=context.device),
        "lr": context.params.learning_rate,
        "embedding_lr": context.params.embedding_learning_rate,
        "l2": config.l2,
        "batch_size": batch_size,
        "batch_fraction": batch_size / float(config.total_weight),
        "dtype": max(context.group.gather(dtype), key=lambda dtype: dtype.itemsize),
        "group": context.group,
    }
