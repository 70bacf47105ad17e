"""``timeout``, on a clock that advances by one second per training step."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from sklearn.exceptions import ConvergenceWarning
from tables import assert_same, compute_log_loss, make_click_split, make_small_dcn

from skctr._training.trainer import Trainer

QUICK = {"batch_size": 100, "max_combinations": 0}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock, train_step = SimpleNamespace(seconds=0, monotonic=None), Trainer.train_step

    def advance_and_train(*args, **kwargs):
        clock.seconds += 1
        return train_step(*args, **kwargs)

    clock.monotonic = lambda: clock.seconds
    monkeypatch.setattr(Trainer, "train_step", advance_and_train)
    for module in "deadline", "fit":
        monkeypatch.setattr(f"skctr._training.{module}.time", clock)
    return clock


@pytest.fixture(scope="module")
def split():
    return make_click_split(1000, 300)


@pytest.mark.parametrize(("timeout", "n_members"), [(15, 1), (39, 1), (41, 2), (61, 3)])
def test_a_member_starts_only_if_it_has_time_to_finish(split, clock, timeout, n_members):
    X, y, X_val, y_val = split
    model = make_small_dcn(timeout=timeout, n_estimators=3, max_epochs=2, **QUICK)
    assert model.fit(X, y, X_val=X_val, y_val=y_val).n_estimators_ == n_members
    assert clock.seconds == min(timeout, 20 * n_members)


def test_the_best_weights_so_far_are_kept(split):
    X, y, X_val, y_val = split
    model = make_small_dcn(timeout=77, n_iter_no_change=100, learning_rate=0.03, **QUICK)
    history = model.fit(X, y, X_val=X_val, y_val=y_val).history_
    assert history["epoch"].max() == 7.7 > history["epoch"][history["val_loss"].idxmin()]
    assert compute_log_loss(model, X_val, y_val) == pytest.approx(history["val_loss"].min())


def test_an_expired_timeout_leaves_one_member_per_temporal_route(split):
    X, y = split[:2]
    X = X.assign(time=pd.date_range("2026-01-01", periods=len(X), freq="h"))
    with pytest.warns(ConvergenceWarning, match="timeout=0.5"):
        model = make_small_dcn(timeout=0.5, n_estimators=3, **QUICK).fit(X, y)
    assert model.n_estimators_ == 2
    for rows in X, X.assign(time=pd.Timestamp("2027-01-01")):
        assert compute_log_loss(model, rows, y) < np.log(2)
    with pytest.warns(ConvergenceWarning):
        model.partial_fit(X, y)


def test_a_checkpoint_continues_after_a_timeout_as_if_uninterrupted(split, tmp_path):
    X, y, X_val, _ = split
    dataset, model = ds.dataset(pa.table(X.assign(y=y))), make_small_dcn(max_epochs=3, **QUICK)
    expected = model.fit_dataset(dataset, "y").predict_proba(X_val)
    model.set_params(timeout=12).fit_dataset(dataset, "y", checkpoint_dir=tmp_path)
    assert model.history_["epoch"].max() < 2
    model.set_params(timeout=1000).fit_dataset(dataset, "y", checkpoint_dir=tmp_path)
    assert_same(model.predict_proba(X_val), expected)
