"""Id dropout, which trains the network for unseen ids by presenting known ids as unseen."""

import numpy as np
import torch

from skctr._features.encoder import CROSS_TABLE, ID_TABLE, FeatureEncoder
from skctr._features.functional_dependencies import HIGH_CARDINALITY
from skctr._features.target_encoder import STEPS_PER_KNOT
from skctr.nn import Inputs
from skctr.nn.noise import RandomPool

_UNSEEN_FRACTION = 0.05


def compute_dropout_rates(encoder: FeatureEncoder, id_weights: np.ndarray) -> np.ndarray:
    """Return each id field's dropout rate. ``id_weights`` are the training rows' weights per id.

    A high-cardinality field should look unseen in 5% of the rows, and a smaller one in
    proportionally fewer. Ids that occur once already look unseen, so they lower the rate.
    """
    namespaces, n_fields = encoder.vocabulary.namespaces, len(encoder.schema.id_fields)
    looks_unseen = encoder.count_ids() < 1.5
    looks_unseen[:n_fields] = True  # the OOV entries
    unseen_weights = np.bincount(namespaces, id_weights * looks_unseen, n_fields)
    total_weights = np.bincount(namespaces, id_weights, n_fields)
    relative_sizes = np.minimum(np.maximum(encoder.vocabulary.sizes - 1, 0) / HIGH_CARDINALITY, 1)
    rates = _UNSEEN_FRACTION * relative_sizes - unseen_weights / np.maximum(total_weights, 1e-30)
    return np.maximum(rates, 0)[encoder.schema.namespaces]


class IdDropout:
    """Replaces a field's id, its target encodings and its crosses by those of an unseen id.

    The fields that determine a dropped field are dropped with it.
    """

    def __init__(self, encoder: FeatureEncoder, rates: np.ndarray, device: torch.device) -> None:
        n_fields, n_crosses = len(rates), len(encoder.crosses)
        self.rates = torch.tensor(rates, dtype=torch.float32, device=device)
        self.oov_ids = torch.arange(n_fields, dtype=torch.int32, device=device)
        dependencies = np.eye(n_fields, dtype=np.float32)
        for determinant, dependent in encoder.functional_dependencies:
            dependencies[dependent, determinant] = 1
        self.dependencies = None
        if encoder.functional_dependencies:
            self.dependencies = torch.tensor(dependencies, device=device)
        self.oov_encodings = self.encoding_masks = torch.empty(0)
        if encoder.target_encoder is not None:
            positions = np.concatenate(
                [
                    encoder.compute_positions(ID_TABLE, np.arange(n_fields)),
                    encoder.compute_positions(CROSS_TABLE, np.arange(n_crosses)),
                ]
            )
            self.oov_encodings = torch.tensor(
                positions / STEPS_PER_KNOT, dtype=torch.float32, device=device
            )
            membership = np.eye(n_fields, n_fields + n_crosses, dtype=np.float32)
            for cross, fields in enumerate(encoder.crosses, n_fields):
                membership[list(fields), cross] = 1
            # For each field, the flattened target encodings that are dropped with it.
            masks = (dependencies @ membership).repeat(positions.shape[1], axis=1)
            self.encoding_masks = torch.tensor(masks, device=device)

    def __call__(self, inputs: Inputs, uniform_pool: RandomPool) -> Inputs:
        is_dropped = uniform_pool.draw_like(self.rates.expand_as(inputs.ids)) < self.rates
        encodings, bags = inputs.rates, inputs.members
        if encodings is not None:  # lerp is vectorized, unlike where
            mask = (is_dropped.float() @ self.encoding_masks).clamp_(max=1).view_as(encodings)
            encodings = encodings.lerp(self.oov_encodings, mask)
        if self.dependencies is not None:
            is_dropped = is_dropped.float() @ self.dependencies > 0
        if bags is not None:
            oov_ids = (bags.slots % len(self.rates)).to(bags.ids.dtype)
            bags = bags._replace(
                ids=torch.where(is_dropped.flatten()[bags.slots], oov_ids, bags.ids)
            )
        ids = torch.where(is_dropped, self.oov_ids, inputs.ids)
        return inputs._replace(ids=ids, rates=encodings, members=bags)
