"""Column encoders in a pipeline before the estimators."""

import pickle
from pathlib import Path

import category_encoders as ce
import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.compose import make_column_transformer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler, TargetEncoder
from tables import (
    DENSE,
    SPARSE,
    assert_same,
    compute_auc,
    compute_constant_loss,
    compute_log_loss,
    make_click_split,
)

from skctr import make_column_encoder
from skctr.preprocessing import KeepColumns

pytestmark = pytest.mark.any_network


def make_transformer(encoder):
    return make_column_transformer((StandardScaler(), DENSE), (encoder, SPARSE))


def test_ordinal_and_one_hot_encoding_match_raw_input_auc(make_small_classifier):
    X, y, X_test, y_test = make_click_split(10_000)
    raw_auc = compute_auc(make_small_classifier(n_estimators="auto").fit(X, y), X_test, y_test)
    order = np.argsort(y, kind="stable")
    for encoder in [
        make_transformer(ce.OrdinalEncoder()),
        make_transformer(
            OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
        ).set_output(transform="pandas"),
        make_transformer(OneHotEncoder(handle_unknown="ignore")),
    ]:
        model = make_pipeline(encoder, make_small_classifier(n_estimators="auto")).fit(
            X.iloc[order], y.iloc[order]
        )
        assert len(model[-1].fields_) == 10
        assert compute_auc(model, X_test, y_test) > raw_auc - 0.005


def test_dense_and_sparse_one_hot_encoding_give_the_same_model(make_one_epoch_classifier):
    X, y, X_test, _ = make_click_split(2000, 200)
    predictions = []
    for is_sparse in (True, False):
        encoder = make_transformer(OneHotEncoder(handle_unknown="ignore", sparse_output=is_sparse))
        model = make_pipeline(encoder, make_one_epoch_classifier()).fit(X, y)
        assert len(model[-1].fields_) == 10
        predictions.append(model.predict_proba(X_test))
    assert_same(*predictions)


@pytest.mark.parametrize("name", ["ordinal", "count", "target", "hashing"])
def test_named_encoders_outperform_base_rate(make_one_epoch_classifier, name):
    X, y, X_test, y_test = make_click_split(3000, 2000)
    X, X_test = (frame.assign(ad=frame["ad"].str[1:].astype(int)) for frame in (X, X_test))
    encoder = make_column_encoder(DENSE, SPARSE, sparse_encoder=name)
    model = make_pipeline(encoder, make_one_epoch_classifier(max_epochs=3)).fit(X, y)
    assert compute_log_loss(model, X_test, y_test) < compute_constant_loss(y, y_test)
    assert_same(model.predict_proba(X_test.astype({"ad": str})), model.predict_proba(X_test))


def test_target_encoder_does_not_leak_labels():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"id": rng.integers(700, size=2000)}, index=[0] * 2000)
    y = rng.choice(["no", "yes"], 2000)
    encoder = make_column_encoder([], ["id"], sparse_encoder="target")
    assert roc_auc_score(y, encoder.fit_transform(X, y)["id"]) == pytest.approx(0.5, abs=0.05)
    assert roc_auc_score(y, encoder.transform(X)["id"]) > 0.75


@pytest.mark.parametrize("row_count", [3, 24])
@pytest.mark.parametrize(
    ("labels", "targets"),
    [
        ([False, True], {"id": [0, 1]}),
        (["yes", "no"], {"id": [1, 0]}),
        (["b", "a", "c"], {"id_a": [0, 1, 0], "id_b": [1, 0, 0], "id_c": [0, 0, 1]}),
        ([5, 0, 2], {"id_0": [0, 1, 0], "id_2": [0, 0, 1], "id_5": [1, 0, 0]}),
        ([0.5, -3.25, 1], {"id": [0.5, -3.25, 1]}),
        ([[0, 1], [1, 1]], {"id_0": [0, 1], "id_1": [1, 1]}),
    ],
    ids=["boolean", "string", "string classes", "integer classes", "continuous", "multilabel"],
)
def test_target_encoder_returns_weighted_smoothed_means(labels, targets, row_count):
    label_indices = np.arange(row_count) % 2
    label_indices[-1] = len(labels) - 1
    y, targets = np.array(labels)[label_indices], pd.DataFrame(targets).iloc[label_indices]
    X = pd.DataFrame({"id": np.resize([7, np.nan, 8], row_count)}, np.arange(row_count)[::-1])
    weights = 1 + np.arange(row_count) % 5
    encoder = make_column_encoder([], ["id"], sparse_encoder="target")
    with config_context(enable_metadata_routing=True):
        encoded = encoder.fit_transform(X, y, sample_weight=weights)
    pd.testing.assert_frame_equal(encoded.isna(), pd.DataFrame(False, X.index, targets.columns))

    prior = weights @ targets / weights.sum()
    expected = [
        (weights[i::3] @ targets[i::3] + 20 * prior) / (weights[i::3].sum() + 20) for i in (0, 1)
    ]
    X_test = pd.DataFrame({"id": ["7", None, "unseen"]}, index=list("abc"))
    pd.testing.assert_frame_equal(
        encoder.transform(X_test), pd.DataFrame([*expected, prior], X_test.index)
    )


def test_target_encoder_matches_scikit_learn_and_ignores_weight_scale_and_zero_weights():
    rng = np.random.default_rng(0)
    X, y = pd.DataFrame(rng.integers(30, size=(200, 2)), columns=["a", "b"]), np.arange(200) % 3
    reference = TargetEncoder(smooth=20, cv=KFold(10, shuffle=True, random_state=0))
    expected = reference.set_output(transform="pandas").fit_transform(X, y)
    encoder = make_column_encoder([], ["a", "b"], sparse_encoder="target")
    pd.testing.assert_frame_equal(encoder.fit_transform(X, y), expected)

    X, y, weights = pd.concat([X[:5], X]), np.r_[[9] * 5, y], np.r_[[0] * 5, [0.25] * 200]
    with config_context(enable_metadata_routing=True):
        encoded = encoder.fit_transform(X, y, sample_weight=weights)
    pd.testing.assert_frame_equal(encoded[5:], expected)


def test_target_encoder_distinguishes_counts_from_integer_classes():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"id": rng.integers(20, size=1000)})
    encoder = make_column_encoder([], ["id"], sparse_encoder="target")
    assert encoder.fit_transform(X, rng.poisson(8, 1000)).shape[1] == 1
    assert encoder.fit_transform(X, rng.integers(30, size=1000)).shape[1] == 30
    with pytest.raises(ValueError, match=r"1,001 classes.*numeric dtype"):
        encoder.fit(X.reindex(range(1001)), np.arange(1001).astype(str))


@pytest.mark.parametrize("name", ["ordinal", "count", "target", "hashing"])
@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame])
def test_named_encoders_accept_tables_without_column_names(name, container):
    X, y = np.random.default_rng(0).integers(5, size=(30, 4)), np.arange(30) % 3
    encoder = make_column_encoder([0, 2], [3, 1], sparse_encoder=name)
    frame = pd.DataFrame(X, columns=["x0", "x1", "x2", "x3"])
    expected = encoder.fit_transform(frame, y), encoder.transform(frame)
    actual = encoder.fit_transform(container(X), y), encoder.transform(container(X))
    pd.testing.assert_frame_equal(pd.concat(actual), pd.concat(expected), check_dtype=False)


@pytest.mark.parametrize("name", ["ordinal", "count", "target"])
def test_named_encoders_accept_tuple_column_names(name):
    columns = pd.MultiIndex.from_product([["ad"], ["price", "id"]])
    X = pd.DataFrame(np.arange(60).reshape(30, 2) % 7, columns=columns)
    encoder = make_column_encoder([columns[0]], [columns[1]], sparse_encoder=name)
    assert encoder.fit_transform(X, np.arange(30) % 2).columns.tolist() == columns.tolist()
    assert encoder.fit_transform(X, np.arange(30) % 3).shape[1] == (4 if name == "target" else 2)


def test_target_encoder_pickled_by_version_0_2_transforms_identically():
    saved = pickle.loads((Path(__file__).parent / "saved/target-encoder-2.pickle").read_bytes())
    for encoder in (saved["encoder"], pickle.loads(pickle.dumps(saved["encoder"]))):
        assert encoder.transform(pd.DataFrame(saved["rows"])).to_dict("list") == saved["expected"]
    rows = pd.DataFrame(saved["rows"])
    assert encoder.fit_transform(rows, np.arange(len(rows)) % 2).shape == rows.shape


def test_keep_columns_translates_the_state_of_version_0_2():
    transformer = KeepColumns()
    transformer.__setstate__({"kind": "text", "_prints": True, "_names": [("user", "id")]})
    assert transformer.get_feature_names_out().tolist() == [("user", "id")]
    assert transformer._formats_extension_values
