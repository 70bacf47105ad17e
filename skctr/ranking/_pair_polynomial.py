"""xDeepFM's cubic polynomial of the sum of a user's, an item's and a pair's field embeddings.

The polynomial is expanded around the user, and the remainder around the item. Only the few fields
of the pair then enter a cubic term per pair.
"""

from itertools import permutations

import torch
from torch import Tensor

from skctr.nn.products import compute_cubic_cofactors, pack_cubic_halves


def evaluate_polynomial(
    quadratic: Tensor, cubic: Tensor, users: Tensor, items: Tensor, pairs: Tensor, fields: Tensor
) -> Tensor:
    """Return ``f(x) = quadratic(x, x) + cubic(x, x, x)``, summed over the embedding dimensions.

    Shape: the forms are ``(n_outputs, n_fields, ...)``, and the result is ``(n_pairs, n_outputs)``.
    The terms of ``x`` are as in ``FieldTerms``, with ``pairs`` added at ``fields``.
    """
    quadratic = (quadratic + quadratic.mT) / 2
    cubic = torch.stack([cubic.permute(0, *order) for order in permutations((1, 2, 3))]).mean(0)
    item_fields = _find_nonzero_fields(items)
    item_terms = items[:, item_fields].permute(2, 1, 0).contiguous()
    rest = torch.cat([item_terms.expand(len(users), -1, -1, -1), pairs.permute(0, 3, 2, 1)], dim=2)
    output = _expand(quadratic, cubic, users, rest, torch.cat([item_fields, fields]))
    rest = pairs.permute(1, 3, 2, 0).contiguous()
    output += _expand(quadratic, cubic, items, rest, fields).transpose(0, 2)
    output = output.transpose(1, 2).flatten(0, 1)
    if len(fields):
        x = pairs.movedim(2, 0).flatten(1)
        packed = pack_cubic_halves(cubic[:, fields][:, :, fields][..., fields])
        cofactors = compute_cubic_cofactors(packed, x)
        cofactors.addmm_(quadratic[:, fields][..., fields].flatten(0, 1), x)
        terms = cofactors.unflatten(0, (-1, len(x))).mul_(x).sum(1)
        output += terms.unflatten(1, (len(output), -1)).sum(2).T
    return output


def _expand(
    quadratic: Tensor, cubic: Tensor, centers: Tensor, rest: Tensor, fields: Tensor
) -> Tensor:
    """``f(a + z) - f(z) = f(a) + ∇f(a)·z + 3 cubic(a, z, z)``, for symmetric forms.

    Shape: ``a`` is ``centers``, ``(n, n_fields, dim)``. ``z`` is ``rest`` at ``fields``, which may
    repeat, ``(n, dim, len(fields), k)``. The result is ``(n, n_outputs, k)``.
    """
    own = _find_nonzero_fields(centers)
    a, cubic, quadratic = centers[:, own].mT, cubic[:, own], quadratic[:, own]
    products = a.unsqueeze(3) * a.unsqueeze(2)
    linear_terms = torch.einsum("nda,caj->ndcj", a, quadratic)
    square_terms = torch.einsum("ndab,cabj->ndcj", products, cubic[:, :, own])
    values = torch.einsum("ndca,nda->nc", (linear_terms + square_terms)[..., own], a)
    gradients = (2 * linear_terms + 3 * square_terms)[..., fields]
    matrices = torch.einsum("nda,cajk->ndcjk", a, 3 * cubic[:, :, fields][..., fields])
    cofactors = matrices @ rest.unsqueeze(2)
    cofactors.add_(gradients.unsqueeze(4)).mul_(rest.unsqueeze(2))
    return cofactors.sum((1, 3)) + values.unsqueeze(2)


def _find_nonzero_fields(embeddings: Tensor) -> Tensor:
    return embeddings.any((0, 2)).nonzero().squeeze(1)
