"""Field embeddings from ids, numeric features, target encodings and dense vector features."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from skctr.nn.history import HistoryPooling
from skctr.nn.linear import linear
from skctr.nn.pooling import WeightedSumPooling

_PROJECTION_GAIN = 3.0
_SIMD_BLOCK_SIZE = 16  # floats; bmm is 4 times slower if its output width is not a multiple of it
_MIN_TRANSPOSED_ELEMENTS = 3600  # from which torch has a blocked kernel
_INITIAL_RANGE_STD = 0.035  # of the difference between the two ends of a piecewise-linear embedding


class Members(NamedTuple):
    """Multi-valued ids (an embedding bag), such as the items of list columns, in coordinate format.

    All three tensors are ``(n_entries,)``. Entry ``i`` is pooled, with ``weights[i]``, into the id
    field at ``slots[i] = row * n_id_fields + field``. The entries of one slot are expected in list
    order, although weighted sum pooling does not depend on it.
    """

    ids: Tensor
    slots: Tensor
    weights: Tensor


class Inputs(NamedTuple):
    """An encoded batch: the input of :class:`FieldEmbedding` and :class:`FieldModel`."""

    ids: Tensor
    """``(batch, n_id_fields)`` indices into the embedding table, which all fields share."""
    numbers: Tensor
    """``(batch, n_numbers)`` numeric features: knot indices for :class:`Curves`, or raw values."""
    rates: Tensor | None = None
    """``(batch, n_rate_fields, n_rates)`` target encodings, as knot indices."""
    members: Members | None = None
    """Multi-valued ids."""
    coordinates: Tensor | None = None
    """``(batch, n_coordinates)`` dense vector features, concatenated, of about unit variance."""

    def all_ids(self) -> Tensor:
        """Return the index of every table lookup: the flattened ``ids``, then ``members.ids``."""
        ids = self.ids.flatten()
        return ids if self.members is None else torch.cat([ids, self.members.ids])


class Curves(nn.Module):
    """Piecewise-linear embedding: ``Σᵢₖ clip(xᵢ - k + 0.5, -0.5, 0.5) increments[field, i, k]``.

    A centered form of the piecewise-linear encoding and linear layer of Gorishniy et al. 2022
    (arXiv:2203.05556), summed over the inputs ``xᵢ`` of a field. An input is a fractional knot
    index: 2.5 is halfway between knots 2 and 3, and -1 is a missing value. The parameters are the
    increments between adjacent knots, so the gradient at one value also updates its neighbors.

    Shape: ``(batch, n_fields, n_inputs)`` to ``(batch, n_fields, dim)``, in the input's dtype.
    """

    midpoints: Tensor

    def __init__(self, n_fields: int, n_inputs: int, n_knots: int, dim: int) -> None:
        super().__init__()
        increments = torch.randn(n_fields, n_inputs * n_knots, dim)
        self.increments = nn.Parameter(increments * _INITIAL_RANGE_STD / n_knots**0.5)
        midpoints = torch.arange(n_knots).unsqueeze(1) - 0.5
        self.register_buffer("midpoints", midpoints, persistent=False)

    def forward(self, knot_indices: Tensor, fields: Any = None) -> Tensor:
        """``fields`` are the indices of the input's fields, if it has only some."""
        # The subtraction vectorizes with the batch axis innermost: (n_fields, n_inputs, 1, batch).
        batch_last = knot_indices.permute(1, 2, 0).contiguous().unsqueeze(2)
        # It promotes bfloat16 to float32, in which a CPU clamps six times as fast.
        basis = (batch_last - self.midpoints).clamp_(-0.5, 0.5).flatten(1, 2).to(knot_indices)
        increments = self.increments if fields is None else self.increments[fields]
        increments = increments.to(knot_indices)
        if increments.shape[2] % _SIMD_BLOCK_SIZE:
            return torch.bmm(increments.mT, basis).permute(2, 0, 1)
        return torch.bmm(basis.mT, increments).transpose(0, 1)

    def mean_of(self, field: int, positions: Tensor) -> Tensor:
        """Return the mean embedding of ``field`` over the last axis of the knot indices.

        Shape: ``positions`` ``(..., n_inputs, n_samples)`` to ``(..., dim)``.
        """
        basis = (positions.contiguous().unsqueeze(-2) - self.midpoints).clamp_(-0.5, 0.5)
        return basis.mean(-1).flatten(-2) @ self.increments[field]


class DenseProjection(nn.Module):
    """``gain * W x``, where ``gain ∝ 1 / √n_dense`` makes updates independent of the input width.

    Shape: ``(batch, n_dense)`` to ``(batch, 1, dim)``.
    """

    def __init__(self, n_dense: int, dim: int) -> None:
        super().__init__()
        self.gain = _PROJECTION_GAIN / n_dense**0.5
        self.weight = nn.Parameter(torch.randn(dim, n_dense) * 0.01 / _PROJECTION_GAIN)

    def forward(self, dense: Tensor) -> Tensor:
        return linear(dense, self.weight * self.gain).unsqueeze(1)


class FieldEmbedding(nn.Module):
    """``pooling(table[ids]) + curves(numbers) + rates(target encodings) + projection(dense)``.

    A field's embedding is the sum of the terms that apply to it:

    - The first ``n_curves`` fields have a piecewise-linear embedding of a numeric feature.
    - The next ``n_id_fields`` fields look up an id in the embedding table. The two ranges overlap
      by ``n_shared`` fields. The ``pooling`` module adds the embeddings of multi-valued ids.
    - The id fields, and the ``n_combinations`` feature crosses after them, have piecewise-linear
      embeddings of ``n_rates`` target encodings.
    - ``projected`` maps the index of an id field to the width of its dense vector feature, in the
      order of ``Inputs.coordinates``. That feature is projected linearly.
    - ``histories`` maps the index of an id field to that of its candidate. Its entries are pooled
      by attention, and each history adds a last field: the pooled embedding times the candidate's.

    Shape: :class:`Inputs` to ``(batch, n_fields, dim)``.
    """

    def __init__(
        self,
        n_ids: int,
        n_id_fields: int,
        dim: int = 16,
        *,
        n_curves: int = 0,
        n_shared: int = 0,
        n_knots: int = 48,
        n_rates: int = 0,
        n_combinations: int = 0,
        n_rate_knots: int = 12,
        projected: Mapping[int, int] | None = None,
        histories: Mapping[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.dim = dim
        self.first_id_field = n_curves - n_shared
        n_encoded_fields = n_id_fields + n_combinations
        self.n_fields = self.first_id_field + n_encoded_fields + len(histories or ())
        self.table = nn.Parameter(torch.empty(n_ids, dim).normal_(std=0.01))
        self.pooling: nn.Module = WeightedSumPooling()
        self.history_pooling = HistoryPooling(histories, dim) if histories else None
        self.curves = Curves(n_curves, 1, n_knots, dim) if n_curves else None
        self.rates = Curves(n_encoded_fields, n_rates, n_rate_knots, dim) if n_rates else None
        self.projected = dict(projected or {})
        self.projections = nn.ModuleList(
            DenseProjection(n_dense, dim) for n_dense in self.projected.values()
        )

    def forward(self, inputs: Inputs, embeddings: Tensor | None = None) -> Tensor:
        """``embeddings`` replaces the lookup ``table[inputs.all_ids()]``, and sets the dtype."""
        if embeddings is None:
            embeddings = self.table.index_select(0, inputs.all_ids())
        dtype = embeddings.dtype
        pooled, products = self._pool(inputs, embeddings)

        # terms[i] covers consecutive fields from starts[i] on.
        starts, terms = [self.first_id_field], [pooled]
        if products is not None:
            starts.append(self.n_fields - products.shape[1])
            terms.append(products)
        if self.curves is not None:
            starts.append(0)
            terms.append(self.curves(inputs.numbers.unsqueeze(2)))
        if self.rates is not None:
            assert inputs.rates is not None
            starts.append(self.first_id_field)
            # Target encodings tolerate reduced precision, unlike the numeric features above.
            terms.append(self.rates(inputs.rates.to(dtype)))
        if inputs.coordinates is not None:
            features = inputs.coordinates.to(dtype).split([*self.projected.values()], dim=1)
            for field, project, dense in zip(
                self.projected, self.projections, features, strict=True
            ):
                starts.append(self.first_id_field + field)
                terms.append(project(dense))

        if len(terms) == 1:
            return terms[0]
        if torch.compiler.is_compiling():  # slice updates export as slow scatter operators
            padded = [
                nn.functional.pad(term, (0, 0, start, self.n_fields - start - term.shape[1]))
                for start, term in zip(starts, terms, strict=True)
                if term.shape[1]
            ]
            return sum(padded[1:], padded[0]).to(dtype)
        sum_slices = _SliceSum.apply if torch.is_grad_enabled() else _sum_slices
        return sum_slices(self.n_fields, starts, *terms).to(dtype)

    def _pool(self, inputs: Inputs, embeddings: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the embeddings of the id fields, and each history's product with its candidate."""
        shape, members = (*inputs.ids.shape, self.dim), inputs.members
        if members is None:
            if self.history_pooling is None:
                return embeddings.view(shape), None
            no_entries = inputs.ids.new_zeros(0, dtype=torch.int64)
            members = Members(no_entries, no_entries, no_entries.float())
        ids, slots, weights = members
        slot_embeddings, entries = embeddings.split([inputs.ids.numel(), ids.shape[0]])
        if self.history_pooling is None:
            return self.pooling(slot_embeddings, entries, slots, weights).view(shape), None
        return self.history_pooling(slot_embeddings.view(shape), entries, slots, weights)


def _sum_slices(n_fields: int, starts: list[int], *terms: Tensor) -> Tensor:
    """``total[:, start : start + term.shape[1]] += term``, for ``(batch, n_fields, dim)`` zeros."""
    batch_size, _, dim = terms[0].shape
    total = terms[-1].new_zeros(batch_size, n_fields, dim)
    for start, term in zip(starts, terms, strict=True):
        addend = term.flatten(1).contiguous().view_as(term) if _is_batch_last(term) else term
        total.narrow(1, start, term.shape[1]).add_(addend)
    return total


def _is_batch_last(term: Tensor) -> bool:
    """Transposing such a term as one matrix is several times faster than strided access to it."""
    return term.stride(0) == 1 and term.numel() >= _MIN_TRANSPOSED_ELEMENTS


class _SliceSum(torch.autograd.Function):
    """:func:`_sum_slices`, without the copy of the whole gradient that autograd makes per slice."""

    @staticmethod
    def forward(ctx: Any, n_fields: int, starts: list[int], *terms: Tensor) -> Tensor:
        ctx.slices = [
            (start, term.shape[1], _is_batch_last(term))
            for start, term in zip(starts, terms, strict=True)
        ]
        return _sum_slices(n_fields, starts, *terms)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients = []
        for start, length, is_batch_last in ctx.slices:
            gradient = grad_output.narrow(1, start, length)
            if is_batch_last:
                gradient = gradient.flatten(1).contiguous().T.contiguous().T.view_as(gradient)
            gradients.append(gradient)
        return None, None, *gradients
