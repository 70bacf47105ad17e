"""Dense vector fields."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from sklearn.pipeline import make_pipeline
from tables import assert_same, compute_auc, compute_holdout_loss, make_small_dcn, sample_labels

from skctr import make_column_encoder

pytestmark = pytest.mark.any_network


def make_vector_data(n_rows=600, width=6):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(n_rows, width)).astype("float32")
    return pd.DataFrame({"v": list(vectors)}), sample_labels(
        1.5 * vectors[:, 0] - vectors[:, 1], rng
    )


def test_unscaled_vector_matches_loss_of_separate_columns():
    X, y = make_vector_data(4000)
    separate_columns_loss = compute_holdout_loss(pd.DataFrame(X["v"].tolist()), y, 2500)
    X["v"] = [vector * np.geomspace(1e-6, 1e6, 6) + 1e3 for vector in X["v"]]
    X.at[0, "v"] = np.full(6, 1e30)
    assert compute_holdout_loss(X, y, 2500) < 1.02 * separate_columns_loss


def test_vector_representations_are_equivalent(make_one_epoch_classifier):
    X, y = make_vector_data()
    model = make_one_epoch_classifier().fit(X, y)
    assert model.fields_.iloc[0].tolist() == ["v", "list", "vector of 6", 0]
    expected = model.predict_proba(X)
    cells = X["v"]
    fixed_size_lists = pa.FixedSizeListArray.from_arrays(np.concatenate(cells), 6)
    mixed_type_cells = [
        (cell, cell.astype(float), tuple(cell.tolist()))[i % 3] for i, cell in enumerate(cells)
    ]
    for X_variant in [
        pa.table({"v": fixed_size_lists}),
        X.assign(v=cells.map(list)),
        X.assign(v=mixed_type_cells),
    ]:
        assert_same(
            make_one_epoch_classifier().fit(X_variant, y).predict_proba(X_variant), expected
        )
    for encoder in (make_column_encoder(["v"], []), make_column_encoder([], ["v"])):
        assert_same(
            make_pipeline(encoder, make_one_epoch_classifier()).fit(X, y).predict_proba(X), expected
        )
    assert_same(pickle.loads(pickle.dumps(model)).predict_proba(X), expected)
    X_with_missing = pd.DataFrame({"v": [None, [], np.nan, [np.nan, np.inf] * 3, *cells]})
    probabilities = model.predict_proba(X_with_missing)
    assert_same(probabilities[4:], expected)
    assert_same(probabilities[:3, 1], model.predict_proba(pd.DataFrame({"v": [None]}))[0, 1])
    assert np.isfinite(probabilities).all()


def test_partial_fit_and_fit_dataset_learn_from_vectors():
    X, y = make_vector_data(4000)
    incremental_model = make_small_dcn().partial_fit(X[:1], y[:1], classes=[0, 1])
    incremental_model.partial_fit(X[1:3000], y[1:3000])
    dataset_model = make_small_dcn(max_epochs=2).fit_dataset(
        ds.dataset(pa.table(X.assign(y=y)[:3000])), "y"
    )
    for model in (incremental_model, dataset_model):
        assert compute_auc(model, X[3000:], y[3000:]) > 0.82


def test_ragged_stringified_and_oversized_vectors_raise(make_one_epoch_classifier):
    X, y = make_vector_data()
    model = make_one_epoch_classifier().fit(X, y)
    X_ragged = X.copy()
    X_ragged.at[7, "v"] = np.ones(5, "float32")
    for fit_or_predict in (model.predict, lambda X: make_one_epoch_classifier().fit(X, y)):
        with pytest.raises(ValueError, match=r"'v'.*vectors of 6.*row 7"):
            fit_or_predict(X_ragged)
        with pytest.raises(ValueError, match=r"'v'.*row 0.*Parquet"):
            fit_or_predict(X.map(str))
    with pytest.raises(ValueError, match="4,097 numbers"):
        make_one_epoch_classifier().fit(*make_vector_data(20, 4097))


def test_id_lists_are_not_read_as_vectors(make_one_epoch_classifier):
    X = pd.DataFrame({"a": [[1, 2], [3, 4]] * 20, "b": [[1.0], [2.0, 3.0]] * 20})
    X["c"] = [[0.5, 1.5], [2.5]] * 20
    model = make_one_epoch_classifier(categorical_features=["c"]).fit(X, np.arange(40) % 2)
    assert (model.fields_["views"] == "id, rate").all()
