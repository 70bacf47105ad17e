"""The shape of a member's network, and the construction of its torch module."""

from dataclasses import dataclass
from typing import Any

import torch

from skctr._features import quantile_transform, target_encoder
from skctr._features.encoder import FeatureEncoder
from skctr._torch_modes import SeededInitialization
from skctr.nn import FieldEmbedding, FieldModel, Ramps

MAX_SMALL_OUTPUTS = 4  # above this many logits, the default networks are larger


@dataclass(frozen=True)
class Architecture:
    """The values of the parameters during ``fit``, with every "auto" resolved."""

    dim: int
    n_outputs: int
    options: dict[str, Any]  # keyword arguments of the network


def build_module(
    network_type: type[torch.nn.Module],
    architecture: Architecture,
    encoder: FeatureEncoder,
    seed: int,
    weights: dict[str, torch.Tensor] | None = None,
) -> FieldModel:
    """Return a new module with one network, or the module whose state dict is ``weights``."""
    schema, dim, n_outputs = encoder.schema, architecture.dim, architecture.n_outputs
    n_fields, n_raw = encoder.n_embedded_fields, encoder.n_raw_numbers
    network_names = {key.split(".")[1] for key in weights or () if key.startswith("networks.")}
    with SeededInitialization(seed):
        networks = [
            network_type(n_fields, dim, n_raw, n_outputs, **architecture.options)
            for _ in range(max(1, len(network_names)))
        ]
        embedding = FieldEmbedding(
            0 if weights else len(encoder.vocabulary),  # a large table is not initialized twice
            len(schema.id_fields),
            dim * len(networks),
            n_curves=schema.n_numbers - n_raw,
            n_shared=0 if encoder.uses_raw_numbers else schema.n_numeric_ids,
            n_knots=quantile_transform.N_KNOTS,
            n_rates=encoder.target_encoder.n_encodings if encoder.target_encoder else 0,
            n_combinations=len(encoder.crosses),
            n_rate_knots=target_encoder.N_KNOTS,
            projected={
                schema.id_fields.index(field): field.n_dense for field in schema.dense_slices
            },
            histories=schema.histories,
        )
        splines = None
        if directions := schema.monotonic_directions:
            width = n_fields * embedding.dim + n_raw
            n_knots = quantile_transform.N_KNOTS
            splines = Ramps(directions, schema.n_numbers, n_knots, width, n_outputs)
        module = FieldModel(embedding, networks, n_outputs, splines).float()
    if weights:
        module.load_state_dict({**weights, "embedding.table": embedding.table})
        embedding.table = torch.nn.Parameter(weights["embedding.table"])
    return module
