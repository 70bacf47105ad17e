"""Additive terms that are monotonic in a numeric feature for any parameter values."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from skctr.nn.linear import Linear

_N_SEGMENTS = 4  # groups of consecutive basis functions that share a gate
_BASIS_SCALE = 0.1
# A coefficient is softplus(_WEIGHT_GAIN * weight + _WEIGHT_OFFSET + gate).
_WEIGHT_GAIN = 100.0
_WEIGHT_OFFSET = -2.0


class Ramps(nn.Module):
    """Monotonic linear spline: ``Σₖ softplus(wₖ + gateₖ(context)) basisₖ(x)`` for each feature.

    ``basisₖ(x) = 0.1 direction clip(x - k - 0.5, -0.5, 0.5)`` for a fractional knot index ``x``: a
    signed piecewise-linear encoding (Gorishniy et al. 2022, arXiv:2203.05556). The coefficients are
    positive, so the output is monotonic in ``x``. The gates are linear in the other fields, with
    one gate for each quarter of the knots. ``directions`` maps the index of a constrained numeric
    feature to -1 or 1.

    Shape: the basis values from :meth:`split` and a ``(batch, width)`` context to
    ``(batch, n_outputs)``.
    """

    feature_indices: Tensor
    signed_scales: Tensor
    midpoints: Tensor
    is_constrained: Tensor

    def __init__(
        self,
        directions: Mapping[int, int],
        n_numbers: int,
        n_knots: int,
        width: int,
        n_outputs: int,
    ) -> None:
        super().__init__()
        gate_shape = (n_outputs, len(directions), _N_SEGMENTS)
        segment_size = math.ceil(n_knots / _N_SEGMENTS)
        self.heights = nn.Parameter(torch.zeros(*gate_shape, segment_size))
        self.gates = Linear(width, math.prod(gate_shape), bias=False)
        nn.init.zeros_(self.gates.weight)
        signs = torch.tensor(list(directions.values()), dtype=self.heights.dtype)
        buffers = {
            "feature_indices": torch.tensor(list(directions)),
            "signed_scales": signs.unsqueeze(1) * _BASIS_SCALE,
            "midpoints": torch.arange(_N_SEGMENTS * segment_size) + 0.5,
            "is_constrained": torch.tensor([i in directions for i in range(n_numbers)]),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def split(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Return the masked ``numbers``, and the basis values of the constrained features.

        Masking reduces a constrained feature to a missing indicator: -1 if missing, otherwise 0.

        Shape: ``(batch, n_numbers)`` to the same and ``(batch, n_constrained, n_basis)``.
        """
        constrained = numbers.index_select(1, self.feature_indices).unsqueeze(2)
        basis = (constrained - self.midpoints).clamp(-0.5, 0.5) * self.signed_scales
        return torch.where(self.is_constrained, numbers.clamp(max=0), numbers), basis

    def forward(self, basis: Tensor, context: Tensor) -> Tensor:
        coefficients = self.compute_coefficients(context).flatten(2)
        return (coefficients * basis.flatten(1).unsqueeze(1)).sum(2)

    def compute_coefficients(self, context: Tensor) -> Tensor:
        """Shape: ``(batch, width)`` to ``(batch, n_outputs, n_constrained, n_basis)``."""
        gates = self.gates(context).unflatten(1, self.heights.shape[:3]).unsqueeze(4)
        weights = self.heights * _WEIGHT_GAIN + _WEIGHT_OFFSET
        return nn.functional.softplus(gates + weights).flatten(3)

    @torch.no_grad()
    def set_coefficients(self, coefficients: Tensor, context: Tensor) -> None:
        """Set the weights so that a ``(1, width)`` ``context`` gets these positive coefficients."""
        values = coefficients.view_as(self.heights).clamp(min=1e-30)
        weights = values + torch.log(-torch.expm1(-values))  # the inverse of softplus
        gates = self.gates(context).view(*self.heights.shape[:3], 1)
        self.heights.copy_((weights - gates - _WEIGHT_OFFSET) / _WEIGHT_GAIN)
