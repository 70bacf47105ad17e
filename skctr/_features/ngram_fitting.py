"""Incremental ridge regression of the labels on hashed n-grams.

The other columns are covariates in the regression, so that a term's weight measures only what it
adds to them. Each chunk of rows uses the weights so far as its prior, at their precision.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from skctr._data.columns import Column
from skctr._data.factorization import FactorizedData
from skctr._data.fields.text import N_BUCKETS, Terms, TextField
from skctr._data.schema import Schema
from skctr._data.splits.folds import Split
from skctr._data.table import Table
from skctr._features.ngram_model import (
    N_FOLDS,
    BucketRows,
    BucketTable,
    NgramModel,
    TermSlices,
    assign_folds,
    count_row_bytes,
    extract_terms,
    read_texts,
    score_terms,
)
from skctr._features.numeric_transforms import fit_transforms
from skctr._features.ridge import solve_ridge
from skctr._hashing import make_salts, mix_bits
from skctr._objectives.label_statistics import LabelStatistics

_PRIOR_PRECISION = 1.0
_N_COVARIATE_BUCKETS, _COVARIATE_VALUE = 2**16, 0.5
_N_NUMERIC_BINS = 16
_MAX_SCORES = 12
_CHUNK_BYTES = 2**25


def make_codebook(statistics: LabelStatistics) -> np.ndarray:
    """Return the projection from label statistics to regression targets.

    It selects the non-redundant statistics or, for many classes, is a random sign matrix.
    """
    selection = statistics.make_projection()
    if selection.shape[1] <= _MAX_SCORES:
        return selection
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (selection.shape[1], _MAX_SCORES))
    return selection @ signs


def size_text_fields(schema: Schema, statistics: LabelStatistics) -> Schema:
    """Return a schema whose text fields have one score per regression target."""
    n_scores = make_codebook(statistics).shape[1]
    fields = [
        replace(field, n_scores=n_scores) if isinstance(field, TextField) else field
        for field in schema.fields
    ]
    return Schema(fields, schema.column_names)


def compute_bin_edges(sample: FactorizedData, min_frequency: int) -> list[np.ndarray]:
    is_raw = [False] * len(sample.numbers)
    rng = np.random.default_rng(0)
    transforms = fit_transforms(Split.without_folds(sample), is_raw, min_frequency, rng)
    return [knots[:: max(1, len(knots) // _N_NUMERIC_BINS)] for knots, _, _ in transforms]


def make_empty_model(field: TextField, bin_edges: list[np.ndarray]) -> NgramModel:
    no_rows = BucketRows(np.empty(0, int), np.empty((0, N_FOLDS, field.n_scores)), np.empty(0))
    return NgramModel(
        table=BucketTable(N_BUCKETS + _N_COVARIATE_BUCKETS, no_rows),
        bin_edges=bin_edges,
        total_weight=0.0,
        moments=np.zeros((2, field.n_scores)),
    )


def extract_reusable_terms(schema: Schema, table: Table, data: FactorizedData) -> TermSlices | None:
    """Return the terms for both fitting and scoring, or None if they would take too much memory."""
    texts = read_texts(schema.text_fields, table)
    is_small = _count_chunks(texts, data) == 1
    return list(extract_terms(schema.text_fields, texts)) if is_small else None


def update_models(
    models: list[NgramModel],
    schema: Schema,
    statistics: LabelStatistics,
    table: Table,
    data: FactorizedData,
    reusable_terms: TermSlices | None,
) -> list[NgramModel]:
    """Return models with pending rows, fitted on ``table`` too, which ``data`` factorizes."""
    texts = read_texts(schema.text_fields, table)
    n_chunks = _count_chunks(texts, data)
    for first_row in range(n_chunks):
        rows = np.arange(first_row, len(data), n_chunks)
        chunk = data.take(rows)
        chunk_texts = {column: text.take(rows) for column, text in texts.items()}
        targets = statistics.compute(chunk.y) @ make_codebook(statistics)
        covariates = _hash_covariates(chunk, models[0].bin_edges)
        extracted = reusable_terms or extract_terms(schema.text_fields, chunk_texts)
        slices = [terms for _, terms in extracted]
        models = [
            _update_model(model, term_slices, covariates, targets, chunk)
            for model, term_slices in zip(models, zip(*slices, strict=True), strict=True)
        ]
    return models


def merge_models(models: list[NgramModel]) -> NgramModel:
    """Average the models of several ranks, weighting each coefficient by its precision."""
    if len(models) == 1:
        return models[0]
    buckets = np.flatnonzero(np.any([model.table.row_indices for model in models], axis=0))
    precision = np.sum([model.read_buckets(buckets).precision for model in models], axis=0)
    weights = np.zeros((len(buckets), *models[0].table.weights.array.shape[1:]), np.float32)
    for rows in (model.read_buckets(buckets) for model in models):
        fraction = (rows.precision + _PRIOR_PRECISION) / (precision + _PRIOR_PRECISION)
        weights += rows.weights * fraction[:, None, None]
    table = BucketTable(models[0].table.n_buckets, BucketRows(buckets, weights, precision))
    total_weight = sum(model.total_weight for model in models)
    moments = np.sum([model.moments for model in models], axis=0)
    return NgramModel(table, models[0].bin_edges, total_weight, moments)


def _count_chunks(texts: dict[int, Column], data: FactorizedData) -> int:
    n_bytes = int(count_row_bytes(texts).sum() + data.codes.size)
    return min(len(data), -(-n_bytes // _CHUNK_BYTES))


def _hash_covariates(data: FactorizedData, bin_edges: list[np.ndarray]) -> sparse.csr_array:
    """Return hashed indicators of each row's ids and numeric bins."""
    keys = [uniques.keys[codes] for uniques, codes in zip(data.uniques, data.codes, strict=True)]
    for index, (edges, values) in enumerate(zip(bin_edges, data.numbers, strict=True)):
        bins = np.append(edges, np.inf).searchsorted(values)
        keys.append(mix_bits(bins.astype(np.uint64) + ~make_salts(index)))
    buckets = (np.stack(keys, axis=1) >> np.uint64(32)).astype(np.int32)
    buckets &= _N_COVARIATE_BUCKETS - 1
    row_offsets = np.arange(len(data) + 1, dtype=np.int32) * len(keys)
    entries = np.full(buckets.size, _COVARIATE_VALUE, np.float32), buckets.ravel(), row_offsets
    return sparse.csr_array(entries, shape=(len(data), _N_COVARIATE_BUCKETS))


def _update_model(
    model: NgramModel,
    term_slices: tuple[Terms, ...],
    covariates: sparse.csr_array,
    targets: np.ndarray,
    data: FactorizedData,
) -> NgramModel:
    terms = sparse.vstack([terms.matrix for terms in term_slices], format="csr")
    folds = assign_folds(np.concatenate([terms.keys for terms in term_slices]), data.groups)
    X = sparse.hstack([terms, covariates], format="csr")
    columns, buckets = _compact_columns(X)
    X = sparse.csr_array((X.data, columns, X.indptr), (len(data), len(buckets)))

    total_weight = model.total_weight + float(data.weights.sum())
    (_, weights, precision), moments = model.read_buckets(buckets), model.moments.copy()
    moments[0] += data.weights @ targets
    centered = (targets - moments[0] / max(total_weight, 1e-30)).astype(np.float32)
    row_weights = (folds[:, None] != np.arange(N_FOLDS)) * data.weights[:, None].astype(np.float32)
    weights = solve_ridge(X, centered, row_weights, weights, precision + _PRIOR_PRECISION)
    precision += row_weights.mean(axis=1) @ X.power(2)
    n_terms = buckets.searchsorted(N_BUCKETS)
    scores = score_terms(X[:, :n_terms], folds, weights[:n_terms])
    moments[1] += data.weights @ np.square(scores, dtype=float)
    model = model.with_pending(BucketRows(buckets, weights, precision))
    return replace(model, total_weight=total_weight, moments=moments)


def _compact_columns(X: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return each entry's index among the nonempty columns, and those columns in sorted order."""
    if X.nnz < X.shape[1]:
        indices, columns = pd.factorize(X.indices, sort=True)
        return indices.astype(np.int32), columns
    is_used = np.zeros(X.shape[1], bool)
    is_used[X.indices] = True
    return (is_used.cumsum(dtype=np.int32) - 1)[X.indices], np.flatnonzero(is_used)
