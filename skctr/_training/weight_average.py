"""The exponential moving average (EMA) of the weights, which is what a fit validates and keeps."""

import math

import torch
from torch import Tensor

from skctr.nn import FieldModel

_MAX_HORIZON_STEPS = 1000


def get_float_tensors(module: torch.nn.Module) -> list[Tensor]:
    tensors = (*module.parameters(), *module.buffers())
    return [tensor for tensor in tensors if tensor.is_floating_point()]


class WeightAverage:
    """An EMA of a module's weights over about ``n_steps``. With 0, it equals the latest weights.

    It is updated only every ``stride`` steps. The stride grows with the embedding table, so that
    the cost per step does not.
    """

    def __init__(self, module: FieldModel, n_steps: int, batch_size: int) -> None:
        self.weights = get_float_tensors(module)
        self.averages = [weight.detach().clone() for weight in self.weights]
        self._training_weights: list[Tensor] = []  # while the module holds the averages
        embedding = module.embedding
        self.stride = 4 + len(embedding.table) // (batch_size * max(1, embedding.n_fields))
        self.horizon = max(min(n_steps, _MAX_HORIZON_STEPS), 2 * self.stride) if n_steps else 1e-9
        self.last_step = 0
        self.total_weight = module.bias.new_zeros(())  # for bias correction

    @torch.no_grad()
    def update(self, step: int, force: bool = False) -> None:
        if step - self.last_step >= (1 if force else self.stride):
            new_weight = -math.expm1((self.last_step - step) / self.horizon)
            self.last_step = step
            self.total_weight.mul_(1 - new_weight).add_(new_weight)
            fraction = torch.full_like(self.total_weight, new_weight).div_(self.total_weight)
            for average, weight in zip(self.averages, self.weights, strict=True):
                average.lerp_(weight, fraction)

    def list_buffer_copies(self) -> list[Tensor]:
        """Return the module's buffers, their averages, and their swapped-out training values."""
        return [
            tensor
            for tensors in (self.weights, self.averages, self._training_weights)
            for weight, tensor in zip(self.weights, tensors, strict=False)
            if not isinstance(weight, torch.nn.Parameter)
        ]

    def swap_in(self) -> None:
        """Put the averages in the module, until :meth:`restore`."""
        self._training_weights = [weight.data for weight in self.weights]
        for weight, average in zip(self.weights, self.averages, strict=True):
            weight.data = average

    def clone_for_callbacks(self) -> None:
        """Replace the swapped-in averages by copies, so that :meth:`restore` can detect changes."""
        for weight in self.weights:
            weight.data = weight.data.clone()

    def restore(self) -> None:
        """Put the training weights back, except where a callback changed or froze a weight."""
        tensors = zip(self.weights, self.averages, self._training_weights, strict=False)
        for weight, average, training_weight in tensors:
            is_frozen = isinstance(weight, torch.nn.Parameter) and not weight.requires_grad
            is_copy = weight.data_ptr() != average.data_ptr()
            if is_frozen or (is_copy and not weight.equal(average)):
                training_weight.copy_(weight.data)
                average.copy_(weight.data)
            weight.data = training_weight
        self._training_weights = []
