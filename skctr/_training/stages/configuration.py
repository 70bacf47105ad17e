"""Stage 5: choose a member's batch size, loss weights and L2 penalty."""

import math
from typing import NamedTuple

import numpy as np

from skctr._inference.model import IncrementalState
from skctr._training.batches import BatchSchedule
from skctr._training.context import RandomStream
from skctr._training.stages.aggregation import MemberStatistics
from skctr._training.stages.plan import FitPlan

_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 32, 2048
# Larger batches raise the out-of-time loss of a small log.
_STEPS_PER_EPOCH, _STEPS_PER_TEMPORAL_EPOCH = 50, 100


class TrainingConfig(NamedTuple):
    schedule: BatchSchedule
    statistic_weights: np.ndarray  # in the loss, scaled so that a full batch has a weight of 1
    total_weight: float  # of all the training rows so far
    l2: float


def configure_fit(plan: FitPlan, statistics: MemberStatistics) -> TrainingConfig:
    n_rows, totals = statistics.labels.n_train_rows, statistics.labels.train_totals
    if not n_rows:
        raise ValueError(
            "All rows fell into the validation set, since they form one group. Pass groups with "
            "more values, a validation set, or early_stopping=False."
        )
    return _configure(plan, statistics, totals, totals.sum() / n_rows, max_batch_size=n_rows)


def configure_update(
    plan: FitPlan, statistics: MemberStatistics, previous: IncrementalState
) -> TrainingConfig:
    """A full batch is that of a fit on all the rows so far. Light rows get a weaker penalty."""
    labels = statistics.labels
    totals = previous.totals + labels.train_totals * (1 - plan.replay_fraction)
    config = _configure(plan, statistics, totals, previous.mean_row_weight, math.inf)
    relative_weight = labels.train_totals.sum() / labels.n_train_rows / previous.mean_row_weight
    return config._replace(l2=float(config.l2 * min(1, relative_weight)))


def _configure(
    plan: FitPlan,
    statistics: MemberStatistics,
    totals: np.ndarray,
    mean_row_weight: float,
    max_batch_size: float,
) -> TrainingConfig:
    context, params, n_rows = plan.context, plan.context.params, statistics.labels.n_train_rows
    n_total_rows = n_rows + round(plan.n_previous_rows)
    n_samples = min(n_total_rows, math.ceil(totals.sum()))
    batch_size = params.batch_size
    if isinstance(batch_size, str):
        n_steps = _STEPS_PER_TEMPORAL_EPOCH if plan.time_column else _STEPS_PER_EPOCH
        batch_size = min(max(n_samples // n_steps, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
        batch_size *= context.group.size
    batch_size = int(min(batch_size, max_batch_size))
    seed = context.make_seed(RandomStream.BATCHES, statistics.member.number, n_total_rows)
    schedule = BatchSchedule(n_rows, min(n_rows, n_samples), batch_size, seed, context.group)

    class_weights = params._compute_class_weights(plan.objective, totals)
    class_weights = class_weights * totals.sum() / max(class_weights @ totals, 1e-30)
    # With many classes, an embedding has more information to carry.
    l2 = params.embedding_l2 * (3 / math.log2(max(plan.objective.n_outputs, 8))) ** 2
    statistic_weights = class_weights / mean_row_weight / batch_size
    return TrainingConfig(schedule, statistic_weights, totals.sum(), float(l2))
