"""A history in one frame whose candidate is in the other, for all pairs of their rows."""

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from skctr._data.columns import to_strings
from skctr._data.fields.histories import stack_match_features
from skctr._data.schema import Schema
from skctr._data.table import Table
from skctr._features.rows import IndexedRows
from skctr.nn import FieldEmbedding


class PairHistory:
    """The entries are padded to ``(n_rows, max_length)``, with weights of 0."""

    def __init__(
        self,
        schema: Schema,
        field: int,
        histories: tuple[Table, IndexedRows],
        candidates: tuple[Table, IndexedRows],
    ) -> None:
        (history_table, history_rows), (candidate_table, candidate_rows) = histories, candidates
        self._field, self._index = field, list(schema.histories).index(field)
        self._candidate_ids = candidate_rows.ids[schema.histories[field]]
        entries = schema.id_fields[field].read(history_table).multi_ids
        assert entries is not None
        rows = entries.row_indices
        self._lengths = np.bincount(rows, minlength=history_table.n_rows)
        slots = rows, np.arange(len(rows)) - rows.searchsorted(rows)

        def pad(values: np.ndarray, fill_value: float) -> np.ndarray:
            padded = np.full((len(self._lengths), self._lengths.max()), fill_value, values.dtype)
            padded[slots] = values
            return padded

        # Codes of the strings, unlike vocabulary indices, tell unseen ids apart.
        candidate_field = schema.id_fields[schema.histories[field]]
        strings = schema.format_ids(to_strings(candidate_field.read(candidate_table).ids))
        self._candidate_codes = pc.index_in(strings, strings).to_numpy()
        codes = pc.index_in(schema.format_ids(entries.values), strings).fill_null(-1).to_numpy()
        ids = history_rows.multi_ids[field].values if len(rows) else rows
        self._codes, self._ids, self._weights = pad(codes, -1), pad(ids, 0), pad(entries.weights, 0)

    def compute_match_features(self, histories: slice, candidates: slice) -> np.ndarray:
        """Return ``(n_histories, n_candidates, N_MATCH_FEATURES)`` features."""
        lengths, candidate_codes = self._lengths[histories], self._candidate_codes[candidates]
        codes = self._codes[histories, : lengths.max()]
        is_match = codes[..., None] == candidate_codes
        rows, entries, columns = np.unravel_index(np.flatnonzero(is_match), is_match.shape)
        features = stack_match_features(
            rows * len(candidate_codes) + columns,
            self._weights[histories][rows, entries],
            lengths.repeat(len(candidate_codes)),
        )
        return features.astype(np.float32).reshape(len(lengths), len(candidate_codes), -1)

    def embed(
        self, embedding: FieldEmbedding, histories: slice, candidates: slice, matches: np.ndarray
    ) -> list[Tensor]:
        """Return the terms of the history's field and of its product with the candidate."""
        entries = histories, slice(self._lengths[histories].max())
        arrays = self._ids[entries], self._weights[entries], self._candidate_ids[candidates]
        ids, weights, candidate_ids, match_features = (
            torch.from_numpy(array).to(embedding.table.device) for array in (*arrays, matches)
        )
        assert embedding.history_pooling is not None
        pooled, products = embedding.history_pooling.pool_pairs(
            self._index, embedding.table[ids], weights.float(), embedding.table[candidate_ids]
        )
        project = embedding.projections[list(embedding.projected).index(self._field)]
        return [pooled + project(match_features.flatten(0, 1)).view_as(pooled), products]
