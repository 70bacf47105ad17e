import datetime as dt
import pickle
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch
from history_scenarios import format_ids, make_match_log
from request_scenarios import Scenario, make_request_logs
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tables import DENSE, SPARSE, assert_same, make_click_table, make_note_table, make_shop_table
from torch.onnx._internal.exporter._registration import ONNXRegistry

import skctr
from skctr import DCNClassifier, DCNRegressor, XDeepFMClassifier, make_column_encoder
from skctr.export import onnx_inputs, to_onnx

FAST_PARAMS = {
    "max_epochs": 1,
    "early_stopping": False,
    "hidden_layer_sizes": (16,),
    "random_state": 0,
}
# For tests of inputs and outputs. An export's time is proportional to the number of operations.
MLP_PARAMS = FAST_PARAMS | {"n_cross_layers": 0}
SERVING_DOCS = (Path(__file__).parents[1] / "docs" / "serving.md").read_text("utf-8")
FEED_SOURCE = re.search(r"(?ms)^import json\n\nimport numpy.*return feed$", SERVING_DOCS)[0]
exec(FEED_SOURCE, docs_namespace := {})


@pytest.fixture(scope="module", autouse=True)
def cache_operator_registry():
    """torch rebuilds the same registry for every export, which takes a quarter of its time."""
    cached_factory = staticmethod(cache(ONNXRegistry.from_torchlib))
    with mock.patch.object(ONNXRegistry, "from_torchlib", cached_factory):
        yield


def assert_no_local_paths_or_duplicate_constants(onnx_model):
    serialized = onnx_model.SerializeToString()
    for package in (skctr, torch):
        assert str(Path(package.__file__).parent).encode() not in serialized
    large_constants = [
        tensor.raw_data for tensor in onnx_model.graph.initializer if len(tensor.raw_data) > 10_000
    ]
    assert len(set(large_constants)) == len(large_constants)


def assert_onnx_matches(model, *tables, max_bytes=np.inf):
    """Compare predictions for feeds from ``onnx_inputs`` and from the code in docs/serving.md."""
    onnx_model = to_onnx(model)
    assert onnx_model.ByteSize() < max_bytes
    onnx.checker.check_model(onnx_model, full_check=True)
    assert_no_local_paths_or_duplicate_constants(onnx_model)
    session = onnxruntime.InferenceSession(onnx_model.SerializeToString())
    output_name = "probabilities" if is_classifier(model) else "predictions"
    for table in (*tables, tables[0][:1]):
        expected = (
            model.predict_proba(table) if is_classifier(model) else model.predict(table)[:, None]
        )
        for feed in (onnx_inputs(model, table), docs_namespace["make_feed"](session, table)):
            (actual,) = session.run([output_name], feed)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)
    return session


def perturb_table(X):
    """Replace about 10% of the values with missing values, and 10% with unseen ones."""
    rng = np.random.default_rng(0)
    X = X.mask(rng.random(X.shape) < 0.1)
    for name in X:
        unseen = X[name] * 1.37 if X[name].dtype.kind in "if" else "unseen"
        X[name] = X[name].mask(rng.random(len(X)) < 0.1, unseen)
    return X


@pytest.mark.any_network
def test_pipeline_with_default_column_encoder(make_one_epoch_classifier):
    X, y = make_click_table(4000)
    model = make_pipeline(
        make_column_encoder(DENSE, SPARSE),
        make_one_epoch_classifier(negatives_kept=0.5, monotonic_cst={"price": 1}),
    ).fit(X, y)
    assert model[-1].combinations_
    assert_onnx_matches(FrozenEstimator(model), perturb_table(X))


def test_routing_by_time_and_seen_terms_after_partial_fit():
    X, y = make_note_table(400)
    times = pd.date_range("2026-01-01", periods=400, freq="h").to_series(index=X.index)
    X = X[["note"]].assign(shown=times, shop=X.index % 7)
    model = DCNClassifier(**MLP_PARAMS).fit(X[:300], y[:300])
    X_undated = X[:20].assign(shown=times[:20].mask(X.index[:20] >= 0))
    initial_probabilities = model.predict_proba(X_undated)
    model.partial_fit(X[300:350], y[300:350])
    assert np.abs(model.predict_proba(X_undated) - initial_probabilities).max() > 1e-3
    localized = times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo").dt.as_unit("ms")
    variants = X_undated, X.assign(shown=localized), X.astype({"shown": str})
    # A dense table of n-gram weights takes 5 MB.
    assert_onnx_matches(model, X[::-1], *variants, max_bytes=1.5e6)


def test_intercept_forecast_depends_on_the_horizon():
    X = pd.DataFrame({"shown": pd.date_range("2026-01-01", periods=3000, freq="h")})
    y = np.random.default_rng(0).normal(X.index / 500)
    model = DCNRegressor(**MLP_PARAMS, out_of_time_only=True).fit(X[:2000], y[:2000])
    extremes = pd.DataFrame({"shown": pd.to_datetime(["1900-01-01", "2200-01-01", None])})
    assert model.predict(X[-168:]).mean() > model.predict(X[2000:2168]).mean() + 1
    assert_onnx_matches(model, X, extremes)


def test_field_without_target_encoding():
    train, test = make_request_logs(Scenario(("user",), requests_per_user=3), 1000)
    model = DCNClassifier(**MLP_PARAMS).fit(train.X, train.y)
    assert model._model.members[0].encoder.target_encoder.leaking_fields
    assert_onnx_matches(model, test.X)


@pytest.mark.parametrize("loss", ["squared_error", "tweedie", "log_loss", "multilabel"])
def test_regression_and_multilabel_targets(loss):
    X, y = make_shop_table(300)
    model, target = DCNRegressor(**MLP_PARAMS, loss=loss), (y + X["shop"]) / 30
    if loss == "squared_error":
        target += 1e9 / 7
    elif loss == "multilabel":
        model, target = DCNClassifier(**MLP_PARAMS), np.c_[y, X["x"] > 0]
    assert_onnx_matches(model.fit(X, target), perturb_table(X))


def test_offset_input():
    X, y = make_shop_table(200)
    offsets = np.linspace(-3, 1, len(X))
    model = DCNRegressor(loss="log_loss", n_estimators=1, **MLP_PARAMS)
    model.fit(X, 0.4 + y / 5, offset=offsets)
    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
    for offset in offsets, None:
        (predictions,) = session.run(None, onnx_inputs(model, X, offset=offset))
        assert_same(predictions[:, 0], model.predict(X, offset=offset))


def test_scalar_field_types():
    X, y = make_shop_table(300)
    timestamps = pd.date_range("1969-12-01", periods=300, freq="7h").to_series(index=X.index)
    X = X.assign(
        large_id=X["shop"] + 2**60,
        flag=X["x"] > 0,
        timestamp=timestamps.mask(X["x"] > 1),
        empty=None,
    )
    X = X.assign(grade=(X["shop"] / 10).astype("float32").astype("category"), constant=1.5)
    X = X.assign(digits=X["shop"].astype(str), bin=pd.cut(X["x"], [-9.0, 0, 0.5, 9]).astype(str))
    X = X.assign(
        day=timestamps.dt.floor("10D").astype("category"), duration=timestamps - timestamps.min()
    )
    model = DCNClassifier(**FAST_PARAMS, cross_type="vector", n_cross_layers=2, n_estimators=2)
    model.set_params(out_of_time_only=True).fit(X, y + X["flag"])
    assert_onnx_matches(model, X.assign(empty="x", constant=np.inf))


def test_parsed_strings_accents_and_float32_categories():
    rng = np.random.default_rng(0)
    codes = rng.integers(12, size=300)
    X = pd.DataFrame(
        {
            "version": [f"3.{code + 1}" for code in codes],
            "price": [f"{code / 4:.2f}" for code in codes],
            "slot": [f"{code:02}:{rng.integers(6)}0" for code in codes],
            "wait": [f"{seconds / 10} min" for seconds in rng.integers(9999, size=300)],
            "opens": [dt.time(code) for code in codes],
            "city": [f"Zürich {code}" for code in codes],
            "discount": pd.Categorical(codes / 100),
            "grade": pd.Categorical((codes / 10).astype("float32")),
        }
    )
    model = DCNClassifier(**MLP_PARAMS, n_estimators=1).fit(X, codes % 2)
    assert model.fields_["views"][:4].tolist() == ["id, curve, rate"] * 3 + ["curve"]
    X_edge = X[:4].assign(
        version=["3.100", "3.1b", ".5e1", None],
        slot=["00:07", "1 days", "00:00:00.5", None],
        city=X["city"][:4].str.normalize("NFD"),
    )
    session = assert_onnx_matches(model, X, X_edge)
    X_retyped = X.astype({"price": float, "discount": "float32"})
    X_retyped["grade"] = X["grade"].astype("float32").astype("float64")
    assert_same(model.predict_proba(X_retyped), model.predict_proba(X))
    (actual,) = session.run(None, onnx_inputs(model, X_retyped))
    np.testing.assert_allclose(actual, model.predict_proba(X), rtol=0, atol=1e-5)


def test_lists_vectors_and_one_hot_columns():
    (X, y), rng = make_shop_table(400), np.random.default_rng(0)
    lists = [rng.integers(30, size=length).tolist() for length in rng.integers(6, size=400)]
    X = X.assign(history=lists, tags=[[f"t{tag}" for tag in ids] for ids in lists[::-1]])
    X["image"] = [None if x > 1 else rng.normal(x, 1, 5) for x in X["x"]]
    X = pd.get_dummies(X.assign(group=X["shop"] % 4), columns=["group"])
    model = DCNClassifier(**MLP_PARAMS).fit(X, y)
    X_edge = X[:4].assign(
        history=[[99, 1, 1], None, [], [2]], tags=[["new"], ["", "t1", None], [], None]
    )
    X_edge["image"] = [np.full(5, np.nan), np.r_[np.nan, np.inf, 1:4], np.ones(0), None]
    X_edge = X_edge.assign(
        group_0=[0, 1, 1, 0], group_1=[0, 1, 1, 0], group_2=[0, 0, 1, 1], group_3=0
    )
    assert_onnx_matches(model, X, X_edge, X_edge[1:].assign(history=None, tags=None, image=None))
    for name, values in onnx_inputs(model, pl.from_pandas(X)).items():
        np.testing.assert_array_equal(values, onnx_inputs(model, X)[name])


def test_text_fields_and_text_pairs():
    rng = np.random.default_rng(0)
    words = [
        "Boots",
        "bootstrap",
        "LAMP",
        "é",
        "ΟΔΟΣ",
        "İç",
        "東京",
        "12",
        "a4",
        "€",
        "?",
        "ｶﾞ",
        "😀",
    ]
    texts = [" ".join(rng.choice(words, length)) for length in rng.integers(1, 7, 800)]
    X = pd.DataFrame({"title": texts[:400], "query": texts[400:]})
    X.loc[:5, "title"] = "a long text " * 30
    y = X["title"].str.contains("LAMP") + X["query"].str.contains("東京").astype(int)
    model = DCNClassifier(**MLP_PARAMS, text_features=["title", "query"]).fit(X, y)
    edge_texts = [
        None,
        "",
        " ",
        "e\u0301-boots,12a4!",
        "x" * 5000 + "y lamp",
        "a long text " * 40,
        "a\0b",
    ]
    X_edge = pd.DataFrame({"title": edge_texts, "query": edge_texts[::-1]})
    assert_onnx_matches(model, X, X_edge, X_edge[:3].assign(query=None))


@pytest.mark.parametrize(
    ("model", "columns"),
    [
        (
            DCNClassifier(**FAST_PARAMS, n_experts=2, batch_norm=True, numeric_embedding="raw"),
            ["price"],
        ),
        (
            XDeepFMClassifier(
                **FAST_PARAMS, cin_activation="relu", cin_split_half=True, rate_features=False
            ),
            SPARSE,
        ),
        (
            XDeepFMClassifier(**FAST_PARAMS, cin_layer_sizes=(4, 4, 4)),
            ["price", "age"],
        ),
    ],
)
def test_architecture_variants(model, columns):
    X, y = make_click_table()
    assert_onnx_matches(model.fit(X[columns], y), perturb_table(X[columns]))


@pytest.mark.parametrize("dataset", ["criteo", "airbnb"])
def test_real_datasets_in_subprocess_without_torch(load_real_table, dataset, tmp_path):
    (X, y), X_test = load_real_table(dataset, "valid"), load_real_table(dataset, "train")[0][:2000]
    X, X_test = X.filter(regex="^(?!label)"), perturb_table(X_test.filter(regex="^(?!label)"))
    model = DCNClassifier(**FAST_PARAMS).fit(X, y > y.mean())
    payload = pickle.dumps((to_onnx(model).SerializeToString(), X_test))
    (tmp_path / "payload.pkl").write_bytes(payload)
    code = (
        f"import sys; sys.modules['torch'] = None; import onnxruntime, pickle\n{FEED_SOURCE}\n"
        "model, X = pickle.load(open('payload.pkl', 'rb'))\n"
        "session = onnxruntime.InferenceSession(model)\n"
        "np.save('probabilities', session.run(None, make_feed(session, X))[0])"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    expected = model.predict_proba(X_test)
    actual = np.load(tmp_path / "probabilities.npy")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def test_column_names_do_not_collide_with_internal_names():
    X, y = make_click_table()
    names = ["input_1", "input_0", "array_0", "v_Cast_0", "const_1d_0", "dense", "embeddings_0"]
    X = X.rename(columns=dict(zip(X, names, strict=False)))
    model = DCNClassifier(**MLP_PARAMS).fit(X, y)
    assert_onnx_matches(model, X)
    with pytest.raises(ValueError, match="Rename the column 'skctr::array_0'"):
        to_onnx(model.fit(X.add_prefix("skctr::")[["skctr::array_0"]], y))


def test_unsupported_steps_and_columns_are_named_in_errors():
    X, y = make_click_table()
    for encoder, message in [
        (make_column_encoder(DENSE, SPARSE, dense_encoder=StandardScaler()), "StandardScaler"),
        (make_column_encoder(DENSE, SPARSE, sparse_encoder="count"), "CountEncoder"),
    ]:
        with pytest.raises(ValueError, match=message):
            to_onnx(make_pipeline(encoder, DCNClassifier(**FAST_PARAMS)).fit(X, y))
    durations = pd.to_timedelta(X["position"], "s").astype("category")
    with pytest.raises(ValueError, match="durations of 'wait' as categories"):
        to_onnx(DCNClassifier(**FAST_PARAMS).fit(X.assign(wait=durations), y))
    with pytest.raises(ValueError, match="Rename the column 'probabilities'"):
        to_onnx(DCNClassifier(**FAST_PARAMS).fit(X.assign(probabilities=1.5), y))


def test_onnx_inputs_rejects_non_numeric_string_for_numeric_input():
    X, y = make_shop_table()
    model, X = DCNClassifier(**FAST_PARAMS).fit(X, y), X.astype({"shop": str})
    np.testing.assert_array_equal(onnx_inputs(model, X)["shop"][:, 0], X["shop"].astype(float))
    X.loc[7, "shop"] = "closed"
    with pytest.raises(ValueError, match=r"'shop'.*row 7 holds 'closed'"):
        onnx_inputs(model, X)


def test_histories_of_numbers_and_of_strings():
    X, y, _ = make_match_log(400, n_items=150, max_length=120)
    X[300:320] = make_match_log(20, first_item=140)[0].set_axis(range(300, 320))  # unseen items
    X = X.join(format_ids(X).add_prefix("string_")).assign(tags=[["a", "b"], ["c"]] * 200)
    pairs = {"history": "item", "string_history": "string_item"}
    model = DCNClassifier(**MLP_PARAMS, history_features=pairs).fit(X[:300], y[:300])
    assert_onnx_matches(model, X[300:], X[:3].assign(history=None, string_history=None, item=None))
