"""Free-text fields: tokenization, inference and learning."""

import pickle
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from scipy import sparse
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from tables import (
    assert_same,
    compute_auc,
    compute_constant_loss,
    compute_log_loss,
    make_small_dcn,
    make_small_regressor,
    sample_labels,
)

from skctr import make_column_encoder
from skctr._data.tokenizer import tokenize
from skctr._features.ridge import solve_ridge

SHORT_FIT_PARAMS = {"max_epochs": 4, "batch_size": 128, "learning_rate": 0.01}
LATIN_WORDS = [
    "".join(word) for word in np.random.default_rng(0).choice(list("abcdefghij"), (200, 6))
]
HAN_CHARACTERS = [chr(0x4E00 + i) for i in range(200)]


def make_reviews(n_rows=3000, vocabulary=LATIN_WORDS, separator=" "):
    """Return a frame of eight-word reviews, each row's summed word effects, and the generator."""
    rng = np.random.default_rng(0)
    word_indices = rng.integers(len(vocabulary), size=(n_rows, 8))
    texts = [separator.join(np.take(vocabulary, row)) for row in word_indices]
    X = pd.DataFrame({"review": texts, "x": rng.normal(size=n_rows)})
    word_effects = rng.normal(size=len(vocabulary))
    return X, word_effects[word_indices].sum(axis=1), rng


def test_tokenize_matches_reference_tokens():
    texts = ["Größe 42cm, GRÖSSE größe!", "", "ｆｕｌｌ full 4k", "हिन्दी में", "好吃🙂 ok?", "-"]
    expected_tokens = [
        ["größe", "42", "cm", "grösse", "größe", "!"],
        [],
        ["full", "full", "4", "k"],
        ["हिन्दी", "में"],
        ["好", "吃", "🙂", "ok", "?"],
        [],
    ]
    all_words = [word for words in expected_tokens for word in words]
    tokens = tokenize(pa.array(texts, pa.large_string()))
    assert tokens.rows.tolist() == [row for row, words in enumerate(expected_tokens) for _ in words]
    for keys, prefix_length in [(tokens.keys, None), (tokens.stems, 4)]:
        expected_codes = pd.factorize(np.array([word[:prefix_length] for word in all_words]))[0]
        assert pd.factorize(keys)[0].tolist() == expected_codes.tolist()
    single_row_tokens = tokenize(pa.array(texts[2:3], pa.large_string()))
    assert single_row_tokens.keys.tolist() == tokens.keys[tokens.rows == 2].tolist()


def test_ridge_matches_normal_equations():
    rng = np.random.default_rng(0)
    X = rng.random((30, 6), np.float32)
    y = rng.random((30, 2), np.float32)
    weights = rng.random((30, 3), np.float32)
    prior = rng.random((6, 3, 2), np.float32)
    penalties = rng.random(6, np.float32)
    coefficients = solve_ridge(sparse.csr_array(X), y, weights, prior, penalties)
    for fold, output in np.ndindex(3, 2):
        gram = X.T @ (weights[:, [fold]] * X) + np.diag(penalties)
        rhs = X.T @ (weights[:, fold] * y[:, output]) + penalties * prior[:, fold, output]
        expected = np.linalg.solve(gram, rhs)
        np.testing.assert_allclose(coefficients[:, fold, output], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("vocabulary", "separator"), [(LATIN_WORDS, " "), (HAN_CHARACTERS, "")], ids=["latin", "han"]
)
def test_classifier_learns_word_effects(make_small_classifier, vocabulary, separator):
    X, effects, rng = make_reviews(3000, vocabulary, separator)
    y = sample_labels(effects, rng)
    model = make_small_classifier(**SHORT_FIT_PARAMS).fit(X[:2400], y[:2400])
    assert model.fields_["views"].tolist() == ["id, words, rate", "curve"]
    assert compute_auc(model, X[2400:], y[2400:]) > 0.83
    expected = model.predict_proba(X[2400:])
    assert_same(pickle.loads(pickle.dumps(model)).predict_proba(X[2400:]), expected)
    edge_cases = pd.DataFrame({"review": ["a b " * 250_000, None, "", "7"], "x": 0.0})
    assert_same(model.predict_proba(pd.concat([edge_cases, X[2400:]]))[4:], expected)


def test_text_works_with_regression_multilabel_and_multiclass():
    X, effects, rng = make_reviews()
    model = make_small_regressor(**SHORT_FIT_PARAMS).fit(
        X[:2400], effects[:2400], rng.uniform(1, 2, 2400)
    )
    assert r2_score(effects[2400:], model.predict(X[2400:])) > 0.75
    labels = np.column_stack([effects > 0, effects < -3])
    probabilities = (
        make_small_dcn(**SHORT_FIT_PARAMS).fit(X[:2400], labels[:2400]).predict_proba(X[2400:])
    )
    assert roc_auc_score(labels[2400:], probabilities) > 0.9
    topic = rng.integers(20, size=3000)
    X["review"] += [f" {HAN_CHARACTERS[i]}" for i in topic]
    assert (
        make_small_dcn(**SHORT_FIT_PARAMS).fit(X[:2400], topic[:2400]).score(X[2400:], topic[2400:])
        > 0.9
    )


@pytest.mark.usefixtures("small_chunks")
def test_partial_fit_and_fit_dataset_learn_word_effects():
    X, effects, rng = make_reviews(9000)
    y = sample_labels(effects, rng)
    dataset = ds.dataset(pa.table(X[:8000].assign(y=y[:8000])))
    assert (
        compute_auc(
            make_small_dcn(**SHORT_FIT_PARAMS).fit_dataset(dataset, "y"), X[8000:], y[8000:]
        )
        > 0.87
    )
    model = make_small_dcn()
    for start in range(0, 8000, 500):
        model.partial_fit(X[start : start + 500], y[start : start + 500])
    assert compute_auc(model, X[8000:], y[8000:]) > 0.87
    expected = model.predict_proba(X[8000:])
    with pytest.raises(ValueError, match="NaN"):
        model.set_params(learning_rate=1e30).partial_fit(X[:500], 1 - y[:500])
    assert_same(model.predict_proba(X[8000:]), expected)


@pytest.mark.parametrize("leak_source", ["duplicates", "groups"])
def test_text_features_do_not_leak_labels(leak_source):
    X, _, rng = make_reviews(4000)
    group_ids = np.arange(1000).repeat(4)
    y = rng.integers(2, size=1000)[group_ids]
    if leak_source == "duplicates":
        X = X.iloc[group_ids]
        groups = None
    else:
        X = X.assign(review=X["review"] + [f" signed {group_id}" for group_id in group_ids])
        groups = group_ids[:3000]
    model = make_small_dcn(**SHORT_FIT_PARAMS).fit(X[:3000], y[:3000], groups=groups)
    assert compute_log_loss(model, X[3000:], y[3000:]) < 1.02 * compute_constant_loss(
        y[:3000], y[3000:]
    )


def test_text_pair_learns_query_title_overlap():
    rng = np.random.default_rng(0)
    titles = rng.integers(10**6, size=(1500, 6))
    y = rng.integers(2, size=1500)
    queries = np.where(y[:, None], titles[:, :3], rng.integers(10**6, size=(1500, 3)))
    X = pd.DataFrame({"query": queries.tolist(), "title": titles.tolist()})
    X = X.map(lambda words: " ".join(map(str, words)))
    model = make_small_dcn(text_features=["query", "title"], **SHORT_FIT_PARAMS).fit(
        X[:1000], y[:1000]
    )
    assert model.fields_["views"].str.contains("overlap").all()
    assert compute_auc(model, X[1000:], y[1000:]) > 0.99


def test_free_text_inference_and_overrides():
    X, effects, _ = make_reviews(400)
    X = X.assign(
        name=[
            f"{first.title()} {last.title()}"
            for first, last in zip(LATIN_WORDS * 2, sorted(LATIN_WORDS * 2), strict=True)
        ],
        code=[f"ab-{i}-cd-{i % 7}-ef" for i in range(400)],
        level=np.resize(["Some college but no degree", "Did not finish high school"], 400),
    )
    X.loc[:2, "review"] = "the one that repeats"

    def fit_text_fields(*steps, **params):
        """Map each column that is read as free text to its number of ids."""
        model = make_small_dcn(max_epochs=1, early_stopping=False, **params)
        fields = make_pipeline(*steps, model).fit(X, effects > 0)[-1].fields_.set_index("column")
        return fields[fields["views"].str.contains("words")]["n_categories"].to_dict()

    assert (
        fit_text_fields() == fit_text_fields(make_column_encoder(["review"], [])) == {"review": 1}
    )
    assert fit_text_fields(make_column_encoder([], ["review"])) == {"review": 1}
    assert (
        fit_text_fields(text_features=[]) == fit_text_fields(categorical_features=["review"]) == {}
    )
    assert list(fit_text_fields(text_features=["name"])) == ["name"]
    with pytest.raises(ValueError, match=re.escape("text_features contains the column 'x'")):
        fit_text_fields(text_features=["x"])
