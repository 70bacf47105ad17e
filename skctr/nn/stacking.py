"""Inference for all members of an ensemble in one pass, through the members' own layer code."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from skctr.nn.cin import CIN
from skctr.nn.cross import CrossLayer, CrossNetwork
from skctr.nn.embedding import Curves, FieldEmbedding, Inputs, Members
from skctr.nn.history import HistoryPooling
from skctr.nn.linear import Linear, linear
from skctr.nn.mlp import MLP
from skctr.nn.models import DCN, FieldModel, XDeepFM, concat_features

# These have no weights of their own, and accept inputs with a leading member axis.
_STACKABLE_CONTAINERS = DCN, XDeepFM, CrossNetwork, CrossLayer


class StackedModel(nn.Module):
    """The logits of several :class:`FieldModel` of one architecture, each with one network.

    It copies their dense weights, but not their embedding tables. The members share all inputs but
    ``rates``, which is ``(batch, n_rate_fields, n_members * n_rates)``.

    Shape: :class:`Inputs` to ``(batch, n_members, n_outputs)``.
    """

    @torch.no_grad()
    def __init__(self, members: Sequence[FieldModel]) -> None:
        super().__init__()
        self.tables = [member.embedding.table for member in members]
        self.embedding = _interleave_embeddings([member.embedding for member in members])
        self.networks = [member.networks[0] for member in members]
        self.stacked_network = None
        if len(members) > 1 and type(self.networks[0]) in _STACKABLE_CONTAINERS:
            self.stacked_network = _stack_modules(self.networks)
        self.bias = torch.stack([member.bias for member in members])
        self.ramps = [member.ramps for member in members if member.ramps is not None]

    def forward(self, inputs: Inputs) -> Tensor:
        numbers, basis = (
            self.ramps[0].split(inputs.numbers) if self.ramps else (inputs.numbers, None)
        )
        fields = self._embed(inputs._replace(numbers=numbers))
        raw = numbers if self.embedding.curves is None and numbers.shape[1] else None
        if self.stacked_network is not None:
            stacked_raw = None if raw is None else raw.expand(len(fields), -1, -1)
            logits = self.stacked_network(fields, stacked_raw).transpose(0, 1)
        else:
            pairs = zip(self.networks, fields, strict=True)
            logits = torch.stack([network(x, raw) for network, x in pairs], dim=1)
        for index, spline in enumerate(self.ramps):
            logits[:, index] += spline(basis, concat_features(fields[index], raw))
        return logits + self.bias

    def _embed(self, inputs: Inputs) -> Tensor:
        """Return ``(n_members, batch, n_fields, dim)`` field embeddings."""
        n_members, ids = len(self.tables), inputs.all_ids()
        embeddings = [table.index_select(0, ids) for table in self.tables]
        if n_members == 1:
            return self.embedding(inputs, embeddings[0]).unsqueeze(0)
        fields = self.embedding(
            _interleave_inputs(inputs, n_members), torch.stack(embeddings, dim=1).flatten(0, 1)
        )
        batch_size, n_fields, dim = fields.shape
        return fields.view(batch_size, n_fields // n_members, n_members, dim).permute(2, 0, 1, 3)


class _CurveLookup:
    """Interleaved :class:`Curves`, as ``Σᵢ intercepts[kᵢ] + xᵢ slopes[kᵢ]`` with ``kᵢ = ⌊xᵢ⌋``.

    Its cost does not depend on the number of knots. An input must be -1, or at least 0.
    """

    def __init__(self, members: Sequence[Curves]) -> None:
        n_knots = len(members[0].midpoints)
        increments = _interleave([member.increments for member in members])
        increments = increments.unflatten(1, (-1, n_knots))
        _, self.n_inputs, _, self.dim = increments.shape
        # Segment k starts at the knot k - 1. The last one has only that point.
        slopes = nn.functional.pad(increments, (0, 0, 0, 1))
        starts = torch.arange(-1, n_knots, device=slopes.device).unsqueeze(1)
        intercepts = slopes.cumsum(2) - slopes.sum(2, keepdim=True) / 2 - slopes * (starts + 1)
        self.intercepts, self.slopes = intercepts.view(-1, self.dim), slopes.view(-1, self.dim)
        self.last_knot = n_knots - 1
        self.offsets = torch.arange(
            1, len(self.slopes), n_knots + 1, dtype=torch.int32, device=slopes.device
        )

    def __call__(self, knot_indices: Tensor) -> Tensor:
        # Interpolation between subnormal knots overflows to infinity.
        n_rows, inputs = knot_indices.shape[0], knot_indices.clamp(max=self.last_knot).flatten()
        segments = inputs.int()
        segments.view(n_rows, -1).add_(self.offsets)
        bags = torch.arange(
            0, inputs.shape[0], self.n_inputs, dtype=torch.int32, device=inputs.device
        )
        outputs = torch.embedding_bag(self.slopes, segments, bags, per_sample_weights=inputs)[0]
        outputs += torch.embedding_bag(self.intercepts, segments, bags)[0]
        return outputs.view(n_rows, -1, self.dim)


@dataclass(frozen=True)
class _StackedLinear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class _MemberLoop(nn.ModuleList):
    def forward(self, *inputs: Tensor) -> Tensor:
        return _loop_over_members(self, *inputs)

    def read_out(self, *inputs: Tensor) -> Tensor:
        return _loop_over_members([layer.read_out for layer in self], *inputs)


def _loop_over_members(layers: Iterable[Any], *inputs: Tensor) -> Tensor:
    """Call each member's layer on its slice of the inputs."""
    slices = zip(layers, *(tensor.unbind() for tensor in inputs), strict=True)
    return torch.stack([layer(*arguments) for layer, *arguments in slices])


def _stack_modules(members: Sequence[Any]) -> Callable[..., Tensor]:
    """Return a layer whose inputs and output have a leading member axis.

    Where possible it is no module, whose call costs as much as a small layer's arithmetic.
    """
    first = members[0]
    if type(first) is Linear:
        bias = None if first.bias is None else torch.stack([member.bias for member in members])
        return _StackedLinear(torch.stack([member.weight for member in members]), bias)
    if type(first) in (MLP, nn.Sequential):
        return partial(_apply_layers, list(map(_stack_modules, zip(*members, strict=True))))
    if type(first) is CIN:
        return partial(_loop_over_members, [member.bind_weights() for member in members])
    if type(first) in _STACKABLE_CONTAINERS:
        children = {
            name: _stack_modules([getattr(member, name) for member in members])
            for name, _ in first.named_children()
        }
        return _copy_module(first, **children)
    is_elementwise = next(first.parameters(), None) is None  # an activation or dropout
    return first.forward if is_elementwise else _MemberLoop(members)


def _apply_layers(layers: list[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _interleave_embeddings(members: Sequence[Any]) -> FieldEmbedding:
    """Field ``i * n_members + m`` of the result is member ``m``'s field ``i``. It has no table."""
    first, n_members = members[0], len(members)
    return _copy_module(
        first,
        first_id_field=first.first_id_field * n_members,
        n_fields=first.n_fields * n_members,
        pooling=first.pooling,
        history_pooling=first.history_pooling
        and _interleave_histories([member.history_pooling for member in members]),
        curves=first.curves and _CurveLookup([member.curves for member in members]),
        rates=first.rates and _CurveLookup([member.rates for member in members]),
        projected={
            field * n_members + index: n_dense
            for index in range(n_members)
            for field, n_dense in first.projected.items()
        },
        projections=[projection for member in members for projection in member.projections],
    )


def _interleave_histories(members: Sequence[HistoryPooling]) -> HistoryPooling:
    first, n_members = members[0], len(members)
    return _copy_module(
        first,
        scales=_interleave([member.scales for member in members]),
        exponent_offsets=_interleave([member.exponent_offsets for member in members]),
        history_fields=_interleave_indices(first.history_fields, n_members),
        candidate_fields=_interleave_indices(first.candidate_fields, n_members),
    )


def _interleave_inputs(inputs: Inputs, n_members: int) -> Inputs:
    ids, numbers, rates, bags, dense = inputs
    if bags is not None:
        bags = Members(
            bags.ids.repeat_interleave(n_members),
            _interleave_indices(bags.slots, n_members),
            bags.weights.repeat_interleave(n_members),
        )
    return Inputs(
        ids.new_empty(ids.shape[0], ids.shape[1] * n_members),  # only its shape is read
        numbers.repeat_interleave(n_members, dim=1),
        rates,
        bags,
        None if dense is None else dense.repeat(1, n_members),
    )


def _interleave(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors, dim=1).flatten(0, 1)


def _interleave_indices(indices: Tensor, n_members: int) -> Tensor:
    offsets = torch.arange(n_members, device=indices.device)
    return (indices.unsqueeze(1) * n_members + offsets).flatten()


def _copy_module[T: nn.Module](module: T, **attributes: Any) -> T:
    """Return a shallow copy that has ``attributes`` instead of any weights and submodules."""
    copied = copy.copy(module)
    nn.Module.__init__(copied)
    copied.training = False
    for name, value in attributes.items():
        setattr(copied, name, value)
    return copied
