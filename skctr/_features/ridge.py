"""Batched ridge regression on a sparse matrix, by preconditioned conjugate gradient."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

_MAX_ITERATIONS = 12


def solve_ridge(
    X: sparse.csr_array,
    y: np.ndarray,
    weights: np.ndarray,
    prior: np.ndarray,
    penalties: np.ndarray,
) -> np.ndarray:
    """Return ``beta``, where ``b = beta[:, k, s]`` approximately minimizes

    ``Σ weights[:, k] (y[:, s] - X b)² + Σ penalties (b - prior[:, k, s])²``.

    Shape: ``X`` is ``(n_rows, n_features)``, ``y`` is ``(n_rows, n_targets)``, ``weights`` is
    ``(n_rows, n_folds)`` and ``penalties`` is ``(n_features,)``. ``prior`` and the result are
    ``(n_features, n_folds, n_targets)``.
    """
    matrix = _SparseMatrix(X)
    transposed = _SparseMatrix(X.T.tocsr())
    targets = torch.from_numpy(y).unsqueeze(1)
    row_weights = torch.from_numpy(weights).unsqueeze(2)
    penalty = torch.from_numpy(penalties).view(-1, 1, 1)
    # Jacobi preconditioner: the inverse diagonal of XᵀWX + diag(penalties).
    preconditioner = 1 / (transposed.multiply(row_weights, square_entries=True) + penalty)

    beta = torch.tensor(prior)
    residual = transposed.multiply(row_weights * (targets - matrix.multiply(beta)))
    direction = residual * preconditioner
    squared_norm = (residual * direction).sum(0)
    for _ in range(min(_MAX_ITERATIONS, len(y) + 1)):
        hessian_product = transposed.multiply(matrix.multiply(direction).mul_(row_weights))
        hessian_product.addcmul_(direction, penalty)
        step_size = squared_norm / (direction * hessian_product).sum(0).clamp(min=1e-30)
        beta.addcmul_(direction, step_size)
        residual.addcmul_(hessian_product, step_size, value=-1)
        preconditioned = residual * preconditioner
        previous_norm = squared_norm.clamp(min=1e-30)
        squared_norm = (residual * preconditioned).sum(0)
        direction = preconditioned.addcmul_(direction, squared_norm / previous_norm)
    return beta.numpy()


class _SparseMatrix:
    """A CSR matrix that multiplies with ``embedding_bag``.

    That is several times faster than SciPy when the dense operand has few columns.
    """

    def __init__(self, X: sparse.csr_array) -> None:
        self.indices = torch.from_numpy(X.indices)
        self.offsets = torch.from_numpy(X.indptr)
        self.values = torch.from_numpy(X.data)

    def multiply(self, dense: Tensor, *, square_entries: bool = False) -> Tensor:
        """Map ``(n_columns, ...)`` to ``(n_rows, ...)``, by ``X`` or its elementwise square."""
        return torch.nn.functional.embedding_bag(
            self.indices,
            dense.flatten(1),
            self.offsets,
            mode="sum",
            per_sample_weights=self.values.square() if square_entries else self.values,
            include_last_offset=True,
        ).unflatten(1, dense.shape[1:])
