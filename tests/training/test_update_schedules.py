"""``partial_fit`` with replayed rows, an unrepresentative first call, and text columns."""

import copy
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from skorch.callbacks import Callback
from tables import make_note_table, make_small_dcn, make_small_regressor, sample_labels
from update_scenarios import make_scenario, score_scenario

FROZEN = {"learning_rate": 1e-12, "embedding_learning_rate": 1e-12}


def make_range_table(low, high, n_rows, rng):
    X = pd.DataFrame({"x": rng.uniform(low, high, n_rows)})
    return X, sample_labels(2 * X["x"].to_numpy(), rng)


def get_knots(model):
    return model._model.members[0].encoder.transforms[0].knots


@pytest.mark.parametrize("seed", [0, 7, 10])
def test_random_schedule_is_near_the_reference(seed):
    score = score_scenario(make_scenario(seed, n_rows=2400, n_calls=4))
    assert score.regret < 0.2
    assert score.n_excess_ids == score.n_missing_ids == 0


@pytest.mark.parametrize(
    "params", [{}, {"min_frequency": 5}, {"numeric_embedding": "raw"}, {"monotonic_cst": {"x": 1}}]
)
def test_new_knots_keep_the_old_range_and_learn_the_new(params):
    rng = np.random.default_rng(0)
    model = make_small_dcn(**params).partial_fit(*make_range_table(-0.5, 0.5, 1000, rng))
    X, y = make_range_table(-3, 3, 3000, rng)
    grid = pd.DataFrame({"x": np.linspace(-0.45, 0.45, 20)})
    converted = copy.deepcopy(model).set_params(**FROZEN).partial_fit(X, y)
    np.testing.assert_allclose(converted.predict_proba(grid), model.predict_proba(grid), atol=0.01)
    x = np.array([-2, -0.6, 0.6, 2])
    probabilities = model.partial_fit(X, y).predict_proba(pd.DataFrame({"x": x}))[:, 1]
    np.testing.assert_allclose(probabilities, expit(2 * x), atol=0.12)


@pytest.mark.parametrize("min_frequency", [1, 5])
def test_knots_follow_a_range_that_grows_in_small_calls(min_frequency):
    rng = np.random.default_rng(0)
    model = make_small_dcn(min_frequency=min_frequency)
    X = pd.DataFrame({"x": -np.sort(rng.random(100))})
    y = rng.integers(2, size=100)
    model.partial_fit(X[:60], y[:60])
    for start in range(60, 100, 2):
        model.partial_fit(X[start : start + 2], y[start : start + 2])
    assert get_knots(model)[0] < X["x"].quantile(0.05)
    assert np.isin(get_knots(model), X["x"]).any() == (min_frequency == 1)


def test_rows_from_the_same_distribution_keep_the_knots():
    rng = np.random.default_rng(0)
    model = make_small_dcn().partial_fit(*make_range_table(0, 1, 500, rng))
    knots = get_knots(model)
    assert get_knots(model.partial_fit(*make_range_table(0, 1, 500, rng))) is knots


@pytest.mark.parametrize(
    ("loss", "first_scale"),
    [("squared_error", 1e-3), ("absolute_error", 0), ("poisson", 0), ("poisson", 1e-6)],
)
def test_target_scale_follows_later_rows(loss, first_scale):
    rng = np.random.default_rng(0)
    shops = rng.integers(10, size=3300)
    X, y = (
        pd.DataFrame({"shop": [f"s{shop}" for shop in shops]}),
        rng.poisson(20 + 40 * (shops % 2)),
    )
    model = make_small_regressor(loss=loss).partial_fit(X[:300], y[:300] * first_scale)
    for start in range(300, 3300, 1000):
        model.partial_fit(X[start : start + 1000], y[start : start + 1000])
    np.testing.assert_allclose(model.predict(pd.DataFrame({"shop": ["s0", "s1"]})), [20, 60], 0.25)


@pytest.mark.parametrize("loss", ["squared_error", "gamma", "log_loss"])
def test_target_conversion_keeps_predictions_and_replay_detection(loss):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": np.resize(rng.random(300), 375)})
    y = (1 + X["x"].to_numpy()) * np.repeat([0.05, 0.2], [300, 75])
    model = make_small_regressor(loss=loss).partial_fit(X[:300], y[:300])
    expected, old_encoder = model.predict(X), model._model.objective.label_encoder
    model.set_params(**FROZEN).partial_fit(X[300:], y[300:])
    assert model._model.objective.label_encoder.knots is not old_encoder.knots
    np.testing.assert_allclose(model.predict(X), expected, rtol=1e-3)
    n_rows = model._model.incremental_state.n_rows
    assert model.partial_fit(X[:300], y[:300])._model.incremental_state.n_rows < n_rows + 15


def test_one_outlier_does_not_rescale_the_target():
    rng = np.random.default_rng(0)
    X, y = pd.DataFrame({"x": rng.random(600)}), rng.normal(size=600)
    model, y[500] = make_small_regressor().partial_fit(X[:500], y[:500]), 1e9
    model.partial_fit(X[500:550], y[500:550]).partial_fit(X[550:], y[550:])
    assert model._model.objective.label_encoder.scale < 2


@pytest.mark.parametrize("variant", ["ordered", "shuffled", "relabeled", "replicated"])
def test_overlapping_windows_store_no_unique_value(variant):
    (X, y), rng, model = (
        make_note_table(500),
        np.random.default_rng(0),
        make_small_dcn(min_frequency=3),
    )
    for start in range(0, 200, 50):
        rows = np.arange(start, start + 300).repeat(2 if variant == "replicated" else 1)
        rows = rng.permutation(rows) if variant == "shuffled" else rows
        labels = rng.permutation(y) if variant == "relabeled" else y
        model = pickle.loads(saved := pickle.dumps(model.partial_fit(X.iloc[rows], labels[rows])))
    assert b"secret" not in saved
    assert b"@example" not in saved


def test_new_rows_count_fully_beside_and_after_a_retry():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"ad": np.repeat(["old", "beside", "after"], [500, 20, 5]), "x": rng.random(525)}
    )
    y, model = rng.integers(2, size=525), make_small_dcn()
    for rows in slice(500), slice(520), slice(500), slice(520, 525):
        model.partial_fit(X[rows], y[rows])
    counts = model._model.members[0].encoder.count_ids()
    np.testing.assert_allclose(counts[counts > 0], [500, 20, 5])


def test_one_id_column_counts_toward_min_frequency():
    rng, model = np.random.default_rng(0), make_small_dcn(min_frequency=5)
    X = pd.DataFrame({"ad": [f"ad{ad}" for ad in rng.integers(200, size=1000)]})
    for start in range(0, 1000, 200):
        model.partial_fit(X[start : start + 200], rng.integers(2, size=200))
    counts = X["ad"].value_counts()
    assert set(model.get_embeddings("ad").index) == set(counts.index[counts >= 5])


class FailingCallback(Callback):
    def on_train_end(self, net, **kwargs):
        raise MemoryError


def test_text_update_allocates_for_its_rows_and_is_atomic():
    X, _ = make_note_table(330)
    X, y = X[["note"]], np.arange(330) % 12
    model = make_small_dcn().partial_fit(X[:300], y[:300]).partial_fit(X[300:310], y[300:310])
    tracemalloc.start()
    model.partial_fit(X[310:320], y[310:320])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2e6
    checksum = model.__getstate__()["fitted"]["checksum"]
    with pytest.raises(MemoryError):
        model.set_params(callbacks=[FailingCallback()]).partial_fit(X[320:], y[320:])
    assert model.__getstate__()["fitted"]["checksum"] == checksum
