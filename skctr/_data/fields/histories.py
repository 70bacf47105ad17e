"""Histories: ordered lists of the ids of another column, which holds the row's candidate."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from skctr._data.columns import Column, compose_unicode, to_strings
from skctr._data.fields.base import ColumnProfile, Field, FieldValues, MultiValuedIds
from skctr._data.fields.lists import ListField
from skctr._data.table import Table

N_MATCH_FEATURES = 4


@dataclass(frozen=True)
class HistoryField(ListField):
    """The last ``max_length`` ids of a list, oldest first, in the ids of ``namespace_column``.

    The weight of the k-th most recent entry is ``1 / k``. The dense features are the result of
    :func:`compute_match_features`.
    """

    max_length: int = 100

    is_ordered = True

    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        """One column cannot show that it is a history; see ``history_pairing``."""
        return []

    def read(self, table: Table) -> FieldValues:
        values = super().read(table)
        assert values.multi_ids is not None
        rows, strings, _ = values.multi_ids
        recency_ranks = np.bincount(rows).cumsum()[rows] - np.arange(len(rows))
        if not (is_kept := recency_ranks <= self.max_length).all():
            rows, recency_ranks = rows[is_kept], recency_ranks[is_kept]
            strings = strings.filter(is_kept)
        return values._replace(multi_ids=MultiValuedIds(rows, strings, 1 / recency_ranks))

    @property
    def n_dense(self) -> int:
        return N_MATCH_FEATURES


def compute_match_features(entries: MultiValuedIds, candidates: Column) -> np.ndarray:
    """Return ``(n_rows, N_MATCH_FEATURES)`` features of the entries that equal the candidate.

    They are whether there is any, their log count, their total weight, and the log length of the
    history. Values are compared, not vocabulary indices, so that an unseen id matches too.
    """
    rows, strings, weights = entries
    candidate_strings = compose_unicode(to_strings(candidates)).take(rows)
    is_match = pc.equal(compose_unicode(strings), candidate_strings).to_numpy(zero_copy_only=False)
    lengths = np.bincount(rows, minlength=len(candidates))
    return stack_match_features(rows[is_match], weights[is_match], lengths)


def stack_match_features(rows: np.ndarray, weights: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """``rows`` and ``weights`` are those of the matching entries; ``lengths`` has one per row."""
    counts = np.bincount(rows, minlength=len(lengths))
    match_weights = np.bincount(rows, weights, len(lengths))
    return np.column_stack([counts > 0, np.log1p(counts), match_weights, np.log1p(lengths)])
