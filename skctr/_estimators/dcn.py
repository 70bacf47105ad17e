"""The Deep & Cross Network estimators."""

from dataclasses import dataclass
from typing import Any, ClassVar

from skctr._estimators.classifier import FieldClassifier
from skctr._estimators.regressor import FieldRegressor
from skctr._inference.architecture import MAX_SMALL_OUTPUTS
from skctr._rules import AUTO, NONE, accept_integer, accept_options
from skctr.nn import DCN

_MAX_AUTO_FULL_RANK_WIDTH = 128
_MAX_FULL_RANK_WIDTH = 16_384


@dataclass(kw_only=True, eq=False, repr=False)
class _DCNParameters:
    """
    Parameters
    ----------
    n_cross_layers : int, default=2
        Each layer raises the polynomial degree of the feature crosses by one.
    cross_type : {"matrix", "vector", "gated"}, default="matrix"
        The layers of DCN-V2, of the original DCN, or of GDCN.
    cross_rank : int, "auto" or None, default="auto"
        The rank of each weight matrix; None is full rank. "auto" is full rank up to 128 inputs,
        or 32 for experts. Above that it is 32, or 64 with over four classes or labels. Vector
        layers ignore it.
    n_experts : int, default=1
        Above 1, each matrix layer is a mixture of low-rank experts. Other layers ignore it.
    structure : {"parallel", "stacked"}, default="parallel"
        Whether the MLP runs in parallel with the cross layers or on their output.
    """

    n_cross_layers: int = 2
    cross_type: str = "matrix"
    cross_rank: int | str | None = "auto"
    n_experts: int = 1
    structure: str = "parallel"

    _network_type: ClassVar[Any] = DCN
    _rules: ClassVar = {
        "n_cross_layers": [accept_integer(0)],
        "cross_type": [accept_options("matrix", "vector", "gated")],
        "cross_rank": [AUTO, accept_integer(1), NONE],
        "n_experts": [accept_integer(1)],
        "structure": [accept_options("parallel", "stacked")],
    }

    def _validate_input_size(self, n_fields: int, dim: int) -> None:
        is_full_rank = self.cross_rank is None and self.cross_type != "vector"
        if is_full_rank and n_fields * dim > _MAX_FULL_RANK_WIDTH:
            raise ValueError(
                f"cross_rank=None allows {_MAX_FULL_RANK_WIDTH:,} inputs, but {n_fields:,} "
                f"fields have {n_fields * dim:,}. Use cross_rank='auto'."
            )

    def _get_network_options(self, input_width: int, n_outputs: int) -> dict[str, Any]:
        rank = self.cross_rank
        if rank is None and self.cross_type == "matrix" and self.n_experts > 1:
            rank = input_width  # the network's default for experts is a low rank
        elif rank == "auto":
            rank = (
                None
                if input_width <= _MAX_AUTO_FULL_RANK_WIDTH
                else 64
                if n_outputs > MAX_SMALL_OUTPUTS
                else 32
            )
        return {
            "n_cross_layers": int(self.n_cross_layers),
            "cross_type": str(self.cross_type),
            "cross_rank": None if rank is None else int(rank),
            "n_experts": int(self.n_experts),
            "structure": str(self.structure),
        }


@dataclass(kw_only=True, eq=False, repr=False)
class DCNClassifier(_DCNParameters, FieldClassifier):
    """Deep & Cross Network classifier: explicit feature crosses and an MLP."""


@dataclass(kw_only=True, eq=False, repr=False)
class DCNRegressor(_DCNParameters, FieldRegressor):
    """Deep & Cross Network regressor: explicit feature crosses and an MLP."""
