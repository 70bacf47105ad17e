"""The compressed interaction network (CIN) of xDeepFM."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from skctr.nn.lazy import LazyTensor
from skctr.nn.products import (
    compute_cubic_cofactors,
    compute_cubic_form,
    pack_cubic_halves,
    sum_weighted_products,
)

_MAX_FOLDED_DEPTH = 3
_MAX_FOLDED_OUTPUTS = 16


class _InferenceCache(NamedTuple):
    """The polynomial coefficients of a two-layer CIN."""

    key: list[tuple[int, int]]  # the data pointer and version counter of every parameter
    quadratic: Tensor  # (n_outputs, n_fields, n_fields)
    packed_cubic: list[Tensor]  # of pack_cubic_halves

    def evaluate(self, x: Tensor) -> Tensor:
        cofactors = _apply_matrices(self.quadratic, x)
        cofactors += compute_cubic_cofactors(self.packed_cubic, x).view_as(cofactors)
        return (cofactors * x).sum(1)


class CIN(nn.Module):
    """``Xᵏ[h] = activation(Σᵢⱼ Wᵏ[h, i, j] Xᵏ⁻¹[i] * X⁰[j])``, then sum pooling and a linear head.

    The compressed interaction network of xDeepFM (Lian et al. 2018, arXiv:1803.05170). With
    ``split_half``, every layer but the last feeds the first half of its feature maps to the next
    layer and the second half to the head.

    With the identity activation the output is a polynomial in ``X⁰``, so the head is folded into
    the layer weights wherever that needs fewer operations. The result is the same.

    Shape: ``(batch, n_fields, dim)`` to ``(batch, n_outputs)``.
    """

    def __init__(
        self,
        n_fields: int,
        layer_sizes: Sequence[int] = (128, 128),
        activation: str = "identity",
        split_half: bool = False,
        n_outputs: int = 1,
    ) -> None:
        super().__init__()
        if activation not in ("identity", "relu"):
            raise ValueError(f"activation must be 'identity' or 'relu', not {activation!r}.")
        if split_half and min(layer_sizes[:-1], default=2) < 2:
            raise ValueError(
                "split_half=True requires at least 2 feature maps in every CIN layer but the "
                f"last, but layer_sizes={layer_sizes}."
            )
        self.use_relu = activation == "relu"
        self.n_fields, self.n_outputs = n_fields, n_outputs
        self._cache: _InferenceCache | None = None
        # Layer k feeds maps[:hidden_sizes[k]] to layer k + 1 and maps[head_starts[k]:] to its head.
        self.hidden_sizes = [size // 2 if split_half else size for size in layer_sizes[:-1]]
        self.head_starts = [*self.hidden_sizes, 0] if split_half else [0] * len(layer_sizes)
        self.weights = nn.ParameterList(
            torch.randn(size, input_size, n_fields) / (input_size * n_fields) ** 0.5
            for size, input_size in zip(layer_sizes, [n_fields, *self.hidden_sizes], strict=True)
        )
        self.heads = nn.ParameterList(
            torch.randn(n_outputs, size - start) * 0.3 / size**0.5
            for size, start in zip(layer_sizes, self.head_starts, strict=True)
        )

    def train(self, mode: bool = True) -> Self:
        """Set the mode and clear the cached folded weights, which miss writes through ``.data``."""
        self._cache = None
        return super().train(mode)

    def forward(self, fields: Tensor) -> Tensor:
        is_cubic = self._should_fold_heads(self.n_fields) and self._should_use_cache(self.n_fields)
        if isinstance(fields, LazyTensor) and fields.compute_cubic and is_cubic:
            quadratic, second_layer = self._fold_heads()
            return fields.compute_cubic(quadratic, self._build_cubic_weights(second_layer))
        return _sum_over_dimensions(self._select_algorithm(), fields)

    def bind_weights(self) -> Callable[[Tensor], Tensor]:
        """Return ``forward`` for the current mode and weights, without its checks of them."""
        return partial(_sum_over_dimensions, self._select_algorithm())

    def _select_algorithm(self) -> Callable[[Tensor], Tensor]:
        if not self._should_fold_heads(self.n_fields):
            return self._forward_layerwise
        if self._should_use_cache(self.n_fields):
            return self._get_cache().evaluate
        return self._forward_folded

    def _should_fold_heads(self, n_fields: int) -> bool:
        depth = len(self.weights)
        if self.use_relu or depth > _MAX_FOLDED_DEPTH or self.n_outputs > _MAX_FOLDED_OUTPUTS:
            return False
        return depth < 3 or self.n_outputs * n_fields < 2 * len(self.weights[1])

    def _should_use_cache(self, n_fields: int) -> bool:
        """Whether this is eager inference, and a cached cubic form beats the first layer's cost."""
        if self.training or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return False
        if len(self.weights) != 2 or self.n_outputs * n_fields >= self.hidden_sizes[0]:
            return False
        return not self.weights[0].is_inference()  # inference tensors have no version counter

    def _should_use_cubic_form(self, x: Tensor) -> bool:
        """Whether the cubic form is faster than the first layer, even when built for one batch."""
        if torch.compiler.is_compiling():
            return False
        n_fields, n_columns = x.shape
        build_cost = 8 * self.hidden_sizes[0]  # approximate, in columns of x
        cubic_cost = self.n_outputs * n_fields * (n_columns + build_cost)
        return cubic_cost < self.hidden_sizes[0] * n_columns

    def _forward_layerwise(self, x: Tensor) -> Tensor:
        feature_maps, terms = x, []
        for k, (weight, head) in enumerate(zip(self.weights, self.heads, strict=True)):
            hidden = feature_maps[: self.hidden_sizes[k - 1]] if k else x
            feature_maps = sum_weighted_products(weight, hidden, x)
            if self.use_relu:
                feature_maps = feature_maps.relu()
            terms.append(head.to(x.dtype) @ feature_maps[self.head_starts[k] :])
        return sum(terms[1:], terms[0])

    def _get_cache(self) -> _InferenceCache:
        key = [(weight.data_ptr(), weight._version) for weight in self.parameters()]
        cache = self._cache  # read once, since another thread may replace it
        if cache is None or cache.key != key:
            folded = self._fold_heads()
            packed_cubic = pack_cubic_halves(self._build_cubic_weights(folded[1]))
            cache = self._cache = _InferenceCache(key, folded[0], packed_cubic)
        return cache

    def _forward_folded(self, x: Tensor) -> Tensor:
        depth, folded = len(self.weights), self._fold_heads()
        quadratic_term = (_apply_matrices(folded[0], x) * x).sum(1)
        if depth == 1:
            return quadratic_term
        first_weight = self.weights[0][: self.hidden_sizes[0]]
        if depth == 2 and self._should_use_cubic_form(x):
            return quadratic_term + compute_cubic_form(self._build_cubic_weights(folded[1]), x)

        # The later layers add Σᵢ coefficients[c, i] * hidden[i] to output c, where hidden is X¹.
        if depth == 2:
            coefficients = _apply_matrices(folded[1], x)
            hidden = sum_weighted_products(first_weight, x, x)
        else:
            # The third layer's coefficients are quadratic in x, like hidden: one call gives both.
            second_weight = self.weights[1][: self.hidden_sizes[1]]
            third_weight = torch.einsum("hij,chk->cijk", second_weight, folded[2])
            stacked_weight = torch.cat([first_weight, third_weight.flatten(0, 1)])
            hidden, third_coefficients = sum_weighted_products(stacked_weight, x, x).split(
                [len(first_weight), len(stacked_weight) - len(first_weight)]
            )
            coefficients = _apply_matrices(folded[1], x)
            coefficients = coefficients + third_coefficients.unflatten(0, third_weight.shape[:2])
        return quadratic_term + (coefficients * hidden).sum(1)

    def _fold_heads(self) -> list[Tensor]:
        """Return ``folded[k][c, i, j]``, the coefficient of ``Xᵏ[i] * X⁰[j]`` in output ``c``."""
        return [
            torch.tensordot(head, weight[start:] if start else weight, dims=1)
            for head, weight, start in zip(self.heads, self.weights, self.head_starts, strict=True)
        ]

    def _build_cubic_weights(self, folded_second_layer: Tensor) -> Tensor:
        """Return the second layer's ``(n_outputs, n_fields, n_fields, n_fields)`` coefficients."""
        first_weight = self.weights[0][: self.hidden_sizes[0]]
        return torch.tensordot(folded_second_layer.mT, first_weight, dims=1)


def _sum_over_dimensions(function: Callable[[Tensor], Tensor], fields: Tensor) -> Tensor:
    """``function`` maps ``(n_fields, batch * dim)`` to ``(n_outputs, batch * dim)``."""
    output = function(fields.transpose(0, 1).flatten(1))
    return output.unflatten(1, (-1, fields.shape[2])).sum(2).T


def _apply_matrices(matrices: Tensor, x: Tensor) -> Tensor:
    """``(c, i, j) @ (j, n) -> (c, i, n)``, as a single matrix product."""
    return (matrices.flatten(0, 1).to(x.dtype) @ x).unflatten(0, matrices.shape[:2])
