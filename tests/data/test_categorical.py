"""Categorical fields: ids match by value, regardless of dtype."""

import datetime as dt
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.pipeline import make_pipeline
from tables import assert_probabilities, assert_same, compute_auc, make_click_table, make_shop_table

from skctr import make_column_encoder

pytestmark = pytest.mark.any_network

DTYPE_CONVERSIONS = [
    lambda series: series.astype(float),
    lambda series: series.astype(str),
    lambda series: series.astype("int32"),
    lambda series: series.astype("Int64"),
    lambda series: series.astype("int16[pyarrow]"),
    lambda series: series.astype("category"),
    lambda series: series.map(Decimal),
    lambda series: pd.Series(
        [(int, float, str, np.int32)[i % 4](value) for i, value in enumerate(series)], dtype=object
    ),
]


@pytest.mark.parametrize("fit_dtype", [int, float, str])
@pytest.mark.parametrize("use_pipeline", [False, True])
def test_ids_are_invariant_to_dtype(make_one_epoch_classifier, fit_dtype, use_pipeline):
    X, y = make_shop_table()
    model = (
        make_pipeline(make_column_encoder(["x"], ["shop"]), make_one_epoch_classifier())
        if use_pipeline
        else make_one_epoch_classifier()
    )
    expected = model.fit(X.astype({"shop": fit_dtype}), y).predict_proba(X)
    for convert_dtype in DTYPE_CONVERSIONS:
        assert_same(model.predict_proba(X.assign(shop=convert_dtype(X["shop"]))), expected)


def test_non_numeric_id_does_not_affect_other_rows(make_one_epoch_classifier):
    X, y = make_shop_table()
    model = make_one_epoch_classifier().fit(X, y)
    for strings in (X["shop"].astype(str), X["shop"].astype(float).astype(str)):
        X_with_letter = X.assign(shop=strings.mask(X.index == 0, "A7"))
        assert_same(model.predict_proba(X_with_letter)[1:], model.predict_proba(X)[1:])


@pytest.mark.parametrize(
    "values",
    [
        np.array(["007", "7"]),
        np.array(["a" * 30 + "1", "a" * 30 + "2"]),
        np.array([2**24, 2**24 + 1]),
        np.array([-(2**63), 1 - 2**63]),
        np.array([2**64 - 2, 2**64 - 1], np.uint64),
        np.array([2**70, 2**70 + 1], object),
        np.array([Decimal(2**70), Decimal(2**70 + 1)], object),
        np.array([b"\xff\x00", b"\xff\x01"], object),
    ],
    ids=str,
)
def test_similar_ids_remain_distinct(make_one_epoch_classifier, values):
    y = np.random.default_rng(0).integers(2, size=1000)
    X = pd.DataFrame({"id": values[y]})
    for model in (
        make_one_epoch_classifier(),
        make_pipeline(make_column_encoder([], ["id"]), make_one_epoch_classifier()),
    ):
        assert compute_auc(model.fit(X, y), X, y) == 1


def test_predictions_are_invariant_to_category_codes(make_one_epoch_classifier):
    X, y = make_click_table()
    categories = sorted(X["ad"].unique())
    X_sorted = X.assign(ad=pd.Categorical(X["ad"], categories))
    X_reversed = X.assign(ad=pd.Categorical(X["ad"], ["?", *categories[::-1]]))
    assert_same(
        make_one_epoch_classifier().fit(X_sorted, y).predict_proba(X_reversed),
        make_one_epoch_classifier().fit(X_reversed, y).predict_proba(X_sorted),
    )


@pytest.mark.parametrize("fit_without_missing", [False, True])
def test_missing_value_representations_are_equivalent(
    make_one_epoch_classifier, fit_without_missing
):
    X, y = make_click_table()
    X = X.assign(
        timestamp=pd.date_range("2026-01-01", periods=len(X), freq="h"),
        flag=X["position"] > 2,
        empty=None,
    )
    X = X.fillna({"country": "?", "age": 30, "price": 1}) if fit_without_missing else X
    model = make_one_epoch_classifier().fit(X, y)
    for column in ["country", "age", "price", "position", "timestamp", "flag", "empty"]:
        rows = [
            X[:1].assign(**{column: missing_value})
            for missing_value in (None, np.nan, pd.NA, pd.NaT)
        ]
        rows += [
            X[:1].assign(**{column: pd.array([None], dtype)})
            for dtype in ("Int64", "string", "boolean")
        ]
        rows.append(X[:9].assign(**{column: X[column][:9].mask(X.index[:9] == 0)}))
        probabilities = np.array([model.predict_proba(row)[0] for row in rows])
        assert_probabilities(probabilities)
        assert_same(probabilities[:, 1], probabilities[0, 1])
    assert_same(model.predict_proba(X.assign(empty="now filled")), model.predict_proba(X))


CODES = np.arange(200) % 5
EXTENSION_COLUMNS = {
    "uuid": pd.Series([UUID(int=7**30 + int(i)) for i in CODES]),
    "period": pd.Series(pd.period_range("2025-01", periods=5, freq="M")[CODES]),
    "interval": pd.Series(pd.cut(CODES, range(-1, 5))),
}


@pytest.mark.parametrize("extension_type", EXTENSION_COLUMNS)
@pytest.mark.parametrize("use_pipeline", [False, True])
def test_extension_type_ids_are_invariant_to_representation(
    make_one_epoch_classifier, extension_type, use_pipeline
):
    X = EXTENSION_COLUMNS[extension_type].to_frame("key")
    X_variants = [X, pa.table(X), X.astype(str), X.astype("category"), X.astype(object)]
    if extension_type == "interval":
        X_float_edges = pd.DataFrame({"key": pd.cut(CODES, np.arange(-1.0, 5))})
        X_variants += [X_float_edges, X_float_edges.astype(str), pa.table(X_float_edges)]
    model = (
        make_pipeline(make_column_encoder([], ["key"]), make_one_epoch_classifier())
        if use_pipeline
        else make_one_epoch_classifier()
    )
    if use_pipeline:
        X_variants = [X_variant for X_variant in X_variants if not isinstance(X_variant, pa.Table)]
    expected = model.fit(X, CODES % 2).predict_proba(X)
    for X_variant in X_variants:
        assert_same(model.predict_proba(X_variant), expected)
    assert_same(model.fit(X_variants[1], CODES % 2).predict_proba(X), expected)


@pytest.mark.parametrize(
    ("values", "other_type_value"),
    [
        (["ü", "é"], b"x"),
        ([UUID(int=1), UUID(int=2)], "none"),
        ([Decimal("1.50"), Decimal("2.00")], "none"),
        ([dt.time(1), dt.time(2)], "none"),
        ([dt.datetime(2026, 1, 1, 5), dt.datetime(2026, 1, 1, 9)], dt.date(2026, 1, 1)),
    ],
    ids=str,
)
def test_cell_of_another_type_does_not_affect_other_rows(
    make_one_epoch_classifier, values, other_type_value
):
    X = pd.DataFrame({"key": values * 50}, dtype=object)
    model = make_one_epoch_classifier(categorical_features=["key"]).fit(X, np.arange(100) % 2)
    X_mixed = pd.DataFrame({"key": [other_type_value, *values]}, dtype=object)
    assert_same(model.predict_proba(X_mixed)[1:], model.predict_proba(X[:2]))
