"""The optimizer of ``partial_fit``, whose total step does not depend on the sizes of the calls."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from skctr._inference.model import FactoredVariances
from skctr._training.optimizer import RowWiseOptimizer
from skctr.nn import FieldModel, Inputs

_VARIANCE_DECAY = 0.99  # per full batch
_LR_MULTIPLIER = 0.5  # relative to a fit, whose weights are averaged
_CONSTANT_LR_STEPS, _MIN_LR_DECAY = 100, 0.05
_MAX_STEP = 3.0  # in learning rates


class OnlineOptimizer(RowWiseOptimizer):
    """RMSprop for the dense weights, normalized by the gradient size of a full batch.

    A fraction of a batch therefore makes that fraction of a step. The variance of one row's
    gradient persists between calls, factored as in Adafactor so that saved models stay small. In
    place of weight averaging, the learning rate decays to a twentieth.
    """

    def __init__(
        self,
        module: FieldModel,
        *args: Any,
        variances: FactoredVariances,
        n_previous_batches: float,
        batch_size: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(module, *args, batch_size=batch_size, **kwargs)
        self.batch_size = batch_size
        self.n_full_batches = n_previous_batches
        self._batch_weight = 1.0  # of the current batch; a full batch has 1
        for index, weight in enumerate(self.dense_weights):
            n_columns = weight.shape[-1]
            zeros = [np.zeros(shape) for shape in (weight.numel() // n_columns, n_columns, ())]
            values = variances[index] if variances else zeros
            self.state[weight] = {
                name: torch.tensor(value).to(weight)
                for name, value in zip(("rows", "columns", "total_weight"), values, strict=True)
            }

    def get_variances(self) -> FactoredVariances:
        states = (self.state[weight].values() for weight in self.dense_weights)
        return [[tensor.cpu().numpy() for tensor in state] for state in states]

    def gather_embeddings(self, inputs: Inputs, sample_weights: Tensor) -> Tensor:
        self._batch_weight = sample_weights.sum().item()
        return super().gather_embeddings(inputs, sample_weights)

    def _step_dense(self, weights: list[Tensor]) -> None:
        settings, decay = self.param_groups[0], _VARIANCE_DECAY**self._batch_weight
        self.n_full_batches += self._batch_weight
        lr_decay = min(1, max(_MIN_LR_DECAY, (_CONSTANT_LR_STEPS / (self.n_full_batches + 1)) ** 2))
        lr = settings["lr"] * _LR_MULTIPLIER * lr_decay
        for weight in weights:
            assert weight.grad is not None
            rows, columns, total_weight = self.state[weight].values()
            for mean, squares in zip(
                (rows, columns), _factorize(weight.grad.square()), strict=True
            ):
                mean.mul_(decay).add_(squares, alpha=(1 - _VARIANCE_DECAY) * self.batch_size)
            total_weight.mul_(decay).add_(1 - decay)
            normalizer = (rows.mean() * total_weight * self.batch_size).clamp_(min=1e-30)
            rms = torch.outer(rows / normalizer, columns).sqrt_().add_(settings["eps"])
            step = (weight.grad / rms.view_as(weight)).clamp_(-_MAX_STEP, _MAX_STEP)
            weight.sub_(step, alpha=lr * self.lr_multipliers.get(weight, 1))


def convert_adam_moments(optimizer: RowWiseOptimizer, batch_size: int) -> FactoredVariances:
    """Convert AdamW's second moments to the variances from which an update continues."""
    variances, beta2 = [], optimizer.param_groups[0]["betas"][1]
    for weight in optimizer.dense_weights:
        state = optimizer.state.get(weight) or {"exp_avg_sq": torch.zeros_like(weight), "step": 0}
        n_steps = float(state["step"])
        total_weight = 1 - _VARIANCE_DECAY**n_steps
        squares = state["exp_avg_sq"] * (batch_size * total_weight / max(1 - beta2**n_steps, 1e-30))
        rows, columns = (means.cpu().numpy() for means in _factorize(squares))
        variances.append([rows, columns, np.array(total_weight, np.float32)])
    return variances


def _factorize(squares: Tensor) -> tuple[Tensor, Tensor]:
    matrix = squares.detach().reshape(-1, squares.shape[-1])
    return matrix.mean(1), matrix.mean(0)
