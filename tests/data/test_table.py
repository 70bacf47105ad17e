"""Input containers, dtypes and file formats."""

import io
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.pipeline import make_pipeline
from tables import (
    DENSE,
    SPARSE,
    assert_probabilities,
    assert_same,
    make_click_table,
    make_shop_table,
)

from skctr import make_column_encoder
from skctr._data import table as table_module
from skctr.inspection import feature_interactions

pytestmark = pytest.mark.any_network


@pytest.mark.parametrize("names", [[3, 1], ["a.b c", "$x$"]], ids=str)
def test_column_names_are_arbitrary_but_must_match_fit(make_one_epoch_classifier, names):
    X, y = make_shop_table()
    X_renamed = X.set_axis(names, axis=1).set_axis([0] * len(X))
    model = make_one_epoch_classifier().fit(X_renamed, y)
    assert_same(
        model.predict_proba(X_renamed), make_one_epoch_classifier().fit(X, y).predict_proba(X)
    )
    assert model.fields_["column"].tolist() == names
    with pytest.raises(ValueError, match="same order"):
        model.predict(X_renamed[names[::-1]])
    with pytest.raises(ValueError, match=str(names[0])):
        model.predict(X_renamed[names[1:]])
    with pytest.raises(ValueError, match="2 columns named 'a'"):
        make_one_epoch_classifier().fit(X.set_axis(["a", "a"], axis=1), y)


def test_containers_are_equivalent(make_one_epoch_classifier):
    X, y = make_click_table()
    expected = make_one_epoch_classifier().fit(X, y).predict_proba(X)
    X_polars = pl.from_pandas(X)
    containers = [
        pa.table(X),
        X_polars,
        X.to_numpy(),
        X.to_numpy().tolist(),
        X.convert_dtypes(),
        X.convert_dtypes(dtype_backend="pyarrow"),
        X.astype(dict.fromkeys(SPARSE, object)),
        X_polars.cast({"ad": pl.Categorical}),
        pa.concat_tables([pa.table(X[:9]), pa.table(X[9:])]),
    ]
    for container in containers:
        assert_same(
            make_one_epoch_classifier().fit(container, y).predict_proba(container), expected
        )
    pipeline = make_pipeline(make_column_encoder(DENSE, SPARSE), make_one_epoch_classifier())
    assert_same(
        pipeline.fit(X_polars, y).predict_proba(X_polars), pipeline.fit(X, y).predict_proba(X)
    )


def make_mixed_table(rng, n_rows):
    def sample_values(*values, dtype=None):
        return pd.Series(pd.array(list(values), dtype).take(rng.integers(len(values), size=n_rows)))

    return pd.DataFrame(
        {
            "string": sample_values("a", "b,c", "ü\n", "", "7"),
            "digits": sample_values("1", "22", "333"),
            "integer": rng.integers(-5, 50, n_rows),
            "nullable": sample_values(1, 2, 10**12, dtype="Int64"),
            "float64": rng.normal(size=n_rows) * 10.0 ** rng.integers(-9, 9),
            "float32": rng.normal(size=n_rows).astype("float32"),
            "float_category": sample_values(0.1, 2.5, 3.0, dtype="float32").astype("category"),
            "boolean": sample_values(True, False, dtype="boolean"),
            "decimal": sample_values(Decimal("1.50"), Decimal("20.00"), dtype=object),
            "timestamp": pd.to_datetime(
                rng.integers(1e9, 2e9, n_rows), unit="s", utc=True
            ).tz_convert("Europe/Rome"),
            "date": pd.to_datetime(rng.integers(20_000, size=n_rows), unit="D").date,
            "duration": pd.to_timedelta(rng.integers(1000, size=n_rows), unit="s"),
            "all_missing": None,
        }
    )


def add_missing_values(X, rng):
    return X.mask(rng.random(X.shape) < rng.choice([0, 0, 0.2, 0.9], X.shape[1]))


@pytest.mark.parametrize("seed", range(3))
def test_parquet_csv_and_polars_predictions_match(make_one_epoch_classifier, seed):
    rng = np.random.default_rng(seed)
    parquet_bytes = add_missing_values(make_mixed_table(rng, 200), rng).to_parquet()
    X = pd.read_parquet(io.BytesIO(parquet_bytes))
    model = make_one_epoch_classifier().fit(X, rng.integers(2, size=200))
    expected = model.predict_proba(X)

    def predict_via_csv(rows):
        return model.predict_proba(pd.read_csv(io.StringIO(rows.to_csv(index=False))))

    assert_same(predict_via_csv(X), expected)
    assert_same(np.vstack([predict_via_csv(X[i : i + 1]) for i in range(25)]), expected[:25])
    assert_same(model.predict_proba(pl.read_parquet(parquet_bytes)), expected)


@pytest.mark.parametrize("seed", range(25))
def test_random_table_fits_or_error_names_the_column(make_one_epoch_classifier, seed):
    rng = np.random.default_rng(seed)
    n_rows = int(rng.choice([2, 5, 30, 150]))
    unusual_columns = {
        "lists": [list(range(i % 3)) for i in range(n_rows)],
        "mixed_types": [
            (1, "a", 2.5, True, pd.Timestamp(0), [1], b"x")[i] for i in rng.integers(7, size=n_rows)
        ],
        "period": pd.period_range("2020", periods=n_rows, freq="M"),
        "interval": pd.cut(rng.random(n_rows), 3),
        "time_of_day": pd.to_datetime(rng.integers(9999, size=n_rows), unit="s").time,
        "sparse": pd.arrays.SparseArray(rng.integers(3, size=n_rows) / 2),
        "float16": rng.random(n_rows).astype("float16"),
        "infinite": np.full(n_rows, np.inf),
        "unsupported_dict": [{"a": 1}] * n_rows,
        "unsupported_complex": rng.random(n_rows) * 1j,
        "unsupported_nested": [[[1]]] * n_rows,
    }
    X = add_missing_values(make_mixed_table(rng, n_rows), rng).assign(**unusual_columns)
    X = X[rng.choice(X.columns, rng.integers(1, 7), replace=False)]
    model = make_one_epoch_classifier(
        early_stopping=bool(seed % 2), numeric_embedding=rng.choice(["raw", "piecewise_linear"])
    )
    y = np.arange(n_rows) % min(n_rows, rng.integers(2, 4))
    unsupported_columns = [column for column in X if column.startswith("unsupported")]
    if unsupported_columns:
        with pytest.raises((ValueError, TypeError), match="|".join(unsupported_columns)):
            model.fit(X, y)
    else:
        assert_probabilities(model.fit(X, y).predict_proba(X))
        assert_same(model.predict_proba(X[-1:]), model.predict_proba(X)[-1:])


def test_iloc_fallback_matches_private_pandas_accessor(make_one_epoch_classifier, monkeypatch):
    rng = np.random.default_rng(0)
    X = add_missing_values(make_mixed_table(rng, 100), rng)
    model = make_one_epoch_classifier().fit(X, rng.integers(2, size=100))
    expected = model.predict_proba(X)
    monkeypatch.setattr(
        table_module, "_get_pandas_column", table_module._get_pandas_column_via_iloc
    )
    assert_same(model.predict_proba(X), expected)


def test_multiindex_column_names_are_supported(make_one_epoch_classifier):
    X, y = make_click_table()
    X.columns = pd.MultiIndex.from_product([["log"], X.columns])
    column_params = {
        "categorical_features": list(X.columns[:6]),
        "text_features": [("log", "site")],
    }
    model = (
        make_one_epoch_classifier(time_column=("log", "age"), **column_params)
        .fit(X, y)
        .partial_fit(X, y)
    )
    model = pickle.loads(pickle.dumps(model))
    assert model.fields_["column"].tolist() == X.columns.tolist()
    assert len(model.get_embeddings(("log", "device"))) == 4
    pairs = feature_interactions(model, X, n_samples=5)
    assert set(pairs["feature_a"]) | set(pairs["feature_b"]) == set(X.columns)
    encoder = make_column_encoder([("log", "price")], [("log", "ad")])
    assert_probabilities(
        make_pipeline(encoder, make_one_epoch_classifier()).fit(X, y).predict_proba(X)
    )


def test_empty_table_raises_the_sklearn_error(make_one_epoch_classifier):
    X, y = make_shop_table()
    with pytest.raises(ValueError, match="Found array with 0 sample"):
        make_one_epoch_classifier().fit(X, y).predict(X[:0])


def test_predictions_are_invariant_to_torch_default_dtype(make_small_classifier):
    X, y = make_click_table()
    X["shown"] = pd.date_range("2026", periods=len(X), freq="h")

    def fit_and_predict():
        return (
            make_small_classifier(max_epochs=1)
            .fit(X, y)
            .partial_fit(X[:50], y[:50])
            .predict_proba(X)
        )

    expected = fit_and_predict()
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(fit_and_predict(), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_lazy_frame_error_says_to_collect_it(make_one_epoch_classifier):
    X, y = make_shop_table(100)
    model, X_lazy = make_one_epoch_classifier().fit(X, y), pl.from_pandas(X).lazy()
    for call in (lambda X, y: model.predict(X), model.partial_fit, model.fit):
        with pytest.raises(TypeError, match=r"LazyFrame.*\.collect\(\)"):
            call(X_lazy, y)


@pytest.mark.parametrize("y_val", [np.ones((100, 2)), np.ones((100, 1, 1)), 1, [[1], [1, 0]] * 50])
def test_malformed_y_val_is_named_in_the_error(make_one_epoch_classifier, y_val):
    X, y = make_shop_table(100)
    with pytest.raises(ValueError, match="Pass y_val as one label"):
        make_one_epoch_classifier().fit(X, y, X_val=X, y_val=y_val)
