"""The networks, as torch modules that can be used without the estimators."""

from skctr.nn.cin import CIN
from skctr.nn.cross import CrossLayer, CrossNetwork, ExpertCrossLayer, VectorCrossNetwork
from skctr.nn.embedding import Curves, FieldEmbedding, Inputs, Members
from skctr.nn.mlp import MLP
from skctr.nn.models import DCN, FieldModel, Views, XDeepFM
from skctr.nn.monotone import Ramps

__all__ = [
    "CIN",
    "DCN",
    "MLP",
    "CrossLayer",
    "CrossNetwork",
    "Curves",
    "ExpertCrossLayer",
    "FieldEmbedding",
    "FieldModel",
    "Inputs",
    "Members",
    "Ramps",
    "VectorCrossNetwork",
    "Views",
    "XDeepFM",
]
