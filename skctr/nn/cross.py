"""The cross layers of DCN, DCN-V2 and GDCN."""

from typing import cast

import torch
from torch import Tensor, nn

from skctr.nn.lazy import LazyTensor
from skctr.nn.linear import Linear, linear


def _build_projection(width: int, rank: int | None, bias: bool = True) -> nn.Module:
    if rank is None:
        return Linear(width, width, bias)
    return nn.Sequential(Linear(width, rank, bias=False), Linear(rank, width, bias))


def _apply_cross(x0: Tensor, factor: Tensor, x: Tensor) -> Tensor:
    """``x0 * factor + x``. The backward pass of ``addcmul`` would multiply twice as often."""
    return (x0 * factor).add_(x)


class CrossLayer(nn.Module):
    """``x0 * (W x + b) + x``, with the low-rank ``W = U Vᵀ`` if ``rank`` is set.

    The cross layer of DCN-V2 (Wang et al. 2021, arXiv:2008.13535). With ``gated``, the product is
    also multiplied by ``sigmoid(W_g x)``, as in GDCN (Wang et al. 2023, arXiv:2311.04635).

    Shape: ``x0`` and ``x`` are ``(batch, width)``, and so is the output.
    """

    def __init__(self, width: int, rank: int | None = None, gated: bool = False) -> None:
        super().__init__()
        self.project = _build_projection(width, rank)
        self.gate = _build_projection(width, rank, bias=False) if gated else None

    def forward(self, x0: Tensor, x: Tensor) -> Tensor:
        factor = self.project(x)
        if self.gate is not None:
            factor = factor * self.gate(x).sigmoid()
        return _apply_cross(x0, factor, x)

    def read_out(self, x0: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """``self(x0, x) @ weight.T``, for a linear head's ``(n_outputs, width)`` weight.

        An ungated low-rank layer is fused with a single-output head, which avoids all
        ``(batch, width)`` intermediates.
        """
        if self.gate is not None or weight.shape[0] > 1 or isinstance(self.project, Linear):
            return linear(self(x0, x), weight)
        down, up = cast(list[Linear], [*self.project.children()])
        # w·(x0 * (U Vᵀ x + b) + x) = (Vᵀ x)·((U * w)ᵀ x0) + w·x + (w * b)·x0
        sizes = [down.out_features, 1]
        x_factors, x_term = linear(x, torch.cat([down.weight, weight])).split_with_sizes(sizes, 1)
        x0_weight = torch.cat([up.weight.T, up.bias.unsqueeze(0)]) * weight
        x0_factors, x0_term = linear(x0, x0_weight).split_with_sizes(sizes, 1)
        return (x_factors * x0_factors).sum(1, keepdim=True) + x_term + x0_term

    def apply_lazily(self, x0: LazyTensor) -> Tensor:
        """``self(x0, x0)``, as a tensor whose linear layers do not compute ``x0``'s values."""
        compute_bilinear = x0.compute_bilinear
        if self.gate is not None or isinstance(self.project, Linear) or compute_bilinear is None:
            return self(x0, x0)
        down, up = cast(list[Linear], [*self.project.children()])
        # x0 * (U h + b) + x0 = x0 * ([U, b + 1] [h, 1])
        hidden = nn.functional.pad(down(x0), (0, 1), value=1.0)
        inner = torch.cat([up.weight, up.bias.unsqueeze(1) + 1], dim=1)

        def compute_linear(weight: Tensor, bias: Tensor | None) -> Tensor:
            output = compute_bilinear(hidden, inner, weight)
            return output if bias is None else output + bias

        return LazyTensor.create(lambda: self(x0, x0), compute_linear=compute_linear)


class ExpertCrossLayer(nn.Module):
    """``Σᵢ softmax(G x)ᵢ x0 * (Uᵢ tanh(Cᵢ tanh(Vᵢᵀ x)) + b) + x``.

    The mixture of low-rank experts of DCN-V2 (Wang et al. 2021, arXiv:2008.13535).

    Shape: ``x0`` and ``x`` are ``(batch, width)``, and so is the output.
    """

    def __init__(self, width: int, rank: int, n_experts: int) -> None:
        super().__init__()
        self.gate = Linear(width, n_experts, bias=False)
        self.down = Linear(width, n_experts * rank, bias=False)
        self.mix = nn.Parameter(torch.randn(n_experts, rank, rank) / rank**0.5)
        self.up = Linear(n_experts * rank, width)

    def forward(self, x0: Tensor, x: Tensor) -> Tensor:
        hidden = self.down(x).tanh().unflatten(1, self.mix.shape[:2])  # (batch, n_experts, rank)
        hidden = torch.einsum("esr,ber->bes", self.mix.to(x.dtype), hidden).tanh()
        # The gate weights sum to 1, so applying them first lets all experts use one up-projection.
        hidden = hidden * self.gate(x).softmax(1).unsqueeze(2)
        return _apply_cross(x0, self.up(hidden.flatten(1)), x)


class CrossNetwork(nn.ModuleList):
    """``xₗ₊₁ = layerₗ(x0, xₗ)``: the cross network of DCN-V2 (Wang et al. 2021, arXiv:2008.13535).

    Shape: ``(batch, width)`` to ``(batch, width)``.
    """

    def forward(self, x0: Tensor) -> Tensor:
        x = x0
        for layer in self:
            x = layer(x0, x)
        return x

    def read_out(self, x0: Tensor, weight: Tensor) -> Tensor:
        """``self(x0) @ weight.T``. Uses :meth:`CrossLayer.read_out` where it helps.

        That is in training, and for a lazy ``x0``, whose values two layers then never need.
        """
        x, layers = x0, list(self)
        is_fused = self.training or isinstance(x0, LazyTensor)
        if not (is_fused and layers and isinstance(layers[-1], CrossLayer)):
            return linear(self(x0), weight)
        if isinstance(x0, LazyTensor) and len(layers) == 2 and len(weight) == 1:
            first, last = cast(list[CrossLayer], layers)
            return last.read_out(x0, first.apply_lazily(x0), weight)
        for layer in layers[:-1]:
            x = layer(x0, x)
        return layers[-1].read_out(x0, x, weight)


class VectorCrossNetwork(nn.Module):
    """``xₗ₊₁ = x0 (xₗ·wₗ) + bₗ + xₗ``: DCN's cross network (Wang et al. 2017, arXiv:1708.05123).

    Every ``xₗ`` has the form ``a x0 + c``, where ``c`` is the sum of the preceding biases, so the
    network reduces to one matrix product and the scalar recurrence ``a ← a (1 + x0·w) + c·w``.

    Shape: ``(batch, width)`` to ``(batch, width)``.
    """

    def __init__(self, width: int, n_layers: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(n_layers, width) * 0.3 / width**0.5)
        self.bias = nn.Parameter(torch.zeros(n_layers, width))

    def forward(self, x0: Tensor) -> Tensor:
        scale = self._compute_scale(linear(x0, self.weight))
        return torch.addcmul(self.bias.sum(0), scale, x0).to(x0.dtype)

    def read_out(self, x0: Tensor, weight: Tensor) -> Tensor:
        """``self(x0) @ weight.T``, without materializing ``self(x0)``."""
        products = linear(x0, torch.cat([self.weight, weight]))
        layer_products, head_products = products.split([len(self.weight), len(weight)], dim=1)
        bias_term = weight @ self.bias.sum(0)
        return torch.addcmul(bias_term, self._compute_scale(layer_products), head_products)

    def _compute_scale(self, layer_products: Tensor) -> Tensor:
        """Return the final ``a``, ``(batch, 1)``, from the ``(batch, n_layers)`` of ``x0·wₗ``."""
        factors = (1 + layer_products.to(self.weight.dtype)).split(1, dim=1)
        offsets = (self.bias.cumsum(0)[:-1] * self.weight[1:]).sum(1).unbind()
        scale = factors[0]
        for factor, offset in zip(factors[1:], offsets, strict=True):
            scale = torch.addcmul(offset, scale, factor)
        return scale
