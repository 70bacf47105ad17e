"""The validation step, which scores the averaged weights a few times per epoch."""

import math
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from skctr._distributed import ProcessGroup
from skctr._inference.time_intercept import TimeIntercept
from skctr._objectives.objective import Objective
from skctr._training.batches import Batch, BatchLoader, BatchSchedule
from skctr._training.calibration import Calibrator
from skctr._training.intercept_series import ScoredRows, estimate_series
from skctr._training.scoring import Scorer
from skctr.nn import FieldModel

_MAX_SCORED_TRAINING_ROWS = 30_000
_MIN_STEPS_BETWEEN_VALIDATIONS = 10


def schedule_validation_steps(schedule: BatchSchedule) -> set[int]:
    """Return the steps to validate after, besides an epoch's last: 2 per pass, or 4 if long."""
    n_steps = schedule.steps_per_epoch
    n_validations = round((2 if n_steps < 1000 else 4) * n_steps / schedule.steps_per_pass)
    n_validations = max(1, min(n_validations, n_steps // _MIN_STEPS_BETWEEN_VALIDATIONS))
    return {n_steps * index // n_validations for index in range(1, n_validations)}


def validate_finite_logits(logits: np.ndarray, epoch: float) -> None:
    if not np.isfinite(logits).all():
        raise ValueError(
            f"The loss became NaN or infinite in epoch {math.ceil(epoch)}. Lower learning_rate "
            "or embedding_learning_rate, or use fewer cross or CIN layers."
        )


def _estimate_block_errors(objective: Objective, rows: ScoredRows, n_blocks: int) -> np.ndarray:
    """Return the shift of the logits that removes each held-out block's mean error.

    That error is mostly the day's shock. With a few days, it would decide when training stops.
    """
    rows = rows._replace(weights=rows.weights / rows.weights.mean())
    offsets = np.zeros((n_blocks, objective.n_outputs))
    return estimate_series(objective, rows, np.arange(n_blocks), offsets).values


@dataclass
class Validator:
    """Scores a module on the most recent training batches and on the validation rows."""

    objective: Objective
    group: ProcessGroup
    loader: BatchLoader | None
    calibrator: Calibrator | None
    untrained_ids: tuple[Tensor, Tensor]  # ids that no training row holds, and their OOV indices
    time_blocks: np.ndarray | None = None  # the start times, if the holdout is of whole blocks
    scorer: Scorer | None = None
    groups: np.ndarray | None = None  # of all ranks' validation rows, for the scorer
    logits: Tensor = field(default_factory=lambda: torch.empty(0))  # this rank's latest
    constant_loss: float = math.inf  # the validation loss of a constant prediction
    _recent_batches: deque[tuple[Tensor, ...]] = field(default_factory=deque)
    _n_recent_rows: int = 0

    def compute_relative_loss(self, val_loss: float) -> float:
        """Return the fraction of a constant prediction's loss that remains, at most 1."""
        return val_loss / self.constant_loss if 0 <= val_loss < self.constant_loss else 1.0

    def estimate_noise_level(self, val_loss: float) -> float:
        """Return a regressor's residual standard deviation, as a fraction of the target's.

        It is 1 for a classifier, whose likelihood has no dispersion parameter.
        """
        return self.compute_relative_loss(val_loss) ** 0.5 if self.objective.is_regression else 1.0

    def record_batch(self, batch: Batch, logits: Tensor) -> None:
        time_bins = batch.weights[:0] if batch.time_bins is None else batch.time_bins
        self._recent_batches.append((logits, batch.y, batch.weights, time_bins))
        self._n_recent_rows += len(batch.y)
        if self._n_recent_rows - len(self._recent_batches[0][1]) > _MAX_SCORED_TRAINING_ROWS:
            self._n_recent_rows -= len(self._recent_batches.popleft()[1])

    def pop_training_rows(self, epoch: float) -> ScoredRows | None:
        """Return the recorded batches, which have stayed on the device until now."""
        if not self._recent_batches:  # a checkpoint was resumed just before this validation step
            return None
        columns = zip(*self._recent_batches, strict=True)
        rows = ScoredRows(*(torch.cat(column).cpu().numpy() for column in columns))
        self._recent_batches.clear()
        self._n_recent_rows = 0
        return self._gather(rows._replace(logits=rows.logits.astype(np.float64)), epoch)

    def score(
        self,
        module: FieldModel,
        time_intercept: TimeIntercept | None,
        train_rows: ScoredRows | None,
        epoch: float,
    ) -> dict[str, float]:
        """Finalize ``module`` in place, as a fit would keep it, and return a row of the history."""
        self.group.average_in_place([b for b in module.networks.buffers() if b.is_floating_point()])
        table, (ids, oov_ids) = module.embedding.table, self.untrained_ids
        if table.requires_grad:
            table.data[ids] = table.data[oov_ids]
        rows = self._predict(module, time_intercept, epoch)
        if rows and self.calibrator and module.bias.requires_grad:
            shift = self.calibrator.compute_shift(self.objective, rows)
            module.bias.data += shift.to(module.bias)
            self.logits = self.logits + shift
            rows = rows._replace(logits=rows.logits + shift.numpy())
        if rows and rows.weights.any():
            self.constant_loss = self._compute_constant_loss(rows)
        scores = epoch, *self._compute_scores(train_rows), *self._compute_scores(rows)
        record = dict(zip(self.objective.history_columns, scores, strict=True))
        if rows and self.scorer:
            record["val_score"] = self.scorer(self.objective, rows, self.groups)
        return record

    def _predict(
        self, module: FieldModel, time_intercept: TimeIntercept | None, epoch: float
    ) -> ScoredRows | None:
        """Return the validation rows of all ranks, with the module's logits."""
        if self.loader is None:
            return None
        self.logits = self.loader.predict_logits(module, time_intercept)
        rows = ScoredRows(self.logits.numpy(), self.loader.y, self.loader.weights, np.arange(0))
        if self.time_blocks is None or self.loader.times is None:
            return self._gather(rows, epoch)
        blocks = self.time_blocks.searchsorted(self.loader.times, "right")
        rows = self._gather(rows._replace(time_bins=blocks), epoch)
        shifts = _estimate_block_errors(self.objective, rows, len(self.time_blocks) + 1)
        self.logits = self.logits + torch.from_numpy(shifts[blocks])
        return rows._replace(logits=rows.logits + shifts[rows.time_bins])

    def _gather(self, local_rows: ScoredRows, epoch: float) -> ScoredRows:
        rows = ScoredRows(*map(np.concatenate, zip(*self.group.gather(local_rows), strict=True)))
        validate_finite_logits(rows.logits, epoch)
        return rows

    def _compute_constant_loss(self, rows: ScoredRows) -> float:
        """A regressor's best constant has logits of 0. A classifier's is its mean prediction."""
        logits, link = np.zeros_like(rows.logits), self.objective.link
        offsets = self.group.gather(self.loader.offsets if self.loader else None)
        if offsets := [part for part in offsets if part is not None]:
            logits += np.concatenate(offsets)
        if not self.objective.is_regression:
            predictions = link.to_predictions(torch.from_numpy(rows.logits)).numpy()
            mean = np.average(predictions, axis=0, weights=rows.weights, keepdims=True)
            logits += link.to_logits(torch.from_numpy(mean)).numpy()
        return self._compute_loss(rows._replace(logits=logits))

    def _compute_loss(self, rows: ScoredRows) -> float:
        return self.objective.compute_mean_loss(rows.logits, rows.y, rows.weights)

    def _compute_scores(self, rows: ScoredRows | None) -> list[float]:
        """Return the loss, followed by the metrics."""
        objective = self.objective
        if rows is None or not rows.weights.any():
            return [math.nan] * (1 + len(objective.metrics))
        loss = self._compute_loss(rows)
        predictions = objective.link.to_predictions(torch.from_numpy(rows.logits)).numpy()
        metrics = objective.metrics.values()
        return [loss, *(metric(rows.y, predictions, rows.weights) for metric in metrics)]
