"""Numeric fields, including numbers stored as strings."""

import numpy as np
import pandas as pd
import pytest
from tables import (
    assert_probabilities,
    assert_same,
    compute_auc,
    make_click_split,
    make_shop_table,
    make_small_dcn,
    sample_labels,
)

pytestmark = pytest.mark.any_network


def test_formatted_number_error_reports_the_row(make_one_epoch_classifier):
    X, y = make_shop_table()
    X_strings = X.assign(x=X["x"].astype(str).mask(X.index == 41, "12,50"))
    with pytest.raises(ValueError, match=r"'x' held numbers.*row 41 holds '12,50'.*decimal"):
        make_one_epoch_classifier().fit(X, y).predict(X_strings)
    with pytest.raises(ValueError, match=r"'x' looks like numbers.*row 41 holds '12,50'"):
        make_one_epoch_classifier().fit(X_strings, y)
    assert_same(
        make_one_epoch_classifier().fit(X.astype({"x": str}), y).predict_proba(X),
        make_one_epoch_classifier().fit(X, y).predict_proba(X),
    )


@pytest.mark.parametrize("embedding", ["piecewise_linear", "raw"])
def test_numeric_features_need_no_scaling(make_one_epoch_classifier, embedding):
    X, y = make_shop_table()
    X_extreme = X.assign(
        large_offset=X["x"] + 1e12,
        heavy_tail=np.exp(30 * X["x"]),
        constant=3.5,
        near_overflow=1e308 * np.sign(X["x"]),
    )
    X_extreme.loc[:1, ["x", "shop"]] = [[np.inf, 1], [-np.inf, 1]]
    model = make_one_epoch_classifier(numeric_embedding=embedding).fit(X_extreme, y)
    assert np.isfinite(model.history_["loss"]).all()
    assert_probabilities(model.predict_proba(X_extreme * 2))
    X_scaled = X.assign(x=X["x"] * 1e6 + 5)
    scores = [
        compute_auc(make_one_epoch_classifier(numeric_embedding=embedding).fit(frame, y), frame, y)
        for frame in (X, X_scaled)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=0.001)


def test_row_id_column_barely_reduces_auc(make_small_classifier):
    X, y, X_test, y_test = make_click_split(12_000)
    model = make_small_classifier(n_estimators="auto", batch_size=512)
    baseline_auc = compute_auc(model.fit(X, y), X_test, y_test)
    order = np.argsort(y, kind="stable")
    train_row_ids = np.sort(np.random.default_rng(0).choice(18_000, 12_000, replace=False))
    test_row_ids = np.setdiff1d(np.arange(18_000), train_row_ids)
    for dtype in (int, str):
        model.fit(X.iloc[order].assign(row=train_row_ids.astype(dtype)), y.iloc[order])
        assert (
            compute_auc(model, X_test.assign(row=test_row_ids.astype(dtype)), y_test)
            > baseline_auc - 0.003
        )


def test_numeric_inference_is_invariant_to_row_order():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "amount": np.r_[0, rng.integers(5000, size=2999)],
            "day": np.arange(60).repeat(50),
            "day_within_shop": np.tile(np.arange(30), 100),
            "z": rng.normal(size=3000),
        }
    )
    y = sample_labels(X["amount"] / 2000 + X["day"] / 40 - 2, rng)
    for order in (np.arange(3000), X["amount"].argsort(), rng.permutation(3000)):
        model = make_small_dcn(max_epochs=1).fit(X.iloc[order], y[order])
        assert model.fields_["views"].str.contains("curve").all()


@pytest.mark.parametrize("placeholder", ["", " ", "?", "#DIV/0!", "n/a"])
@pytest.mark.parametrize("distribution", ["integer", "mostly zero"])
def test_numeric_strings_match_the_numeric_column(
    make_one_epoch_classifier, placeholder, distribution
):
    rng = np.random.default_rng(0)
    amounts = rng.lognormal(8, 1, 1500)
    if distribution == "integer":
        amounts = amounts.round()
    else:
        amounts = amounts.round(2) * (rng.random(1500) < 0.2)
    X = pd.DataFrame({"amount": np.where(np.arange(1500) % 300 == 5, np.nan, amounts)})
    y = sample_labels(3 * (np.log1p(amounts) - 8).clip(-1), rng)
    X_strings = X.map(lambda value: placeholder if np.isnan(value) else f"{value:.10g}")
    model = make_one_epoch_classifier().fit(X_strings, y)
    assert model.fields_["views"].tolist() == ["curve"]
    assert_same(
        model.predict_proba(X_strings),
        make_one_epoch_classifier().fit(X.convert_dtypes(), y).predict_proba(X),
    )


def test_digit_strings_are_read_as_ids(make_one_epoch_classifier):
    rng = np.random.default_rng(0)
    codes = rng.integers(100, size=3000)
    templates = {
        "shop": "{}",
        "zip": "{:05}",
        "long": "1{:020}",
        "host": "10.0.{}.1",
        "icd": "V{}.1",
    }
    X = pd.DataFrame({name: map(template.format, codes) for name, template in templates.items()})
    model = make_one_epoch_classifier().fit(X, sample_labels(rng.normal(0, 1.5, 100)[codes], rng))
    assert (model.fields_["views"] == "id, rate").all()


@pytest.mark.parametrize("ambiguous_value", ["1,200", "$15", "2.5 kg"])
def test_ambiguous_numeric_string_raises(make_one_epoch_classifier, ambiguous_value):
    X, y = make_shop_table()
    values = X["x"] if "kg" in ambiguous_value else (X["x"] * 100).astype(int)
    with pytest.raises(ValueError, match=r"'x' looks like numbers.*row 41.*category"):
        make_one_epoch_classifier().fit(
            X.assign(x=values.astype(str).mask(X.index == 41, ambiguous_value)), y
        )
