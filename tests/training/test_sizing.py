"""The default size of the network, and the limit on the size of its input."""

import numpy as np
import pandas as pd
import pytest

from skctr import DCNClassifier, XDeepFMClassifier


def fit_network_sizes(n_rows=200, n_columns=2, n_classes=2, method="fit", **params):
    """Return the embedding dimension and the MLP's output width of a model of random ids."""
    X = pd.DataFrame(np.random.default_rng(0).integers(4, size=(n_rows, n_columns))).astype(str)
    model = DCNClassifier(max_epochs=1, early_stopping=False, batch_size=n_rows, **params)
    getattr(model, method)(X, np.arange(n_rows) % n_classes)
    head_width = model.net_.module_.networks[0].mlp_head.weight.shape[-1]
    return model.get_embeddings(0).shape[1], head_width


def test_default_sizes_adapt_to_rows_columns_and_classes(monkeypatch):
    monkeypatch.setattr("skctr._training.stages.sizing.MEDIUM_TABLE_ROWS", 400)
    monkeypatch.setattr("skctr._training.stages.sizing._LARGE_TABLE_ROWS", 800)
    dim, width = fit_network_sizes()

    (small_dim, small_width), (medium_dim, medium_width), (large_dim, large_width) = (
        fit_network_sizes(n_rows, n_columns=20) for n_rows in (399, 400, 800)
    )
    assert small_dim < medium_dim == large_dim == dim
    assert width == small_width < medium_width < large_width

    many_class_dim, many_class_width = fit_network_sizes(n_classes=40)
    assert dim < many_class_dim
    assert width < many_class_width


def test_first_partial_fit_sizes_the_network_for_more_rows():
    fit_sizes = fit_network_sizes(n_columns=20)
    assert np.greater(fit_network_sizes(n_columns=20, method="partial_fit"), fit_sizes).all()


def test_explicit_sizes_override_the_defaults():
    assert fit_network_sizes(n_classes=40, embedding_dim=3, hidden_layer_sizes=(5,)) == (3, 5)


def test_cin_field_limit_counts_columns_but_not_crosses(monkeypatch):
    monkeypatch.setattr("skctr._estimators.xdeepfm._MAX_CIN_FIELDS", 2)
    X = pd.DataFrame(np.random.default_rng(0).integers(6, size=(3000, 2))).astype(str)
    model, y = XDeepFMClassifier(max_epochs=1, n_estimators=1), X[0] == X[1]
    assert len(model.fit(X, y).combinations_) == 1
    with pytest.raises(ValueError, match="limit of 2"):
        model.fit(X.join(X[0].rename(2)), y)
