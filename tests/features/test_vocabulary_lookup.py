"""Lookup of ids in the vocabulary during prediction."""

import numpy as np
import pandas as pd
import pytest
from tables import assert_same, make_shop_table, sample_labels


@pytest.mark.parametrize(("start", "dtype"), [(2**24, "float32"), (2**60, "float64")])
@pytest.mark.parametrize("fit_dtype", [int, str])
def test_ids_rounded_by_float_dtype_raise(make_one_epoch_classifier, start, dtype, fit_dtype):
    X, y = make_shop_table()
    X["shop"] += start
    model = make_one_epoch_classifier().fit(X.astype({"shop": fit_dtype}), y)
    with pytest.raises(ValueError, match=r"'shop'.*lost digits"):
        model.predict(X.astype({"shop": dtype}))


def test_dtype_change_that_reformats_most_ids_raises(make_one_epoch_classifier):
    X, y = make_shop_table()
    model = make_one_epoch_classifier().fit(X.assign(shop=X["shop"].map("{:04}".format)), y)
    with pytest.raises(ValueError, match=r"type of column 'shop' changed.*'00"):
        model.predict(X)


@pytest.mark.any_network
def test_unseen_ids_get_prediction_of_rare_ids(make_small_classifier):
    rng = np.random.default_rng(0)
    is_rare = rng.random(8000) < 0.3
    X = pd.DataFrame(
        {"a": np.where(is_rare, rng.integers(10**6, size=8000), rng.integers(20, size=8000))}
    )
    X = X.astype(str).assign(b="other")
    model = make_small_classifier().fit(X, sample_labels(np.where(is_rare, 0, -2), rng))
    probabilities = model.predict_proba(
        pd.DataFrame({"a": ["new", "-1", "-2", "other"], "b": "other"})
    )[:, 1]
    assert_same(probabilities, probabilities[0])
    assert probabilities[0] == pytest.approx(0.5, abs=0.06)


def test_non_integer_value_maps_to_nearest_integer_id(make_one_epoch_classifier):
    X, y = make_shop_table()
    model = make_one_epoch_classifier().fit(X, y)
    probabilities = model.predict_proba(pd.DataFrame({"shop": [7, 7.000001, 6.999999], "x": 0.0}))
    np.testing.assert_allclose(probabilities[:, 1], probabilities[0, 1], atol=1e-4)
