"""Early stopping on a scorer."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import torch
from sklearn.metrics import get_scorer, roc_auc_score
from tables import make_click_split, make_small_dcn, make_small_regressor, make_store_table

from skctr import metrics
from skctr._training.early_stopping import EarlyStopper
from skctr.inspection import HistoryDisplay

QUICK = {"batch_size": 256, "max_epochs": 5, "max_combinations": 0}


@pytest.fixture(scope="module")
def split():
    return make_click_split(1500, 600)


@pytest.mark.parametrize("scoring", ["neg_log_loss", "balanced_accuracy", "roc_auc", None])
def test_the_kept_weights_have_the_best_score(split, scoring):
    X, y, X_val, y_val = split
    y, y_val, weights = (
        np.where(y, "yes", "no"),
        np.where(y_val, "yes", "no"),
        1 + X_val["position"],
    )
    model = make_small_dcn(scoring=scoring, **QUICK)
    model.fit(X, y, X_val=X_val, y_val=y_val, sample_weight_val=weights)
    scorer = get_scorer(scoring or "accuracy")
    expected = scorer(model, X_val, y_val, sample_weight=weights)
    assert model.history_["val_score"].max() == pytest.approx(expected, rel=1e-5)


def test_a_custom_scorer_selects_the_weights_and_survives_saving_and_updates(split):
    X, y, X_val, y_val = split
    predictions = []

    def prefer_the_second_step(estimator, X, y):
        predictions.append(estimator.predict_proba(X))
        return -abs(len(predictions) - 2)

    model = make_small_dcn(scoring=prefer_the_second_step, **QUICK | {"max_epochs": 50})
    model.fit(X, y, X_val=X_val, y_val=y_val)
    assert model.history_["val_score"].tolist() == [-1, 0, -1, -2, -3]
    np.testing.assert_allclose(model.predict_proba(X_val), predictions[1], atol=1e-6)
    assert HistoryDisplay(model.history_).kept_epoch == 2
    model.set_params(scoring="group_auc").partial_fit(X_val, y_val)
    assert pickle.loads(pickle.dumps(model)).history_.equals(model.history_)


@pytest.mark.parametrize("entry_point", ["fit", "fit_dataset"])
def test_a_group_metric_reads_the_groups_of_the_validation_set(split, entry_point):
    X, y, X_val, y_val = split
    scorer = metrics.make_group_scorer(metrics.group_ndcg, k=2)
    model = make_small_dcn(scoring=scorer, **QUICK)
    if entry_point == "fit":
        model.fit(X, y, X_val=X_val, y_val=y_val, groups_val=X_val["user"])
    else:
        train, valid = (ds.dataset(pa.table(a.assign(y=b))) for a, b in [(X, y), (X_val, y_val)])
        model.fit_dataset(train, "y", groups="user", validation=valid)
    expected = metrics.group_ndcg(y_val, model.predict_proba(X_val), X_val["user"], k=2)
    assert model.history_["val_score"].max() == pytest.approx(expected)


def test_later_validation_groups_need_no_training_groups(split):
    X, y, X_val, y_val = split
    X, X_val = X.assign(day=np.arange(len(X)) // 50), X_val.assign(day=99)
    model = make_small_dcn(scoring="group_auc", time_column="day", **QUICK | {"max_epochs": 2})
    model.fit(X, y, X_val=X_val, y_val=y_val, groups_val=X_val["user"])
    scores = model.history_.groupby("member")["val_score"].max()
    expected = metrics.group_auc(y_val, model.predict_proba(X_val), X_val["user"])
    assert scores.tolist() == pytest.approx([expected, np.nan], nan_ok=True)


def test_held_out_groups_are_whole_and_aligned_with_their_labels(split):
    X, y = split[:2]
    expected = {tuple(sorted(y[X["user"] == user])) for user in X["user"].unique()}

    def check_groups(estimator, X, y, groups):
        return np.mean([tuple(sorted(y[groups == key])) in expected for key in set(groups)])

    model = make_small_dcn(scoring=check_groups, **QUICK).fit(X, y, groups=X["user"])
    assert (model.history_["val_score"] == 1).all()


def test_a_regressor_is_scored_in_the_unit_of_its_target_with_exact_zeros():
    X, effects, rng = make_store_table(900)
    y, groups = rng.poisson(np.exp(effects)), np.arange(300) // 5
    model = make_small_regressor(scoring="group_average_precision", **QUICK)
    model.fit(X[300:], y[300:], X_val=X[:300], y_val=y[:300], groups_val=groups)
    expected = metrics.group_average_precision(y[:300], model.predict(X[:300]), groups)
    assert model.history_["val_score"].max() == pytest.approx(expected)


def test_the_loss_breaks_ties_of_the_score():
    stopper, steps = EarlyStopper(2), [(0, 0.9), (0, 0.8), (0, 0.7), (1, 0.9), (1, 1), (0, 0.1)]
    for step, (score, loss) in enumerate(steps):
        assert not stopper.should_stop
        stopper.record(loss, [torch.tensor(step)], score=score)
    assert stopper.should_stop
    assert stopper.best_weights == [3]


@pytest.mark.parametrize(
    ("scoring", "message"),
    [
        ("auc", "scoring='auc' is not a metric"),
        (roc_auc_score, "make_scorer"),
        (metrics.group_auc, "make_scorer"),
        ("group_auc", "Pass groups_val"),
        (lambda estimator, X, y, sample_weight: np.nan, "is NaN"),
        (lambda estimator, X, y: 0, "no sample_weight parameter"),
    ],
)
def test_invalid_scoring_is_named(split, scoring, message):
    X, y = split[0][:200], split[1][:200]
    with pytest.raises(ValueError, match=message):
        make_small_dcn(scoring=scoring).fit(X, y, X_val=X, y_val=y, sample_weight_val=1 + y)
