"""Reproducibility, thread safety and failure handling of ``fit``."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.exceptions import NotFittedError
from tables import assert_same, make_click_table, make_shop_table


def get_global_rng_state():
    return np.random.get_state()[1:3], torch.get_rng_state().numpy()  # noqa: NPY002


@pytest.mark.parametrize("seed", [0, None])
def test_fit_is_reproducible_if_seeded_and_has_no_side_effects(make_small_classifier, seed):
    X, y = make_shop_table(300)
    X = X.to_numpy()
    X.flags.writeable = y.flags.writeable = False
    expected_state = get_global_rng_state()
    model = make_small_classifier(max_epochs=2, random_state=seed)
    first, second = (model.fit(X, y).predict_proba(X) for _ in range(2))
    assert np.array_equal(first, second) == (seed is not None)
    np.testing.assert_equal(get_global_rng_state(), expected_state)


def test_predictions_are_invariant_to_concurrency_and_row_order(make_one_epoch_classifier):
    X, y = make_click_table(3000)
    with ThreadPoolExecutor(4) as pool:
        model, reference = pool.map(lambda _: make_one_epoch_classifier().fit(X, y), range(2))
        row_predictions = list(pool.map(lambda i: model.predict_proba(X[i : i + 1]), range(40)))
    expected = reference.predict_proba(X)
    assert_same(np.vstack(row_predictions), expected[:40])
    assert_same(model.predict_proba(X[::-1])[::-1], expected)
    assert_same(model.predict_proba(pd.concat([X] * 20))[-3000:], expected)


def test_failed_fit_leaves_the_estimator_unfitted(make_one_epoch_classifier):
    X, y = make_shop_table()
    model = make_one_epoch_classifier().fit(X, y)
    with pytest.raises(ValueError, match=r"NaN.*Lower learning_rate"):
        model.set_params(learning_rate=1e30).fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)
    fitted_names = [name for name in dir(model) if name.endswith("_") and not name.startswith("_")]
    assert not [name for name in fitted_names if hasattr(model, name)]
