"""The time-varying intercept before training, after it, and after an update."""

import itertools

import numpy as np
import torch

from skctr._inference.inputs import compute_logits, get_inference_batch_size
from skctr._inference.time_intercept import TimeIntercept
from skctr._objectives.intercept import compute_quantile_residuals, estimate_quantile_shift
from skctr._objectives.label_columns import compute_cell_weights
from skctr._training.batches import BatchLoader
from skctr._training.intercept_series import ScoredRows
from skctr._training.stages.encoding import MemberData
from skctr._training.stages.plan import FitPlan
from skctr._training.state import TrainingState
from skctr._training.time_intercept import InterceptTracker
from skctr.nn import FieldModel

_MAX_LOGITS = 2**19  # that one estimate of the series scores


def initialize_tracker(
    plan: FitPlan, data: MemberData, module: FieldModel
) -> InterceptTracker | None:
    """Start from the residuals of the module's bias alone."""
    if tracker := _make_tracker(plan, data):
        loader = next(iter(data.train.loaders))
        assert loader.time_bins is not None
        rows = slice(None, None, 1 + len(loader) * plan.objective.n_outputs // _MAX_LOGITS)
        logits = np.tile(module.bias.detach().cpu().double().numpy(), (len(loader.y[rows]), 1))
        if loader.offsets is not None:
            logits += loader.offsets[rows]
        scored = ScoredRows(logits, loader.y[rows], loader.weights[rows], loader.time_bins[rows])
        tracker.track(_gather(plan, [scored]))
    return tracker


def resume_tracker(
    plan: FitPlan, data: MemberData, module: FieldModel, intercept: TimeIntercept | None
) -> InterceptTracker | None:
    """An update trains against the forecast, so that the network can explain its errors first."""
    tracker = _make_tracker(plan, data)
    if tracker and intercept:
        tracker.set_intercept(intercept)
        rows = _score_rows(module, tracker, next(iter(data.train.loaders)))
        tracker.remove_mean_error(rows)
    return tracker


def finalize_intercept(
    plan: FitPlan, data: MemberData, state: TrainingState
) -> TimeIntercept | None:
    """Fit the residuals of the kept weights, on the training rows and the held-out rows.

    A model that stops on the user's validation set stays as it was scored on it.
    """
    tracker = state.intercept_tracker
    if tracker is None or data.member.uses_validation_set:
        return state.best_intercept
    loaders = [next(iter(data.train.loaders)), data.validation]
    rows = _gather(
        plan, [_score_rows(state.module, tracker, loader) for loader in loaders if loader]
    )
    series = tracker.estimate_series(rows)
    if not series.weights.any():
        return tracker.intercept
    previous = tracker.intercept if state.is_update else None
    intercept = tracker.forecast(series, rows.mean_logits, previous.series if previous else None)[0]
    if plan.objective.quantiles is None:
        return intercept
    rows = rows._replace(logits=rows.logits - tracker.offsets.cpu().numpy()[rows.time_bins])
    return _match_quantile(tracker, intercept, previous, rows)


def _match_quantile(
    tracker: InterceptTracker,
    intercept: TimeIntercept,
    previous: TimeIntercept | None,
    rows: ScoredRows,
) -> TimeIntercept:
    """The series follows the center of the residuals, so find the quantile's offset from it.

    An update may have too few rows for an empirical quantile, and takes a gradient step instead.
    """
    times = np.append(tracker.design.times, np.nan)[rows.time_bins]
    objective, logits = tracker.objective, rows.logits + intercept.evaluate(times)
    if previous is None:
        return intercept.with_offset(
            estimate_quantile_shift(objective, logits, rows.y, rows.weights)
        )
    residuals = compute_quantile_residuals(objective, logits + previous.offset, rows.y)
    weights = compute_cell_weights(residuals, rows.weights)
    gradient = (weights * ((residuals <= 0) - objective.quantiles)).sum(0) / (weights.sum(0) + 1)
    return intercept.with_offset(previous.offset - 2 * intercept.series.row_stds * gradient)


def _make_tracker(plan: FitPlan, data: MemberData) -> InterceptTracker | None:
    if not data.member.has_time_intercept or plan.intercept_design is None:
        return None
    context, batch_size = plan.context, data.config.schedule.batch_size
    return InterceptTracker(
        plan.intercept_design,
        plan.objective,
        batch_size,
        context.params.min_frequency,
        context.device,
    )


def _score_rows(module: FieldModel, tracker: InterceptTracker, loader: BatchLoader) -> ScoredRows:
    size = get_inference_batch_size(module)
    batches = loader.iterate_shuffled(-(-len(loader) // size), np.random.default_rng(0))
    columns = [
        (
            batch.add_offsets(compute_logits(module, [batch.inputs])),
            batch.y,
            batch.weights,
            batch.time_bins,
        )
        for batch in itertools.islice(batches, 1 + _MAX_LOGITS // (size * len(module.bias)))
    ]
    rows = ScoredRows(*(torch.cat(column).cpu().numpy() for column in zip(*columns, strict=True)))
    return rows._replace(logits=rows.logits + tracker.offsets.cpu().numpy()[rows.time_bins])


def _gather(plan: FitPlan, local_rows: list[ScoredRows]) -> ScoredRows:
    all_rows = itertools.chain(*plan.context.group.gather(local_rows))
    return ScoredRows(*map(np.concatenate, zip(*all_rows, strict=True)))
