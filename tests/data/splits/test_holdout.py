"""Selection of validation rows."""

import numpy as np
import pytest
from tables import make_shop_table

from skctr._data.splits.holdout import (
    Holdout,
    is_small_sample,
    make_latest_holdout,
    make_random_holdouts,
    make_time_blocks,
)


def test_validation_split_last_holds_out_final_rows(make_small_classifier):
    X, y = make_shop_table(3000)
    y[-300:] = 1 - y[-300:]
    last_auc, random_auc = (
        make_small_classifier(validation_split=split, max_epochs=1)
        .fit(X, y)
        .history_["val_auc"]
        .iloc[-1]
        for split in ("last", "random")
    )
    assert last_auc < 0.4 < 0.6 < random_auc


@pytest.mark.parametrize(
    ("n_samples", "n_events", "expected"),
    [(1999, 900, True), (2000, 150, False), (10**6, 149, True)],
)
def test_small_sample_thresholds(n_samples, n_events, expected):
    assert is_small_sample(n_samples, n_events) == expected


def test_random_holdouts_are_disjoint():
    assert make_random_holdouts(0.1, n_members=2) == [Holdout(0.1), Holdout(0.1, fold_offset=0.1)]


def test_latest_holdout_keeps_equal_times_together():
    assert make_latest_holdout(0.1, np.arange(500.0)[::-1]) == Holdout(after_time=449)
    assert make_latest_holdout(0.1, np.arange(4.0).repeat(100)) == Holdout(after_time=2)
    assert make_latest_holdout(0.1, np.zeros(9)) == Holdout(after_time=0)


def test_time_blocks_are_days_with_fallback_to_quantiles():
    times = np.arange(30 * 24) * 3600.0  # hourly, for 30 days
    assert make_time_blocks(times, in_seconds=True).tolist() == times[::24].tolist()
    assert len(make_time_blocks(times[:200], in_seconds=True)) == 100
    assert len(make_time_blocks(times, in_seconds=False)) == 100
    assert make_time_blocks(times[:19].repeat(9), in_seconds=True) is None


def test_ensemble_members_share_one_vocabulary(make_small_classifier):
    X, y = make_shop_table(300, n_shops=200)
    model = make_small_classifier(max_epochs=1, n_estimators="auto").fit(X, y)
    vocabulary_ids = {id(member.encoder.vocabulary) for member in model._model.members}
    assert vocabulary_ids == {id(model._model.vocabulary)}
    embeddings = model.get_embeddings("shop")
    assert embeddings.shape == (X["shop"].nunique(), 5 * 8)
    assert embeddings.notna().all(axis=None)
