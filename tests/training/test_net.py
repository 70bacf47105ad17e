"""The skorch net: its training loop, and the methods that users can call on ``net_``."""

import pickle
import re

import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from skorch.callbacks import Callback, EarlyStopping
from tables import (
    assert_probabilities,
    assert_same,
    make_click_table,
    make_shop_table,
    make_small_dcn,
)

from skctr import DCNClassifier


def test_batch_norm_accepts_single_row_batches(make_one_epoch_classifier, estimator):
    X, y = make_click_table(33)
    params = {"n_experts": 2} if estimator is DCNClassifier else {}
    for batch_size in (1, 32):
        model = make_one_epoch_classifier(batch_size=batch_size, batch_norm=True, **params)
        assert_probabilities(model.fit(X, y).predict_proba(X[:1]))


class RaiseKeyboardInterrupt(Callback):
    def on_batch_end(self, net, **kwargs):
        raise KeyboardInterrupt


def test_keyboard_interrupt_propagates_through_a_grid_search(make_one_epoch_classifier):
    model = make_one_epoch_classifier(callbacks=[RaiseKeyboardInterrupt(), EarlyStopping()])
    with pytest.raises(KeyboardInterrupt):
        GridSearchCV(model, {"dropout": [0, 0.1]}).fit(*make_shop_table())


@pytest.mark.any_network
def test_progress_is_printed_only_if_verbose(make_one_epoch_classifier, capsys):
    make_one_epoch_classifier().fit(*make_shop_table())
    assert capsys.readouterr() == ("", "")
    make_one_epoch_classifier(verbose=1).fit(*make_shop_table())
    assert re.search(r"epoch 1 .*5/5.*loss 0\.\d+", capsys.readouterr().err)
    make_small_dcn(verbose=1, n_iter_no_change=2).fit(*make_shop_table(3000))
    assert re.search(r"epoch \d+ .*val_loss 0\.\d+, no gain 2/2", capsys.readouterr().err)


@pytest.fixture(params=["fitted", "unpickled"])
def model(request):
    model = make_small_dcn(max_epochs=2, early_stopping=False).fit(*make_shop_table())
    return model if request.param == "fitted" else pickle.loads(pickle.dumps(model))


def test_unsupported_net_method_raises_and_names_the_estimator_method(model):
    (X, y), net = make_shop_table(), model.net_
    expected = model.predict_proba(X)
    for call, estimator_method in [
        (lambda: net.fit(X, y), "fit"),
        (lambda: net.partial_fit(X, y), "partial_fit"),
        (lambda: net.fit_loop(X, y), "partial_fit"),
        (lambda: net.predict(X), "predict"),
        (lambda: net.predict_proba(X), "predict_proba"),
        (lambda: net.forward(X), "predict_proba"),
        (lambda: net.score(X, y), "score"),
        (lambda: net.infer(X), "decision_function"),
        (lambda: net.set_params(lr=0.1), "set_params"),
        (lambda: net.set_params(module__dim=3), "set_params"),
    ]:
        with pytest.raises(TypeError, match=f"Call the estimator's own .*{estimator_method}"):
            call()
    assert_same(model.predict_proba(X), expected)


def test_save_params_and_load_params_round_trip(model, tmp_path):
    X, net = make_shop_table()[0], model.net_
    paths = {f"f_{name}": tmp_path / name for name in ("params", "optimizer", "history")}
    expected = model.predict_proba(X)
    net.save_params(**paths)
    net.module_.embedding.table.data.zero_()
    assert np.abs(model.predict_proba(X) - expected).max() > 1e-3
    net.load_params(**paths)
    assert_same(model.predict_proba(X), expected)
    assert torch.equal(pickle.loads(pickle.dumps(net)).module_.bias, net.module_.bias)
    assert net.get_params()["lr"] == model.learning_rate
