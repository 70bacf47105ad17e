"""Pooling of multi-valued ids into one embedding per field."""

from torch import Tensor, nn


class WeightedSumPooling(nn.Module):
    """``output[s] = slot_embeddings[s] + Σ weights[i] entry_embeddings[i]`` over ``slots[i] = s``.

    A slot is one id field of one row, as in :class:`~skctr.nn.Members`. There are no parameters.

    Shape: ``slot_embeddings`` and the output are ``(batch * n_id_fields, dim)``;
    ``entry_embeddings`` is ``(n_entries, dim)``; ``slots`` and ``weights`` are ``(n_entries,)``.
    """

    def forward(
        self, slot_embeddings: Tensor, entry_embeddings: Tensor, slots: Tensor, weights: Tensor
    ) -> Tensor:
        weighted = entry_embeddings * weights.to(entry_embeddings.dtype).unsqueeze(1)
        return slot_embeddings.index_add(0, slots, weighted)
