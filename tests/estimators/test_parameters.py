"""Validation of the parameters, and the effect of each on the model."""

import pickle

import numpy as np
import pytest
from sklearn import clone
from skorch import callbacks
from tables import assert_same, make_click_table, make_shop_table, make_small_dcn

from skctr import DCNClassifier, XDeepFMClassifier


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"dropout": 1.5}, "dropout"),
        ({"hidden_layer_sizes": (8, 0)}, "hidden_layer_sizes"),
        ({"hidden_layer_sizes": map(int, ["8", "4"])}, "hidden_layer_sizes"),
        ({"hidden_layer_sizes": {8, 4}}, "hidden_layer_sizes"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"max_epochs": "many"}, "max_epochs.*'auto' or an integer from 1, not 'many'"),
        ({"time_column": "dya"}, "dya"),
        ({"device": "gpu"}, "gpu"),
        ({"categorical_features": ["shpo"]}, "shpo"),
        ({"callbacks": ["early"]}, "early"),
        ({"dropuot": 0.1}, "dropuot"),
        ({"callbacks__stop__patiense": 1}, "callbacks__stop__patiense"),
    ],
)
def test_invalid_parameter_raises_with_its_name(make_one_epoch_classifier, params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_one_epoch_classifier().set_params(**params).fit(*make_shop_table())


SHARED_CHANGES = {
    "categorical_features": ["position"], "time_column": "past_clicks", "text_features": ["ad"],
    "monotonic_cst": {"price": 1},
    "min_frequency": 3, "max_categories": 5,
    "rate_features": False, "max_combinations": 0, "embedding_dim": 4, "numeric_embedding": "raw",
    "hidden_layer_sizes": (), "dropout": 0.5, "batch_norm": True, "n_estimators": 3,
    "learning_rate": 0.01, "embedding_learning_rate": 0.02, "embedding_l2": 0, "batch_size": 100,
    "max_epochs": 2, "validation_fraction": 0.3, "validation_split": "last",
    "early_stopping": False, "class_weight": {1: 2}, "negatives_kept": 0.5, "random_state": 1,
}  # fmt: skip


NETWORK_CHANGES = {
    DCNClassifier: {
        "n_cross_layers": 0,
        "cross_type": "vector",
        "cross_rank": 3,
        "n_experts": 2,
        "structure": "stacked",
    },
    XDeepFMClassifier: {
        "cin_layer_sizes": (5, 3, 3),
        "cin_activation": "relu",
        "cin_split_half": True,
    },
}


def test_every_modeling_parameter_changes_predictions(make_one_epoch_classifier, estimator):
    reference = make_one_epoch_classifier(early_stopping=True, batch_size=256)
    changes = {**SHARED_CHANGES, **NETWORK_CHANGES[estimator]}
    assert set(reference.get_params()) - set(changes) == {
        "n_iter_no_change",
        *("scoring", "timeout"),  # they have their own tests
        "out_of_time_only",  # it needs a time column, and has its own test
        "history_features",  # it needs a list column, and has its own tests
        "device",
        "compile",
        "callbacks",
        "verbose",
    }
    # A feature cross is found only in the larger table.
    for n_rows, names in (600, changes.keys() - {"max_combinations"}), (4000, ["max_combinations"]):
        X, y = make_click_table(n_rows)
        expected = reference.fit(X, y).predict_proba(X[:100])
        for name in names:
            model = clone(reference).set_params(**{name: changes[name]}).fit(X, y)
            assert np.abs(model.predict_proba(X[:100]) - expected).max() > 1e-5, name


def test_partial_fit_applies_or_rejects_every_changed_parameter():
    X, y = make_click_table(300)
    model = make_small_dcn(batch_size=32).partial_fit(X[:200], y[:200])
    saved = pickle.dumps(model)
    expected = model.partial_fit(X[200:], y[200:]).predict_proba(X)
    ignored = {"max_epochs", "early_stopping", "validation_fraction", "validation_split"}
    for name, value in (SHARED_CHANGES | NETWORK_CHANGES[DCNClassifier]).items():
        if name in ignored:  # an update is one epoch without validation
            continue
        model = pickle.loads(pickle.dumps(pickle.loads(saved).set_params(**{name: value})))
        try:
            is_noticed = (model.partial_fit(X[200:], y[200:]).predict_proba(X) != expected).any()
        except ValueError as error:
            is_noticed = str(error).startswith(f"{name} has changed")
        assert is_noticed, name


def test_explicit_full_rank_applies_to_experts():
    model = make_small_dcn(cross_rank=None, n_experts=2).partial_fit(*make_shop_table(50))
    network = model.net_.module_.networks[0]
    assert network.cross[0].mix.shape == (2, network.width, network.width)


class GradientRecorder(callbacks.Callback):
    def on_grad_computed(self, net, named_parameters, **kwargs):
        has_gradient = {n: w.grad is not None and bool(w.grad.any()) for n, w in named_parameters}
        net.history.record_batch("has_gradient", has_gradient)


def test_every_weight_receives_gradient(make_one_epoch_classifier, estimator):
    for change in NETWORK_CHANGES[estimator].items():
        model = make_one_epoch_classifier(
            callbacks=[GradientRecorder()], n_estimators=2, **dict([change])
        )
        net = model.fit(*make_click_table(200)).net_
        expected = {name: True for name, _ in net.module_.named_parameters()}
        assert net.history[0, "batches", :, "has_gradient"] == [expected] * 2


def test_vector_cross_layers_ignore_matrix_options():
    X, y = make_shop_table()
    params = {"cross_type": "vector", "max_epochs": 1, "random_state": 0}
    reference, with_options = (
        DCNClassifier(**params),
        DCNClassifier(**params, cross_rank=2, n_experts=3),
    )
    assert_same(reference.fit(X, y).predict_proba(X), with_options.fit(X, y).predict_proba(X))
