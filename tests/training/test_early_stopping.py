"""Early stopping."""

import numpy as np
import pytest
import torch
from tables import compute_auc, compute_log_loss, make_click_split, make_small_dcn

from skctr._training.early_stopping import EarlyStopper


@pytest.mark.any_network
def test_fit_restores_the_weights_with_the_lowest_validation_loss(make_small_classifier):
    X, y, X_val, y_val = make_click_split(2000, 1000)
    models = [make_small_classifier(max_epochs=max_epochs) for max_epochs in (1, 4, 500)]
    models = [model.fit(X, y, X_val=X_val, y_val=y_val) for model in models]
    losses = [compute_log_loss(model, X_val, y_val) for model in models]
    history = models[-1].history_
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] == pytest.approx(history["val_loss"].min(), rel=1e-6)
    assert history.columns.tolist() == ["epoch", "loss", "auc", "val_loss", "val_auc"]
    assert 0 < history["epoch"].iloc[0] < 1
    assert history["epoch"].iloc[-1] < 50
    expected_auc = history["val_auc"][history["val_loss"].idxmin()]
    assert compute_auc(models[-1], X_val, y_val) == pytest.approx(expected_auc)


def test_negligible_improvement_updates_best_weights_but_not_the_counter():
    stopper, counter_values = EarlyStopper(n_iter_no_change=3), []
    for step, loss in enumerate([0.5, 0.6, 0.4, 0.39999, 0.45, 0.41]):
        assert not stopper.should_stop
        stopper.record(loss, [torch.tensor(step)])
        counter_values.append(stopper.n_steps_without_improvement)
    assert counter_values == [0, 1, 0, 1, 2, 3]
    assert stopper.should_stop
    assert stopper.best_weights == [3]


@pytest.mark.parametrize(("constant_loss", "expected_steps"), [(100.0, 4), (1.02, 6)])
def test_tolerance_scales_with_the_improvement_over_a_constant(constant_loss, expected_steps):
    stopper, n_steps = EarlyStopper(n_iter_no_change=2, relative_tolerance=0.01), 0
    losses = [1.1, 1.0, 0.996, 0.992, 0.9919, 0.9918, 0.5]
    while not stopper.should_stop:
        stopper.record(losses[n_steps], [], constant_loss)
        n_steps += 1
    assert n_steps == expected_steps


@pytest.mark.parametrize("n_iter_no_change", [1, 3, 6])
def test_n_iter_no_change_counts_validation_steps_after_the_best(n_iter_no_change):
    X, y, _, _ = make_click_split(1500, 1)
    # With inverted labels, the validation loss increases after the first validation step.
    model = make_small_dcn(n_iter_no_change=n_iter_no_change).fit(X, y, X_val=X, y_val=1 - y)
    losses = model.history_["val_loss"].to_numpy()
    assert len(losses) - 1 - np.argmin(losses) == n_iter_no_change


def test_step_penalty_keeps_the_weights_from_before_the_slow_improvement():
    stopper = EarlyStopper(3, step_penalty=0.01)  # about 0.0008 per step
    losses = [0.41, 0.4, 0.398, 0.3975, 0.397, 0.3965]
    is_best = [stopper.record(loss, [torch.tensor(loss)], constant_loss=0.5) for loss in losses]
    assert is_best == [True, True, True, False, False, False]
    assert stopper.should_stop
    assert stopper.best_weights[0].item() == pytest.approx(0.398)
