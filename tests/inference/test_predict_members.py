"""Each ensemble member's prediction."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
from scipy.special import logit
from tables import make_shop_table, make_small_dcn, make_small_regressor

from skctr import DCNClassifier
from skctr._inference.predictor import Predictor
from skctr.nn import DCN, FieldModel

PARAMS = {"n_estimators": 3, "max_epochs": 1, "early_stopping": False, "batch_size": 64}


def predict_with_members(model, X, indices):
    """Return the probabilities of a copy of the classifier that has only some of its members."""
    members = [model._model.members[index] for index in indices]
    return DCNClassifier()._set_model(replace(model._model, members=members), None).predict_proba(X)


def assert_mean_is_prediction(model, X, n_members):
    members, expected = model.predict_members(X), getattr(model, "predict_proba", model.predict)(X)
    assert members.shape == (n_members, *expected.shape)
    np.testing.assert_allclose(members.mean(0), expected, rtol=1e-9)
    assert members.std(0).min() > 0


@pytest.mark.parametrize(
    ("model", "make_target"),
    [
        (make_small_dcn(negatives_kept=0.05, class_weight="balanced", **PARAMS), lambda y: y),
        (make_small_dcn(negatives_kept=0.05, **PARAMS), lambda y: y + np.roll(y, 1)),
        (make_small_dcn(**PARAMS), lambda y: np.c_[y, np.roll(y, 1)]),
        (make_small_regressor(loss="poisson", **PARAMS), lambda y: 3.0 * y),
    ],
    ids=["binary", "multiclass", "multilabel", "regression"],
)
def test_mean_is_the_prediction_also_after_partial_fit(model, make_target):
    X, y = make_shop_table(300)
    y = make_target(y)
    assert_mean_is_prediction(model.fit(X[:200], y[:200]), X, 3)
    assert_mean_is_prediction(model.partial_fit(X[200:], y[200:]), X, 3)


def test_negatives_kept_preserves_logit_differences_between_members():
    X, y = make_shop_table(200)
    model = make_small_dcn(negatives_kept=0.05, **PARAMS).fit(X, y)
    expected = logit([predict_with_members(model, X, [index])[:, 1] for index in range(3)])
    logits = logit(model.predict_members(X)[..., 1])
    np.testing.assert_allclose(np.diff(logits, axis=0), np.diff(expected, axis=0), atol=1e-5)


def test_rows_get_the_members_of_their_temporal_route():
    X, y = make_shop_table(400)
    X["time"] = pd.date_range("2026-01-01", periods=len(X), freq="3h")
    model = make_small_dcn(**PARAMS).fit(X[:300], y[:300])
    assert model.n_estimators_ == 6
    expected = np.stack([predict_with_members(model, X, [index, 3 + index]) for index in range(3)])
    np.testing.assert_allclose(model.predict_members(X), expected, atol=1e-6)
    model._predictor = Predictor(replace(model._model, members=model._model.members[1:]))
    assert_mean_is_prediction(model, X, 3)  # with only two out-of-time members


def test_each_network_of_a_format_1_member_is_returned():
    path = Path(__file__).parents[1] / "saved" / "DCNClassifier-1.skops"
    saved = skops.io.load(path, trusted=[DCNClassifier])
    model = saved["model"]
    (member,) = model._model.members
    embedding = member.module.embedding  # as n_networks=2 did, two networks divide its dimensions
    networks = [DCN(embedding.n_fields, embedding.dim // 2) for _ in range(2)]
    member = replace(member, module=FieldModel(embedding, networks).eval())
    model._predictor = Predictor(replace(model._model, members=[member]))
    assert_mean_is_prediction(model, pd.DataFrame(saved["rows"]), 2)
