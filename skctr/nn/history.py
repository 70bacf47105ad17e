"""Attention of a candidate over its history, after DIN (Zhou et al. 2018, arXiv:1706.06978)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_SIMILARITY_GAIN = 4.0  # embeddings are small, so their products need a gain to be learned from
_MAX_SIMILARITY = 4.0  # bounds the exponentials, so that the softmax needs no maximum per slot
_INITIAL_EXPONENT, _EXPONENT_GAIN = 0.5, 4.0  # with the gain, a short fit can reach any exponent
_EMPTY_WEIGHT = 0.5


class HistoryPooling(nn.Module):
    """Pools each history by attention, and multiplies the result by the candidate's embedding.

    ``histories`` maps the id field of a history to that of its candidate ``c``. An entry ``eᵢ``
    with recency weight ``wᵢ`` has the attention ``aᵢ = wᵢ ** exponent * exp(eᵢ · (scales c))``.
    The pooled embedding is ``Σ aᵢ eᵢ / (0.5 + Σ aᵢ)``, which shrinks for a short or irrelevant
    history. Other multi-valued fields are pooled by their weights alone.

    Shape: ``slot_embeddings`` is ``(batch, n_id_fields, dim)``; ``entry_embeddings`` is
    ``(n_entries, dim)``; ``slots`` and ``weights`` are as in :class:`~skctr.nn.Members`. Returns
    ``slot_embeddings`` plus the pooled ones, and the ``(batch, n_histories, dim)`` products.
    """

    history_fields: Tensor
    candidate_fields: Tensor

    def __init__(self, histories: Mapping[int, int], dim: int) -> None:
        super().__init__()
        self.scales = nn.Parameter(torch.ones(len(histories), dim))
        self.exponent_offsets = nn.Parameter(torch.zeros(len(histories)))
        self.register_buffer("history_fields", torch.tensor([*histories]), persistent=False)
        candidate_fields = torch.tensor([*histories.values()])
        self.register_buffer("candidate_fields", candidate_fields, persistent=False)

    @property
    def exponents(self) -> Tensor:
        """Of each history's recency weights: 0 ignores the order, and 10 reads the last entry."""
        return _INITIAL_EXPONENT + _EXPONENT_GAIN * self.exponent_offsets

    def forward(
        self, slot_embeddings: Tensor, entry_embeddings: Tensor, slots: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        batch_size, n_fields, dim = slot_embeddings.shape
        entries = entry_embeddings.to(self.scales)  # bfloat16 is too coarse for long sums
        candidates = slot_embeddings.index_select(1, self.candidate_fields).to(entries)
        candidates = candidates * _SIMILARITY_GAIN
        # (n_fields, n_histories), to expand values from the histories to all id fields
        fields = torch.arange(n_fields, device=slots.device)
        is_history = (fields.unsqueeze(1) == self.history_fields).to(entries)

        queries = (is_history @ (candidates * self.scales)).flatten(0, 1)
        similarities = (queries.index_select(0, slots) * entries).sum(1)
        exponents = (1 + is_history @ (self.exponents - 1)).repeat(batch_size)
        exponents, is_entry = exponents.index_select(0, slots), weights > 0  # or else padding
        attention = _compute_attention(similarities, exponents, weights + ~is_entry) * is_entry

        totals = attention.new_zeros(batch_size * n_fields).scatter_add(0, slots, attention)
        divisors = 1 + (totals.view(-1, n_fields) + _EMPTY_WEIGHT - 1) * is_history.sum(1)
        sums = torch.zeros_like(queries).scatter_add(
            0, slots.unsqueeze(1).expand_as(entries), entries * attention.unsqueeze(1)
        )
        pooled = sums.view(-1, n_fields, dim) / divisors.unsqueeze(2)
        products = candidates * pooled.index_select(1, self.history_fields)
        dtype = slot_embeddings.dtype
        return slot_embeddings + pooled.to(dtype), products.to(dtype)

    def pool_pairs(
        self, history: int, entries: Tensor, weights: Tensor, candidates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return one history's pooled embeddings and products, for every row and candidate.

        Shape: ``entries`` ``(n_rows, length, dim)``, ``weights`` ``(n_rows, length)``, which are 0
        for padding, and ``candidates`` ``(n_candidates, dim)`` to two of
        ``(n_rows, n_candidates, dim)``.
        """
        candidates, weights = candidates * _SIMILARITY_GAIN, weights.unsqueeze(2)
        similarities = entries @ (candidates * self.scales[history]).T
        is_entry = weights > 0
        attention = _compute_attention(similarities, self.exponents[history], weights + ~is_entry)
        attention = attention.mul_(is_entry).mT
        pooled = attention @ entries / (_EMPTY_WEIGHT + attention.sum(2, keepdim=True))
        return pooled, candidates * pooled


def _compute_attention(similarities: Tensor, exponents: Tensor, weights: Tensor) -> Tensor:
    bounded = (similarities / _MAX_SIMILARITY).tanh() * _MAX_SIMILARITY
    return (bounded + exponents * weights.log()).exp()
