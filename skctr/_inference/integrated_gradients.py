"""Integrated gradients (Sundararajan et al. 2017) over a module's embedded inputs."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from skctr.nn import FieldModel, Views

type Baseline = list[np.ndarray | None]
"""The mean over some rows of each tensor of ``Views``."""

type OutputFunction = Callable[[Tensor], Tensor]
"""From ``(n_rows, n_outputs)`` logits to the ``(n_rows,)`` values to attribute."""


def compute_baseline(embedded: Views, weights: Tensor) -> Baseline:
    """``weights`` must sum to 1."""
    return [
        None if tensor is None else torch.tensordot(weights, tensor, 1).cpu().numpy()
        for tensor in embedded
    ]


def to_baseline_row(baseline: Baseline, device: torch.device) -> Views:
    return Views._make(
        None if mean is None else torch.tensor(mean, device=device)[None] for mean in baseline
    )


@torch.inference_mode(False)
@torch.enable_grad()
def integrate_gradients(
    module: FieldModel, embedded: Views, baseline: Baseline, output: OutputFunction, n_steps: int
) -> tuple[Tensor, Tensor]:
    """Integrate from ``baseline`` to each row, by Gauss-Legendre quadrature with ``n_steps`` nodes.

    Returns the ``(n_rows, n_slots)`` attributions, where a slot is one field of one tensor of
    ``embedded``, and the path-averaged gradient with respect to ``embedded.fields``.
    """
    starts = to_baseline_row(baseline, embedded.fields.device)
    paths = {
        index: (start, end - start)
        for index, (start, end) in enumerate(zip(starts, embedded, strict=True))
        if start is not None and end is not None
    }
    differences = [difference for _, difference in paths.values()]
    mean_gradients = [torch.zeros_like(difference) for difference in differences]
    for node, weight in zip(*np.polynomial.legendre.leggauss(n_steps), strict=True):
        points = {
            index: start.add(difference, alpha=(node + 1) / 2).requires_grad_()
            for index, (start, difference) in paths.items()
        }
        logits = module.read(Views(points[0], points.get(1), points.get(2))).mean(1)
        total = output(logits).sum()
        gradients = torch.autograd.grad(total, [*points.values()], materialize_grads=True)
        for mean_gradient, gradient in zip(mean_gradients, gradients, strict=True):
            mean_gradient.add_(gradient, alpha=weight / 2)
    attributions = [
        (gradient * difference).sum(2)
        for gradient, difference in zip(mean_gradients, differences, strict=True)
    ]
    return torch.cat(attributions, 1), mean_gradients[0]
