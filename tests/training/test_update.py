"""Incremental training with ``partial_fit``."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from skorch.callbacks import Callback
from tables import (
    assert_same,
    compute_log_loss,
    make_click_split,
    make_click_table,
    make_shop_table,
    make_small_dcn,
    sample_labels,
)


@pytest.fixture(scope="module")
def fitted():
    """A model, 4000 further rows to update it with, and a test set."""
    X, y, X_test, y_test = make_click_split(10_000, 10_000)
    return make_small_dcn().fit(X[:6000], y[:6000]), X[6000:], y[6000:].to_numpy(), X_test, y_test


def get_id_counts(model):
    return model._model.members[0].encoder.count_ids()


def compute_checksum(model):
    return model.__getstate__()["fitted"]["checksum"]


def test_partial_fit_outperforms_a_static_model_on_new_ids(make_small_classifier, larger_batches):
    rng = np.random.default_rng(0)
    effects = rng.normal(0, 1.5, 1000)

    def sample_day(day):
        ads = rng.integers(40 * day, 40 * day + 200, 2000)
        X = pd.DataFrame({"ad": ads.astype(str), "x": rng.random(2000)})
        return X, sample_labels(effects[ads], rng)

    static_model = make_small_classifier().fit(*sample_day(0))
    model = pickle.loads(pickle.dumps(static_model))
    for day in range(1, 4):
        model.partial_fit(*sample_day(day))
    X, y = sample_day(4)
    assert compute_log_loss(model, X, y) < 0.95 * compute_log_loss(static_model, X, y)
    assert len(model.get_embeddings("ad")) > len(static_model.get_embeddings("ad")) + 100
    assert model.history_["epoch"].is_monotonic_increasing


def test_partial_fit_is_invariant_to_pickling_and_failed_calls(make_one_epoch_classifier):
    X, y = make_click_table(900)
    model = make_one_epoch_classifier(max_categories=40, n_estimators=2)
    model.partial_fit(X[:30], y[:30] * 0, classes=[0, 1])
    unpickled = pickle.loads(pickle.dumps(model))
    expected = model.partial_fit(X[30:], y[30:]).predict_proba(X)
    assert_same(unpickled.partial_fit(X[30:], y[30:]).predict_proba(X), expected)
    assert model.fields_["n_categories"].max() == 40
    for params, labels, message in [
        ({}, y + 5, "not among the classes"),
        ({"learning_rate": 1e30}, y, "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.set_params(**params).partial_fit(X.assign(device="new"), labels)
        assert_same(model.predict_proba(X), expected)


@pytest.mark.parametrize(("n_rows", "chunk_size"), [(4000, 50), (100, 1)])
def test_partial_fit_loss_is_invariant_to_chunk_size(fitted, n_rows, chunk_size):
    model, X, y, X_test, y_test = fitted
    unchunked = copy.deepcopy(model).partial_fit(X[:n_rows], y[:n_rows])
    chunked = copy.deepcopy(model)
    for start in range(0, n_rows, chunk_size):
        chunked.partial_fit(X[start : start + chunk_size], y[start : start + chunk_size])
    expected_loss = compute_log_loss(unchunked, X_test, y_test)
    assert compute_log_loss(chunked, X_test, y_test) == pytest.approx(expected_loss, rel=0.005)
    expected = unchunked.predict_proba(X_test)
    chunking_error = np.abs(chunked.predict_proba(X_test) - expected).mean()
    update_size = np.abs(model.predict_proba(X_test) - expected).mean()
    assert chunking_error < update_size / 2


def test_small_all_negative_update_barely_increases_the_loss(fitted):
    model, X, y, X_test, y_test = fitted
    negative_indices = np.flatnonzero(y == 0)[:100]
    updated = copy.deepcopy(model).partial_fit(X.iloc[negative_indices], y[negative_indices])
    initial_loss = compute_log_loss(model, X_test, y_test)
    assert compute_log_loss(updated, X_test, y_test) < 1.005 * initial_loss


def test_update_with_tiny_weights_barely_changes_predictions(fitted):
    model, X, y, X_test, _ = fitted
    updated = copy.deepcopy(model).partial_fit(X, 1 - y, sample_weight=np.full(len(y), 1e-6))
    assert np.abs(updated.predict_proba(X_test) - model.predict_proba(X_test)).mean() < 2e-3


def test_update_without_rows_or_with_zero_weights_is_a_no_op(fitted):
    model, X, y, _, _ = fitted
    updated = copy.deepcopy(model).partial_fit(X[:0], y[:0]).partial_fit(X, y, sample_weight=0 * y)
    assert pickle.dumps(updated) == pickle.dumps(copy.deepcopy(model))


class RaiseAtTrainEnd(Callback):
    def on_train_end(self, net, **kwargs):
        raise MemoryError


@pytest.mark.parametrize(
    ("params", "error_type"),
    [({"learning_rate": 1e30}, ValueError), ({"callbacks": [RaiseAtTrainEnd()]}, MemoryError)],
)
def test_failed_update_leaves_the_model_checksum_unchanged(fitted, params, error_type):
    model, X, y, _, _ = fitted
    model = copy.deepcopy(model).partial_fit(X[:50], y[:50])
    expected_checksum = compute_checksum(model)
    with pytest.raises(error_type):
        model.set_params(**params).partial_fit(X[:9].assign(ad="new"), y[:9])
    assert compute_checksum(model) == expected_checksum


def test_subset_update_preserves_shallow_copies_and_equals_a_full_update(fitted):
    model, X, y, X_test, _ = fitted
    model = copy.deepcopy(model).partial_fit(X[:50].assign(ad="new"), y[:50])
    shallow_copy, expected = copy.copy(model), model.predict_proba(X_test)
    X, y = X[50:400].assign(site="new"), y[50:400]
    model.partial_fit(X, y)
    assert_same(shallow_copy.predict_proba(X_test), expected)
    # With a callback, an update copies the whole model instead of a subset.
    reference = shallow_copy.set_params(callbacks=[Callback()]).partial_fit(X, y)
    for name in ("ad", "site"):
        pd.testing.assert_frame_equal(model.get_embeddings(name), reference.get_embeddings(name))
    assert_same(model.predict_proba(X_test), reference.predict_proba(X_test))


def test_min_frequency_counts_persist_across_calls_and_pickling(larger_batches):
    (X, y), model = make_click_table(1500), make_small_dcn(min_frequency=5)
    for start in range(0, 1500, 100):
        model.partial_fit(X[start : start + 100], y[start : start + 100])
        model = pickle.loads(pickle.dumps(model))
    counts = X["user"].value_counts()
    assert set(model.get_embeddings("user").index) == set(counts.index[counts >= 5])


@pytest.mark.parametrize("first_method", ["fit", "partial_fit"])
def test_replayed_rows_are_not_recounted_and_leak_no_labels(first_method, larger_batches):
    X, y, X_test, y_test = make_click_split(5000)
    model, rng = getattr(make_small_dcn(), first_method)(X, y), np.random.default_rng(0)
    initial_loss, initial_counts = compute_log_loss(model, X_test, y_test), get_id_counts(model)
    for _ in range(4):
        for indices in np.split(rng.permutation(5000), 10):
            model.partial_fit(X.iloc[indices], y.iloc[indices])
    assert compute_log_loss(model, X_test, y_test) < 1.01 * initial_loss
    np.testing.assert_allclose(get_id_counts(model), initial_counts, rtol=0.02)


def test_independent_rows_with_duplicate_features_are_counted():
    rng, model = np.random.default_rng(0), make_small_dcn()
    for _ in range(5):
        ids = rng.integers(30, size=500)
        model.partial_fit(pd.DataFrame({"ad": ids.astype(str)}), sample_labels(np.sin(ids), rng))
    assert get_id_counts(model).sum() == pytest.approx(2500, rel=0.05)


def test_initially_empty_or_constant_column_is_learned_or_raises():
    X, y = make_shop_table(6000)
    X, model = X.astype({"shop": str}), make_small_dcn()
    model.partial_fit(X[:500].assign(shop=None, x=0.5, price=np.nan), y[:500])
    model.partial_fit(X[500:].assign(price=np.nan), y[500:])
    probabilities = model.predict_proba(X.assign(price=np.nan))[:, 1]
    assert probabilities[X["x"] > 1].mean() > probabilities[X["x"] < -1].mean() + 0.1
    assert pd.Series(probabilities).groupby(X["shop"]).mean().std() > 0.15
    with pytest.raises(ValueError, match="'price' was empty during the first fit"):
        model.partial_fit(X.assign(price=X["x"]), y)


def test_unweighted_update_is_invariant_to_the_weight_scale_of_the_first_call():
    X, y = make_click_table(900)
    models = [make_small_dcn().partial_fit(X[:600], y[:600], sample_weight=w) for w in (1, 1 / 600)]
    assert_same(*(model.partial_fit(X[600:], y[600:]).predict_proba(X) for model in models))
