"""Feature importances: each column's part in the loss reduction on held-out rows."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from skctr._features.encoder import FeatureEncoder
from skctr._inference.attribution import CHUNK_ELEMENTS, attribute_to_columns
from skctr._inference.inputs import count_batch_rows
from skctr._inference.integrated_gradients import compute_baseline
from skctr._inference.model import ImportanceStatistics, Model
from skctr._objectives.objective import Objective
from skctr.nn import FieldModel, Inputs, Views

_N_INTEGRATION_STEPS = 2


def compute_importances(model: Model) -> np.ndarray:
    """Return fractions that sum to 1. If no column lowers the loss, they are equal."""
    measured = [member.importance for member in model.members if member.importance.weight]
    if not measured:
        raise AttributeError(
            "feature_importances_ have not been measured on any rows, as in a model saved by "
            "skctr 0.1. Fit the model again, or call partial_fit."
        )
    reductions = np.sum([statistics.loss_reductions for statistics in measured], 0)
    reductions = np.nan_to_num(reductions).clip(0)
    if not reductions.any():
        return np.full(len(reductions), 1 / len(reductions))
    return reductions / reductions.sum()


@torch.no_grad()
def measure_importance(
    encoder: FeatureEncoder,
    module: FieldModel,
    objective: Objective,
    inputs: Inputs,
    y: Tensor,
    weights: Tensor,
    total_weight: float,
    offsets: Tensor | None = None,
) -> ImportanceStatistics:
    weights, embedded = weights / weights.sum(), module.embed(inputs)
    baseline, ids = compute_baseline(embedded, weights), inputs.ids.T.cpu().numpy()

    def compute_negative_loss(rows: slice, logits: Tensor) -> Tensor:
        logits = logits if offsets is None else logits + offsets[rows]
        return -objective.compute_loss(logits, y[rows]) * weights[rows]

    background_ids = np.random.default_rng(0).permutation(ids, axis=1)[:, None]
    chunk_rows = count_batch_rows(module, CHUNK_ELEMENTS)
    reductions = np.zeros(encoder.schema.n_columns)
    for start in range(0, len(y), chunk_rows):
        rows = slice(start, start + chunk_rows)
        reductions += attribute_to_columns(
            encoder,
            module,
            Views._make(None if tensor is None else tensor[rows] for tensor in embedded),
            baseline,
            partial(compute_negative_loss, rows),
            _N_INTEGRATION_STEPS,
            ids[:, rows],
            background_ids[..., rows],
        ).sum(0)
    return ImportanceStatistics(baseline, reductions, total_weight)


def merge_importances(a: ImportanceStatistics, b: ImportanceStatistics) -> ImportanceStatistics:
    """Return the weighted mean of two measurements."""
    fraction = b.weight / max(a.weight + b.weight, 1e-30)
    pairs = zip([*a.baseline, a.loss_reductions], [*b.baseline, b.loss_reductions], strict=True)
    *baseline, reductions = (None if x is None else x + (y - x) * fraction for x, y in pairs)
    return ImportanceStatistics(baseline, np.asarray(reductions), a.weight + b.weight)
