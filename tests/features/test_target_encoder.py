"""Target encodings under each statistics lookup, compared with naive loops."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from tables import factorize_table

from skctr._data.splits.folds import VALIDATION_FOLD, Split
from skctr._data.table import Table
from skctr._features.aggregator import Aggregator
from skctr._features.encoder import FeatureEncoder
from skctr._features.fold_statistics import (
    FoldStatistics,
    make_full_lookup,
    make_out_of_fold_lookup,
    subtract_row_statistics,
)
from skctr._features.key_index import KeyIndex
from skctr._features.quantile_transform import CONSTANT_TRANSFORM
from skctr._features.target_encoder import PRIOR_WEIGHT, TargetEncoder, compute_log_odds
from skctr._features.vocabulary import Vocabulary, VocabularyLimits
from skctr._features.vocabulary_lookup import VocabularyLookup
from skctr._objectives.label_statistics import ClassStatistics

N_ROWS, N_FOLDS = 300, 4


def test_log_odds_ratio_uses_smoothed_rate():
    rate = (3 + PRIOR_WEIGHT * 0.2) / (10 + PRIOR_WEIGHT)
    expected = np.log(rate / (1 - rate) / (0.2 / 0.8))
    np.testing.assert_allclose(compute_log_odds(3, 10, 0.2), expected)


def aggregate_split(schema, target_encoder, split, statistics):
    """Return an encoder with the training rows' statistics, and the statistics by fold."""
    limits = VocabularyLimits([1, 1], 100)
    aggregator = Aggregator(schema, target_encoder, limits, N_FOLDS)
    aggregator.add(split, statistics)
    vocabulary, _ = Vocabulary.make_empty(2).with_frequent_ids(aggregator.ids, limits)
    cross_keys = {cross: aggregate.keys for cross, aggregate in aggregator.crosses.items()}
    cross_index = KeyIndex(target_encoder.cross_salts).with_keys(cross_keys)
    tables = [
        FoldStatistics.collect(index, aggregates, np.empty((0, 3)), aggregator.shape)
        for index, aggregates in ((vocabulary, aggregator.ids), (cross_index, aggregator.crosses))
    ]
    encoder = FeatureEncoder(
        schema,
        vocabulary,
        [CONSTANT_TRANSFORM],
        uses_raw_numbers=False,
        functional_dependencies=[],
        target_encoder=target_encoder,
        cross_index=cross_index,
        statistics=[],
    )
    return encoder.with_statistics([table.totals for table in tables]), tables


def iterate_encodings(X, y, crosses, rng):
    """For each lookup, yield a row index, its encodings, and a naive encoder of a row mask."""
    schema, data = factorize_table(X, y)
    data, rows = replace(data, weights=rng.integers(1, 4, N_ROWS) * 1.0), np.arange(N_ROWS)
    folds = rng.choice([VALIDATION_FOLD, *range(N_FOLDS)], N_ROWS).astype(np.int8)
    statistics = ClassStatistics(3).compute(y)
    target_encoder = TargetEncoder(np.arange(3), np.full(3, 1 / 3), n_measures=0, crosses=crosses)
    encoder, tables = aggregate_split(schema, target_encoder, Split(data, folds, rows), statistics)
    final_encoder = encoder.with_statistics([table.totals + table.validation for table in tables])
    indexed = VocabularyLookup(schema, encoder.vocabulary, []).index_rows(Table(X))
    by_row = target_encoder.sum_by_group(data, statistics, rows, N_ROWS)
    leave_one_out = subtract_row_statistics(make_full_lookup(tables), by_row)
    out_of_fold, is_training = make_out_of_fold_lookup(tables, folds), folds != VALIDATION_FOLD

    def encode_naively(is_visible, has_key):
        mask = is_visible & np.asarray(has_key)
        sums = np.bincount(y[mask], data.weights[mask], 3)
        return target_encoder.compute_positions(sums.astype(np.float32))

    for encoded, mask_visible_rows in (
        (final_encoder.encode(indexed), lambda row: True),
        (encoder.encode(indexed), lambda row: is_training),
        (
            encoder.encode_training_rows(data, rows, encoder.to_position_lookup(leave_one_out)),
            lambda row: rows != row,
        ),
        (
            encoder.encode_training_rows(data, rows, encoder.to_position_lookup(out_of_fold)),
            lambda row: is_training & (folds != folds[row]),
        ),
    ):
        for row in range(0, N_ROWS, 7):
            yield (
                row,
                encoded.target_encodings[row],
                partial(encode_naively, mask_visible_rows(row)),
            )


def test_id_and_cross_encodings_use_only_visible_rows():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.choice([*"abcdef"], N_ROWS), "b": rng.choice([*"uvw"], N_ROWS)})
    X, y = X.assign(x=rng.random(N_ROWS)), rng.integers(3, size=N_ROWS)
    for row, actual, encode_naively in iterate_encodings(X, y, [(0, 1)], rng):
        for field, columns in enumerate([["a"], ["b"], ["a", "b"]]):
            has_key = (X[columns] == X.loc[row, columns]).all(axis=1)
            assert actual[field].tolist() == encode_naively(has_key).tolist()


def test_list_encoding_is_mean_of_element_encodings():
    rng = np.random.default_rng(0)
    lists = [rng.choice(list("abcdefgh"), rng.integers(5)).tolist() for _ in range(N_ROWS)]
    X = pd.DataFrame({"a": "a", "tags": lists, "x": rng.random(N_ROWS)})
    y = rng.integers(3, size=N_ROWS)
    for row, actual, encode_naively in iterate_encodings(X, y, [], rng):
        encodings = [encode_naively([tag in tags for tags in lists]) for tag in lists[row]]
        expected = (
            np.mean(encodings, axis=0) if encodings else encode_naively(np.ones(N_ROWS, bool))
        )
        np.testing.assert_allclose(actual[1], expected, atol=0.501)
