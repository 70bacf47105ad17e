"""Inference of each column's field type."""

import numpy as np
import pandas as pd
import pytest
from tables import assert_probabilities, make_click_table, make_shop_table


@pytest.mark.parametrize("embedding", ["piecewise_linear", "raw"])
@pytest.mark.parametrize("columns", [["price", "age"], ["ad", "site"], ["ad"], ["price"]], ids=str)
def test_fit_with_only_numeric_or_only_categorical_columns(
    make_one_epoch_classifier, columns, embedding
):
    X, y = make_click_table()
    assert_probabilities(
        make_one_epoch_classifier(numeric_embedding=embedding)
        .fit(X[columns], y)
        .predict_proba(X[columns])
    )


def test_fields_attribute_lists_inferred_encodings(make_one_epoch_classifier):
    X, y = make_shop_table(3000)
    X = X.assign(
        row=range(3000), code=pd.factorize(X["shop"])[0], height=(X["x"] * 100).round() + 500 * y
    )
    encodings = make_one_epoch_classifier().fit(X, y).fields_.set_index("column")["views"]
    expected = {
        "shop": "id, curve, rate",
        "x": "curve",
        "row": "id, rate",
        "code": "id, rate",
        "height": "curve",
    }
    assert encodings.to_dict() == expected


@pytest.mark.parametrize("selection", [["shop"], [0], [-2], [True, False], lambda X: ["shop"]])
def test_categorical_features_accepts_names_indices_masks_and_callables(
    make_one_epoch_classifier, selection
):
    model = make_one_epoch_classifier(categorical_features=selection).fit(*make_shop_table())
    assert model.fields_["views"].tolist() == ["id, rate", "curve"]


def test_500_columns_fit_and_exceeding_the_field_limit_raises(make_one_epoch_classifier):
    rng = np.random.default_rng(0)
    X = rng.integers(5, size=(40, 6000))
    y = np.arange(40) % 2
    assert_probabilities(make_one_epoch_classifier().fit(X[:, :500], y).predict_proba(X[:, :500]))
    with pytest.raises(ValueError, match="6,000 fields"):
        make_one_epoch_classifier().fit(X, y)
    if "cin_layer_sizes" in make_one_epoch_classifier().get_params():
        with pytest.raises(ValueError, match=r"CIN.*2,000 fields"):
            make_one_epoch_classifier().fit(X[:, :2000], y)
