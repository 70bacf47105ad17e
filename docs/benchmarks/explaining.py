"""Benchmark contributions, importances and constraints: python docs/benchmarks/explaining.py"""

from unittest import mock

import numpy as np
import pandas as pd
import torch
from boosters import fit_catboost, prepare_booster_input
from measure import measure_median_seconds, run_sections, time_call
from sklearn.metrics import log_loss
from tables import get_string_columns, load_split

from skctr import DCNClassifier
from skctr._training.stages import training
from skctr.inspection import contributions

INCREASING_CONSTRAINTS = dict.fromkeys(["educational-num", "capital-gain", "hours-per-week"], 1)


def estimate_shapley_values(model, X, background, n_permutations=100):
    """Average marginal contributions over random column permutations and background rows."""
    rng, (n_rows, n_columns) = np.random.default_rng(0), X.shape
    combined, shapley_values = pd.concat([X, background], ignore_index=True), np.zeros(X.shape)
    for row in range(n_rows):
        ranks = rng.permuted(np.tile(np.arange(n_columns), (n_permutations, 1)), axis=1)
        background_rows = rng.integers(n_rows, len(combined), (n_permutations, 1, 1))
        source_rows = np.where(
            ranks[:, None] < np.arange(n_columns + 1)[:, None], row, background_rows
        ).reshape(-1, n_columns)
        mixed = pd.DataFrame(
            {c: combined[c].array.take(source_rows[:, j]) for j, c in enumerate(combined)}
        )
        increments = np.diff(model.decision_function(mixed).reshape(n_permutations, n_columns + 1))
        shapley_values[row] = np.take_along_axis(increments, ranks, axis=1).mean(axis=0)
    return shapley_values


def add_noise_and_row_id(X):
    rng = np.random.default_rng(0)
    return X.assign(noise=rng.normal(size=len(X)), row=[f"r{i}" for i in range(len(X))])


def report_explanations():
    for dataset in ("adult", "ml100k", "criteo"):
        (X, y), X_test = load_split(dataset, "train"), load_split(dataset, "test")[0]
        model, X_sample = DCNClassifier(random_state=0).fit(X, y), X_test[:50]
        attributions = contributions(model, X_sample).to_numpy()
        shapley = estimate_shapley_values(model, X_sample, X_test[50:])
        error = abs(attributions.sum(1) - model.decision_function(X_sample)).max()
        correlation = np.corrcoef(attributions[:, :-1].ravel(), shapley.ravel())[0, 1]
        importance_seconds, compute_importances = [], training._measure_importance

        def time_importances(*args):
            seconds, statistics = time_call(lambda: compute_importances(*args))
            importance_seconds.append(seconds)
            return statistics

        with mock.patch.object(training, "_measure_importance", time_importances):
            seconds, noisy_model = time_call(
                lambda: DCNClassifier(random_state=0).fit(add_noise_and_row_id(X), y)
            )
        yield {
            "dataset": dataset,
            "maximum additivity error": f"{error:.0e}",
            "correlation with Shapley values": f"{correlation:.3f}",
            "importance of noise": f"{noisy_model.feature_importances_[-2]:.1%}",
            "importance of a row id": f"{noisy_model.feature_importances_[-1]:.1%}",
            "importance computation ÷ fit time": f"{sum(importance_seconds) / seconds:.1%}",
        }


def report_explanation_time():
    from catboost import Pool

    (X, y), valid, test = (load_split("criteo", split) for split in ("train", "valid", "test"))
    model, X_sample = DCNClassifier(random_state=0).fit(X, y), test[0][:1000]
    booster, _ = fit_catboost(
        prepare_booster_input(X), y, (prepare_booster_input(valid[0]), valid[1])
    )
    pool = Pool(prepare_booster_input(X_sample), cat_features=get_string_columns(X_sample))
    calls = {
        "DCN, contributions": lambda: contributions(model, X_sample),
        "CatBoost, SHAP values": lambda: booster.get_feature_importance(
            pool, "ShapValues", thread_count=torch.get_num_threads()
        ),
    }
    for name, call in calls.items():
        yield {"1,000 rows of criteo": name, "ms": f"{measure_median_seconds(call) * 1000:.0f}"}


def report_constraints():
    train, valid, test = (load_split("adult", split) for split in ("train", "valid", "test"))
    for name, monotonic_cst in ("none", None), ("three", INCREASING_CONSTRAINTS):
        model = DCNClassifier(random_state=0, monotonic_cst=monotonic_cst)
        model.fit(*train, X_val=valid[0], y_val=valid[1])
        booster_splits = [(prepare_booster_input(X), y) for X, y in (train, valid, test)]
        booster, _ = fit_catboost(
            *booster_splits[0], booster_splits[1], monotone_constraints=monotonic_cst
        )
        yield {
            "constraints on adult": name,
            "DCN": f"{log_loss(test[1], model.predict_proba(test[0])):.4f}",
            "CatBoost": f"{log_loss(test[1], booster.predict_proba(booster_splits[2][0])):.4f}",
        }


if __name__ == "__main__":
    run_sections(
        explanations=report_explanations,
        explanation_time=report_explanation_time,
        constraints=report_constraints,
    )
