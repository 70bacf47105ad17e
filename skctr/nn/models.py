"""The DCN and xDeepFM networks, and the model that connects them to a field embedding."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from skctr.nn.cin import CIN
from skctr.nn.cross import CrossLayer, CrossNetwork, ExpertCrossLayer, VectorCrossNetwork
from skctr.nn.embedding import FieldEmbedding, Inputs
from skctr.nn.linear import Linear
from skctr.nn.mlp import MLP
from skctr.nn.monotone import Ramps

_DEFAULT_EXPERT_RANK = 32


class DCN(nn.Module):
    """``head([cross(x), mlp(x)])``, or ``head(mlp(cross(x)))`` with ``structure="stacked"``.

    The Deep & Cross Network, where ``x`` concatenates the field embeddings and the raw numeric
    features. ``cross_type`` selects the cross layers:

    - ``"vector"``: DCN (Wang et al. 2017, arXiv:1708.05123).
    - ``"matrix"``: DCN-V2 (Wang et al. 2021, arXiv:2008.13535), with ``cross_rank`` and
      ``n_experts``.
    - ``"gated"``: GDCN (Wang et al. 2023, arXiv:2311.04635), with ``cross_rank``.

    Shape: ``fields`` ``(batch, n_fields, dim)`` and ``raw`` ``(batch, n_raw)`` to logits
    ``(batch, n_outputs)``, without a bias term.
    """

    def __init__(
        self,
        n_fields: int,
        dim: int,
        n_raw: int = 0,
        n_outputs: int = 1,
        *,
        n_cross_layers: int = 2,
        cross_type: str = "matrix",
        cross_rank: int | None = None,
        n_experts: int = 1,
        structure: str = "parallel",
        hidden_layer_sizes: Sequence[int] = (256, 128),
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        if structure not in ("parallel", "stacked"):
            raise ValueError(f"structure must be 'parallel' or 'stacked', not {structure!r}.")
        self.width = n_fields * dim + n_raw
        self.cross = _build_cross_network(
            self.width, n_cross_layers, cross_type, cross_rank, n_experts
        )
        self.mlp = MLP(self.width, hidden_layer_sizes, dropout, batch_norm)
        self.mlp_head = Linear(self.mlp.out_features, n_outputs, bias=False)
        is_parallel = structure == "parallel"
        self.cross_head = Linear(self.width, n_outputs, bias=False) if is_parallel else None

    def forward(self, fields: Tensor, raw: Tensor | None = None) -> Tensor:
        x = concat_features(fields, raw)
        if self.cross_head is None:
            return self.mlp_head(self.mlp(self.cross(x)))
        return self.cross.read_out(x, self.cross_head.weight) + self.mlp_head(self.mlp(x))


class XDeepFM(nn.Module):
    """``linear(x) + cin(fields) + head(mlp(x))``: xDeepFM (Lian et al. 2018, arXiv:1803.05170).

    ``x`` concatenates the field embeddings and the raw numeric features, which the CIN does not
    receive. The first-order term is linear in the embeddings, which gives every id a scalar weight
    without a second embedding table.

    Shape: as :class:`DCN`.
    """

    def __init__(
        self,
        n_fields: int,
        dim: int,
        n_raw: int = 0,
        n_outputs: int = 1,
        *,
        cin_layer_sizes: Sequence[int] = (128, 128),
        cin_activation: str = "identity",
        cin_split_half: bool = False,
        hidden_layer_sizes: Sequence[int] = (256, 128),
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.width = n_fields * dim + n_raw
        self.first_order = Linear(self.width, n_outputs, bias=False)
        self.cin = None
        if n_fields and cin_layer_sizes:
            self.cin = CIN(n_fields, cin_layer_sizes, cin_activation, cin_split_half, n_outputs)
        self.mlp = MLP(self.width, hidden_layer_sizes, dropout, batch_norm)
        self.mlp_head = Linear(self.mlp.out_features, n_outputs, bias=False)

    def forward(self, fields: Tensor, raw: Tensor | None = None) -> Tensor:
        x = concat_features(fields, raw)
        logits = self.first_order(x) + self.mlp_head(self.mlp(x))
        return logits if self.cin is None else logits + self.cin(fields)


class Views(NamedTuple):
    """Feature encodings of a batch: the embedded inputs that a :class:`FieldModel` scores."""

    fields: Tensor
    """``(batch, n_fields, dim)`` field embeddings."""
    raw: Tensor | None
    """``(batch, n_numbers, 1)`` numeric features, if they have no piecewise-linear embedding."""
    climbed: Tensor | None
    """``(batch, n_constrained, n_basis)`` basis values of the monotonic splines, if any."""


class FieldModel(nn.Module):
    """``logits[:, i] = networks[i](embedding(inputs)[..., sliceᵢ]) + bias + ramps(basis values)``.

    The networks share one :class:`FieldEmbedding`, and divide its dimensions equally. Numeric
    features use its piecewise-linear embeddings if it has any, and otherwise enter the networks
    raw. The value of a feature with a monotonic constraint enters only the spline ``ramps``.

    Shape: :class:`Inputs` to logits ``(batch, n_networks, n_outputs)``.
    """

    def __init__(
        self,
        embedding: FieldEmbedding,
        networks: Iterable[nn.Module],
        n_outputs: int = 1,
        ramps: Ramps | None = None,
    ) -> None:
        super().__init__()
        self.embedding = embedding
        self.networks = nn.ModuleList(networks)
        self.bias = nn.Parameter(torch.zeros(n_outputs))
        self.ramps = ramps

    @property
    def n_dense_weights(self) -> int:
        """The parameter count without the embedding table: about the multiply-adds per row."""
        return sum(weight.numel() for weight in self.parameters()) - self.embedding.table.numel()

    def forward(self, inputs: Inputs, embeddings: Tensor | None = None) -> Tensor:
        return self.read(self.embed(inputs, embeddings))

    def embed(self, inputs: Inputs, embeddings: Tensor | None = None) -> Views:
        numbers, basis = inputs.numbers, None
        if self.ramps is not None:
            numbers, basis = self.ramps.split(numbers)
        fields = self.embedding(inputs._replace(numbers=numbers), embeddings)
        has_raw = self.embedding.curves is None and numbers.shape[1] > 0
        raw = numbers.to(fields.dtype).unsqueeze(2) if has_raw else None
        return Views(fields, raw, basis)

    def read(self, views: Views) -> Tensor:
        fields = views.fields
        raw = None if views.raw is None else views.raw.squeeze(2)
        slices = fields.chunk(len(self.networks), dim=2) if len(self.networks) > 1 else [fields]
        network_logits = [
            network(field_slice, raw)
            for network, field_slice in zip(self.networks, slices, strict=True)
        ]
        logits = torch.stack(network_logits, dim=1) + self.bias
        if self.ramps is None:
            return logits
        return logits + self.ramps(views.climbed, concat_features(fields, raw)).unsqueeze(1)


def concat_features(fields: Tensor, raw: Tensor | None) -> Tensor:
    return fields.flatten(-2) if raw is None else torch.cat([fields.flatten(-2), raw], dim=-1)


def _build_cross_network(
    width: int, n_layers: int, cross_type: str, rank: int | None, n_experts: int
) -> CrossNetwork | VectorCrossNetwork:
    if cross_type not in ("matrix", "vector", "gated"):
        raise ValueError(f"cross_type must be 'matrix', 'vector' or 'gated', not {cross_type!r}.")
    if cross_type == "vector" and n_layers:
        return VectorCrossNetwork(width, n_layers)
    if cross_type == "matrix" and n_experts > 1:
        rank = rank or _DEFAULT_EXPERT_RANK
        return CrossNetwork(ExpertCrossLayer(width, rank, n_experts) for _ in range(n_layers))
    gated = cross_type == "gated"
    return CrossNetwork(CrossLayer(width, rank, gated) for _ in range(n_layers))
