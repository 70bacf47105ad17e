"""Duplicate detection and fold assignment."""

import numpy as np
import pandas as pd
import pytest
from tables import factorize_table, make_click_table

from skctr._data.splits.folds import VALIDATION_FOLD, Splitter
from skctr._data.splits.holdout import Holdout
from skctr._data.splits.row_hasher import RowHasher

DEFAULT_HOLDOUT = Holdout(0.1)


def make_split(X, y, weights=1, holdout=DEFAULT_HOLDOUT):
    schema, data = factorize_table(X, y, weights)
    rng = np.random.default_rng(0)
    return Splitter(data, data.y, schema, rng).split(data, data.y, holdout, rng)


def test_row_hash_ignores_only_row_ids_and_timestamps():
    X = pd.DataFrame({"a": list("uuuv") * 50, "tags": [["p"], ["p"], ["q"], ["p"]] * 50})
    X = X.assign(row=X.index.astype(str), time=pd.date_range("2026", periods=200, freq="s"))
    schema, data = factorize_table(X, np.zeros(200, int))
    keys = RowHasher.without_row_ids(data, schema)(data)
    assert pd.factorize(keys)[0].tolist() == [0, 0, 1, 2] * 50


def test_folds_are_stratified_by_label():
    X, y = make_click_table(3000)
    folds = make_split(X, y).folds
    for label in (0, 1):
        fold_sizes = np.bincount(folds[y == label] - VALIDATION_FOLD)
        expected = np.append(0.1, np.full(30, 0.03)) * (y == label).sum()
        np.testing.assert_allclose(fold_sizes, expected, atol=4)


def test_fold_offsets_partition_rows_into_validation_sets():
    X, y = make_click_table(500)
    splits = [make_split(X, y, holdout=Holdout(0.2, fold_offset=k / 5)) for k in range(5)]
    validation_indices = np.concatenate([split.validation_indices for split in splits])
    assert sorted(validation_indices) == list(range(500))


def test_after_time_uses_row_index_without_time_column():
    split = make_split(*make_click_table(500), holdout=Holdout(after_time=449))
    assert split.validation_indices.tolist() == list(range(450, 500))


def test_replicas_share_a_fold_and_a_unit_weight():
    X, y = make_click_table(1000)
    rows = np.arange(1000).repeat(np.random.default_rng(0).integers(1, 5, 1000))
    split = make_split(X.iloc[rows], y.iloc[rows])
    assert pd.Series(split.folds).groupby(rows).nunique().max() == 1
    np.testing.assert_allclose(np.bincount(rows, split.data.weights), 1, rtol=0.1)


def test_independent_duplicates_are_distributed_across_folds():
    ids = np.arange(300).repeat(6)
    y = np.random.default_rng(0).integers(2, size=1800)
    split = make_split(pd.DataFrame({"id": ids.astype(str)}), y)
    assert pd.Series(split.folds).groupby(ids).nunique().mean() > 4


def test_replicas_within_independent_sets_share_a_fold():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(4, size=(2000, 2))).astype(str)
    rows = np.arange(2000).repeat(3)
    split = make_split(X.iloc[rows], rng.integers(2, size=2000)[rows])
    assert len(split.data) == len(rows)
    assert pd.Series(split.folds).groupby(rows).nunique().max() == 1
    assert len(np.unique(split.folds)) == 31


def test_aggregated_row_is_fragmented_and_its_row_id_masked():
    X = pd.DataFrame({"ad": np.arange(30).repeat(2).astype(str), "row": np.arange(60).astype(str)})
    weights = np.random.default_rng(0).integers(300, 900, 60)
    split = make_split(X, np.arange(60) % 2, weights)
    np.testing.assert_allclose(np.bincount(split.data.row_indices, split.data.weights), weights)
    validation_fraction = split.data.weights[split.validation_indices].sum() / weights.sum()
    assert validation_fraction == pytest.approx(0.1, abs=0.01)
    assert not split.data.codes[1].any()
