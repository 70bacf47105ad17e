"""Monotonic constraints."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from tables import (
    compute_holdout_loss,
    make_click_table,
    make_small_dcn,
    make_small_regressor,
    sample_labels,
)

from skctr.nn import Ramps

ONE_EPOCH = {"max_epochs": 1, "early_stopping": False}


def test_monotonic_spline_matches_naive_loop():
    torch.manual_seed(0)
    spline = Ramps({2: -1, 0: 1}, n_numbers=3, n_knots=8, width=5, n_outputs=2)
    for weight in spline.parameters():
        weight.data.normal_(std=0.03)
    numbers, context = torch.rand(4, 3) * 8 - 1, torch.randn(4, 5)
    masked, basis = spline.split(numbers)
    expected, gates = torch.zeros(4, 2), spline.gates(context).view(4, 2, 2, 4)
    for row, output, i, k in np.ndindex(4, 2, 2, 8):
        feature, sign = [(2, -1), (0, 1)][i]
        weight = 100 * spline.heights[output, i, k // 2, k % 2] - 2
        coefficient = 0.1 * (1 + (weight + gates[row, output, i, k // 2]).exp()).log()
        expected[row, output] += (
            sign * coefficient * ((numbers[row, feature] - k).clamp(0, 1) - 0.5)
        )
    torch.testing.assert_close(spline(basis, context), expected)
    assert (masked[:, [0, 2]] <= 0).all()
    assert masked[:, 1].equal(numbers[:, 1])


def assert_monotonic(model, X, constraints, rng):
    """Vary each constrained column past its range, in rows with unseen and missing values."""
    rows = pd.DataFrame({name: X[name].sample(40, random_state=rng).array for name in X})
    rows = rows.assign(ad=rows["ad"].mask(rng.random(40) < 0.3, "new")).mask(
        rng.random(rows.shape) < 0.1
    )
    for name, direction in constraints.items():
        grid = np.sort(
            [*X[name].dropna().sample(50, random_state=rng), *rng.normal(0, 50, 8), -np.inf, np.inf]
        )
        grid_rows = rows.loc[rows.index.repeat(60)].assign(**{name: np.tile(grid, 40)})
        predictions = getattr(model, "predict_proba", model.predict)(grid_rows).reshape(40, 60, -1)[
            ..., -1
        ]
        increments = direction * np.diff(predictions)
        assert increments.min() > -1e-6 * np.abs(predictions).max()
        assert increments.max() > 0


@pytest.mark.parametrize("seed", range(4))
def test_constraints_hold_after_fit_partial_fit_and_pickle(make_one_epoch_classifier, seed):
    rng, (X, y) = np.random.default_rng(seed), make_click_table(500, seed)
    X["shown"] = pd.date_range("2026", periods=500, freq="h")
    constraints = {name: rng.choice([-1, 1]) for name in ("age", "price", "position")}
    params = [{}, {"numeric_embedding": "raw"}, {"n_estimators": 2}, {"early_stopping": True}][seed]
    model = make_one_epoch_classifier(monotonic_cst=constraints, learning_rate=0.02, **params).fit(
        X[:400], y[:400]
    )
    assert_monotonic(model, X, constraints, rng)
    model = pickle.loads(pickle.dumps(model.partial_fit(X[400:], 1 - y[400:])))
    assert_monotonic(model, X, constraints, rng)


def test_constraints_hold_for_regression_and_multilabel_targets():
    rng, (X, y) = np.random.default_rng(0), make_click_table(400)
    params = {"monotonic_cst": (X.columns == "position").astype(int), **ONE_EPOCH}
    assert_monotonic(
        make_small_regressor(loss="poisson", **params).fit(X, y), X, {"position": 1}, rng
    )
    assert_monotonic(make_small_dcn(**params).fit(X, np.c_[y, 1 - y]), X, {"position": 1}, rng)


def test_constrained_column_learns_interactions(larger_batches):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"bid": rng.integers(100, size=5000), "slot": rng.choice(["a", "b"], 5000)})
    y = sample_labels(np.where(X["slot"] == "a", (X["bid"] - 50) / 12, 0), rng)
    constrained_loss, unconstrained_loss = (
        compute_holdout_loss(X, y, 3000, monotonic_cst=c, n_estimators="auto")
        for c in ({"bid": 1}, None)
    )
    assert constrained_loss < 1.01 * unconstrained_loss


def test_constrained_indicator_is_excluded_from_one_hot_group():
    X = pd.get_dummies(pd.Series(np.arange(90) % 3), dtype=int)
    model = make_small_dcn(monotonic_cst={0: 1}, **ONE_EPOCH).fit(X, X[1])
    assert model.fields_["views"].tolist() == ["rising curve", "id, rate"]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"monotonic_cst": {"ad": 1}}, "'ad', which is not numeric"),
        ({"monotonic_cst": {"shown": 1}}, "'shown', which is not numeric"),
        ({"monotonic_cst": {"age": 1}, "categorical_features": ["age"]}, "'age', which is not"),
        ({"monotonic_cst": {"age": 1}, "time_column": "age"}, "'age', which is the time_column"),
        ({"monotonic_cst": {"prize": 1}}, "'prize', which is not a column"),
        ({"monotonic_cst": {"price": 2}}, "'price' the value 2"),
        ({"monotonic_cst": [1, 0]}, "2 entries, but X has 11"),
    ],
)
def test_invalid_constraints_raise(params, message):
    X, y = make_click_table(100)
    with pytest.raises(ValueError, match=message):
        make_small_dcn(**params).fit(X.assign(shown=pd.date_range("2026", periods=100)), y)


def test_multiclass_target_or_changed_constraints_raise():
    X, y = make_click_table(100)
    with pytest.raises(ValueError, match="'price', but y has 3 classes"):
        make_small_dcn(monotonic_cst={"price": 1}).fit(X, np.arange(100) % 3)
    with pytest.raises(ValueError, match="changed for the column 'price'"):
        make_small_dcn().partial_fit(X, y).set_params(monotonic_cst={"price": 1}).partial_fit(X, y)
