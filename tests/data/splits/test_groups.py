"""Group-aware splitting."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.pipeline import make_pipeline
from tables import DENSE, SPARSE, assert_same, factorize_table, make_click_table, make_small_dcn

from skctr import make_column_encoder
from skctr._data.splits.folds import Splitter
from skctr._data.splits.groups import read_groups
from skctr._data.splits.holdout import Holdout


@pytest.mark.parametrize(
    "holdout", [Holdout(0.2), Holdout(after_time=1800)], ids=["random", "last"]
)
def test_weighted_rows_of_a_group_are_in_one_fold(holdout):
    X, y = make_click_table(2000)
    rng = np.random.default_rng(0)
    groups = (np.arange(2000) + rng.integers(50, size=2000)) // 20
    schema, data = factorize_table(X[["device"]], y, rng.integers(1, 50, 2000))
    data = replace(data, groups=read_groups(groups, 2000))
    split = Splitter(data, data.y, schema, rng).split(data, data.y, holdout, rng)
    assert pd.Series(split.folds).groupby(groups).nunique().max() == 1
    assert 0.1 < len(split.validation_indices) / 2000 < 0.25


def test_groups_support_metadata_routing_and_are_dtype_invariant():
    X, y = make_click_table(2500)
    groups = np.arange(2500) // 5
    encoder = make_column_encoder(DENSE, SPARSE)
    model = make_small_dcn(max_epochs=1).fit(encoder.fit_transform(X), y, groups=groups.astype(str))
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(encoder, make_small_dcn(max_epochs=1).set_fit_request(groups=True))
        pipeline.fit(X, y, groups=pd.Series(groups, dtype=float))
    assert_same(pipeline.predict_proba(X), model.predict_proba(encoder.transform(X)))
    model.partial_fit(encoder.transform(X[:9]), y[:9], groups=[1] * 9)


@pytest.mark.parametrize(
    ("groups", "message"),
    [([1, 2], "groups has shape"), ([1, None] * 300, "missing in row 1")],
    ids=["wrong_length", "missing_value"],
)
def test_invalid_groups_raise(groups, message):
    with pytest.raises(ValueError, match=message):
        make_small_dcn().fit(*make_click_table(), groups=groups)


def test_single_group_disables_validation():
    model = make_small_dcn(max_epochs=1).fit(*make_click_table(), groups=[1] * 600)
    assert model.history_["val_loss"].isna().all()
