"""The xDeepFM estimators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from skctr._estimators.classifier import FieldClassifier
from skctr._estimators.regressor import FieldRegressor
from skctr._rules import BOOLEAN, LAYER_SIZES, accept_options, to_layer_sizes
from skctr.nn import XDeepFM

_MAX_CIN_FIELDS = 800


@dataclass(kw_only=True, eq=False, repr=False)
class _XDeepFMParameters:
    """
    Parameters
    ----------
    cin_layer_sizes : sequence of int, default=(128, 128)
        The number of feature maps in each layer of the CIN.
    cin_activation : {"identity", "relu"}, default="identity"
        The activation of the CIN layers. "identity" is several times as fast.
    cin_split_half : bool, default=False
        Whether each layer but the last pools only half of its feature maps, and feeds the
        other half to the next layer.
    """

    cin_layer_sizes: Sequence[int] = (128, 128)
    cin_activation: str = "identity"
    cin_split_half: bool = False

    _network_type: ClassVar[Any] = XDeepFM
    _rules: ClassVar = {
        "cin_layer_sizes": [LAYER_SIZES],
        "cin_activation": [accept_options("identity", "relu")],
        "cin_split_half": [BOOLEAN],
    }

    def _validate_input_size(self, n_fields: int, dim: int) -> None:
        if to_layer_sizes(self.cin_layer_sizes) and n_fields > _MAX_CIN_FIELDS:
            raise ValueError(
                f"The CIN has a weight for every pair of fields, and X has {n_fields:,} fields, "
                f"over the limit of {_MAX_CIN_FIELDS}. Select fewer columns, or use "
                "DCNClassifier or DCNRegressor."
            )

    def _get_network_options(self, input_width: int, n_outputs: int) -> dict[str, Any]:
        return {
            "cin_layer_sizes": to_layer_sizes(self.cin_layer_sizes),
            "cin_activation": str(self.cin_activation),
            "cin_split_half": bool(self.cin_split_half),
        }


@dataclass(kw_only=True, eq=False, repr=False)
class XDeepFMClassifier(_XDeepFMParameters, FieldClassifier):
    """xDeepFM classifier: a compressed interaction network (CIN) and an MLP."""


@dataclass(kw_only=True, eq=False, repr=False)
class XDeepFMRegressor(_XDeepFMParameters, FieldRegressor):
    """xDeepFM regressor: a compressed interaction network (CIN) and an MLP."""
