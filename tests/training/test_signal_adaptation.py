"""The regularization and the stopping that depend on a table's noise and width."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from tables import make_small_dcn, make_small_regressor

from skctr import DCNRegressor
from skctr._training.early_stopping import EarlyStopper
from skctr._training.optimizer import RowWiseOptimizer
from skctr.nn import DCN, FieldEmbedding, FieldModel, Inputs

LR, BATCH_FRACTION = 0.01, 0.04


def make_optimizer(**params):
    """Return a module of three numeric fields and one id field, and its optimizer."""
    torch.manual_seed(0)
    module = FieldModel(FieldEmbedding(1, 1, 4, n_curves=3), [DCN(4, 4, hidden_layer_sizes=(4,))])
    settings = {"lr": LR, "embedding_lr": 0.2, "l2": 0, "batch_fraction": BATCH_FRACTION} | params
    counts = torch.tensor([99.0])
    return module, RowWiseOptimizer(module, counts, torch.ones(1), batch_size=8, seed=0, **settings)


def make_inputs(n_rows):
    return Inputs(torch.zeros(n_rows, 1, dtype=torch.int64), torch.rand(n_rows, 3) * 47)


def make_price_table(noise_std, n_rows=1500, seed=0):
    rng = np.random.default_rng(seed)
    items, sizes = rng.integers(20, size=n_rows), rng.normal(size=n_rows)
    y = np.sin(items) + sizes + rng.normal(0, noise_std, n_rows)
    return pd.DataFrame({"item": items.astype(str), "size": sizes}), y


def get_noise_level(model):
    return float(model.net_.optimizer_.noise_level)


@pytest.mark.parametrize(
    ("n_iter_no_change", "noise_level", "expected_steps"),
    [("auto", 1.0, 2), ("auto", 0.4, 5), ("auto", 0.0, 8), (3, 1.0, 3), (3, 0.1, 3)],
)
def test_auto_waits_longer_with_less_noise(n_iter_no_change, noise_level, expected_steps):
    stopper, n_steps = EarlyStopper(n_iter_no_change), 0
    stopper.record(0.1, [], noise_level=noise_level)
    while not stopper.should_stop:
        stopper.record(0.2, [])
        n_steps += 1
    assert n_steps == expected_steps


def test_noise_level_scales_the_embedding_noise():
    module, optimizer = make_optimizer(noise_level=0.2)
    embeddings = optimizer.gather_embeddings(make_inputs(5000), torch.ones(5000))
    noise = (embeddings - module.embedding.table).detach()
    assert noise.std() == pytest.approx(0.2 * 0.5 / 100**0.5, rel=0.03)


@pytest.mark.parametrize("noise_std", [0.4, 2.0])
def test_noise_level_is_the_relative_validation_error_and_persists_in_updates(noise_std):
    (X, y), (X_val, y_val) = (make_price_table(noise_std, seed=seed) for seed in (0, 1))
    model = make_small_regressor(max_epochs=4).fit(X, y, X_val=X_val, y_val=y_val)
    expected = np.linalg.norm(y_val - model.predict(X_val)) / np.linalg.norm(y_val - y.mean())
    assert get_noise_level(model) == pytest.approx(expected, rel=1e-3)
    updated = pickle.loads(pickle.dumps(model)).partial_fit(X_val[:100], y_val[:100])
    assert get_noise_level(updated) == get_noise_level(model)


def test_classifier_has_a_noise_level_of_one():
    X, y = make_price_table(noise_std=0.0)
    assert get_noise_level(make_small_dcn(max_epochs=2).fit(X, y > 0)) == 1


def test_group_lasso_soft_thresholds_each_field_after_the_adam_step():
    increments = []
    for group_lasso in 0.0, 6.0:
        module, optimizer = make_optimizer(group_lasso=group_lasso)
        optimizer.param_groups[0]["n_steps"] = 100  # after the warmup
        optimizer.relative_loss.fill_(0.5)
        weight, inputs = module.embedding.curves.increments, make_inputs(8)
        weight.data[0] = 0
        module(inputs, optimizer.gather_embeddings(inputs, torch.ones(8))).sum().backward()
        weight.grad[0] = 0
        weight.grad[0, 0, 0] = 1  # too sparse a step to pass the threshold
        optimizer.step()
        increments.append(weight.detach().numpy())
    threshold = 6.0 * 0.5**2 * LR * BATCH_FRACTION**0.5
    for unpenalized, actual in zip(*increments, strict=True):
        factor = max(0, 1 - threshold / np.sqrt(np.mean(unpenalized**2)))
        np.testing.assert_allclose(actual, factor * unpenalized, atol=1e-7)
    assert [field.any() for field in increments[1]] == [False, True, True]


def test_wide_table_shrinks_its_uninformative_columns(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 200))
    y = X[:, :3].sum(axis=1) + rng.normal(size=len(X))

    def fit_relative_norm():
        model = DCNRegressor(n_estimators=1, max_epochs=2, batch_size=128, random_state=0)
        increments = model.fit(X, y).net_.module_.embedding.curves.increments.detach()
        assert increments.shape[2] == 4
        norms = increments.flatten(1).norm(dim=1)
        return norms[3:].median() / norms[:3].min()

    penalized_norm = fit_relative_norm()
    monkeypatch.setattr("skctr._training.stages.sizing._GROUP_LASSO", 0.0)
    assert penalized_norm < fit_relative_norm() / 2
