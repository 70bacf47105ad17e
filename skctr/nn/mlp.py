"""The multilayer perceptron of DCN and xDeepFM."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from skctr.nn.linear import Linear
from skctr.nn.noise import RandomPool


class MLP(nn.Sequential):
    """``x ← dropout(relu(batch_norm(W x + b)))`` for each of ``sizes``: a multilayer perceptron.

    Shape: ``(batch, width)`` to ``(batch, out_features)``, where ``out_features = sizes[-1]``.
    """

    def __init__(
        self, width: int, sizes: Sequence[int], dropout: float = 0.0, batch_norm: bool = False
    ) -> None:
        super().__init__()
        for size in sizes:
            layer = Linear(width, size, bias=not batch_norm)
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
            self.append(layer)
            if batch_norm:
                self.append(_BatchNorm(size))
            self.append(nn.ReLU(inplace=True))
            if dropout:
                self.append(_Dropout(dropout))
            width = size
        self.out_features = width


class _BatchNorm(nn.BatchNorm1d):
    """Batch normalization that uses the running statistics for a batch of one row."""

    def forward(self, x: Tensor) -> Tensor:
        use_batch_statistics = self.training and len(x) > 1
        return nn.functional.batch_norm(
            x,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            training=use_batch_statistics,
            eps=self.eps,
        )


class _Dropout(nn.Module):
    """Inverted dropout with precomputed masks."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.masks = RandomPool(partial(_sample_mask, rate), seed=int(torch.randint(2**62, ())))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.masks.draw_like(x) if self.training else x


def _sample_mask(rate: float, size: int, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
    return torch.rand(size, generator=generator, dtype=dtype).ge_(rate) / (1 - rate)
