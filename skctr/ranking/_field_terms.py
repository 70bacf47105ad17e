"""Field embeddings as the sum of a user's, an item's and a pair's terms, and products with them."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from skctr.nn.lazy import LazyTensor
from skctr.nn.linear import linear
from skctr.ranking._blocks import Block
from skctr.ranking._pair_crosses import PairCrosses
from skctr.ranking._pair_polynomial import evaluate_polynomial

_MAX_MATRIX_ELEMENTS = 2**11  # of each user's and item's matrix, to bound their memory
_MIN_ROWS_FOR_MATRICES = 16  # on each side; with fewer, a row has too few pairs to pay for one
_MAX_LOOKUP_ROWS = 2**15  # of the crosses' tables, to bound the memory of their projections

type _Tensors = tuple[Tensor, ...]


class FieldTerms:
    """``x[u, i] = users[u] + items[i]``, with ``pairs[u, i]`` added at ``pair_fields``.

    The products of a weight with ``users`` and ``items`` are computed once, so that only the narrow
    ``pairs`` cost anything per pair. The network receives a ``LazyTensor``, and runs unchanged.
    If ``crosses`` supplies all of ``pairs``, its tables are projected once too.

    Shape: ``users`` and ``items`` are ``(n_rows, n_fields, dim)``. ``pairs`` is given for one block
    at a time, as ``(n_users, n_items, n_pair_fields, dim)``.
    """

    def __init__(
        self,
        users: Tensor,
        items: Tensor,
        pair_fields: list[int],
        crosses: PairCrosses | None = None,
    ) -> None:
        is_small = crosses and sum(map(len, crosses.tables)) <= _MAX_LOOKUP_ROWS
        self._crosses = crosses if is_small else None
        self._users, self._items = users, items
        self._pair_fields = torch.tensor(pair_fields, dtype=torch.int64, device=users.device)
        self._cache: list[tuple[_Tensors, _Tensors]] = []

    def make_fields(self, block: Block, pairs: Tensor) -> Tensor:
        """Return the ``(n_pairs, n_fields, dim)`` input of a network."""
        compute_fields = cache(partial(self._compute_fields, block, pairs))
        flat_pairs = pairs.flatten(2).flatten(0, 1)
        compute_linear = partial(self._compute_linear, block, flat_pairs)
        if self._crosses:
            compute_linear = partial(self._look_up_linear, self._list_rows(block, self._crosses))
        features = LazyTensor.create(
            lambda: compute_fields().flatten(1),
            compute_linear=compute_linear,
            compute_bilinear=partial(self._compute_bilinear, block, flat_pairs, compute_fields),
        )
        compute_cubic = partial(
            evaluate_polynomial,
            users=self._users[block.users],
            items=self._items[block.items],
            pairs=pairs,
            fields=self._pair_fields,
        )
        return LazyTensor.create(
            compute_fields,
            flatten_fields=lambda: features,
            compute_cubic=compute_cubic if min(block.shape) >= _MIN_ROWS_FOR_MATRICES else None,
        )

    def _compute_fields(self, block: Block, pairs: Tensor) -> Tensor:
        fields = (self._users[block.users, None] + self._items[block.items]).flatten(0, 1)
        return fields.index_add_(1, self._pair_fields, pairs.flatten(0, 1))

    def _compute_linear(
        self, block: Block, pairs: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """``linear(x, weight, bias)``."""
        users, items, pair_weight = self._get_cached(self._project, weight)
        users = users[block.users, None] if bias is None else users[block.users, None] + bias
        if not pairs.numel():
            return (users + items[block.items]).flatten(0, 1)
        output = linear(pairs, pair_weight)
        output.view(*block.shape, -1).add_(users).add_(items[block.items])
        return output

    def _list_rows(self, block: Block, crosses: PairCrosses) -> Tensor:
        """Return the rows of :meth:`_project_tables` whose sum is each pair's product."""
        rows = torch.nn.functional.pad(crosses.get_rows(block), (0, 2))
        n_cross_rows, n_users = sum(map(len, crosses.tables)), len(self._users)
        side_rows = torch.arange(n_users + len(self._items), device=rows.device) + n_cross_rows
        rows[..., -2] = side_rows[block.users, None]
        rows[..., -1] = side_rows[n_users:][block.items]
        return rows.flatten(0, 1)

    def _look_up_linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """``linear(x, weight, bias)``, without a matrix product per pair."""
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        (table,) = self._get_cached(self._project_tables, weight, bias)
        return torch.nn.functional.embedding_bag(rows, table, mode="sum")

    def _project_tables(self, weight: Tensor, bias: Tensor) -> _Tensors:
        assert self._crosses is not None
        users, items, pair_weight = self._project(weight)
        weights = [part.contiguous() for part in pair_weight.split(self._users.shape[2], dim=1)]
        cross_tables = map(linear, self._crosses.tables, weights, strict=True)
        return (torch.cat([*cross_tables, users + bias, items]),)

    def _compute_bilinear(
        self,
        block: Block,
        pairs: Tensor,
        compute_fields: Callable[[], Tensor],
        hidden: Tensor,
        inner: Tensor,
        outer: Tensor,
    ) -> Tensor:
        """``linear(x * linear(hidden, inner), outer)``, which is ``outer diag(x) inner hidden``."""
        n_rows = min(len(self._users), len(self._items))
        if inner.shape[1] * len(outer) > _MAX_MATRIX_ELEMENTS or n_rows < _MIN_ROWS_FOR_MATRICES:
            return linear(linear(hidden, inner).mul_(compute_fields().flatten(1)), outer)
        users, items, pair_inner, pair_outer = self._get_cached(self._make_matrices, inner, outer)
        grid = hidden.unflatten(0, block.shape)
        output = grid.bmm(users[block.users])
        output += grid.transpose(0, 1).bmm(items[block.items]).transpose(0, 1)
        output = output.flatten(0, 1)
        if pairs.numel():
            output += linear(linear(hidden, pair_inner).mul_(pairs), pair_outer)
        return output

    def _project(self, weight: Tensor) -> _Tensors:
        users, items = (linear(rows.flatten(1), weight) for rows in (self._users, self._items))
        return users, items, self._select_pair_columns(weight)

    def _make_matrices(self, inner: Tensor, outer: Tensor) -> _Tensors:
        """Each user and item gets the transpose of ``outer diag(row) inner``."""
        weight = (inner.T.unsqueeze(1) * outer).flatten(0, 1)
        shape = -1, inner.shape[1], len(outer)
        users, items = (rows.view(shape) for rows in self._project(weight)[:2])
        pair_inner = self._select_pair_columns(inner.T).T.contiguous()
        return users, items, pair_inner, self._select_pair_columns(outer)

    def _select_pair_columns(self, weight: Tensor) -> Tensor:
        return weight.unflatten(1, self._users.shape[1:])[:, self._pair_fields].flatten(1)

    def _get_cached(self, function: Callable[..., _Tensors], *weights: Tensor) -> _Tensors:
        """Weights are compared by value, because a layer may derive them anew in each call."""
        for keys, values in self._cache:
            if len(keys) == len(weights) and all(map(torch.equal, keys, weights, strict=True)):
                return values
        values = function(*weights)
        self._cache.append((weights, values))
        return values
