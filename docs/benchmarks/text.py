"""Benchmark free text and dense vectors: python docs/benchmarks/text.py [section ...]"""

import numpy as np
import pandas as pd
import torch
from boosters import prepare_booster_input
from measure import measure_peak_memory, run_sections, time_call
from scipy.special import xlogy
from scipy.stats import gmean
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer
from tables import get_string_columns, load_splits, make_synthetic_data

from skctr import DCNClassifier, DCNRegressor

TEXT_COLUMNS = {
    "airbnb": ["title"],
    "homedepot": ["product_title", "search_term"],
    "upworthy": ["headline", "excerpt"],
}


def load_weighted_splits(dataset, *splits, for_baselines=False):
    X, y = load_splits(dataset, *splits)
    weights = X.pop("exposure").to_numpy(float) if "exposure" in X else np.ones(len(y))
    if for_baselines:
        X = prepare_booster_input(X).astype(
            dict.fromkeys(get_string_columns(X.select_dtypes("str")), str)
        )
    return X, np.log(y) if dataset == "airbnb" else y / weights, weights / weights.mean()


def compute_loss(dataset, predictions, y, weights):
    if dataset != "upworthy":
        return np.mean((predictions - y) ** 2)
    y_proba = predictions.clip(1e-3, 1 - 1e-3)
    return 2 * np.average(
        xlogy(y, y / y_proba) + xlogy(1 - y, (1 - y) / (1 - y_proba)), weights=weights
    )


def run_catboost(dataset):
    from catboost import CatBoostRegressor, Pool

    def make_pool(split):
        X, y, weights = load_weighted_splits(dataset, split, for_baselines=True)
        categorical_columns = [
            name for name in get_string_columns(X) if name not in TEXT_COLUMNS[dataset]
        ]
        return Pool(X, y, categorical_columns, TEXT_COLUMNS[dataset], weight=weights)

    model = CatBoostRegressor(thread_count=torch.get_num_threads(), allow_writing_files=False)
    seconds, _ = time_call(
        lambda: model.fit(
            make_pool("train"), eval_set=make_pool("valid"), early_stopping_rounds=50, verbose=0
        )
    )
    return seconds, model.predict(make_pool("test"))


def score_linear_model(dataset, models, score_model, transform_target=lambda y: y):
    """Select a model on ``valid``, refit it on both splits, and return its test loss."""

    def fit_pipeline(model, *splits):
        X, y, weights = load_weighted_splits(dataset, *splits, for_baselines=True)
        vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
        splines = make_pipeline(SimpleImputer(), SplineTransformer(n_knots=12))
        encoder = make_column_transformer(
            *((vectorizer, name) for name in TEXT_COLUMNS[dataset]),
            (OneHotEncoder(handle_unknown="ignore"), get_string_columns(X)),
            (splines, list(X.select_dtypes("number"))),
        )
        return make_pipeline(
            encoder, model.fit(encoder.fit_transform(X), transform_target(y), weights)
        )

    valid, test = (
        load_weighted_splits(dataset, split, for_baselines=True) for split in ("valid", "test")
    )
    best_model = min(models, key=lambda model: score_model(fit_pipeline(model, "train"), *valid))
    return score_model(fit_pipeline(best_model, "train", "valid"), *test)


def report_text_regression():
    ratios = []
    for dataset in TEXT_COLUMNS:

        def score_model(model, X, *y_and_weights):
            return compute_loss(dataset, model.predict(X), *y_and_weights)

        train_valid = load_weighted_splits(dataset, "train", "valid")
        test = load_weighted_splits(dataset, "test")
        model = DCNRegressor(loss="log_loss" if dataset == "upworthy" else "squared_error")
        seconds, _ = time_call(lambda: model.set_params(random_state=0).fit(*train_valid))
        catboost_seconds, predictions = run_catboost(dataset)
        scores = {
            "DCN": score_model(model, *test),
            "CatBoost": compute_loss(dataset, predictions, *test[1:]),
            "linear": score_linear_model(
                dataset, [Ridge(alpha) for alpha in (1, 3, 10)], score_model
            ),
        }
        best_score = min(scores["CatBoost"], scores["linear"])
        ratios.append((scores["DCN"] / best_score, seconds / catboost_seconds))
        row = {
            "test loss": dataset,
            "DCN vs. best baseline": f"{ratios[-1][0] - 1:+.1%}",
            **{name: f"{value:.4g}" for name, value in scores.items()},
            "DCN fit time, s": f"{seconds:.0f}",
            "fit time ÷ CatBoost": f"{ratios[-1][1]:.3f}",
        }
        print(row, flush=True)
        yield row
    loss_ratio, time_ratio = gmean(ratios)
    yield {
        "test loss": "geometric mean",
        "DCN vs. best baseline": f"{loss_ratio - 1:+.1%}",
        "fit time ÷ CatBoost": f"{time_ratio:.3f}",
    }


def report_text_classification():
    for dataset in ("airbnb", "homedepot"):
        X, y, _ = load_weighted_splits(dataset, "train", "valid")
        test = load_weighted_splits(dataset, "test")

        def transform_target(values):
            return values > np.median(y)

        def score_model(model, X, y, _):
            return log_loss(transform_target(y), model.predict_proba(X))

        scores = {
            name: score_model(
                DCNClassifier(random_state=0, text_features=text_features).fit(
                    X, transform_target(y)
                ),
                *test,
            )
            for name, text_features in {"DCN": "auto", "DCN, text as categorical": []}.items()
        }
        models = [LogisticRegression(alpha=1 / C, solver="liblinear") for C in (0.3, 1, 3)]
        scores["linear"] = score_linear_model(dataset, models, score_model, transform_target)
        yield {"test log loss": dataset, **{name: f"{s:.4f}" for name, s in scores.items()}}


def report_text_cost():
    (X, y), rng = make_synthetic_data(100_000), np.random.default_rng(0)
    words = pd.Series(map("".join, rng.choice(list("abcdefghijklmnopqrstuvwxyz"), (50_000, 6))))
    sampled_words = words.to_numpy()[(50_001 ** rng.random((len(y), 50))).astype(int) - 1]
    texts = pd.Series(map(" ".join, sampled_words))
    cases = {
        "none": lambda: X,
        "384-dimensional vector": lambda: X.assign(v=list(rng.random((len(y), 384), np.float32))),
        "50-word text": lambda: X.assign(text=texts),
        "50-word text, with one 1 MB value": lambda: X.assign(
            text=texts.mask(texts.index == 7, " ".join(texts[:3000]))
        ),
    }
    DCNClassifier(max_epochs=1).fit(X[:1000], y[:1000])
    for name, make_features in cases.items():
        features, model = make_features(), DCNClassifier(random_state=0)
        seconds, peak, _ = measure_peak_memory(lambda: model.fit(features, y))
        latency = np.median([time_call(lambda: model.predict(features[:1]))[0] for _ in range(50)])
        yield {
            "added column, 100,000 rows": name,
            "fit time, s": f"{seconds:.1f}",
            "peak memory, GB": f"{peak / 1e9:.2f}",
            "predict time, s": f"{time_call(lambda: model.predict(features))[0]:.1f}",
            "single-row latency, ms": f"{latency * 1000:.1f}",
        }


if __name__ == "__main__":
    run_sections(
        text_regression=report_text_regression,
        text_classification=report_text_classification,
        text_cost=report_text_cost,
    )
