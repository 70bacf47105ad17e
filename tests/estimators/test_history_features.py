"""Estimators on tables with histories."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from history_scenarios import format_ids, make_growing_histories, make_match_log
from request_scenarios import fit_model
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score
from tables import assert_same, compute_auc, compute_log_loss, make_small_dcn, make_small_regressor

from skctr import DCNClassifier
from skctr._features.encoder import HISTORY_TABLE, ID_TABLE
from skctr.inspection import contributions

pytestmark = pytest.mark.usefixtures("larger_batches")


def test_default_model_learns_that_the_candidate_is_in_the_history():
    X, y, _ = make_match_log(4000)
    model = DCNClassifier(random_state=0).fit(X, y)
    assert model.fields_["views"].tolist()[-1] == "id, history of item, rate"
    for first_item in 0, 1000:  # known items, and unseen ones
        X, y, logits = make_match_log(3000, seed=1, first_item=first_item)
        assert compute_auc(model, X, y) > roc_auc_score(y, logits) - 0.02


def test_streamed_model_learns_is_saved_and_is_explained(make_small_classifier, estimator):
    method = "fit_dataset" if estimator is DCNClassifier else "partial_fit"
    X, y, logits = make_match_log(8000)
    X, X_test = format_ids(X[:6000]), format_ids(X[6000:])
    model = make_small_classifier(max_epochs=3, batch_size=64, learning_rate=0.01)
    fit_model(model, SimpleNamespace(X=X, y=y[:6000]), method)
    assert compute_auc(model, X_test, y[6000:]) > roc_auc_score(y[6000:], logits[6000:]) - 0.02
    loaded, X_test = pickle.loads(pickle.dumps(model)), X_test[:100]
    assert_same(loaded.predict_proba(X_test), model.predict_proba(X_test))
    actual = contributions(loaded, X_test)
    np.testing.assert_allclose(actual.sum(axis=1), model.decision_function(X_test), atol=1e-4)
    assert actual.std().idxmax() == X.columns[model.feature_importances_.argmax()] == "history"


def test_later_histories_do_not_reveal_earlier_labels():
    X, y, logits = make_growing_histories(n_users=400, n_steps=20)
    model = make_small_dcn(learning_rate=0.01).fit(X[:6000], y[:6000])
    true_losses = [log_loss(y[rows], expit(logits[rows])) for rows in np.s_[:6000, 6000:]]
    assert model.history_["val_loss"].min() > true_losses[0] - 0.02
    assert compute_log_loss(model, X[6000:], y[6000:]) < true_losses[1] + 0.03


def test_regressor_learns_from_the_most_recent_entry():
    X, _, _ = make_match_log(3000, n_items=10)
    X, y = (
        format_ids(X),
        np.array([history[-1] % 2 if history else 0.5 for history in X["history"]]),
    )
    model = make_small_regressor(max_epochs=10, learning_rate=0.02).fit(X[:2500], y[:2500])
    assert model.score(X[2500:], y[2500:]) > 0.9


@pytest.mark.parametrize("validation_split", ["random", "last"])
def test_histories_share_embeddings_but_not_target_statistics(validation_split):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"item": rng.choice([*"abc"], 600), "x": rng.normal(size=600)})
    for name in "seen", "bought":
        X[name] = [rng.choice([*"bcd"], rng.integers(5)).tolist() for _ in X.index]
    X.loc[500:, "item"], y = "e", rng.integers(2, size=600)
    pairs = {"seen": "item", "bought": "item"}
    model = make_small_dcn(history_features=pairs, max_epochs=1, validation_split=validation_split)
    model.fit(X[:300], y[:300])
    embeddings = model.get_embeddings("item")
    assert sorted(embeddings.index) == [*"abcd"]
    pd.testing.assert_frame_equal(model.get_embeddings("seen"), embeddings, check_names=False)
    strings = model._model.vocabulary.strings.to_pylist()
    statistics = model._model.members[0].encoder.statistics
    for item in "abcd":
        counts = {
            ID_TABLE: X["item"] == item,
            HISTORY_TABLE: [item in cell for cell in X["seen"] + X["bought"]],
        }
        for table, row_counts in counts.items():
            expected = np.bincount(y[:300], row_counts[:300])
            np.testing.assert_allclose(statistics[table].array[strings.index(item), :2], expected)
    assert sorted(model.partial_fit(X[300:], y[300:]).get_embeddings("bought").index) == [*"abcde"]
