"""Weighted sums of products of fields, for the CIN, with custom backward passes.

Inputs are ``(n_fields, n_columns)``, with ``n_columns = batch * dim``. The products are computed
in cache-sized chunks of columns, and recomputed in the backward pass instead of being stored.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skctr.nn.linear import linear

_CHUNK_ELEMENTS_PER_THREAD = 2**19
_ACCELERATOR_CHUNK_ELEMENTS = 2**27  # there, chunks only bound the memory
_MIN_COLUMNS_TO_PACK = 256  # packing the weights costs as much as processing this many columns


def sum_weighted_products(weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """``output[h] = Σᵢⱼ weight[h, i, j] left[i] right[j]``."""
    if torch.compiler.is_compiling() or right.shape[1] < _MIN_COLUMNS_TO_PACK:
        return _matmul(weight.flatten(1).to(right.dtype), _compute_outer_products(left, right))
    if left is right:
        return _QuadraticForm.apply(weight, right)
    return _BilinearForm.apply(weight, left, right)


def compute_cubic_form(weight: Tensor, x: Tensor) -> Tensor:
    """``output[c] = Σᵢⱼₖ weight[c, i, j, k] x[i] x[j] x[k]``."""
    return _CubicForm.apply(weight, x)


def pack_cubic_weights(weight: Tensor) -> Tensor:
    """Return the coefficients of a cubic form's gradient, over unordered pairs of fields.

    Shape: ``(n_outputs, n_fields, n_fields, n_fields)`` to ``(n_outputs * n_fields, n_pairs)``.
    """
    cyclic_sum = _sum_cyclic_permutations(weight)
    return _get_pair_index(weight.shape[1], weight.device).pack_weights(cyclic_sum.flatten(0, 1))


def compute_cubic_form_and_gradient(packed_weight: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """``f(x) = x·∇f(x) / 3`` and ``∇f(x)``, from the result of :func:`pack_cubic_weights`."""
    gradient = _sum_weighted_pairs(packed_weight.to(x.dtype), x).view(-1, *x.shape)
    return (gradient * x).sum(1) / 3, gradient


def pack_cubic_halves(weight: Tensor) -> list[Tensor]:
    """Return a cubic form's coefficients over the pairs within each half of the fields.

    Two of any three fields are in one half, so these pairs suffice, at half the cost of all pairs.

    Shape: as :func:`pack_cubic_weights`, for each half.
    """
    cyclic_sum, packed = _sum_cyclic_permutations(weight), []
    for half in torch.arange(weight.shape[1], device=weight.device).chunk(2):
        coefficients = cyclic_sum[..., half, :][..., half]
        coefficients[:, half] /= 3  # each of the three fields occurs as the unpaired one
        pairs = _get_pair_index(len(half), weight.device)
        packed.append(pairs.pack_weights(coefficients.flatten(0, 1)))
    return packed


def compute_cubic_cofactors(packed_halves: list[Tensor], x: Tensor) -> Tensor:
    """Return ``y``, ``(n_outputs * n_fields, n_columns)``, for the form ``Σᵢ y[c, i] x[i]``."""
    pairs = zip(packed_halves, x.chunk(2), strict=True)
    terms = [_sum_weighted_pairs(weight.to(x.dtype), half) for weight, half in pairs]
    return sum(terms[1:], terms[0])


def _sum_cyclic_permutations(weight: Tensor) -> Tensor:
    return weight + weight.permute(0, 2, 3, 1) + weight.permute(0, 3, 1, 2)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    return linear(left, right.T)


def _compute_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """``(i, n_columns)`` and ``(j, n_columns)`` to ``(i * j, n_columns)``."""
    return (left.unsqueeze(1) * right).flatten(0, 1)


def _split_columns(n_products: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split ``tensors`` into aligned chunks whose ``n_products`` per column fit the CPU cache."""
    n_elements = _CHUNK_ELEMENTS_PER_THREAD * torch.get_num_threads()
    max_columns = (n_elements if tensors[0].is_cpu else _ACCELERATOR_CHUNK_ELEMENTS) // n_products
    chunk_size = max(256, max_columns // 64 * 64)
    return zip(*(tensor.split(chunk_size, dim=1) for tensor in tensors), strict=True)


class _PairIndex(NamedTuple):
    """The unordered pairs of fields: ``(i, (i + shift) % n_fields)``, ``shift <= n_fields / 2``."""

    first: Tensor  # (n_pairs,)
    second: Tensor  # (n_pairs,)
    scale: Tensor  # (n_pairs,): 0.5 for (i, i) and for a pair that occurs twice, otherwise 1
    inverse: Tensor  # (n_fields * n_fields,): the pair index of every ordered pair

    def pack_weights(self, weight: Tensor) -> Tensor:
        """``(n_outputs, n_fields, n_fields)`` to ``(n_outputs, n_pairs)``."""
        symmetric = (weight + weight.mT).flatten(1)
        return symmetric.index_select(1, self.first * weight.shape[1] + self.second) * self.scale


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _get_pair_index(n_fields: int, device: torch.device) -> _PairIndex:
    indices = torch.arange((n_fields // 2 + 1) * n_fields)
    first, shift = indices % n_fields, indices // n_fields
    second = (first + shift) % n_fields
    inverse = torch.empty(n_fields, n_fields, dtype=torch.long)
    inverse[first, second] = inverse[second, first] = indices
    scale = torch.where(2 * shift % n_fields == 0, 0.5, 1.0).float()
    return _PairIndex(*(tensor.to(device) for tensor in (first, second, scale, inverse.flatten())))


def _stack_cyclic_shifts(x: Tensor) -> Tensor:
    """``output[shift, i] = x[(i + shift) % n_fields]``: the second field of every pair."""
    n_fields, n_columns = x.shape
    shape = (n_fields // 2 + 1, n_fields, n_columns)
    return torch.cat([x, x]).as_strided(shape, (n_columns, n_columns, 1))


def _compute_pair_products(x: Tensor) -> Tensor:
    """``(n_fields, n_columns)`` to ``(n_pairs, n_columns)``."""
    return (_stack_cyclic_shifts(x) * x).flatten(0, 1)


def _sum_weighted_pairs(packed_weight: Tensor, x: Tensor) -> Tensor:
    outputs = [
        _matmul(packed_weight, _compute_pair_products(x_chunk))
        for (x_chunk,) in _split_columns(packed_weight.shape[1], x)
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def _compute_weight_gradient(grad_output: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """``grad_weight[h, i, j] = Σₙ grad_output[h, n] x[i, n] x[j, n]``."""
    n_fields = len(x)
    pairs = _get_pair_index(n_fields, x.device)
    grad_packed = x.new_zeros(len(grad_output), len(pairs.first), dtype=dtype)
    for grad_chunk, x_chunk in _split_columns(len(pairs.first), grad_output, x):
        grad_packed += linear(grad_chunk.contiguous(), _compute_pair_products(x_chunk))
    return grad_packed.index_select(1, pairs.inverse).view(-1, n_fields, n_fields)


class _QuadraticForm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor) -> Tensor:
        packed_weight = _get_pair_index(len(x), x.device).pack_weights(weight).to(x.dtype)
        ctx.save_for_backward(weight, packed_weight, x)
        return _sum_weighted_pairs(packed_weight, x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        weight, packed_weight, x = ctx.saved_tensors
        pairs = _get_pair_index(len(x), x.device)
        transposed_weight = packed_weight.T.contiguous()
        grad_x_chunks = []
        for grad_chunk, x_chunk in _split_columns(len(pairs.second), grad_output, x):
            grad_pairs = _matmul(transposed_weight, grad_chunk.contiguous())
            grad_pairs = grad_pairs.view(-1, *x_chunk.shape)
            grad_first = (grad_pairs * _stack_cyclic_shifts(x_chunk)).sum(0)
            grad_second = grad_pairs.mul_(x_chunk).flatten(0, 1)
            grad_x_chunks.append(grad_first.index_add_(0, pairs.second, grad_second))
        grad_weight = _compute_weight_gradient(grad_output, x, weight.dtype)
        return grad_weight, torch.cat(grad_x_chunks, dim=1)


class _CubicForm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor) -> Tensor:
        output, gradient = compute_cubic_form_and_gradient(pack_cubic_weights(weight), x)
        ctx.save_for_backward(weight, x, gradient)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        weight, x, gradient = ctx.saved_tensors
        grad_quadratic = _compute_outer_products(grad_output, x)
        grad_weight = _compute_weight_gradient(grad_quadratic, x, weight.dtype)
        return grad_weight.view_as(weight), (gradient * grad_output.unsqueeze(1)).sum(0)


class _BilinearForm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(weight, left, right)
        flat_weight = weight.flatten(1).to(right.dtype)
        outputs = [
            _matmul(flat_weight, _compute_outer_products(left_chunk, right_chunk))
            for left_chunk, right_chunk in _split_columns(flat_weight.shape[1], left, right)
        ]
        return torch.cat(outputs, dim=1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weight, left, right = ctx.saved_tensors
        transposed_weight = weight.flatten(1).T.to(right.dtype).contiguous()
        grad_weight = torch.zeros_like(weight.flatten(1))
        grad_left, grad_right = [], []
        chunks = _split_columns(len(transposed_weight), grad_output, left, right)
        for grad_chunk, left_chunk, right_chunk in chunks:
            grad_chunk = grad_chunk.contiguous()
            grad_weight += linear(grad_chunk, _compute_outer_products(left_chunk, right_chunk))
            grad_products = _matmul(transposed_weight, grad_chunk).view(len(left), len(right), -1)
            grad_left.append((grad_products * right_chunk).sum(1))
            grad_right.append(grad_products.mul_(left_chunk.unsqueeze(1)).sum(0))
        return grad_weight.view_as(weight), torch.cat(grad_left, 1), torch.cat(grad_right, 1)
