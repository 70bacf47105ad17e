"""Reused intermediate results give the same model as recomputed ones."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from tables import make_small_dcn

from skctr._features import ngram_model


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    words = np.char.add("word", rng.choice(list("abcdefghij"), (600, 6)))
    X = pd.DataFrame({"title": list(map(" ".join, words)), "site": rng.choice(list("xyz"), 600)})
    return X, (words == "worda").any(axis=1)


def fit_and_predict(X, y):
    model = make_small_dcn(max_epochs=1, text_features=["title"]).fit(X, y)
    return model.predict_proba(X)


def test_reused_terms_equal_those_of_a_second_tokenization(table):
    with mock.patch.object(ngram_model, "tokenize", wraps=ngram_model.tokenize) as tokenize:
        predictions = fit_and_predict(*table)
    assert tokenize.call_count == 2  # once in fit, and once in predict_proba
    with mock.patch("skctr._features.ngram_fitting.extract_reusable_terms", return_value=None):
        np.testing.assert_array_equal(predictions, fit_and_predict(*table))


def test_encodings_by_key_and_fold_equal_those_by_row(table):
    predictions = []
    for cells_per_lookup in 0, np.inf:
        with mock.patch("skctr._training.stages.encoding._CELLS_PER_LOOKUP", cells_per_lookup):
            predictions.append(fit_and_predict(*table))
    np.testing.assert_array_equal(*predictions)
