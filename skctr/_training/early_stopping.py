"""Early stopping, with a copy of the best weights."""

import math

from torch import Tensor

_MIN_RELATIVE_IMPROVEMENT, _MIN_IMPROVEMENT = 1e-4, 1e-5
_MAX_AUTO_STEPS = 8


class EarlyStopper:
    """Stops after ``n_iter_no_change`` validation steps without improvement.

    "auto" is ``min_auto_steps`` divided by the ``noise_level``, and at most 8. With noisy labels,
    the averaged weights overfit steadily after their best step. With precise ones, the loss
    fluctuates while it is still falling.

    It also stops when the total improvement of that many steps is below ``relative_tolerance``
    times ``loss * (1 - loss / constant_loss)``. That product is about the smaller of the remaining
    loss and the improvement over a constant prediction. Each validation step adds ``step_penalty``
    times that product to all later losses.

    A higher ``score`` takes precedence, and the loss only breaks ties. A score such as the accuracy
    may not move at all during the first steps.
    """

    def __init__(
        self,
        n_iter_no_change: int | str,
        relative_tolerance: float = 0.0,
        step_penalty: float = 0.0,
        min_auto_steps: int = 2,
    ) -> None:
        self.min_auto_steps = min_auto_steps
        self.n_iter_no_change, self.relative_tolerance = n_iter_no_change, relative_tolerance
        self.step_penalty, self._total_penalty = step_penalty, 0.0
        self.best_weights: list[Tensor] = []
        self.best_loss, self.best_score = math.inf, -math.inf
        self.n_steps_without_improvement = 0
        self.noise_level = 1.0  # as of the best step
        self._best_losses: list[float] = []  # after each step
        self._has_converged = False

    @property
    def should_stop(self) -> bool:
        return self.n_steps_without_improvement >= self.step_limit or self._has_converged

    @property
    def step_limit(self) -> int:
        if not isinstance(self.n_iter_no_change, str):
            return self.n_iter_no_change
        return int(min(self.min_auto_steps / max(self.noise_level, 1e-30), _MAX_AUTO_STEPS))

    def record(
        self,
        loss: float,
        weights: list[Tensor],
        constant_loss: float = math.inf,
        score: float = 0.0,
        noise_level: float = 1.0,
    ) -> bool:
        """Return whether ``weights`` are the best so far."""
        loss, scale = loss + self._total_penalty, _compute_scale(loss, constant_loss)
        self._total_penalty += self.step_penalty * max(scale, 0)
        has_improved = loss < self.best_loss * (1 - _MIN_RELATIVE_IMPROVEMENT) - _MIN_IMPROVEMENT
        is_best = loss < self.best_loss
        if score != self.best_score:
            is_best = score > self.best_score
            has_improved = score - self.best_score > abs(score) * _MIN_RELATIVE_IMPROVEMENT
        self.n_steps_without_improvement = (
            0 if has_improved else self.n_steps_without_improvement + 1
        )
        if is_best:
            self.best_loss, self.best_score, self.noise_level = loss, score, noise_level
            self.best_weights = self.best_weights or [w.new_empty(w.shape) for w in weights]
            for best_weight, weight in zip(self.best_weights, weights, strict=True):
                best_weight.copy_(weight.data)
        self._best_losses.append(self.best_loss)
        best, recent = self.best_loss, self._best_losses[-self.step_limit - 1 :]
        tolerance = self.relative_tolerance * _compute_scale(best, constant_loss)
        self._has_converged = (
            tolerance > 0 and len(recent) > self.step_limit and recent[0] - best < tolerance
        )
        return is_best


def _compute_scale(loss: float, constant_loss: float) -> float:
    return loss * (1 - loss / max(constant_loss, 1e-30))
