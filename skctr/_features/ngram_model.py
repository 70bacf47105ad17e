"""The linear model on a text field's hashed n-grams, whose scores are the field's features."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from scipy import sparse

from skctr._data.columns import Column, format_extension_values, normalize_column, to_strings
from skctr._data.fields.text import Terms, TextField
from skctr._data.schema import Schema
from skctr._data.table import Table
from skctr._data.tokenizer import tokenize
from skctr._features.dynamic_array import DynamicArray
from skctr._hashing import mix_bits
from skctr._parallel import map_in_parallel

N_FOLDS = 5
MAX_SCORE = 6.0  # in standard deviations
_CHUNK_BYTES = 2**19  # of text, so that its tokens stay in the cache

type TermSlices = list[tuple[slice, list[Terms]]]
"""Consecutive slices of the rows, with each text field's terms in them."""


class BucketRows(NamedTuple):
    """The parameters of some hash buckets: those of the terms, then those of the other columns."""

    buckets: np.ndarray  # (n,) sorted and unique
    weights: np.ndarray  # (n, N_FOLDS, n_scores)
    precision: np.ndarray  # (n,) of each weight's posterior, given the rows so far


class BucketTable:
    """Stores the buckets that have been seen. Row 0 is all zeros, and stands for the others."""

    def __init__(self, n_buckets: int, rows: BucketRows) -> None:
        self.row_indices = np.zeros(n_buckets, np.int32)  # by bucket
        self.weights = DynamicArray(np.zeros((1, *rows.weights.shape[1:]), np.float32))
        self.precision = DynamicArray(np.zeros(1, np.float32))
        self.write(rows)

    @property
    def n_buckets(self) -> int:
        return len(self.row_indices)

    def read(self, buckets: np.ndarray | None = None) -> BucketRows:
        """Return a copy of the rows of ``buckets``, by default of all that have been seen."""
        buckets = np.flatnonzero(self.row_indices) if buckets is None else buckets
        indices = self.row_indices[buckets]
        return BucketRows(buckets, self.weights.array[indices], self.precision.array[indices])

    def write(self, rows: BucketRows) -> None:
        indices = self.row_indices[rows.buckets]
        is_new, n_rows = indices == 0, len(self.precision.array)
        for table, values in zip((self.weights, self.precision), rows[1:], strict=True):
            table.array[indices[~is_new]] = values[~is_new]
            table.extend(values[is_new])
        self.row_indices[rows.buckets[is_new]] = np.arange(n_rows, len(self.precision.array))


@dataclass(frozen=True)
class NgramModel:
    """One linear model per fold, where a text's fold is a hash of its words.

    A text is always scored by the model that was fitted without its fold. A score therefore holds
    no row's own label, and has the same distribution in training and in prediction.
    """

    table: BucketTable
    bin_edges: list[np.ndarray]  # of each numeric field
    total_weight: float  # of the rows so far
    moments: np.ndarray  # (2, n_scores) weighted sums of the labels and of the squared scores
    pending: BucketRows | None = None  # overrides the table, until an update has succeeded

    @property
    def scales(self) -> np.ndarray:
        return np.sqrt(self.moments[1] / max(self.total_weight, 1e-30)).clip(1e-12)

    def read_buckets(self, buckets: np.ndarray) -> BucketRows:
        rows = self.table.read(buckets)
        if self.pending and len(self.pending.buckets):
            indices = self.pending.buckets.searchsorted(buckets)
            is_pending = self.pending.buckets.take(indices, mode="clip") == buckets
            for values, pending_values in zip(rows[1:], self.pending[1:], strict=True):
                values[is_pending] = pending_values[indices[is_pending]]
        return rows

    def with_pending(self, rows: BucketRows) -> NgramModel:
        """Return a model in which ``rows`` are replaced. It shares the unchanged table."""
        if self.pending is None:
            return replace(self, pending=rows)
        merged = self.read_buckets(np.union1d(self.pending.buckets, rows.buckets))
        indices = merged.buckets.searchsorted(rows.buckets)
        merged.weights[indices], merged.precision[indices] = rows.weights, rows.precision
        return replace(self, pending=merged)

    def commit(self) -> NgramModel:
        """Write the pending rows into the table, in place."""
        if self.pending:
            self.table.write(self.pending)
        return replace(self, pending=None)

    def transform_targets(self, matrix: np.ndarray, offset: np.ndarray) -> NgramModel:
        """Return an independent model for the regression targets ``targets @ matrix + offset``."""
        rows = self.table.read()
        table = BucketTable(self.table.n_buckets, rows._replace(weights=rows.weights @ matrix))
        sums = self.moments[0] @ matrix + offset * self.total_weight
        squares = np.square(np.sqrt(self.moments[1]) @ matrix)  # the scores are nearly collinear
        return replace(self, table=table, moments=np.stack([sums, squares]))

    def compute_scores(self, terms: sparse.csr_array, folds: np.ndarray) -> np.ndarray:
        if self.pending:
            rows, buckets = pd.factorize(terms.indices)
            rows, weights = rows.astype(np.int32), self.read_buckets(buckets).weights
        else:
            rows, weights = self.table.row_indices.take(terms.indices), self.table.weights.array
        shape = len(folds), len(weights)
        return score_terms(
            sparse.csr_array((terms.data, rows, terms.indptr), shape), folds, weights
        )

    def compute_features(self, terms: Terms, groups: np.ndarray | None) -> np.ndarray:
        scores = self.compute_scores(terms.matrix, assign_folds(terms.keys, groups))
        scores /= self.scales
        return np.hstack([scores.clip(-MAX_SCORE, MAX_SCORE), terms.unsupervised_features])


def score_terms(terms: sparse.csr_array, folds: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Multiply each row by the ``(n_terms, N_FOLDS, n_scores)`` weights of its fold."""
    indices = terms.indices * N_FOLDS + folds.astype(np.int32).repeat(np.diff(terms.indptr))
    weights = weights.reshape(-1, weights.shape[2])
    shape = len(folds), len(weights)
    return sparse.csr_array((terms.data, indices, terms.indptr), shape) @ weights


def fill_text_features(
    dense: np.ndarray,
    schema: Schema,
    models: list[NgramModel],
    table: Table,
    groups: np.ndarray | None = None,
    term_slices: TermSlices | None = None,
) -> None:
    """Write the features of the text fields into their columns of ``dense``.

    ``term_slices`` are those of ``table``, if they have already been extracted.
    """
    if not models:
        return
    fields = schema.text_fields
    for rows, field_terms in term_slices or extract_terms(fields, read_texts(fields, table)):
        chunk_groups = None if groups is None else groups[rows]
        for field, model, terms in zip(fields, models, field_terms, strict=True):
            dense[rows, schema.dense_slices[field]] = model.compute_features(terms, chunk_groups)


def assign_folds(text_keys: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Hash each row to a fold: by the user's group if there are groups, or else by its text."""
    keys = text_keys if groups is None else groups
    return (mix_bits(keys.copy()) >> np.uint64(32)).astype(int) % N_FOLDS


def read_texts(fields: list[TextField], table: Table) -> dict[int, Column]:
    """Return the strings of the columns that ``fields`` read, by column index."""
    columns = {column for field in fields for column in field.source_columns}
    return {
        column: to_strings(normalize_column(format_extension_values(table.get_column(column))))
        for column in columns
    }


def count_row_bytes(texts: dict[int, Column]) -> np.ndarray:
    """Return the size of each row's texts, with one separator byte per text."""
    return np.sum([pc.binary_length(text).to_numpy() + 1 for text in texts.values()], axis=0)


def extract_terms(
    fields: list[TextField], texts: dict[int, Column]
) -> Iterator[tuple[slice, list[Terms]]]:
    """Yield consecutive slices of the rows, with each field's terms in them."""
    chunk_indices = count_row_bytes(texts).cumsum() // _CHUNK_BYTES
    edges = np.flatnonzero(np.diff(chunk_indices, prepend=-1, append=-1)).tolist()

    def extract_slice(rows: slice) -> tuple[slice, list[Terms]]:
        tokens = {column: tokenize(text[rows]) for column, text in texts.items()}
        n_rows = rows.stop - rows.start
        return rows, [
            field.extract_terms(n_rows, *(tokens[column] for column in field.source_columns))
            for field in fields
        ]

    return map_in_parallel(extract_slice, list(starmap(slice, pairwise(edges))), _CHUNK_BYTES)
