"""Evaluate skctr on time-ordered logs: python docs/benchmarks/logs.py [section ...]

Baseline results are cached in .cache/logs; delete that directory to recompute them.
"""

import copy

import numpy as np
import pandas as pd
from boosters import cache_on_disk, fit_catboost, fit_lightgbm, prepare_booster_input
from measure import measure_median_seconds, measure_without_bfloat16, run_sections, time_call
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import gmean
from sklearn.metrics import log_loss
from tables import TIME_ORDERED_DATASETS, load_split, load_splits

from skctr import DCNClassifier

SPLITS = "train", "valid", "test"


def compute_log_loss(y_proba, y):
    return log_loss(y, y_proba, labels=[0, 1])


def score_dcn(X, y, X_test, y_test):
    return compute_log_loss(DCNClassifier(random_state=0).fit(X, y).predict_proba(X_test), y_test)


@cache_on_disk
def score_baseline(name, dataset, n_train, n_train_valid, n_rows):
    """Return the lower test loss of an early-stopped fit and a refit on ``n_train_valid`` rows."""
    fit = {"CatBoost": fit_catboost, "LightGBM": fit_lightgbm}[name]
    X, y = load_splits(dataset, *SPLITS)
    X, test = prepare_booster_input(X), slice(n_train_valid, n_rows)
    early_stopped, refit_params = fit(
        X[:n_train], y[:n_train], (X[n_train:n_train_valid], y[n_train:n_train_valid])
    )
    refitted, _ = fit(X[:n_train_valid], y[:n_train_valid], None, *refit_params)
    return min(
        compute_log_loss(model.predict_proba(X[test]), y[test])
        for model in (early_stopped, refitted)
    )


def report_out_of_time_loss():
    loss_ratios = []
    for dataset in TIME_ORDERED_DATASETS:
        (X, y), test = load_splits(dataset, "train", "valid"), load_split(dataset, "test")
        sizes = len(load_split(dataset, "train")[1]), len(y), len(y) + len(test[1])
        losses = {
            "DCN": score_dcn(X, y, *test),
            **{name: score_baseline(name, dataset, *sizes) for name in ("CatBoost", "LightGBM")},
            "constant": compute_log_loss(np.full(len(test[1]), y.mean()), test[1]),
        }
        loss_ratios.append(losses["DCN"] / min(losses["CatBoost"], losses["LightGBM"]))
        row = {"test log loss": dataset, "DCN vs. best GBDT": f"{loss_ratios[-1] - 1:+.2%}"}
        print(dataset, losses, flush=True)
        yield row | {name: f"{value:.4f}" for name, value in losses.items()}
    yield {
        "test log loss": "geometric mean",
        "DCN vs. best GBDT": f"{gmean(loss_ratios) - 1:+.2%}",
    }


def report_fit_time():
    for dataset in TIME_ORDERED_DATASETS:
        X, y = load_splits(dataset, "train", "valid")
        n_train = len(load_split(dataset, "train")[1])
        model, X_booster = DCNClassifier(random_state=0), prepare_booster_input(X)
        catboost_seconds, _ = time_call(
            lambda: fit_catboost(
                X_booster[:n_train], y[:n_train], (X_booster[n_train:], y[n_train:])
            )
        )
        dcn_seconds, _ = time_call(lambda: model.fit(X, y))
        yield {
            "fit time, s": dataset,
            "DCN": f"{dcn_seconds:.0f}",
            "CatBoost, early stopping": f"{catboost_seconds:.0f}",
            "DCN ÷ CatBoost": f"{dcn_seconds / catboost_seconds:.2f}",
            **measure_without_bfloat16(
                lambda: f"{time_call(lambda: model.fit(X, y))[0] / catboost_seconds:.2f}"
            ),
        }


def report_in_time_loss():
    for dataset in TIME_ORDERED_DATASETS:
        X, y = load_splits(dataset, "train", "valid")
        is_test = np.random.default_rng(0).random(len(y)) < 0.1
        loss = score_dcn(X[~is_test], y[~is_test], X[is_test], y[is_test])
        print(dataset, loss, flush=True)
        yield {"log loss": dataset, "DCN": f"{loss:.4f}"}


def score_daily_updates(static_model, X, y, days, in_month):
    """Predict each day before the online model is trained on it."""
    first_day, last_day = days[in_month].min(), days[in_month].max()
    in_window = (days >= first_day - pd.Timedelta(days=14)) & (days <= last_day)
    logits, online_model = np.zeros(len(y)), copy.deepcopy(static_model)
    logits[in_window] = static_model.decision_function(X[in_window])
    corrected_proba, online_proba = np.zeros(len(y)), np.zeros(len(y))
    for day in days[in_month].unique():
        is_today, is_recent = days == day, (days < day) & (days >= day - pd.Timedelta(days=14))
        shift = brentq(lambda b: expit(logits[is_recent] + b).mean() - y[is_recent].mean(), -9, 9)
        corrected_proba[is_today] = expit(logits[is_today] + shift)
        online_proba[is_today] = online_model.predict_proba(X[is_today])[:, 1]
        online_model.partial_fit(X[is_today], y[is_today])
    probabilities = {
        "DCN": expit(logits),
        "DCN, daily bias correction": corrected_proba,
        "DCN, daily `partial_fit`": online_proba,
    }
    return {
        name: compute_log_loss(y_proba[in_month], y[in_month])
        for name, y_proba in probabilities.items()
    }


def report_backtest():
    (X, y), monthly_losses = load_splits("flights_time", *SPLITS), {}
    days = X["timestamp"].dt.floor("D")
    for month in range(4, 13):
        in_month = (days.dt.month == month).to_numpy()
        n_train_valid = int(in_month.argmax())
        static_model = DCNClassifier(out_of_time_only=True, random_state=0)
        static_model.fit(X[:n_train_valid], y[:n_train_valid])
        sizes = n_train_valid * 9 // 10, n_train_valid, n_train_valid + int(in_month.sum())
        monthly_losses[days[n_train_valid].month_name()] = {
            "constant": compute_log_loss(
                np.full(in_month.sum(), y[:n_train_valid].mean()), y[in_month]
            ),
            "CatBoost": score_baseline("CatBoost", "flights_time", *sizes),
            **score_daily_updates(static_model, X, y, days, in_month),
        }
        print(month, [*monthly_losses.values()][-1], flush=True)
    monthly_losses["mean"] = pd.DataFrame(monthly_losses.values()).mean().to_dict()
    for name, losses in monthly_losses.items():
        yield {"log loss": name} | {model: f"{value:.4f}" for model, value in losses.items()}


def report_update_cost():
    rng = np.random.default_rng(0)

    def make_rows(ids):
        X = pd.DataFrame({"user": ids, "ad": ids % 1000, "price": rng.random(len(ids))})
        return X, rng.integers(2, size=len(ids))

    for n_ids in (10**5, 10**7):
        params = {"max_categories": None, "categorical_features": ["user", "ad"]}
        model = DCNClassifier(**params, batch_size=16_384, hidden_layer_sizes=(32,))
        model.partial_fit(*make_rows(np.arange(n_ids)))
        seconds = measure_median_seconds(
            lambda: model.partial_fit(*make_rows(rng.integers(2 * n_ids, size=100))), 50
        )
        yield {
            "vocabulary size": f"{n_ids:,}",
            "`partial_fit` of 100 rows, ms": f"{seconds * 1e3:.1f}",
        }


if __name__ == "__main__":
    run_sections(
        out_of_time=report_out_of_time_loss,
        log_fit_time=report_fit_time,
        in_time=report_in_time_loss,
        backtest=report_backtest,
        update_cost=report_update_cost,
    )
