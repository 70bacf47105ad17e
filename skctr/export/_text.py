"""Subgraphs that extract the terms of text fields and score them with the hashed n-gram models."""

from typing import NamedTuple

import numpy as np
from onnxscript import OpBuilder, ir

from skctr._data.fields.base import Field
from skctr._data.fields.text import N_BUCKETS
from skctr._features.ngram_model import MAX_SCORE, N_FOLDS, NgramModel
from skctr._inference.model import Model
from skctr.export._inputs import get_characters_input_name
from skctr.export._operators import add_constant, get_length, get_previous, map_keys, sum_segments
from skctr.export._tokenizer import Tokens, mix_bits, shift_right, tokenize


class _Terms(NamedTuple):
    """The hashed terms of one text field."""

    # Binary (n, N_BUCKETS) matrices, each as its flat indices ``row * N_BUCKETS + bucket``.
    matrices: list[ir.Value]
    row_hashes: ir.Value  # (n,), equal for rows with the same tokens
    statistics: list[ir.Value]  # (n,) each: the label-independent features


def compute_text_features(
    op: OpBuilder, model: Model, inputs: dict[str, ir.Value]
) -> dict[Field, ir.Value]:
    """Return each text field's ``(n, n_dense)`` features: n-gram scores, then statistics."""
    schema = model.schema
    column_tokens = {
        field.column_index: tokenize(op, inputs[get_characters_input_name(field)])
        for field in schema.text_fields
        if not field.is_derived
    }
    features: dict[Field, ir.Value] = {}
    for field, ngram_model in zip(schema.text_fields, model.ngram_models, strict=True):
        n_rows = get_length(op, inputs[str(field.name)])
        tokens = [column_tokens[column] for column in field.source_columns]
        if field.is_derived:
            terms = _extract_pair_terms(op, tokens[0], tokens[1], n_rows)
        else:
            terms = _extract_text_terms(op, tokens[0], n_rows)
        scores = _compute_scores(op, ngram_model, terms, n_rows)
        statistics = [op.Unsqueeze(statistic, [1]) for statistic in terms.statistics]
        features[field] = op.Concat(scores, *statistics, axis=1)
    return features


def _extract_text_terms(op: OpBuilder, tokens: Tokens, n_rows: ir.Value) -> _Terms:
    """Extract unigrams, stems and bigrams, as ``FreeTextField.extract_terms`` does."""
    row_indices, hashes, stem_hashes = tokens
    is_same_row = op.Equal(row_indices, get_previous(op, row_indices))
    previous_hashes = op.Where(is_same_row, get_previous(op, hashes), 0)
    bigram_hashes = mix_bits(op, op.Add(op.Mul(hashes, 3), previous_hashes))
    matrix = _build_term_matrix(op, row_indices, hashes, op.BitwiseNot(stem_hashes), bigram_hashes)
    log_lengths = op.Log(op.Add(_count_per_row(op, row_indices, n_rows), 1.0))
    return _Terms([matrix], _hash_rows(op, tokens, n_rows), [op.Sub(log_lengths, 2.0)])


def _extract_pair_terms(op: OpBuilder, left: Tokens, right: Tokens, n_rows: ir.Value) -> _Terms:
    """Extract common, left-only and right-only stems, as ``TextPairField.extract_terms`` does."""
    statistics = []
    for left_hashes, right_hashes in [
        (left.hashes, right.hashes),
        (left.stem_hashes, right.stem_hashes),
    ]:
        left_terms = _build_term_matrix(op, left.row_indices, left_hashes)
        right_terms = _build_term_matrix(op, right.row_indices, right_hashes)
        union, first_indices, _, counts = op.Unique(
            op.Concat(left_terms, right_terms, axis=0), _outputs=4
        )
        is_common = op.Greater(counts, 1)
        common_terms = op.Compress(union, is_common)
        n_common = _count_per_row(op, op.Div(common_terms, N_BUCKETS), n_rows)
        for terms in (left_terms, right_terms):
            n_terms = _count_per_row(op, op.Div(terms, N_BUCKETS), n_rows)
            overlap_fraction = op.Div(n_common, op.Max(n_terms, 1.0))
            statistics.append(op.Sub(op.Mul(overlap_fraction, 4.0), 2.0))

    # Only the last iteration's terms, the stems, are scored.
    is_left = op.Less(first_indices, get_length(op, left_terms))
    left_only_terms = op.Compress(union, op.Xor(is_left, is_common))
    right_only_terms = op.Compress(union, op.Not(is_left))
    row_hashes = op.Add(mix_bits(op, _hash_rows(op, left, n_rows)), _hash_rows(op, right, n_rows))
    return _Terms([common_terms, left_only_terms, right_only_terms], row_hashes, statistics)


def _compute_scores(
    op: OpBuilder, ngram_model: NgramModel, terms: _Terms, n_rows: ir.Value
) -> ir.Value:
    """Return clipped ``(n, n_scores)`` scores, each from the weights of its row's fold.

    Every matrix is L2-normalized per row, and matrix ``i`` has its buckets offset by ``i``.
    """
    seen_buckets = np.flatnonzero(ngram_model.table.row_indices[:N_BUCKETS])
    scaled_weights = ngram_model.table.read(seen_buckets).weights / ngram_model.scales
    n_seen, _, n_scores = scaled_weights.shape
    # The last row is all zeros, and stands for every other bucket.
    weights = add_constant(op, np.pad(scaled_weights.astype(np.float32), ((0, 1), (0, 0), (0, 0))))
    row_folds = op.Mod(shift_right(op, mix_bits(op, terms.row_hashes), 32), N_FOLDS)
    all_buckets = [
        op.Mod(op.Add(flat_indices, bucket_offset), N_BUCKETS)
        for bucket_offset, flat_indices in enumerate(terms.matrices)
    ]
    # One lookup serves all matrices, since each LabelEncoder node holds its own copy of the keys.
    all_weight_rows = map_keys(
        op, op.Concat(*all_buckets, axis=0), seen_buckets, np.arange(n_seen), n_seen
    )
    scores, start = [], add_constant(op, np.zeros(1, np.int64))
    for flat_indices in terms.matrices:
        row_indices = op.Div(flat_indices, N_BUCKETS)
        stop = op.Add(start, op.Shape(flat_indices))
        weight_rows, start = op.Unsqueeze(op.Slice(all_weight_rows, start, stop), [1]), stop
        folds = op.Unsqueeze(op.Gather(row_folds, row_indices), [1])
        term_weights = op.GatherND(weights, op.Concat(weight_rows, folds, axis=1))
        sums = sum_segments(op, term_weights, row_indices, n_rows, n_scores)
        norms = op.Sqrt(op.Max(_count_per_row(op, row_indices, n_rows), 1.0))
        scores.append(op.Div(sums, op.Unsqueeze(norms, [1])))
    return op.Clip(op.Sum(*scores), -MAX_SCORE, MAX_SCORE)


def _build_term_matrix(op: OpBuilder, row_indices: ir.Value, *term_hashes: ir.Value) -> ir.Value:
    """Return the sorted, unique flat indices ``row * N_BUCKETS + bucket`` of ``term_hashes``."""
    row_starts = op.Mul(row_indices, N_BUCKETS)
    flat_indices = [
        op.Add(row_starts, op.Mod(shift_right(op, hashes, 32), N_BUCKETS)) for hashes in term_hashes
    ]
    return op.Unique(op.Concat(*flat_indices, axis=0))


def _hash_rows(op: OpBuilder, tokens: Tokens, n_rows: ir.Value) -> ir.Value:
    """Return the ``(n,)`` sums of each row's token hashes."""
    return sum_segments(op, tokens.hashes, tokens.row_indices, n_rows)


def _count_per_row(op: OpBuilder, row_indices: ir.Value, n_rows: ir.Value) -> ir.Value:
    """Return ``np.bincount(row_indices, minlength=n_rows)`` as float32."""
    ones = op.Expand(1, op.Shape(row_indices))
    return op.Cast(sum_segments(op, ones, row_indices, n_rows), to=ir.DataType.FLOAT)
